import numpy as np
import pytest
import sympy
import torch
import torch.nn.functional as F

import nox
from nox.graph.freeze import freeze
from tests.graph.flow import lists, repeat
from tests.support import M, N, trace


def test_a_conv_net_is_built_named_and_executed(target):
    values, image = torch.randn(4, 3, 3, 3), nox.Tensor("image", (N, 3, M, M), format="NHWC")
    with nox.Graph("net", domain={N: (1, 4), M: (4, 16)}) as graph:
        weight = graph.add_const(nox.Tensor("weight", (4, 3, 3, 3)), values)
        graph.add_output(nox.relu(nox.conv2d(image, weight, stride=2, padding=1, name="stem"), name="act"))
    stem = graph.ops[0]
    assert (stem.name, stem.type, stem.attributes) == ("stem", "conv2d", {"stride": 2, "padding": 1})
    assert [t.name for t in (*stem.inputs, *stem.outputs)] == ["image", "weight", "stem_out"]
    assert graph.input_ids == [image.id] and set(graph.tensors.keys()) == {"image", "weight", "stem_out", "act_out"}
    assert (image.symbolic_shape, image.max_size, weight.size) == ((N, 3, M, M), 4 * 3 * 16 * 16 * 4, 432)
    for batch in (torch.randn(2, 3, 7, 7), torch.randn(1, 3, 4, 4).to(memory_format=torch.channels_last)):
        result = nox.execute_graph(graph, input_tensors={"image": batch}, **target)
        torch.testing.assert_close(result["act_out"].cpu(), F.conv2d(batch, values, stride=2, padding=1).relu())
        assert result["stem_out"] is result["act_out"]
    assert len(graph.modules) == 1


def test_an_output_lies_channels_last_if_declared_so(target):
    with nox.Graph() as graph:
        graph.add_output(nox.Tensor("x", (2, 3, 4, 5)) * 2, "y", format="NHWC")
    y = nox.compile(graph, **target)(x := torch.randn(2, 3, 4, 5))["y"]
    assert torch.equal(y.cpu(), x * 2) and y.is_contiguous(memory_format=torch.channels_last)


def test_weights_may_be_symbolic_inputs_and_plain_operands_become_constants(target):
    def program(x, w):
        return np.float32([1, 2]) * (x @ w) + torch.ones(2) - 3

    module = nox.compile(trace(program, (N // 2,), (N // 2, 2), domain={N: (2, 8)}), **target)
    assert lists(module(torch.ones(3), torch.ones(3, 2))) == [[1, 4]]


def test_a_reopened_graph_is_compiled_again_and_add_input_orders_the_inputs():
    a, b = nox.Tensor("a", ()), nox.Tensor("b", ())
    with nox.Graph() as graph:
        graph.add_input(b)
        graph.add_output(nox.add(a, b))
    assert graph.input_ids == ["b", "a"] and lists(nox.execute_graph(graph, {"a": 1, "b": 2})) == [3]
    with graph:
        graph.add_output(nox.greater(a, b))
    assert lists(nox.execute_graph(graph, {"a": 1, "b": 2})) == [3, False]


def test_a_graph_across_devices_has_an_arena_on_each_and_can_be_moved_to_one():
    with nox.Graph() as graph:
        x, y = nox.Tensor("x", (3,)), nox.Tensor("y", (3,), device="cuda:1")
        with pytest.raises(nox.DeviceError, match="'x' on cpu and 'y' on cuda:1; move one with copy_to"):
            x + y
        graph.add_output(nox.copy_to(x * 2, "cuda:1") + y)
    assert all(nox.plan(graph).arena_bytes[device] > 0 for device in ("cpu", "cuda:1"))
    assert lists(nox.compile(graph, device="cpu")(torch.ones(3), torch.ones(3))) == [[3, 3, 3]]


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda x: x.exp(name="a").exp(name="a"), "already has an op named 'a'"),
        (lambda x: nox.Tensor("x0", (3,)), "already has a tensor named 'x0'"),
        (lambda x: x if x else -x, "branch with nox.If"),
        (lambda x: x + trace(nox.exp, (3,)).outputs[0], "build it in this one"),
        (lambda x: x.graph.add_const(x, torch.ones(4)), r"has shape \[4\]"),
        (lambda x: (), "has no outputs"),
    ],
)
def test_a_malformed_graph_is_refused(program, message):
    with pytest.raises(nox.NoxError, match=message):
        nox.plan(trace(program, (3,)))


def test_a_dim_given_by_name_is_both_that_name_and_its_symbol():
    with nox.Graph(domain={"rows": (1, 4)}) as graph:
        x = nox.Tensor("x", ("rows", 3))
        graph.add_output(x.reshape(x.numel()) / (x.shape[0] * 2), "y")
        rows = x.shape[0]
        counts = [x.sum() / rows, rows * x.sum(), nox.arange(rows).sum(), x[rows - 1, 0] * -rows]
        graph.add_output(nox.stack([each.float() for each in counts]), "counts")
        graph.add_output(nox.Tensor("like", x.shape).reshape(3, rows).sum(0) + rows**2 // 2, "sums")
    assert x.shape == (sympy.Symbol("rows"), 3) == x.shape == ("rows", 3) and "n_" + rows == "n_rows"
    assert (rows > 2, sympy.Min(rows, 2)) == (sympy.Symbol("rows") > 2, sympy.Min(sympy.Symbol("rows"), 2))
    found = nox.execute_graph(graph, dict.fromkeys(("x", "like"), torch.ones(2, 3)), backend="reference")
    assert [each.tolist() for each in found.values()] == [[0.25] * 6, [3, 12, 1, -2], [5, 5]]


def test_a_used_input_becomes_a_constant_and_earlier_functions_stay_as_they_were(target):
    with nox.Graph() as graph:
        x, w = nox.Tensor("x", (2,)), nox.Tensor("w", (2,))
        graph.add_output(repeat(2, [x], lambda _, y: y * w)[0], "y")
        before = freeze(graph)
        graph.add_const(w, [2, 3])
        graph.add_output(x + w, "z")
        graph.add_output(w)
    assert not any(param.is_literal for param in before.body.params)
    assert lists(nox.compile(graph, **target)(torch.ones(2))) == [[4, 9], [3, 4], [2, 3]]


def test_a_weight_that_became_a_constant_after_its_use_is_quantised_like_any_other():
    weight = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))

    def result(is_late):
        with nox.Graph() as graph:
            x, w = nox.Tensor("x", (1, 64)), nox.Tensor("w", (64, 64))
            y = x @ (w if is_late else graph.add_const(w, weight))
            if is_late:
                graph.add_const(w, weight)
            graph.add_output(y, "y")
        return nox.compile(nox.quantize(graph, "int8"), backend="reference")(torch.ones(1, 64))["y"]

    assert torch.equal(result(True), result(False))
    assert not torch.allclose(result(True), weight.sum(0), atol=1e-4)
