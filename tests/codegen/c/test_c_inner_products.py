"""Winograd's inner product is as accurate as the direct sum, or is not used."""

import math

import pytest
import torch
import torch.nn.functional as F

import nox
from nox.codegen.c import inner_products
from tests.processors import tiny_processor
from tests.support import N, trace


def compiled(function, *specs, most=70, has_spare_adders=True, **options):
    with tiny_processor(1 << 20, has_spare_adders):
        return nox.compile(trace(function, *specs, domain={N: (1, most)}), backend="c", **options)


def times(w, **options):
    return compiled(lambda x: x @ nox.constant(w).cast("float32"), (N, len(w)), **options)


def is_paired(module):
    return any("nox_multiply_paired" in kernel.source for kernel in module.kernels)


def assert_as_accurate_as_the_direct_sum(found, x, w):
    """Each element by itself, against the norm of its own terms."""
    exact, size = x.double() @ w.double(), (x.double() ** 2 @ w.double() ** 2).sqrt()
    assert torch.equal(found.isnan(), exact.isnan()) and torch.equal(found.isinf(), exact.isinf())
    assert ((found - exact).abs() <= 2e-5 * size)[exact.isfinite()].all()


@pytest.mark.parametrize(
    ("k_size", "columns", "dtype"),
    [(200, 128, "float32"), (97, 190, "float32"), (11, 96, "float32"), (1000, 70, "float32"), (293, 128, "bfloat16")],
)
def test_any_size_gives_the_direct_sum_to_rounding_whatever_the_threads(k_size, columns, dtype):
    w = torch.randn(k_size, columns).to(getattr(torch, dtype))
    module, direct, shared = times(w, threads=1), times(w, has_spare_adders=False), times(w, threads=3)
    assert is_paired(module) and not is_paired(direct)
    for rows in (1, 2, 6, 11, 13, 70):
        x = torch.randn(rows, k_size).relu()
        found = module(x)["y0"]
        assert_as_accurate_as_the_direct_sum(found, x, w)
        assert torch.equal(found, shared(x)["y0"])
    assert not torch.equal(found, direct(x)["y0"])


def test_rows_and_columns_of_any_size_keep_their_own_digits():
    w = torch.randn(200, 128) * 10 ** torch.linspace(-8, 6, 128)
    w[:, 5] = 0
    x, module = torch.randn(70, 200) * 10 ** torch.linspace(-20, 20, 70)[:, None], times(w)
    assert is_paired(module)
    assert_as_accurate_as_the_direct_sum(module(x)["y0"], x, w)


def test_an_outlier_that_meets_no_weight_spoils_nothing():
    w = torch.randn(200, 128)
    w[7, ::2] = w[150, 3] = 0
    module = times(w)
    assert is_paired(module)
    for outlier in (1e3, 1e7, -1e30, math.nan, math.inf):
        x = torch.randn(40, 200)
        x[::3, 7] = x[4, 150] = outlier
        x[8] = 0
        assert_as_accurate_as_the_direct_sum(module(x)["y0"], x, w)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_features_in_other_units_keep_their_digits(scale):
    units = torch.where(torch.arange(200) % 5 < 2, scale, 1.0)
    w, x = torch.randn(200, 128) / units[:, None], torch.randn(40, 200) * units
    assert_as_accurate_as_the_direct_sum(times(w)(x)["y0"], x, w)


def test_weights_with_gaps_or_that_are_not_finite_are_summed_directly():
    dense = torch.randn(192, 256)
    structured = [dense.triu(), torch.eye(192, 256), dense * (torch.rand(192, 256) < 0.5), dense * math.nan, dense * 0]
    assert inner_products.tables(dense, 64) and not any(inner_products.tables(w, 64) for w in structured)
    dense[:40, 3], dense[9, 70] = 0, math.inf
    module, x = times(dense), torch.randn(30, 192)
    x[:, :40] *= 1e6
    assert is_paired(module)
    assert_as_accurate_as_the_direct_sum(module(x)["y0"], x, dense)


def test_the_windows_of_a_conv_are_rows_too():
    w, x = torch.randn(64, 21, 3, 3), torch.randn(3, 21, 9, 12)
    x[1, 4, 3, 3] = 1e4
    module = compiled(lambda x: nox.conv2d(x, w, stride=2, padding=1), (N, 21, 9, 12), most=3)
    exact, size = (F.conv2d(x.double() ** n, w.double() ** n, stride=2, padding=1) for n in (1, 2))
    assert is_paired(module) and ((module(x)["y0"] - exact).abs() <= 2e-5 * size.sqrt()).all()


def test_a_deep_stack_loses_no_more_digits_than_with_direct_sums():
    weights, x = [torch.randn(256, 256) / 128**0.5 for _ in range(24)], torch.randn(64, 256)

    def stack(x, dtype=torch.float32):
        for w in weights:
            x = (x @ w.to(dtype)).relu()
        return x

    paired, direct = (compiled(stack, (N, 256), has_spare_adders=has)(x)["y0"] for has in (True, False))
    exact = stack(x.double(), torch.float64)
    assert (paired - exact).norm() < 2 * (direct - exact).norm()
