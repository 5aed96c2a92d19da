import pickle

import pytest
import torch

import nox
from tests.graph.flow import cond, lists, repeat
from tests.support import M, N


def running_total():
    with nox.Graph(domain={N: (1, 8)}, state_tensors={"sum": nox.Tensor("total", (N,))}) as graph:
        x, index = nox.Tensor("x", (N,)), nox.Tensor("index", (1,), "int64")
        graph.add_output(graph.get_state("sum"), "before")
        graph.set_state("sum", graph.get_state("sum") + x)
        graph.add_output(graph.get_state("sum")[index], "picked")
    return graph


def test_state_starts_at_zero_lasts_and_survives_a_failed_call(target):
    module, x, first = nox.compile(running_total(), **target), torch.ones(2), torch.tensor([0])
    assert lists(module(x, first)) == [[0, 0], [1]]
    with pytest.raises(nox.InputError, match="out of range"):
        module(x, torch.tensor([5]))
    with pytest.raises(nox.ShapeError, match="reset_state"):
        module(torch.ones(3), first)
    assert lists(module(x, first)) == [[1, 1], [2]]


def test_state_is_assigned_and_reset_and_a_clone_has_its_own(target):
    module, first = nox.compile(running_total(), **target), torch.tensor([0])
    module.state["sum"] = torch.tensor([5.0])
    assert lists(module.clone()(torch.ones(1), first)) == [[0], [1]]
    assert lists(module(torch.ones(1), first)) == [[5], [6]]
    module.reset_state()
    module(torch.ones(3), first)
    assert module.state["sum"].tolist() == [1, 1, 1]


def test_state_grows_up_to_its_bound(target):
    with nox.Graph(domain={M: (0, 4)}, state_tensors={"cache": nox.Tensor("cache", (M,))}) as graph:
        graph.set_state("cache", nox.cat([graph.get_state("cache"), nox.Tensor("x", (2,))]))
        graph.add_output(graph.get_state("cache").sum())
    module = nox.compile(graph, **target)
    assert [lists(module(torch.full((2,), n))) for n in (1.0, 2.0)] == [[2], [6]]
    with pytest.raises(nox.DomainError, match="'cache' reaches 6"):
        module(torch.ones(2))
    assert module.state["cache"].tolist() == [1, 1, 2, 2]


def test_state_is_written_at_any_depth_in_program_order(target):
    with nox.Graph(state_tensors={"s": nox.Tensor("s", (), "int64")}) as graph:

        def append(digit):
            graph.set_state("s", graph.get_state("s") * 10 + digit)
            return ()

        append(9)
        repeat(4, [], lambda loop: cond(loop.iteration != 2, lambda: append(loop.iteration), tuple))
        graph.add_output(graph.get_state("s"))
    module = nox.compile(graph, **target)
    assert [lists(module()) for _ in range(2)] == [[9013], [90139013]]


def test_misused_state_is_refused():
    with nox.Graph(state_tensors={"s": nox.Tensor("s", (3,))}) as graph:
        with pytest.raises(nox.ModelError, match="no state named 't'"):
            graph.get_state("t")
        with pytest.raises(nox.ShapeError, match=r"cannot be set to float32\[4\]"):
            graph.set_state("s", torch.ones(4))
        with pytest.raises(nox.ModelError, match="set it before or after"), nox.If(nox.Tensor("c", (), "bool")) as b:
            with b.then():
                pass
            graph.set_state("s", torch.ones(3))


def test_state_grows_inside_a_loop_from_a_preset_length(target):
    with nox.Graph(domain={M: (0, 6)}, state_tensors={"log": nox.Tensor("log", (M,), "int64")}) as graph:
        loop = nox.Loop(nox.Tensor("n", (), "int64"))
        loop.grow("log", 0, 6)
        with loop.body():
            graph.set_state("log", nox.cat([graph.get_state("log"), loop.iteration.reshape(1)]))
    module = nox.compile(graph, **target)
    module.reset_state(M=1)
    for n in (2, 0, 3):
        module(n)
    assert module.state["log"].tolist() == [0, 0, 1, 0, 1, 2]


