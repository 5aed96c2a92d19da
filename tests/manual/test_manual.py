import gc
import itertools
import weakref

import pytest
import torch

import nox
from tests.support import M, N, trace

close = torch.testing.assert_close


def two_layers():
    with nox.Graph("net", domain={N: (1, 8)}) as graph:
        x, w = nox.Tensor("x", (N, 4)), nox.Tensor("w", (4, 4))
        hidden = nox.matmul(x, w, name="hidden")
        y = graph.add_output(nox.relu(nox.matmul(hidden, w, name="second"), name="act"))
    return graph, x, w, y


def accumulator():
    total = nox.Tensor("total", (N,))
    with nox.Graph(domain={N: (1, 8)}, state_tensors={"sum": total}) as graph:
        x = nox.Tensor("x", (N,))
        graph.set_state("sum", graph.get_state("sum") + x)
        graph.add_output(graph.get_state("sum") * 2, "y")
    return graph, x, total


def adopted(graph, **options):
    manager = nox.MemoryManager()
    manager.initialize(*graph.plan_memory(**options))
    return manager


def test_one_plan_serves_several_batch_sizes_and_an_input_stays_set(target):
    graph, x, w, y = two_layers()
    nox.GlobalMemoryManager.initialize(*graph.plan_memory(**target))
    weight = torch.randn(4, 4)
    nox.GlobalMemoryManager.set_tensor(w, weight.numpy())
    for n in (3, 8, 1):
        data = torch.randn(n, 4)
        nox.GlobalMemoryManager.set_tensor(x, data)
        assert (graph.symbol_map, y.concrete_shape, y.size, y.max_size) == ({N: n}, (n, 4), n * 16, 128)
        nox.execute_graph(graph)
        close(nox.GlobalMemoryManager.get_tensor(y).cpu(), (data @ weight @ weight).relu())


def test_tensors_lie_at_their_offsets_behind_the_arena():
    graph, x, w, y = two_layers()
    buffers, offsets = graph.plan_memory()
    assert list(buffers) == ["cpu"] and buffers["cpu"].dtype is torch.uint8
    assert offsets == {t.id: t.offset for t in (x, w, y)}
    spans = [(0, nox.plan(graph).arena_bytes["cpu"]), *((t.offset, t.offset + t.max_size) for t in (x, w, y))]
    assert all(a[1] <= b[0] and b[0] % 256 == 0 for a, b in itertools.pairwise(spans))
    assert spans[-1][1] <= len(buffers["cpu"])
    assert graph.tensors["hidden_out"].offset + 128 <= spans[0][1]

    nox.MemoryManager().initialize(buffers, offsets)
    result = nox.execute_graph(graph, {"x": (data := torch.randn(5, 4)), "w": torch.eye(4)})["act_out"]
    for tensor, expected in ((x, data), (y, result)):
        close(buffers["cpu"][tensor.offset :][: tensor.size].view(torch.float32).view(5, 4), expected)


def test_symbols_resolve_before_planning_and_only_where_shapes_decide_them():
    graph = trace(lambda a, b: (a[::2].exp(name="half"), b, b.nonzero()), (N, 3), (M,), domain={N: (1, 9), M: (1, 9)})
    half = graph.tensors["half_out"]
    assert half.concrete_shape is None and half.size is None
    assert graph.resolve_symbols({graph.inputs[0].id: (5, 3)}) == graph.symbol_map == {N: 5}
    assert (graph.symbol_map["N"], half.concrete_shape, half.size) == (5, (3, 3), 36)
    assert graph.outputs[1].concrete_shape is None
    graph.resolve_symbols({graph.inputs[1]: torch.Size([2])})
    assert [t.concrete_shape for t in graph.outputs] == [(3, 3), (2,), None]


@pytest.mark.parametrize(
    ("shapes", "error", "message"),
    [
        ({"x": (9, 4)}, nox.DomainError, "N is 9.*1 to 8"),
        ({"x": (2, 5)}, nox.ShapeError, "axis 1 of the input 'x' is 5"),
        ({"x": 3}, nox.ShapeError, "tuple of ints"),
        ({"z": (2, 4)}, nox.InputError, "'z' is no input"),
    ],
)
def test_shapes_that_do_not_fit_resolve_nothing(shapes, error, message):
    graph, *_ = two_layers()
    with pytest.raises(error, match=message):
        graph.resolve_symbols(shapes)
    assert graph.symbol_map == {}


