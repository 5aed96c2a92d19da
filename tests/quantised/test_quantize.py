import functools
import math

import pytest
import torch
import torch.nn.functional as F

import nox
from nox.graph.freeze import freeze
from nox.ops.conv import Conv
from nox.ops.linear import Matmul
from nox.ops.quantised import quantised
from nox.ops.reduction import Reduce
from tests.quantised.stored import dequantised
from tests.support import N, trace

# The relative error from the float model on the dequantised weights. Only rounded activations add to it.
LIMITS = {"int8": 1e-6, "int4": 1e-6, "dynamic-int8": 0.015, "static-int8": 0.03}


def error(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


def run(graph, *inputs, backend="reference"):
    return list(nox.compile(graph, backend=backend)(*inputs).values())


def matmuls_by(module, microkernel):
    return {"first", "second"} & {op for kernel in module.kernels if microkernel in kernel.source for op in kernel.ops}


def nodes(graph, kind):
    return [node for node in freeze(graph).body.walk() if isinstance(node.op, kind)]


def largest_float_constant(graph):
    values = (value for node in freeze(graph).body.walk() for value in node.inputs)
    return max(value.type.numel for value in values if value.constant is not None and value.dtype.is_float)


def mlp_weights():
    return torch.randn(64, 96) / 8, torch.randn(40, 96) / 10, torch.randn(40)


def mlp(weights=None):
    w1, w2, bias = weights or mlp_weights()

    def model(x):
        return nox.linear(nox.matmul(x, w1, name="first").relu(name="hidden"), w2, bias, name="second")

    return trace(model, (N, 64), domain={N: (0, 32)})


def residual_net():
    def conv(x, channels, name, size=3):
        y = nox.conv2d(x, torch.randn(channels, x.shape[1], size, size) / 10, padding=size // 2, name=name)
        return nox.batch_norm(y, *(torch.rand(channels) + 0.5 for _ in range(3)), torch.rand(channels))

    def model(x):
        x = nox.max_pool2d(conv(x, 16, "stem").relu(), 3, 2, 1)
        x = (conv(conv(x, 16, "a").relu(), 16, "b") + x).relu()
        x = conv(nox.pad(nox.cat([conv(x, 16, "c", 1), conv(x, 8, "d")], 1), (0, 1, 0, 1)), 32, "e")
        return nox.linear(x.mean((2, 3)), torch.randn(10, 32), name="head")

    return trace(model, (N, 3, 12, 12), domain={N: (1, 4)})


@pytest.mark.parametrize("scheme", LIMITS)
def test_each_scheme_is_close_small_and_reports_its_true_error(scheme, tmp_path):
    w1, w2, bias = mlp_weights()
    graph, x = mlp(weights=(w1, w2, bias)), torch.randn(32, 64)
    before = run(graph, x)[0]
    small = nox.quantize(graph, scheme, (each for each in (x[:7], x[7:])))
    module = nox.compile(small)
    assert matmuls_by(module, "nox_multiply_integers" if "-" in scheme else "nox_quantised_panel") == {
        "first",
        "second",
    }
    module.save(tmp_path / "m")
    found, report = nox.load(tmp_path / "m")(x)["y0"], small.quantization
    assert error(found, F.linear((x @ dequantised(small, w1)).relu(), dequantised(small, w2), bias)) < LIMITS[scheme]
    assert report.output_errors["y0"] == pytest.approx(error(found, before), rel=0.05)
    assert [each.node for each in report.weights] == ["first", "second"]
    assert report.bytes_after < report.bytes_before * (0.18 if scheme == "int4" else 0.28)
    assert largest_float_constant(small) < 256
    assert scheme in str(report)
    assert torch.equal(run(graph, x)[0], before)
    assert graph.quantization is None


@pytest.mark.parametrize(("k_size", "group_size"), [(64, None), (50, 16), (21, 128), (37, 5)])
def test_int4_has_ragged_groups_and_beats_plain_rounding(k_size, group_size):
    w = torch.randn(k_size, 24) * torch.logspace(-6, 6, 24)
    w[:, 3] = 0
    small = nox.quantize(trace(lambda x: x @ w, (k_size, k_size)), "int4", group_size=group_size)
    decoded = run(small, torch.eye(k_size), backend="c")[0]
    assert small.quantization.weights[0].error == pytest.approx(error(decoded, w), rel=1e-3)
    plain = []
    for group in w.split(group_size or 32):
        low, high = group.amin(0).clamp(max=0), group.amax(0).clamp(min=0)
        scale = ((high - low) / 15).clamp(min=1e-30)
        zero = (-low / scale).round()
        plain.append((((group / scale).round() + zero).clamp(0, 15) - zero) * scale)
    assert ((decoded - w).norm(dim=0) <= (torch.cat(plain) - w).norm(dim=0) * 1.001).all()
    assert error(decoded, w) < error(torch.cat(plain), w)


def test_neighbouring_quantised_values_of_integer_schemes_cannot_saturate_16_bits():
    small = nox.quantize(residual_net(), "static-int8", [torch.randn(2, 3, 12, 12)])
    for node in nodes(small, Conv | Matmul):
        values = node.inputs[1].operands[0].constant.movedim(int(isinstance(node.op, Conv)), -1).int()
        pairs = F.pad(values, (0, values.shape[-1] % 2)).unflatten(-1, (-1, 2))
        assert 126 <= max(pairs.clamp(min=0).sum(-1).max(), -pairs.clamp(max=0).sum(-1).min()) <= 128


def test_static_int8_quantises_each_tensor_once_for_all_its_users(target):
    graph, x = residual_net(), torch.randn(2, 3, 12, 12)
    small = nox.quantize(graph, "static", [torch.randn(n, 3, 12, 12) for n in (4, 1, 4)])
    assert [each.node for each in small.quantization.activations] == ["stem", "a", "b", "c", "e", "head"]
    assert all(quantised(small.builder.child(), value) for node in nodes(small, Conv | Matmul) for value in node.inputs)
    (pool,) = (node for node in nodes(small, Reduce) if node.op.op == "max")
    assert pool.output.dtype is nox.DataType.UINT8
    assert error(nox.compile(small, **target)(x)["y0"].cpu(), run(graph, x)[0]) < 0.03


def test_a_tensor_that_is_also_an_output_keeps_its_floats():
    w = torch.randn(32, 32)
    graph = trace(lambda x: (y := x.tanh().reshape(4, 32), y @ w, y + 1), (128,))
    x = torch.randn(128)
    found, expected = run(nox.quantize(graph, "static-int8", x), x), run(graph, x)
    assert [torch.equal(a, b) for a, b in zip(found, expected)] == [True, False, True]


@pytest.mark.parametrize("reader", [nox.log, lambda p: (p + 1e-9).rsqrt(), lambda p: p.flip(1) ** -0.3])
def test_a_tensor_that_meets_a_pole_keeps_its_floats(reader):
    def model(x):
        power = (x * 3).exp()
        return power @ torch.randn(32, 32), reader(power)

    graph, x = trace(model, (N, 32), domain={N: (1, 8)}), torch.randn(8, 32)
    torch.testing.assert_close(run(nox.quantize(graph, "static-int8", [x]), x)[1], run(graph, x)[1])


@pytest.mark.parametrize(
    "reader", [nox.acos, lambda y: (1 - y * y).sqrt(), lambda y: (y * 1000).cast("int64"), lambda y: y.flip(0) == 1]
)
def test_a_tensor_whose_user_needs_exact_values_keeps_its_floats(reader):
    graph = trace(lambda x: ((y := x.clamp(-1, 1)) @ torch.randn(32, 32), reader(y)), (8, 32))
    x = torch.randn(8, 32)
    torch.testing.assert_close(run(nox.quantize(graph, "static-int8", [x]), x)[1], run(graph, x)[1])


@pytest.mark.parametrize(("fill", "with_indices"), [(-1e9, False), (-torch.inf, False), (-1e9, True)])
def test_what_a_max_pool_drops_has_no_say_in_the_range(fill, with_indices):
    def model(x):
        pooled = nox.max_pool2d(x.masked_fill(torch.eye(8) > 0, fill), 3, 2, 1, return_indices=with_indices)
        y, *indices = pooled if with_indices else [pooled]
        return nox.conv2d(y, torch.randn(8, 8, 3, 3)), *indices

    graph, x = trace(model, (2, 8, 8, 8)), torch.randn(2, 8, 8, 8)
    assert max(nox.quantize(graph, "static-int8", [x]).quantization.output_errors.values()) < LIMITS["static-int8"]


def test_calibration_that_reaches_no_matmul_is_refused():
    graph = trace(lambda x, gain: x @ torch.randn(32, 32) * gain, (N, 32), (1,), domain={N: (0, 8)})
    with pytest.raises(nox.InputError, match="every other matmul an empty input"):
        nox.quantize(graph, "static-int8", [(torch.ones(0, 32), torch.ones(1))])


def test_a_rare_outlier_does_not_decide_a_range():
    x = torch.randn(20000, 64)
    x[0, 0] = 30
    small = nox.quantize(trace(lambda x: x @ torch.randn(64, 8), (20000, 64)), "static-int8", [x])
    (scale,) = nodes(small, Matmul)[0].inputs[0].operands[1].constant.flatten()
    assert scale * 255 < 25


def test_the_rounding_errors_of_a_filters_taps_cancel():
    w = torch.randn(8, 4, 5, 5)
    (conv,) = nodes(nox.quantize(trace(lambda x: nox.conv2d(x, w), (1, 4, 5, 5)), "int8"), Conv)
    values, scale, _ = (each.constant for each in conv.inputs[1].operands)
    assert (w / scale - values).sum((2, 3)).abs().max() < 0.501


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.transpose(1, 2) @ torch.randn(64, 24) + torch.randn(24),
        lambda x: nox.conv1d(x, torch.randn(24, 32, 1), torch.randn(24), groups=2).transpose(1, 2),
        lambda x: nox.conv1d(x, torch.randn(24, 64, 3)).transpose(1, 2),
    ],
)
def test_static_int8_takes_back_the_shift_that_rounded_weights_cause(model):
    graph, x = trace(model, (40, 64, 50)), torch.randn(40, 64, 50) + torch.randn(64, 1) * 2
    shifts = [
        (run(nox.quantize(graph, scheme, [x]), x)[0] - run(graph, x)[0]).mean((0, 1)).norm()
        for scheme in ("static-int8", "int8")
    ]
    assert shifts[0] < shifts[1] / 5


