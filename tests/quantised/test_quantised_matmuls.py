import pytest
import torch
import torch.nn.functional as F

import nox
from tests.support import K, M, N, assert_results, trace

SIGNS = [torch.int8, torch.uint8]


def integers(shape, dtype, span=256):
    low = 0 if dtype is torch.uint8 else -span // 2
    return torch.randint(low, low + span, shape).to(dtype)


def exact(x, zero=None, axis=1):
    return nox.dequantize_linear(x, 1, zero, axis, dtype="int32")


def uses(module, target, function):
    """Whether a C module calls this microkernel. Triton's own tests look at its instructions."""
    return target["backend"] != "c" or any(function in kernel.source for kernel in module.kernels)


@pytest.mark.parametrize(("left", "right"), [(torch.uint8, torch.int8), (torch.int8, torch.uint8)])
def test_an_integer_matmul_of_run_time_quantised_values_is_exact_at_ragged_and_empty_sizes(target, left, right):
    specs = [((2, N, K), left), ((2, K, M), right), ((2, N, 1), left), ((M,), right)]
    domain = {N: (0, 40), K: (0, 70), M: (0, 80)}
    module = nox.compile(trace(lambda x, y, p, q: exact(x, p) @ exact(y, q, -1), *specs, domain=domain), **target)
    for n, k, m in [(1, 1, 1), (7, 65, 17), (40, 70, 80), (3, 0, 5), (0, 3, 5), (4, 3, 0)]:
        x, y, p, q = (
            integers((2, n, k), left),
            integers((2, k, m), right),
            integers((2, n, 1), left),
            integers((m,), right),
        )
        assert_results(module(x, y, p, q), (x.int() - p) @ (y.int() - q), rtol=0, atol=0)
    assert uses(module, target, "nox_multiply_integers")