def test_values_are_copied_in_and_out_unless_they_are_shared():
    graph, x, w, y = two_layers()
    manager = adopted(graph)
    data, weight, result = torch.ones(2, 4), torch.eye(4), torch.zeros(2, 4)
    manager.set_tensor(x, data)
    manager.share_tensor(w, weight)
    first = nox.execute_graph(graph)["act_out"]
    for changed in (data, weight, manager.get_tensor(x)):
        changed *= 3
    manager.share_tensor(y, result)
    nox.execute_graph(graph)
    close([first, result, manager.get_tensor(y)], [torch.full((2, 4), n) for n in (1.0, 9.0, 9.0)])
    close(manager.get_tensor(graph.tensors["second_out"]), result)


def test_given_inputs_mix_with_set_ones_and_count_only_once_the_run_succeeds():
    graph, x, _, y = two_layers()
    manager = adopted(graph)
    manager.set_tensor("w", torch.eye(4))
    with pytest.raises(nox.InputError, match=r"\['x'\] are not set"):
        nox.execute_graph(graph)
    nox.execute_graph(graph, input_tensors={x: torch.ones(2, 4)})
    with pytest.raises(nox.ShapeError):
        nox.execute_graph(graph, {"x": torch.zeros(3, 4), "w": torch.zeros(5, 5)})
    close([manager.get_tensor(y), nox.execute_graph(graph)["act_out"]], [torch.ones(2, 4)] * 2)


def test_inputs_may_disagree_until_the_run():
    graph = trace(lambda a, b: a + b, (N,), (N,), domain={N: (1, 8)})
    manager = adopted(graph)
    nox.execute_graph(graph, {"x0": torch.ones(2), "x1": torch.ones(2)})
    manager.set_tensor("x0", torch.ones(5))
    with pytest.raises(nox.ShapeError, match="'x1' is 2"):
        nox.execute_graph(graph)
    manager.set_tensor("x1", torch.ones(5))
    close(nox.execute_graph(graph)["y0"], torch.full((5,), 2.0))


def test_state_can_be_read_set_and_reset(target):
    graph, x, total = accumulator()
    manager = adopted(graph, **target)
    manager.set_tensor(x, torch.ones(3))
    assert manager.get_tensor(total).tolist() == [0, 0, 0]
    for _ in range(2):
        nox.execute_graph(graph)
    assert manager.get_tensor("sum").tolist() == [2, 2, 2]
    manager.set_tensor(total, torch.full((2,), 10.0))
    assert nox.execute_graph(graph, {"x": torch.ones(2)})["y"].tolist() == [22, 22]
    manager.reset_state(graph)
    assert nox.execute_graph(graph, {"x": torch.ones(4)})["y"].tolist() == [2] * 4


def test_other_compile_options_run_over_the_same_inputs_and_state():
    graph, x, total = accumulator()
    manager = adopted(graph)
    manager.set_tensor(x, torch.ones(1))
    for count, options in enumerate([{}, {"backend": "reference"}, {}], 1):
        nox.execute_graph(graph, **options)
        assert (manager.get_tensor(total).item(), manager.get_tensor("y").item()) == (count, 2 * count)


def test_outputs_that_data_sizes_and_channels_last_tensors():
    with nox.Graph() as graph:
        image = nox.Tensor("image", (1, 2, 2, 3), format="NHWC")
        positive = graph.add_output(image[image > 0])
    buffers, offsets = graph.plan_memory()
    (manager := nox.MemoryManager()).initialize(buffers, offsets)
    for data in (torch.randn(1, 2, 2, 3), -torch.ones(1, 2, 2, 3)):
        manager.set_tensor(image, data)
        nox.execute_graph(graph)
        close([manager.get_tensor(image), manager.get_tensor(positive)], [data, data[data > 0]])
        assert positive.concrete_shape == data[data > 0].shape
        close(buffers["cpu"][image.offset :][:48].view(torch.float32), data.permute(0, 2, 3, 1).flatten())


def test_one_manager_serves_several_graphs_and_keeps_none_alive():
    manager, parts = nox.MemoryManager(), [accumulator(), accumulator()]
    for i, (graph, x, _) in enumerate(parts):
        manager.initialize(*graph.plan_memory())
        manager.set_tensor(x, torch.full((2,), i + 1.0))
    assert [nox.execute_graph(graph)["y"][0].item() for graph, *_ in parts] == [2, 4]
    assert [manager.get_tensor(total)[0].item() for *_, total in parts] == [1, 2]
    first = weakref.ref(parts.pop(0)[0])
    gc.collect()
    assert first() is None


def test_a_graph_loses_buffers_that_another_adopts():
    (first, x, _), (second, *_), manager = accumulator(), accumulator(), nox.MemoryManager()
    own = {"cpu": torch.empty(1 << 16, dtype=torch.uint8)}
    for graph in (first, second):
        manager.initialize(own, graph.plan_memory()[1])
    with pytest.raises(nox.ModelError, match="has no buffers"):
        manager.get_tensor(x)