def test_int4_keeps_8_bits_for_a_table_that_is_also_the_head():
    table = torch.randn(160, 64)
    graph = trace(lambda i: nox.embedding(i, table) @ torch.randn(64, 64) @ table.T.contiguous(), ((3,), "int64"))
    forms = [each.form for each in nox.quantize(graph, "int4").quantization.weights]
    assert forms == ["int4 in groups of 32", "int8", "int8"]


def test_sibling_matmuls_share_the_rows_quantised_values():
    graph = trace(lambda x: [x @ torch.randn(32, 32) for _ in range(3)], (2, 5, 32))
    assert len({node.inputs[0] for node in nodes(nox.quantize(graph, "dynamic"), Matmul)}) == 1


@pytest.mark.parametrize("scheme", ["int8", "int4", "dynamic-int8"])
def test_a_tied_table_leaves_no_float_copy(scheme):
    def model(ops, table, ids):
        return ops.linear(ops.embedding(ids, table) + table[: ids.shape[0]], table)

    table, ids = torch.randn(160, 64), torch.tensor([3, 159, 0])
    graph = trace(lambda ids: model(nox, nox.constant(table), ids), ((N,), "int64"), domain={N: (1, 8)})
    small = nox.quantize(graph, scheme)
    assert len(small.quantization.weights) == 1
    assert largest_float_constant(small) <= 320
    assert error(run(small, ids, backend="c")[0], model(F, dequantised(small, table), ids)) < LIMITS[scheme]


