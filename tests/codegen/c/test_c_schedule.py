"""Which axis of a generic kernel is vectorised."""

import re

import torch

import nox
from tests.support import N, trace


def test_a_weighted_sum_of_rows_is_vectorised_along_the_rows():
    module = nox.compile(trace(lambda x, mask: (x * mask).sum(0), (N, 40), (N, 1), domain={N: (0, 50)}))
    (kernel,) = module.kernels
    assert set(re.findall(r"omp simd.*\n.*< (\w+);", kernel.source)) == {"40"}
    x, mask = torch.randn(37, 40), torch.rand(37, 1)
    torch.testing.assert_close(*module(x, mask).values(), (x * mask).sum(0))


def test_an_epilogue_that_scatters_pixels_runs_along_each_pixel():
    w, x = torch.randn(12, 20, 2, 2), torch.randn(2, 12, 5, 7)
    graph = trace(lambda x: nox.gelu(nox.conv_transpose2d(x, w, stride=2)).permute([0, 2, 3, 1]), x.shape)
    module = nox.compile(graph, backend="c")
    assert any("in_run" in kernel.source for kernel in module.kernels)
    torch.testing.assert_close(
        module(x)["y0"], torch.nn.functional.gelu(torch.conv_transpose2d(x, w, stride=2)).permute(0, 2, 3, 1)
    )