def test_a_number_that_the_state_would_wrap_is_refused():
    graph = nox.Graph(state_tensors={"count": nox.Tensor("count", (), "uint8")})
    with pytest.raises(nox.ShapeError, match="300 does not fit uint8"):
        graph.set_state("count", 300)


def test_an_assignment_of_several_states_that_is_refused_changes_none():
    graph = nox.Graph(state_tensors={key: nox.Tensor(key, (2,)) for key in "ab"})
    module = nox.compile(graph, backend="reference")
    with pytest.raises(nox.ShapeError, match="'b'"):
        module.state = {"a": torch.ones(2), "b": torch.ones(3)}
    assert not module.state["a"].any()


def counter(initial, dtype="float32", shape=(2,)):
    with nox.Graph() as graph:
        graph.add_state("count", nox.Tensor("count", shape, dtype), initial)
        nox.set_state("count", nox.get_state("count") + nox.Tensor("x", shape, dtype))
        graph.add_output(nox.get_state("count"), "y")
    return graph


def test_state_starts_at_its_initial_value_and_takes_zeros_like_any_other(target):
    initial, one = torch.tensor([5.0, 7.0]), torch.ones(2)
    module = nox.compile(counter(initial), **target)
    initial.zero_()
    module.state["count"].zero_()
    assert module.state["count"].tolist() == [5, 7]
    assert [lists(module(one)) for _ in range(2)] == [[[6, 8]], [[7, 9]]]
    assert lists(module.clone()(one)) == lists(pickle.loads(pickle.dumps(module))(one)) == [[6, 8]]
    module.state["count"] = torch.zeros(2)
    assert lists(module(one)) == [[1, 1]]
    module.reset_state()
    assert lists(module(one)) == [[6, 8]]


@pytest.mark.parametrize(
    ("initial", "dtype", "shape"), [(3, "int64", ()), ([[1, 2]], "bfloat16", (1, 2)), ([], "float32", (0,))]
)
def test_an_artifact_keeps_the_initial_state_and_not_the_present_one(initial, dtype, shape, tmp_path):
    module, one = nox.compile(counter(initial, dtype, shape)), torch.ones(shape, dtype=getattr(torch, dtype))
    first = module(one)["y"]
    module.save(tmp_path / "saved")
    loaded = nox.load(tmp_path / "saved")
    assert loaded.state["count"].tolist() == initial
    assert torch.equal(loaded(one)["y"], first)


def test_the_initial_state_reaches_a_shared_arena_the_manual_api_and_a_quantised_graph():
    graph, one, manager = counter([5, 7]), torch.ones(2), nox.MemoryManager()
    module = nox.compile(graph, arena=(arena := torch.empty(4096, dtype=torch.uint8)))
    arena.fill_(255)
    assert lists(module(one)) == lists(nox.compile(nox.quantize(graph, "int8"))(one)) == [[6, 8]]
    manager.initialize(*graph.plan_memory())
    graph.resolve_symbols({"x": (2,), "count": (2,)})
    assert manager.get_tensor(graph.state_tensors["count"]).tolist() == [5, 7]


@pytest.mark.parametrize(
    ("initial", "dtype", "shape"), [([1], "float32", (2,)), ([0.5], "int32", (1,)), ([1], "float32", (N,))]
)
def test_an_initial_value_that_the_state_cannot_hold_is_refused(initial, dtype, shape):
    with pytest.raises(nox.ShapeError, match="'count' is"):
        counter(initial, dtype, shape)


def test_the_state_functions_act_on_the_open_graph_at_any_depth():
    with nox.Graph(state_tensors={"total": nox.Tensor("total", ())}) as graph:
        with nox.Loop(3) as loop, loop.body():
            nox.set_state("total", nox.get_state("total") + 2)
        graph.add_output(nox.get_state("total"), "y")
    assert nox.compile(graph)()["y"] == 6
    with pytest.raises(nox.ModelError, match="no graph is open"):
        nox.get_state("total")