@pytest.mark.parametrize("scheme", LIMITS)
@pytest.mark.parametrize(
    ("model", "shape", "dtype"),
    [
        (lambda ops, x, w: ops.matmul(w, x), (24, 16), torch.float32),
        (lambda ops, x, w: x @ w, (2, 16, 24), torch.float32),
        (lambda ops, x, w: ops.conv1d(x, w, groups=2), (16, 8, 3), torch.float32),
        (lambda ops, x, w: x.half() @ w, (16, 24), torch.float16),
    ],
    ids=["left", "stack", "groups", "half"],
)
def test_weights_are_found_wherever_they_stand(scheme, model, shape, dtype):
    w, x = torch.randn(shape).to(dtype), torch.randn(2, 16, 16)
    small = nox.quantize(trace(lambda x: model(nox, x, w), x.shape), scheme, [x])
    assert len(small.quantization.weights) == 1
    assert error(run(small, x)[0], model(torch, x, dequantised(small, w))) < LIMITS[scheme] + torch.finfo(dtype).eps


@pytest.mark.parametrize("scheme", LIMITS)
def test_the_rearranged_weight_of_a_transposed_conv_is_found(scheme):
    level = 15 * 127 / 2048  # the only one but 0, and with exact scales, so rounding loses nothing
    w, x = torch.randint(2, (16, 8, 4)) * level, torch.randn(2, 16, 16)
    small = nox.quantize(trace(lambda x: nox.conv_transpose1d(x, w, stride=2), x.shape), scheme, [x])
    assert len(small.quantization.weights) == 1
    assert error(run(small, x)[0], F.conv_transpose1d(x, w, stride=2)) < LIMITS[scheme]


