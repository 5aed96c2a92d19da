"""A custom op with `start_` works while the kernels that do not need it go on."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import nox
from nox.runtime import program as P
from tests.graph.flow import lists

POOL, FINISHED = ThreadPoolExecutor(2), []


class Negate(nox.Op):
    def start_(self, inputs, outputs):
        def work():
            threading.Event().wait(0.02)
            torch.neg(inputs[0], out=outputs[0])
            FINISHED.append(self.name)

        return POOL.submit(work)


def overlapping():
    with nox.Graph() as graph:
        x = nox.Tensor("x", (4,))
        first, second = (graph.add_op(Negate([x * n], name=f"by {n}")).outputs[0] for n in (2, 3))
        beside = x.cumsum(0)[nox.Tensor("at", (4,), "int64")].cumsum(0)
        nox.arange(4).narrow(0, 0, nox.Tensor("count", (), "int64"))
        graph.add_output((first + beside).cumsum(0) + second, "y")
    return graph


@pytest.mark.parametrize("options", [{}, {"debug": True}], ids=str)
def test_started_calls_give_their_results_after_the_kernels_between(options, target):
    module = nox.compile(overlapping(), **target, **options)
    assert lists(module(torch.ones(4), torch.zeros(4, dtype=torch.int64), 1)) == [[-4, -4, -3, -1]]


def test_a_wait_comes_only_before_the_first_step_that_needs_the_call():
    steps = nox.compile(overlapping(), backend="c").compiled.program.versions[0].steps
    kinds = [type(step) for step in steps if isinstance(step, P.Call | P.Wait | P.NativeRun)]
    assert kinds[kinds.index(P.Wait) - 1 :] == [P.NativeRun, P.Wait, P.NativeRun, P.Wait, P.NativeRun]
    assert kinds[: kinds.index(P.Wait)].count(P.Call) == 2


def test_a_failed_call_waits_for_what_it_started():
    module = nox.compile(overlapping(), backend="c")
    FINISHED.clear()
    with pytest.raises(nox.NoxError):
        module(torch.ones(4), torch.zeros(4, dtype=torch.int64), 9)
    assert sorted(FINISHED) == ["by 2", "by 3"]
