import math

import pytest
import torch
import torch.nn.functional as F

import nox
from tests.support import K, M, N, assert_results, trace


@pytest.mark.parametrize(
    ("channels", "taps", "steps", "options"),
    [
        (96, (7, 7), {"padding": 3}, {}),
        (40, (5, 5), {"padding": 2, "stride": 2}, {"debug": True}),
        (17, (3, 9), {"padding": (0, 9), "dilation": (1, 2), "stride": (3, 1)}, {"threads": 3}),
        (64, (31,), {"padding": 15}, {}),
    ],
    ids=str,
)
def test_many_taps_match_torch_at_any_size(channels, taps, steps, options):
    w, name = torch.randn(channels, 1, *taps) / math.prod(taps) ** 0.5, f"conv{len(taps)}d"
    sides, domain = (N, M)[-len(taps) :], {K: (0, 2), N: (3, 40), M: (1, 40)}
    graph = trace(
        lambda x: nox.relu(getattr(nox, name)(x, w, groups=channels, **steps)),
        (K, channels, *sides),
        domain={dim: domain[dim] for dim in (K, *sides)},
    )
    module = nox.compile(graph, backend="c", **options)
    assert any("nox_depthwise_strip" in kernel.source for kernel in module.kernels)
    for batch, *size in [(0, 5, 5), (1, 3, 1), (2, 14, 14), (1, 40, 23)]:
        x = torch.randn(batch, channels, *size[-len(taps) :])
        x[:, 3, ..., -1] = math.nan
        assert_results(module(x), getattr(F, name)(x, w, groups=channels, **steps).relu())


@pytest.mark.parametrize(
    ("groups", "inputs", "outputs", "options"),
    [(32, 4, 4, {}), (9, 3, 2, {"debug": True}), (17, 8, 1, {"threads": 3}), (20, 2, 2, {"arch": "x86-64"})],
)
def test_narrow_groups_match_torch_and_keep_a_nan_to_themselves(groups, inputs, outputs, options):
    w, steps = torch.randn(groups * outputs, inputs, 3, 3) / 6, {"padding": 1, "stride": (2, 1), "groups": groups}
    graph = trace(lambda x: nox.conv2d(x, w, **steps), (2, groups * inputs, N, M), domain={N: (1, 40), M: (1, 40)})
    module = nox.compile(graph, backend="c", **options)
    assert any("nox_depthwise_strip" in kernel.source for kernel in module.kernels)
    for size in [(1, 1), (14, 14), (40, 23)]:
        x = torch.randn(2, groups * inputs, *size)
        x[:, inputs, 0, -1] = math.nan
        assert_results(module(x), F.conv2d(x, w, **steps))


@pytest.mark.parametrize(
    ("filters", "taps", "steps"),
    [(1, (7,), {"padding": 3}), (2, (3, 5), {"padding": (1, 6), "dilation": 2, "stride": (2, 1)}), (1, (2, 2, 3), {})],
    ids=str,
)
def test_a_conv_with_few_filters_multiplies_its_taps_side_by_side(filters, taps, steps):
    w, name = torch.randn(filters, 32, *taps) / 16, f"conv{len(taps)}d"
    sides = (*[6] * (len(taps) - 1), N)
    graph = trace(lambda x: getattr(nox, name)(x, w, **steps), (2, 32, *sides), domain={N: (3, 50)})
    module = nox.compile(graph, backend="c")
    assert any(f"columns = {filters * taps[-1]};" in kernel.source for kernel in module.kernels)
    for n in (3, 50):
        x = torch.randn(2, 32, *sides[:-1], n)
        x[0, 5, ..., 1] = math.nan
        assert_results(module(x), getattr(F, name)(x, w, **steps))


@pytest.mark.parametrize("stride", [1, 2])
def test_the_gradient_of_an_image_is_a_conv_with_few_filters(stride):
    def gradient(x, w):
        return nox.grad(nox.conv2d(x, w, stride=stride).square().sum(), [x])

    module = nox.compile(trace(gradient, (2, 2, 10, N), (16, 2, 3, 3), domain={N: (3, 20)}), backend="c")
    for n in (3, 10):
        x, w = torch.randn(2, 2, 10, n, requires_grad=True), torch.randn(16, 2, 3, 3) / 8
        assert_results(module(x.detach(), w), torch.autograd.grad(F.conv2d(x, w, stride=stride).square().sum(), x))