def test_what_is_left_alone_is_reported_and_unchanged():
    broken = torch.randn(32, 32)
    broken[3, 4] = torch.inf

    def model(x):
        done = nox.dequantize_linear(torch.randint(-9, 9, (32, 32), dtype=torch.int8), 0.1)
        weights = {"tiny": torch.randn(32, 2), "broken": broken, "done": done, "mask": torch.ones(32, 32).tril()}
        weights |= {"square": x.T, "mine": torch.randn(32, 32)}
        return [nox.matmul(x, w, name=name) for name, w in weights.items()]

    graph, x = trace(model, (4, 32)), torch.randn(4, 32)
    small = nox.quantize(graph, "dynamic-int8", skip=["mine"])
    reasons = {"tiny": "small", "broken": "finite", "done": "already", "mask": "mask", "square": "no", "mine": "skip"}
    assert all(word in small.quantization.left_in_float[name] for name, word in reasons.items())
    assert all(map(torch.equal, run(small, x), run(graph, x)))


def controlled(layers, rare):
    with nox.Graph("controlled") as graph:
        x, flag = nox.Tensor("x", (4, 32)), nox.Tensor("flag", (), "bool")
        graph.add_state("total", nox.Tensor("total", (4, 32)))
        stack, loop = nox.constant(layers), nox.Loop(3, "layers")
        loop.init_inputs = [x + graph.get_state("total")]
        with loop.body() as body:
            body.add_output(nox.matmul(body.inputs[0], stack[loop.iteration], name="layer").tanh())
        with nox.If(flag, "choice") as choice:
            with choice.then() as branch:
                branch.add_output(nox.matmul(loop.output, rare, name="rare"))
            with choice.else_() as branch:
                branch.add_output(loop.output * 2)
        graph.set_state("total", loop.output)
        graph.add_output(choice.output, "y")
    return graph


@pytest.mark.parametrize("scheme", ["int4", "static-int8"])
def test_control_flow_and_state_carry_over(scheme, tmp_path):
    layers, rare = torch.randn(3, 32, 32) / 6, torch.randn(32, 32)
    graph, x = controlled(layers, rare), torch.randn(4, 32)
    small = nox.quantize(graph, scheme, [{"x": x, "flag": False}, (x, False)])
    assert ("never reached" in small.quantization.left_in_float.get("rare", "")) == (scheme == "static-int8")
    assert small.quantization.weights[0].node == "layer"
    module, total = nox.compile(small), 0
    layers, rare = dequantised(small, layers), dequantised(small, rare) if scheme == "int4" else rare
    for flag in (False, True):
        total = functools.reduce(lambda y, layer: (y @ layer).tanh(), layers, x + total)
        assert error(module(x, flag)["y"], total @ rare if flag else total * 2) < 2 * LIMITS[scheme]
    assert "layer: matmul" in nox.visualize_graph(small, tmp_path / "picture").read_text()
    assert not nox.quantize(graph, "int8", skip=["layers", "choice"]).quantization.weights


@pytest.mark.parametrize("scheme", LIMITS)
def test_a_graph_on_a_gpu_is_quantised_without_one(scheme):
    x, w = torch.randn(4, 32), torch.randn(32, 32)
    with nox.Graph() as graph:
        graph.add_output(nox.Tensor("x", (4, 32), device="cuda") @ w, "y")
    small = nox.quantize(graph, scheme, [x])
    assert {value.device for node in freeze(small).body.nodes for value in node.outputs} == {"cuda"}
    expected = error(x @ dequantised(small, w), x @ w)
    assert small.quantization.output_errors["y"] == pytest.approx(expected, abs=LIMITS[scheme])


class Doubled(nox.Op):
    def execute_(self, inputs, outputs):
        outputs[0].copy_(inputs[0] * 2)


def test_names_formats_and_custom_ops_carry_over_and_the_graph_can_grow():
    with nox.Graph("net", domain={N: (1, 3)}) as graph:
        graph.add_input(nox.Tensor("unused", (2,)))
        y = nox.conv2d(nox.Tensor("x", (N, 8, 5, 5), format="NHWC"), torch.randn(8, 8, 3, 3), name="conv")
        graph.add_output(graph.add_op(Doubled([y.relu(name="act")], "twice")).outputs[0], "y", format="NHWC")
    inputs = torch.zeros(2), torch.randn(2, 8, 5, 5)
    small = nox.quantize(graph, "static-int8", [inputs])
    assert (small.name, small.input_ids, small.ops.keys()) == ("net", ["unused", "x"], ["conv", "act", "twice"])
    with small:
        small.add_output(small.tensors["act_out"] + small.inputs["x"].sum() * 0, "z")
    found = nox.execute_graph(small, dict(zip(graph.inputs, inputs)))
    assert found["y"].is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(found["y"], found["z"] * 2)
    assert error(found["y"], run(graph, *inputs)[0]) < 0.03
    assert graph.outputs.keys() == ["y"]


