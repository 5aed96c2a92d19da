import pytest
import torch

import nox
from tests.support import M, N, assert_results, check, trace


def integers(*shape, low=-128, high=127, dtype=torch.int8):
    return torch.randint(low, high + 1, shape).to(dtype)


@pytest.mark.parametrize(
    ("grid", "options", "spread"),
    [
        ((), {}, lambda p: p),
        ((7,), {"axis": -1}, lambda p: p),
        ((5,), {"axis": 0}, lambda p: p[:, None]),
        ((5, 1), {}, lambda p: p),
        ((5, 3), {"block_size": 3}, lambda p: p.repeat_interleave(3, 1)[:, :7]),
        ((3, 1), {"axis": 0, "block_size": 2}, lambda p: p.repeat_interleave(2, 0)[:5]),
    ],
)
def test_scales_apply_to_the_tensor_a_channel_or_a_block(target, grid, options, spread):
    scale, zero = torch.rand(grid) / 50 + 0.001, integers(*grid, low=-9, high=9)

    def there_and_back(x):
        whole = nox.quantize_linear(x, scale, zero, **options)
        return whole, nox.dequantize_linear(whole, scale, zero, **options)

    def expected(x):
        whole = ((x / spread(scale)).round() + spread(zero)).clamp(-128, 127)
        return whole.to(torch.int8), (whole - spread(zero)) * spread(scale)

    check(there_and_back, expected, (5, 7), rtol=0, atol=0, **target)


def test_halves_round_to_even_and_quantised_values_saturate_at_their_bits(target):
    graph = trace(lambda x: [nox.quantize_linear(x, 2.0, dtype=kind, bits=4) for kind in ("int8", "uint8")], (6,))
    found = nox.compile(graph, **target)(torch.tensor([1, 3, -5, 99, -99, torch.inf]))
    assert [each.tolist() for each in found.values()] == [[0, 2, -2, 7, -8, 7], [0, 2, 0, 15, 0, 15]]


@pytest.mark.parametrize("dim", [None, -1])
def test_dynamic_quantised_values_span_the_range_and_zero(target, dim):
    def rounded(x):
        return nox.dequantize_linear(*nox.dynamic_quantize_linear(x, dim))

    module = nox.compile(trace(rounded, (N, M), domain={N: (1, 4), M: (1, 50)}), **target)
    x = torch.randn(3, 50) * torch.tensor([[0], [1], [100]])
    low, high = x.aminmax(dim=dim, keepdim=True)
    step = (high.clamp(min=0) - low.clamp(max=0)) / 255
    assert ((module(x)["y0"].cpu() - x).abs() <= 0.501 * step).all()


@pytest.mark.parametrize(("low", "high", "bits"), [(-8, 7, 4), (100, 115, 4), (-8, 8, 8)])
def test_a_table_stays_as_small_as_its_quantised_values_allow(target, low, high, bits):
    table, scale, zero = integers(300, 129, low=low, high=high), torch.rand(300), integers(300, low=low, high=high)
    graph = trace(
        lambda ids: nox.dequantize_linear(table, scale, zero, axis=0)[ids], ((N,), "int64"), domain={N: (1, 400)}
    )
    module, ids = nox.compile(graph, **target), torch.tensor([299, 0, 17])
    assert_results(module(ids), ((table.float() - zero[:, None]) * scale[:, None])[ids])
    if target["backend"] != "reference":
        assert sum(module.plan.weight_bytes.values()) <= 300 * 130 * bits // 8 + 2048
        assert sum(module.plan.arena_bytes.values()) <= 256


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda q, x: nox.dequantize_linear(x, 1.0), "the quantised values are float32"),
        (lambda q, x: nox.dequantize_linear(q, torch.ones(5)), "does not fit its tensor"),
        (lambda q, x: nox.dequantize_linear(q, torch.ones(4, 2), block_size=2), "does not fit its tensor"),
        (lambda q, x: nox.dequantize_linear(q, 1.0, torch.zeros(6)), "the zero point is float32"),
        (lambda q, x: nox.dequantize_linear(q, 1.0, 300), "does not fit int8"),
        (lambda q, x: nox.dequantize_linear(q, 0.5, dtype="int32"), "int32 with an integer scale"),
        (lambda q, x: nox.dequantize_linear(q, 0.5, block_size=0), "must be a positive int"),
        (lambda q, x: nox.quantize_linear(x, 1.0, dtype="int64"), "8 or 16 bits"),
    ],
)
def test_parts_that_do_not_fit_are_refused(build, message):
    with pytest.raises(nox.ShapeError, match=message):
        trace(build, ((4, 6), "int8"), (4, 6))


def test_a_vector_of_few_values_is_not_packed():
    """Such as a norm's gains. Unpacking them would slow down every element that they multiply."""
    gains = torch.randint(120, 128, (64, 1), dtype=torch.int8)
    module = nox.compile(trace(lambda x: x * nox.dequantize_linear(gains, 0.01), (64, 8)))
    assert not any("nibbles" in kernel.name for kernel in module.kernels)
    torch.testing.assert_close(*module(torch.ones(64, 8)).values(), (gains * 0.01).expand(64, 8))


@pytest.mark.parametrize("width", [40, 144])
def test_rows_of_quantised_values_are_right_where_they_end_between_vectors(width):
    x, zero = integers(3, width), integers(3, 1)
    graph = trace(lambda x: nox.pad(nox.dequantize_linear(x, 0.5, zero), (0, 0, 1, 0)), ((3, width), "int8"))
    assert_results(nox.compile(graph)(x), torch.nn.functional.pad((x.float() - zero) / 2, (0, 0, 1, 0)))


def test_a_scale_of_symbolic_length_may_be_one_number_in_a_call(target):
    w = integers(6, 5)

    def net(x, scale, zero):
        whole = nox.quantize_linear(x, scale, zero, axis=0)
        return nox.dequantize_linear(whole, scale, zero, axis=0) @ nox.dequantize_linear(w, 1.0)

    module = nox.compile(trace(net, (N, 6), (M,), ((M,), "int8"), domain={N: (1, 4), M: (1, 4)}), **target)
    for length in (1, 4):
        x, scale, zero = (
            integers(4, 6, low=-9, high=9) * 4.0,
            2.0 ** torch.arange(length) / 2,
            integers(length, low=0, high=9),
        )
        torch.testing.assert_close(module(x, scale, zero)["y0"].cpu(), x @ w.float())
    with pytest.raises(nox.ShapeError, match="does not fit its tensor"):
        module(x, scale[:2], zero[:2])
