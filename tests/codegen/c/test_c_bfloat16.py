import pytest
import torch
import torch.nn.functional as F

import nox
from tests.processors import tiny_processor
from tests.support import N, assert_results, trace


@pytest.mark.parametrize("flags", ["", "-DNOX_NO_DOT_PRODUCTS"])
def test_pairs_of_bfloat16_are_summed_in_float32_with_and_without_the_instruction(flags, monkeypatch):
    monkeypatch.setenv("CC", f"gcc {flags}")
    w, filters = torch.randint(-3, 4, (9001, 70)).bfloat16(), torch.randint(-3, 4, (20, 5, 3, 2)).bfloat16()
    specs = ((N, 9001), "bfloat16"), ((N, 5, 8, 9), "bfloat16")
    graph = trace(lambda x, y: (x @ w, nox.conv2d(y, filters, stride=2, padding=1)), *specs, domain={N: (1, 13)})
    with tiny_processor(1 << 20):
        module = nox.compile(graph, backend="c")
    assert sum("nox_multiply_bfloat16" in kernel.source for kernel in module.kernels) == 2
    for rows in (1, 13):
        x, y = torch.randint(-3, 4, (rows, 9001)).bfloat16(), torch.randint(-3, 4, (rows, 5, 8, 9)).bfloat16()
        exact = x.double() @ w.double(), F.conv2d(y.double(), filters.double(), stride=2, padding=1)
        assert_results(module(x, y), [each.bfloat16() for each in exact], rtol=0, atol=0)
