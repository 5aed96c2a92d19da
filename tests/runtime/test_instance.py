import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import nox
from tests.support import M, N, assert_results, trace

W = torch.randn(16, 16, generator=torch.Generator().manual_seed(0)) / 4


def layers(x):
    return ((x @ W).tanh() @ W).softmax(-1)


def layers_graph():
    return trace(layers, (N, M, 16), domain={N: (1, 4), M: (1, 64)})


def counter_graph():
    count = nox.Tensor("count", (16,))
    with nox.Graph(state_tensors={"count": count}) as graph:
        graph.set_state("count", graph.get_state("count") + nox.Tensor("x", (16,)))
        graph.add_output(layers(graph.get_state("count")), "y")
    return graph


def test_no_later_call_changes_a_result_however_it_is_held():
    module, n = nox.compile(trace(lambda x: x + 1, (1 << 19,))), 1 << 19
    holds = [lambda y: y, lambda y: y[5:9], lambda y: y.numpy(), lambda y: y.untyped_storage(), lambda y: y.data]
    held = [hold(module(torch.full((n,), float(i)))["y0"]) for i, hold in enumerate(holds)]
    addresses = {module(torch.zeros(n))["y0"].data_ptr() for _ in range(8)}
    held[3] = torch.empty(0).set_(held[3])
    assert [float(y[0]) for y in held] == [1, 2, 3, 4, 5]
    assert len(addresses) == 1


def test_eight_threads_take_turns_on_one_module():
    module = nox.compile(layers_graph())
    inputs = [torch.randn(1 + i % 4, 1 + i % 64, 16) for i in range(200)]
    with ThreadPoolExecutor(8) as pool:
        for x, found in zip(inputs, pool.map(module, inputs)):
            assert_results(found, layers(x))


def test_gears_give_the_same_results_and_share_weights_and_arena(target):
    plain = nox.plan(layers_graph(), **target)
    module = nox.compile(layers_graph(), gears=[{N: 1, "M": 8}, {"N": 4, "M": 64}], **target)
    for shape in [(1, 8, 16), (2, 8, 16), (4, 64, 16)]:
        x = torch.randn(shape)
        assert_results(module(x), layers(x))
    assert (module.plan.weight_bytes, module.plan.arena_bytes) == (plain.weight_bytes, plain.arena_bytes)
    assert module.source.count("def gear") == (0 if target["backend"] == "reference" else 2)


@pytest.mark.parametrize(
    "gears", [[{N: 1}], [{N: 9, M: 1}], [{N: 1, M: 1, "other": 1}], {N: 1, M: 1}, [{N: 1.5, M: 1}]]
)
def test_a_gear_must_be_a_whole_point_of_the_domain(gears):
    with pytest.raises(nox.DomainError):
        nox.compile(layers_graph(), gears=gears)


def test_modules_share_an_arena_of_the_callers_and_keep_their_state():
    arena = torch.empty(nox.plan(layers_graph()).arena_bytes["cpu"], dtype=torch.uint8)
    stateless, counter = (nox.compile(graph, arena=arena) for graph in (layers_graph(), counter_graph()))
    x, step = torch.randn(4, 64, 16), torch.randn(16)
    for calls in (1, 2, 3):
        assert_results(counter(step), layers(step * calls))
        arena.fill_(255)
        assert_results(stateless(x), layers(x))
        assert not (arena == 255).all()
    with pytest.raises(nox.DeviceError, match="needs an arena of"):
        nox.compile(layers_graph(), arena=arena[:256])
    with pytest.raises(nox.InputError, match="uint8"):
        nox.compile(layers_graph(), arena=torch.empty(1 << 20))


def test_a_pickled_module_runs_and_starts_at_zero(target):
    module, step = nox.compile(counter_graph(), **target), torch.randn(16)
    module(step)
    assert_results(pickle.loads(pickle.dumps(module))(step), layers(step))


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_the_profile_counts_each_launch_and_leaves_the_state_alone(backend, tmp_path):
    module = nox.compile(counter_graph(), backend=backend)
    module(torch.ones(16))
    profile = module.profile([torch.ones(16)], repeats=2)
    assert sum(kernel.launches for kernel in profile.kernels) == module.stats.launches
    matmuls = [kernel for kernel in profile.kernels if "matmul" in kernel.name]
    assert len(matmuls) == 2 and all(k.operations >= 2 * 16 * 16 and k.bytes >= 1024 and k.seconds > 0 for k in matmuls)
    assert "GFLOP/s" in str(profile) and module.state["count"].tolist() == [1] * 16
    profile.export_chrome_trace(tmp_path / "trace.json")
    assert len(json.loads((tmp_path / "trace.json").read_text())["traceEvents"]) == module.stats.launches


def test_any_names_are_only_ever_text(target):
    awkward = ['"""\nimport os #', "*/ \\", "lambda", "frame", "名前", "{x}", "??/"]
    with nox.Graph(awkward[0], domain=dict.fromkeys(awkward, (1, 3))) as graph:
        tensors = [nox.Tensor(name, (name,)) for name in awkward]
        for name, tensor in zip(awkward, tensors):
            graph.add_output(nox.add(tensor, tensors[0], name=name))
    module = nox.compile(graph, **target)
    assert all(y.tolist() == [2, 2] for y in module(**dict.fromkeys(awkward, torch.ones(2))).values())
    with pytest.raises(nox.ShapeError, match="cannot broadcast"):
        module(**{**dict.fromkeys(awkward, torch.ones(2)), "{x}": torch.ones(3)})


def test_a_smaller_result_reuses_the_pages_of_a_dropped_one_and_keeps_its_values():
    module = nox.compile(trace(lambda x: x + 1, (N,), domain={N: (1, 1 << 20)}))
    address = module(torch.zeros(1 << 20))["y0"].data_ptr()
    kept = [module(torch.full((70_001,), float(i)))["y0"] for i in range(4)]
    assert kept[0].data_ptr() == address and kept[0].untyped_storage().nbytes() == kept[0].nbytes
    assert [y.unique().tolist() for y in kept] == [[1], [2], [3], [4]]


def test_inputs_and_outputs_may_lie_in_a_given_arena():
    with nox.Graph(state_tensors={"sum": nox.Tensor("sum", (64,))}) as graph:
        x = nox.Tensor("x", (64,))
        graph.set_state("sum", graph.get_state("sum") + x)
        graph.add_output(x.cumsum(0).flip(0) + x, "y")
    arena = torch.zeros(nox.plan(graph, backend="c").arena_bytes["cpu"], dtype=torch.uint8)
    module, x = nox.compile(graph, backend="c", arena=arena), torch.arange(64.0)
    places = arena.view(torch.float32).unfold(0, 64, 64)
    for place in places:
        assert torch.equal(module(place.copy_(x))["y"], x.cumsum(0).flip(0) + x)
        module.run([x], out=[place])
        assert torch.equal(place, x.cumsum(0).flip(0) + x)
    assert len(places) > 1 and torch.equal(module.state["sum"], 2 * len(places) * x)


def test_a_module_keeps_an_input_that_its_graph_later_makes_a_constant():
    graph = trace(lambda x, w: x * w, (2,), (2,))
    module = nox.compile(graph, backend="reference")
    graph.add_const(graph.inputs[1], torch.tensor([5.0, 5.0]))
    assert module(torch.ones(2), torch.ones(2))["y0"].tolist() == [1, 1]