@pytest.mark.parametrize(
    ("spelling", "name"),
    [("INT8_weights", "int8"), ("weight-only-int4", "int4"), ("int8_dynamic", "dynamic-int8"), ("w4a16", "int4")],
)
def test_schemes_have_their_obvious_spellings(spelling, name):
    assert nox.quantize(mlp(), spelling).quantization.scheme == name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scheme": "int3"}, "'int3'.*dynamic-int8"),
        ({"scheme": "int8", "group_size": 32}, "no group size"),
        ({"scheme": "int4", "group_size": 0}, "group size is 0"),
        ({"scheme": "int4", "skip": ["frist"]}, "frist"),
        ({}, "needs calibration data"),
        ({"calibration": []}, "calibration data is empty"),
        ({"calibration": iter(()), "scheme": "int8"}, "calibration data is empty"),
        ({"calibration": 3}, "calibration is a int"),
        ({"calibration": [torch.zeros(0, 64)]}, "sample 0: it is empty"),
        ({"calibration": [torch.ones(1, 64), torch.full((1, 64), torch.nan)]}, "sample 1: .*'x0' holds NaN"),
        ({"calibration": [torch.full((1, 64), torch.inf)]}, "sample 0: .*'first' is not all finite"),
        ({"calibration": [{"x": torch.ones(1, 64)}]}, "sample 0: .*'x' is unknown"),
        ({"calibration": [torch.ones(1, 63)]}, "sample 0: .*63"),
        ({"calibration": [torch.ones(33, 64)]}, "sample 0: .*33"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(nox.NoxError, match=message):
        nox.quantize(mlp(), **{"scheme": "static-int8", **arguments})


@pytest.mark.parametrize("value", [0.0, 1.0, -3.0])
def test_calibration_on_one_value_names_the_tensor_with_no_range(value):
    with pytest.raises(nox.InputError, match=f"'x0', which 'first' reads, is {value:g} in all .* no range"):
        nox.quantize(mlp(), "static-int8", [torch.full((4, 64), value)] * 2)


@pytest.mark.parametrize(
    ("inner", "x", "message"),
    [
        (
            lambda x: (x - 100).relu(name="dead"),
            torch.linspace(-1, 1, 32),
            r"'dead.*'head' reads, is 0 .*skip=\['head'\]",
        ),
        (lambda x: x * 1e-40, torch.linspace(-1, 1, 32), "'head' reads, lies between"),
        (lambda x: x + torch.randn(32), torch.zeros(32), "the input 'x0' is 0 in all"),
        (lambda x: nox.embedding(x, torch.randn(4, 32)), torch.zeros(32, dtype=torch.int64), "the input 'x0' is 0"),
    ],
)
def test_an_inner_tensor_with_no_meaningful_range_is_refused(inner, x, message):
    graph = trace(lambda x: nox.matmul(inner(x), torch.randn(32, 32), name="head"), ((1, 32), x.dtype))
    with pytest.raises(nox.InputError, match=message):
        nox.quantize(graph, "static-int8", [x[None]])
    assert nox.quantize(graph, "static-int8", [x[None]], skip=["head"]).quantization.left_in_float


def test_a_tensor_that_no_input_changes_may_have_one_value():
    w, x = torch.randn(32, 32), torch.randn(4, 32)
    graph = trace(lambda x: x @ w + x.zeros_like() @ w + x.ones_like() @ w, (N, 32), domain={N: (1, 4)})
    assert nox.quantize(graph, "static-int8", [x]).quantization.output_errors["y0"] < LIMITS["static-int8"]


def test_an_error_that_the_samples_cannot_show_is_not_reported_as_zero():
    report = nox.quantize(trace(lambda x: x @ torch.randn(32, 32), (2, 32)), "int4", [torch.zeros(2, 32)]).quantization
    assert math.isnan(report.output_errors["y0"])
    assert "unknown  y0" in str(report)


@pytest.mark.parametrize("scheme", ["int8", "int4", "dynamic-int8"])
def test_without_fixed_ranges_a_nan_spoils_its_own_row_and_no_other(scheme):
    x = torch.randn(3, 64)
    x[1, 5] = torch.nan
    assert run(nox.quantize(mlp(), scheme), x, backend="c")[0].isnan().sum(1).tolist() == [0, 40, 0]
