"""The masked loads that gcc 12 miscompiles unless their constants are hidden from it."""

import pytest
import torch
import torch.nn.functional as F

import nox
from tests.guard_pages import between_guard_pages
from tests.support import N, assert_results, trace


@pytest.mark.parametrize("dtype", ["int32", "float32", "int64"])
def test_a_concat_or_a_pad_reads_nothing_beside_its_operand(dtype):
    def model(lib, pad):
        return lambda x: [lib.cat([x, x, x], 1), pad(x, (2, 3)), pad(x, (1, 0)) + 1, pad(x, (3, 2), value=1).sum(1)]

    module = nox.compile(trace(model(nox, nox.pad), ((N, 3), dtype), domain={N: (1, 8)}), backend="c")
    x = torch.arange(12).reshape(4, 3).to(getattr(torch, dtype))
    for at_end in (False, True):
        assert_results(module(between_guard_pages(x, at_end)), model(torch, F.pad)(x))


@pytest.mark.parametrize("dtype", ["float16", "float32", "int16"])
def test_short_rows_of_a_concat_come_from_their_own_part(dtype):
    specs = [((rows, width), dtype) for width in (2, 4) for rows in (12, 5, 17)]

    def model(lib):
        return lambda *x: [lib.cat(x[i : i + 2], 0) != x[i + 2] for i in (0, 3)]

    parts = [torch.randint(2, shape).to(getattr(torch, dtype)) for shape, _ in specs]
    assert_results(nox.compile(trace(model(nox), *specs), backend="c")(*parts), model(torch)(*parts))
