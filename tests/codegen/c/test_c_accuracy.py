"""An output's error follows what it is made from: not its neighbours, and not the number of its terms."""

import math

import pytest
import torch
import torch.nn.functional as F

import nox
from tests.support import K, M, N, trace

LONG = 300_000


def assert_digits(found, exact):
    torch.testing.assert_close(found.double(), exact, rtol=1e-5, atol=0)


def positive(*shape):
    """Random rows, and a constant one, whose rounding errors do not cancel."""
    x = torch.rand(shape)
    x[-1] = 0.1
    return x


@pytest.mark.parametrize(("most", "outputs"), [(10, 2), (56, 4)])
@pytest.mark.parametrize("options", [{"threads": 1}, {"threads": 3}, {"debug": True}], ids=str)
def test_an_outlier_reaches_only_the_outputs_of_winograd_whose_window_holds_it(most, outputs, options):
    w = torch.randn(80, 64, 3, 3)
    graph = trace(lambda x: nox.conv2d(x, w, padding=1), (2, 64, N, M), domain={N: (1, most), M: (1, most)})
    module = nox.compile(graph, backend="c", **options)
    assert f"OUTPUTS = {outputs}" in module.kernels[-1].source + module.kernels[-2].source
    for outlier in (100, 1e3, 1e6, -1e30, math.nan, math.inf):
        for channels in (5, slice(None)):
            height, width = torch.randint(most // 2, most + 1, (2,)).tolist()
            x = torch.randn(2, 64, height, width)
            for _ in range(3):
                x[1, channels, torch.randint(height, ()), torch.randint(width, ())] = outlier
            x[0, channels, -1, 0] = outlier
            exact = F.conv2d(x.double(), w.double(), padding=1)
            holds_it = F.max_pool2d((~(x.abs() < 10)).any(1, keepdim=True).float(), 3, 1, 1).bool()
            found = module(x)["y0"].double()
            assert torch.equal(found.isnan(), exact.isnan()) and torch.equal(found.isinf(), exact.isinf())
            errors = (found - exact).nan_to_num(0).abs()
            assert errors.masked_fill(holds_it, 0).max() < 1e-3
            assert errors.max() <= 1e-5 * exact.nan_to_num(0, 0, 0).abs().max()


def test_zeros_beside_a_feature_stay_zeros_under_winograd():
    w, x = torch.randn(64, 64, 3, 3), torch.zeros(1, 64, 24, 24)
    x[..., 9:14, 6:11] = torch.randn(64, 5, 5)
    found = nox.compile(trace(lambda x: nox.conv2d(x, w, padding=1), x.shape), backend="c")(x)["y0"]
    assert torch.equal(found == 0, F.conv2d(x.double(), w.double(), padding=1) == 0)


def test_a_huge_tap_does_not_reach_the_outputs_for_which_it_meets_padding():
    w, x = torch.randn(64, 64, 3, 3), torch.randn(1, 64, 24, 24)
    w[7, 3, 0, 1] = 1e6
    found = nox.compile(trace(lambda x: nox.conv2d(x, w, padding=1), x.shape), backend="c")(x)["y0"]
    exact = F.conv2d(x.double(), w.double(), padding=1)
    torch.testing.assert_close(found[:, :, 0].double(), exact[:, :, 0], rtol=0, atol=1e-3)


def test_matmul_keeps_its_digits_at_any_k():
    module = nox.compile(trace(lambda x: (x @ x.T, x[-1:] @ x.T), (19, K), domain={K: (1, 10**6)}), backend="c")
    for k in (2000, 8192, 8193, 10**6):
        x = positive(19, k)
        every, last = module(x).values()
        assert_digits(every, x.double() @ x.double().T)
        assert_digits(last, x[-1:].double() @ x.double().T)


def test_quantised_weights_keep_their_digits_at_a_long_k():
    values, scale = torch.randint(1, 100, (LONG, 8), dtype=torch.int8), torch.tensor(0.01)
    graph = trace(lambda x: x @ nox.dequantize_linear(values, scale), (N, LONG), domain={N: (1, 8)})
    module, x = nox.compile(graph, backend="c"), positive(8, LONG)
    for rows in (x, x[-1:]):
        assert_digits(module(rows)["y0"], rows.double() @ (values * scale).double())


@pytest.mark.parametrize(("channels", "taps"), [(LONG // 3, 3), (300, 1000), (1, LONG)])
def test_conv_keeps_its_digits_at_a_long_k(channels, taps):
    x, w = positive(2, channels, taps + 2), positive(8, channels, taps)
    module = nox.compile(trace(lambda x: nox.conv1d(x, w), x.shape), backend="c")
    assert_digits(module(x)["y0"], F.conv1d(x.double(), w.double()))


def test_attention_keeps_its_digits_over_many_keys():
    specs = (2, N, 8), (2, K, 8), (2, K, 20)
    graph = trace(nox.scaled_dot_product_attention, *specs, domain={N: (1, 9), K: (1, LONG)})
    module, k, v = nox.compile(graph, backend="c"), positive(2, LONG, 8), positive(2, LONG, 20)
    for queries in (1, 9):
        q = positive(2, queries, 8)
        assert_digits(module(q, k, v)["y0"], F.scaled_dot_product_attention(q.double(), k.double(), v.double()))


@pytest.mark.parametrize("length", [4000, 30_000, LONG])
def test_a_sum_keeps_its_digits_along_either_axis(length):
    x = positive(16, length)
    module = nox.compile(trace(lambda x, y: (x.sum(1), y.mean(0)), x.shape, x.T.shape), backend="c")
    sums, means = module(x, x.T.contiguous()).values()
    assert_digits(sums, x.double().sum(1))
    assert_digits(means, x.double().mean(1))