def test_a_graph_edited_after_planning_is_planned_again_and_keeps_its_inputs():
    graph, x, w, y = two_layers()
    manager = adopted(graph)
    manager.set_tensor(x, torch.ones(1, 4))
    manager.set_tensor(w, torch.eye(4))
    with graph:
        more = graph.add_output(y + 1)
    for attempt in (lambda: nox.execute_graph(graph), lambda: manager.get_tensor(more)):
        with pytest.raises(nox.ModelError, match="changed since it was planned"):
            attempt()
    manager.initialize(*graph.plan_memory())
    nox.execute_graph(graph)
    assert manager.get_tensor(more).tolist() == [[2] * 4]


def test_misuse_is_refused_with_the_way_out():
    graph, x, w, y = two_layers()
    manager, (buffers, offsets) = nox.MemoryManager(), graph.plan_memory()
    with pytest.raises(nox.ModelError, match="call initialize"):
        manager.set_tensor(x, torch.ones(1, 4))
    with pytest.raises(nox.InputError, match="very object"):
        manager.initialize(buffers, dict(offsets))
    with pytest.raises(nox.DeviceError, match="bytes on cpu"):
        manager.initialize({"cpu": buffers["cpu"][:256]}, offsets)
    manager.initialize(buffers, offsets)
    for attempt, message in [
        (lambda: manager.get_tensor(y), "call execute_graph"),
        (lambda: manager.get_tensor(graph.tensors["hidden_out"]), "add_output it"),
        (lambda: manager.set_tensor(y, torch.ones(1, 4)), "is an output"),
        (lambda: manager.set_tensor(w, torch.ones(4, 4).double()), "must be float32"),
    ]:
        with pytest.raises(nox.InputError, match=message):
            attempt()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_graph_for_cuda_says_how_to_run_without_a_gpu():
    with nox.Graph() as graph:
        graph.add_output(nox.Tensor("x", (3,), device="cuda") * 2, "y")
    with pytest.raises(nox.DeviceError, match=r"plan_memory\(device='cpu'\)"):
        graph.plan_memory()
    adopted(graph, device="cpu")
    assert nox.execute_graph(graph, {"x": torch.ones(3)})["y"].tolist() == [2] * 3


def test_a_subgraph_gives_its_workspace_in_bytes():
    with nox.Graph(domain={N: (1, 64)}):
        x, loop = nox.Tensor("x", (N, N)), nox.Loop(N)
        loop.init_inputs = [x]
        with loop, loop.body() as body:
            with nox.If(loop.iteration > 2) as branch:
                with branch.then() as large:
                    large.add_output(x @ x @ body.inputs[0] + x[loop.iteration])
                with branch.else_() as empty:
                    empty.add_output(x)
            body.add_output(branch.output)
    matrix = 64 * 64 * 4
    assert empty.plan_memory() == 0
    assert 2 * matrix <= large.plan_memory() <= 3 * matrix
    assert body.plan_memory() >= large.plan_memory()


def test_a_state_that_outgrows_a_constraint_keeps_to_its_own_slot():
    domain = nox.Domain({N: (1, 4), M: (0, 64)}, [N * M <= 64])
    with nox.Graph(domain=domain, state_tensors={"seen": nox.Tensor("seen", (N, M))}) as graph:
        x = nox.Tensor("x", (N, 10))
        graph.set_state("seen", nox.cat([graph.get_state("seen"), x], 1))
        graph.add_output(-x)
    manager = nox.MemoryManager()
    manager.initialize(*graph.plan_memory(backend="reference"))
    for _ in range(2):
        manager.execute(graph, {"x": torch.ones(4, 10)})
    close(manager.get_tensor("seen"), torch.ones(4, 20))


def test_symbols_resolve_an_extent_whose_formula_is_long():
    def trimmed(x):
        for _ in range(6):
            x = x[-20:19][1:-1]
        return x

    graph = trace(trimmed, (N,), domain={N: (0, 30)})
    assert graph.builder.context.abbreviations
    for n in (25, 15, 3):
        graph.resolve_symbols({graph.inputs[0].id: (n,)})
        assert graph.outputs[0].concrete_shape == trimmed(torch.ones(n)).shape


def test_an_input_is_set_to_what_was_given_although_a_shared_output_overwrites_that():
    graph, manager, both = trace(lambda x: x + 1, (2,)), nox.MemoryManager(), torch.zeros(2)
    manager.initialize(*graph.plan_memory(backend="reference"))
    manager.share_tensor(graph.outputs[0], both)
    manager.execute(graph, {graph.inputs[0].id: both})
    assert (manager.get_tensor(graph.inputs[0]).tolist(), both.tolist()) == ([0, 0], [1, 1])
