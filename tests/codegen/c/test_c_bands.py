"""Layers that run band by band give the results of whole layers, in less memory."""

import pytest
import torch
import torch.nn.functional as F

import nox
from tests.processors import tiny_processor
from tests.support import K, M, N, assert_results, trace


def banded(graph, **options):
    with tiny_processor(16 << 10, has_spare_adders=False):
        module = nox.compile(graph, backend="c", **options)
    assert any(kernel.name.startswith("banded") for kernel in module.kernels)
    return module


@pytest.mark.parametrize("threads", [1, 3])
def test_a_feed_forward_block_never_holds_all_its_hidden_values(threads):
    up, down = torch.randn(24, 256) / 5, torch.randn(256, 24) / 16
    graph = trace(lambda x: nox.gelu(x @ up) @ down + x, (M, N, 24), domain={M: (1, 3), N: (0, 400)})
    module, whole = banded(graph, threads=threads), nox.compile(graph, backend="c", debug=True)
    assert module.plan.arena_bytes["cpu"] <= 64 << 10 < whole.plan.arena_bytes["cpu"] / 10
    for shape in [(1, 0), (1, 1), (2, 31), (1, 63), (3, 400)]:
        x = torch.randn(*shape, 24)
        assert_results(module(x), F.gelu(x @ up) @ down + x)


@pytest.mark.parametrize(("stride", "padding", "dilation"), [(1, 1, 1), (2, 1, 1), (3, 0, 1), (1, 4, 2)])
def test_an_inverted_bottleneck_computes_the_rows_that_each_band_reads(stride, padding, dilation):
    expand, window, project = torch.randn(32, 16, 1, 1) / 4, torch.randn(32, 1, 3, 3) / 3, torch.randn(16, 32, 1, 1) / 6

    def block(f, x):
        wide = f.relu(f.conv2d(x, expand))
        mixed = f.conv2d(wide, window, stride=stride, padding=padding, dilation=dilation, groups=32)
        return f.conv2d(f.relu(mixed), project)

    module = banded(trace(lambda x: block(nox, x), (K, 16, N, M), domain={K: (1, 3), N: (3, 90), M: (3, 12)}))
    for batch, height, width in [(1, 3, 3), (3, 90, 12), (2, 41, 7), (3, 4, 12)]:
        x = torch.randn(batch, 16, height, width)
        assert_results(module(x), block(F, x))


def test_a_result_that_overwrites_its_residual_does_not_reach_a_later_band():
    weights = [
        [torch.randn(32, 16, 1, 1) / 4, torch.randn(32, 1, 3, 3) / 3, torch.randn(16, 32, 1, 1) / 6] for _ in "abc"
    ]

    def blocks(f, x):
        for expand, window, project in weights:
            x = x + f.conv2d(f.conv2d(f.relu(f.conv2d(x, expand)), window, padding=1, groups=32), project)
        return x

    x = torch.randn(2, 16, 80, 10)
    assert_results(banded(trace(lambda x: blocks(nox, x), x.shape))(x), blocks(F, x), atol=1e-4)
