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
