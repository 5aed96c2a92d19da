"""A custom op with `start_` works while the kernels that do not need it go on."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import nox
from nox.runtime import program as P
from tests.graph.flow import cond, lists, repeat
from tests.support import trace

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


class Interrupted(nox.Op):
    """Writes its result only in a wait that no Ctrl-C ends."""

    interrupts = 0

    def start_(self, inputs, outputs):
        def wait():
            if Interrupted.interrupts:
                Interrupted.interrupts -= 1
                raise KeyboardInterrupt
            outputs[0].copy_(-inputs[0])
            FINISHED.append(outputs[0].tolist())

        return SimpleNamespace(wait=wait)


def negating(kind, count=1):
    def model(x):
        return sum(x.graph.add_op(kind([x * (n + 1)])).outputs[0] for n in range(count))

    return nox.compile(trace(model, (1,)), backend="c")


@pytest.mark.parametrize("interrupts", [1, 2])
def test_no_call_overtakes_the_work_whose_wait_was_interrupted(interrupts):
    module, Interrupted.interrupts = negating(Interrupted, 2), interrupts
    FINISHED.clear()
    with pytest.raises(KeyboardInterrupt):
        module(torch.ones(1))
    assert lists(module(torch.tensor([10.0]))) == [[-30]]
    assert FINISHED == [[-1], [-2], [-10], [-20]]


class Changing(nox.Op):
    def execute_(self, inputs, outputs):
        outputs[0].copy_(-inputs[0])


@pytest.mark.parametrize("gains", [True, False])
def test_an_artifact_runs_after_its_op_has_gained_or_lost_start(gains, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        if not gains:
            patch.setattr(Changing, "start_", Interrupted.start_, raising=False)
        negating(Changing).save(tmp_path)
    if gains:
        monkeypatch.setattr(Changing, "start_", Interrupted.start_, raising=False)
    assert lists(nox.load(tmp_path)(torch.ones(1))) == [[-1]]


def test_an_attribute_that_is_only_named_start_starts_nothing(monkeypatch):
    monkeypatch.setattr(Changing, "start_", 3, raising=False)
    assert lists(negating(Changing)(torch.ones(1))) == [[-1]]


@pytest.mark.parametrize("backend", ["c", "reference"])
def test_a_call_that_is_started_in_a_loop_or_a_branch_may_fail(backend):
    def step(loop, x):
        return cond(x.sum() > 0, lambda: x.graph.add_op(Checking([x])).outputs[0], lambda: x * -3)

    module = nox.compile(trace(lambda x: tuple(repeat(3, [x], step)), (1,)), backend=backend)
    with pytest.raises(ZeroDivisionError):
        module(torch.tensor([2.0]))
    assert lists(module(torch.ones(1))) == [[-3]]


class Checking(nox.Op):
    def start_(self, inputs, outputs):
        return POOL.submit(lambda: [1 / (inputs[0].item() - 6), outputs[0].copy_(-inputs[0])])