@pytest.mark.parametrize(
    ("channels", "filters", "taps", "options"),
    [
        (3, 20, (3, 3), {"stride": 2, "padding": 1}),
        (16, 70, (3, 3), {"padding": 2, "dilation": 2}),
        (10, 12, (3,), {"padding": 1, "groups": 2}),
        (8, 16, (3, 3), {"padding": 1, "groups": 8}),
        (1, 8, (1, 1), {}),
    ],
)
@pytest.mark.parametrize("zeros", [False, True])
def test_an_integer_conv_is_exact_and_pads_with_the_zero_point(target, channels, filters, taps, options, zeros):
    w = integers((filters, channels // options.get("groups", 1), *taps), torch.int8)
    of_x, of_w = (77, integers((filters,), torch.int8)) if zeros else (0, torch.zeros(filters, dtype=torch.int8))
    name = f"conv{len(taps)}d"
    spec = ((2, channels, *[N] * len(taps)), "uint8")
    graph = trace(lambda x: getattr(nox, name)(exact(x, of_x), exact(w, of_w, 0), **options), spec, domain={N: (1, 9)})
    module, centred = nox.compile(graph, **target), w.double() - of_w.reshape(-1, *[1] * (w.ndim - 1))
    for n in (1, 9):
        x = integers((2, channels, *[n] * len(taps)), torch.uint8)
        assert_results(module(x), getattr(F, name)(x.double() - of_x, centred, **options).int(), rtol=0, atol=0)
    assert uses(module, target, "nox_multiply_integers") or options.get("groups") == channels


@pytest.mark.parametrize("dtype", SIGNS)
def test_a_residual_block_is_stored_as_quantised_values_with_one_launch_for_each_conv(target, dtype):
    weights = [(integers((32, 32, 1, 1), torch.int8), torch.rand(32) / 256) for _ in range(3)]
    zero = -128 * (dtype is torch.int8)

    def rounded(x):
        return nox.dequantize_linear(nox.quantize_linear(x, 1 / 16, zero, dtype=dtype), 1 / 16, zero)

    def block(x):
        def conv(i, y):
            return nox.conv2d(y, nox.dequantize_linear(*weights[i], axis=0), torch.linspace(-1, 1, 32))

        skip = rounded(conv(0, rounded(x)).relu())
        return rounded((conv(2, rounded(conv(1, skip).relu())) + skip).relu())

    graph = trace(block, (1, 32, N, 16), domain={N: (1, 64)})
    module, x = nox.compile(graph, **target), torch.rand(1, 32, 5, 16) * 4
    error = (module(x)["y0"].cpu() - nox.compile(graph, backend="reference")(x)["y0"]).abs()
    assert error.max() <= 2 / 16 and (error > 0).float().mean() < 0.01  # a tie may round the other way
    if target["backend"] == "c":
        assert module.stats.launches == 4
        assert module.plan.arena_bytes["cpu"] <= 2 * 32 * 64 * 16


@pytest.mark.parametrize(
    ("k_size", "columns", "span", "block", "zeros"),
    [(256, 128, 16, 32, True), (72, 130, 16, 32, False), (200, 64, 256, None, False), (301, 21, 16, 7, True),
     (40, 64, 256, 8, True), (9, 5, 16, None, True)],
)  # fmt: skip
def test_weights_are_multiplied_as_their_quantised_values(target, k_size, columns, span, block, zeros):
    w, grid = integers((columns, k_size), torch.int8, span), (columns, -(-k_size // (block or k_size)))
    scale, zero = torch.rand(grid) / span, integers(grid, torch.int8, span) * zeros
    weights = (w.double() - zero.repeat_interleave(block or k_size, 1)[:, :k_size]) * scale.repeat_interleave(
        block or k_size, 1
    )[:, :k_size]

    def layer(x):
        return nox.linear(x, nox.dequantize_linear(w, scale, zero, 1, block)).relu()

    module = nox.compile(trace(layer, (N, k_size), domain={N: (0, 40)}), **target)
    for n in (0, 1, 2, 3, 40):
        x = torch.randn(n, k_size)
        assert_results(module(x), (x.double() @ weights.T).relu().float(), atol=3e-5)
    for special in (torch.inf, torch.nan, 3e38):
        x = torch.zeros(1, k_size).index_fill(1, torch.tensor(5), special)
        assert_results(module(x), (x.double() @ weights.T).relu().float())
    assert uses(module, target, "nox_quantised_panel")


@pytest.mark.parametrize(("span", "bits"), [(16, 4), (256, 8)])
def test_weights_take_only_their_bits_and_a_scale_and_zero_point_for_each_block(span, bits):
    parts = integers((256, 128), torch.int8, span), torch.rand(8, 128), integers((8, 128), torch.int8, span)
    plan = nox.plan(trace(lambda x: x @ nox.dequantize_linear(*parts, 0, 32), (5, 256)))
    assert (plan.weight_bytes["cpu"], plan.arena_bytes["cpu"]) == (256 * 128 * bits // 8 + 8 * 128 * 5, 0)


def test_a_conv_takes_quantised_weights(target):
    w, scale = integers((24, 20, 3, 3), torch.int8), torch.rand(24) / 500
    graph = trace(lambda x: nox.conv2d(x, nox.dequantize_linear(w, scale, axis=0), padding=1, groups=2), (1, 40, 6, 5))
    module, x = nox.compile(graph, **target), torch.randn(1, 40, 6, 5)
    assert_results(module(x), F.conv2d(x, w * scale[:, None, None, None], padding=1, groups=2), atol=3e-5)
    assert uses(module, target, "nox_quantised_panel")


VIEWS = [
    lambda w: w.reshape(48, 20),
    lambda w: w.permute(2, 0, 1).reshape(20, 48).transpose(0, 1),
    lambda w: w.reshape(48, 20)[8:40, 3:17],
    lambda w: w.reshape(48, 20)[3:35],
    lambda w: w.reshape(48, 20)[::2],
    lambda w: w.reshape(24, 40),
    lambda w: w.reshape(3, 16, 20),
    lambda w: w.reshape(12, 4, 20).transpose(0, 1),
    lambda w: w.transpose(0, 1).reshape(48, 20),
    lambda w: w[2].expand(2, 8, 20),
]


@pytest.mark.parametrize(("grid", "block"), [((6, 1, 20), 1), ((6, 2, 20), 4), ((1, 3, 1), 3), ((1, 1, 20), 1)])
def test_scales_follow_their_quantised_values_through_any_view(grid, block):
    w, scale, zero = integers((6, 8, 20), torch.int8, 16), torch.rand(grid), integers(grid, torch.int8, 16)

    def matmuls(x):
        matrices = [view(nox.dequantize_linear(w, scale, zero, 1, block)) for view in VIEWS]
        return [rows[:, : y.shape[-2]] @ y for y in matrices for rows in (x, nox.constant(torch.eye(2, 48)))]

    graph, x = trace(matmuls, (5, 48)), torch.randn(5, 48)
    assert_results(nox.compile(graph)(x), list(nox.compile(graph, backend="reference")(x).values()), atol=1e-4)


def test_a_loop_keeps_no_decoded_copy_of_its_weights(target):
    w, scale = integers((64, 64), torch.int8, 16), torch.rand(2, 64) / 30
    with nox.Graph() as graph:
        loop = nox.Loop(3)
        loop.init_inputs = [nox.Tensor("x", (1, 64))]
        with loop.body() as body:
            body.add_output((body.inputs[0] @ nox.dequantize_linear(w, scale, None, 0, 32)).tanh())
        graph.add_output(loop.output)
    module, x = nox.compile(graph, **target), torch.randn(1, 64)
    weights = w * scale.repeat_interleave(32, 0)
    assert_results(module(x), (((x @ weights).tanh() @ weights).tanh() @ weights).tanh())
    assert sum(module.plan.arena_bytes.values()) < 64 * 64


def test_half_precision_keeps_the_weights_as_quantised_values():
    w, scale, x = integers((128, 64), torch.int8), torch.rand(64) / 1000, torch.randn(3, 128)
    module = nox.compile(trace(lambda x: x @ nox.dequantize_linear(w, scale), (3, 128)), dtype="float16")
    assert_results(module(x), x @ (w * scale), rtol=2e-3, atol=2e-3)
    assert module.plan.weight_bytes["cpu"] < 1.1 * w.numel()


def test_a_k_at_which_sums_could_wrap_round_is_multiplied_in_floats():
    x, w = torch.full((1, 40000), 255, dtype=torch.uint8), torch.full((40000, 4), 127, dtype=torch.int8)
    graph = trace(lambda x: nox.dequantize_linear(x, 1.0) @ nox.dequantize_linear(w, 1.0, -128), ((1, 40000), "uint8"))
    assert_results(nox.compile(graph)(x), torch.full((1, 4), 255.0 * 255 * 40000), rtol=1e-3)
