"""`update_state` writes over the old value, and a failed call still changes nothing."""

import os
import signal

import pytest
import torch

import nox
from nox.runtime.instance import Instance
from tests.faults.support import ctrl_c_works
from tests.graph.flow import lists, repeat
from tests.support import N

ROWS = 4096


def momentum(steps=1):
    with nox.Graph() as graph:
        graph.add_state("weight", nox.Tensor("weight", (ROWS,)), torch.ones(ROWS))
        graph.add_state("velocity", nox.Tensor("velocity", (ROWS,)))
        x = nox.Tensor("x", (ROWS,))
        graph.add_output((nox.get_state("weight") * x).sum(), "loss")

        def step(*_):
            nox.update_state("velocity", nox.get_state("velocity") * 0.5 + x)
            nox.update_state("weight", nox.get_state("weight") - nox.get_state("velocity"))
            return ()

        step() if steps == 1 else repeat(steps, [], step)
        graph.add_output(x[nox.Tensor("at", (), "int64")], "picked")
    return graph


def test_a_cache_is_appended_to_rolled_back_and_wrapped_round_in_its_own_buffer(target):
    with nox.Graph(domain={N: (1, 4), "start": (0, 10**6)}) as graph:
        graph.add_state("ring", nox.Tensor("ring", (ROWS, 8)))
        rows, start = nox.Tensor("rows", (N, 8)), nox.Tensor("clock", ("start", 0)).shape[0]
        places = nox.arange(start, start + N) % ROWS
        graph.add_output(nox.get_state("ring")[places].sum(), "evicted")
        nox.update_state("ring", nox.get_state("ring").index_copy(0, places, rows))
        graph.add_output(nox.get_state("ring").sum(), "sum")
    module, expected = nox.compile(graph, **target), torch.zeros(ROWS, 8)
    for start, count in [(0, 3), (3, 1), (2, 4), (ROWS - 1, 3)]:
        rows, places = torch.randint(9, (count, 8)).float(), torch.arange(start, start + count) % ROWS
        evicted = expected[places].sum()
        expected[places] = rows
        assert lists(module(rows, torch.empty(start, 0))) == [evicted, expected.sum()]
    assert torch.equal(module.state["ring"].cpu(), expected)
    assert sum(module.plan.arena_bytes.values()) < 1.1 * expected.nbytes


@pytest.mark.parametrize("steps", [1, 3])
def test_an_optimiser_steps_in_place_and_a_failed_call_changes_nothing(steps, target):
    module, x = nox.compile(momentum(steps), **target), torch.ones(ROWS)
    with pytest.raises(nox.InputError, match="out of range"):
        module(x, ROWS)
    assert module.state["weight"].eq(1).all() and module.state["velocity"].eq(0).all()
    assert lists(module(x, 0)) == [ROWS, 1]
    assert module.state["weight"].eq({1: 0, 3: -3.25}[steps]).all()
    assert sum(module.plan.arena_bytes.values()) < 2.1 * x.nbytes


def test_a_scatter_at_indices_from_data_checks_them_before_it_writes(target):
    with nox.Graph(state_tensors={"table": nox.Tensor("table", (ROWS,))}) as graph:
        nox.update_state("table", nox.get_state("table").index_add(0, nox.Tensor("at", (3,), "int64"), nox.ones(3)))
    module = nox.compile(graph, **target)
    module(torch.tensor([1, 1, 2]))
    with pytest.raises(nox.InputError, match="out of range"):
        module(torch.tensor([0, 1, ROWS]))
    assert module.state["table"][:4].tolist() == [0, 2, 1, 0]
    assert sum(module.plan.arena_bytes.values()) < 1.1 * 4 * ROWS


def test_ctrl_c_waits_for_the_updates(monkeypatch):
    def interrupted(instance, write, *arguments, real=Instance._commit, **options):
        real(instance, lambda: (os.kill(os.getpid(), signal.SIGINT), write()), *arguments, **options)

    monkeypatch.setattr(Instance, "_commit", interrupted)
    module = nox.compile(momentum())
    with ctrl_c_works(), pytest.raises(KeyboardInterrupt):
        module(torch.ones(ROWS), 0)
    assert module.state["weight"].eq(0).all() and module.state["velocity"].eq(1).all()


@pytest.mark.parametrize(
    ("following", "reason"),
    [
        (lambda old, at: old.flip(0), "old value is still needed"),
        (lambda old, at: old.index_copy(0, at, nox.ones(1)), "depends on its new value"),
    ],
)
def test_an_update_that_cannot_be_made_in_place_is_refused(following, reason):
    with nox.Graph(state_tensors={"h": nox.Tensor("h", (9,))}) as graph:
        nox.update_state("h", following(nox.get_state("h"), nox.Tensor("at", (1,), "int64")))
        graph.add_output(nox.arange(4)[nox.get_state("h").argmax()], "y")
    with pytest.raises(nox.UnsupportedError, match=f"'h' cannot be updated in place.*{reason}.*set_state"):
        nox.compile(graph)


@pytest.mark.parametrize("names", ["abc", "cba", "bac"])
@pytest.mark.parametrize("last", [nox.update_state, nox.set_state])
def test_a_delay_line_is_shifted_in_place_in_whichever_order_it_was_declared(names, last):
    with nox.Graph(state_tensors={name: nox.Tensor(name, (2,)) for name in names}) as graph:
        a, b = nox.get_state("a"), nox.get_state("b")
        nox.update_state("a", nox.Tensor("x", (2,)))
        nox.update_state("b", a)
        last("c", b * 2)
    module = nox.compile(graph)
    for n in (1, 2, 3):
        module(torch.full((2,), float(n)))
    assert [module.state[name].tolist() for name in "abc"] == [[3, 3], [2, 2], [2, 2]]
