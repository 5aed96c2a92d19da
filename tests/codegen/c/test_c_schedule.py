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
