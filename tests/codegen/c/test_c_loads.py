"""The loads that gcc 12 miscompiles unless their constants are hidden from it."""

import pytest
import torch
import torch.nn.functional as F

import nox
from nox.runtime.cpu.native import cpu_features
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


@pytest.mark.parametrize("arch", ["native", "x86-64-v3"])
def test_rows_that_are_read_backwards_read_nothing_behind_their_operand(arch):
    if arch != "native" and not {"avx2", "fma"} <= cpu_features():
        pytest.skip("this CPU lacks AVX2")
    specs = [((N, 2), "uint8"), ((N, 2), "float32"), ((N, 2), "int16"), ((N, 4), "float16")]

    def model(a, b, c, d):
        return a.flip(0)[::2] + 1, b.flip(0)[::2] + 1, c.flip(0)[::2].flip(1).float().cumsum(0), d.flip(0)[:, 1:].T + 1

    module = nox.compile(trace(model, *specs, domain={N: (1, 300)}), backend="c", arch=arch)
    for rows in (9, 17, 300):
        inputs = [torch.randint(9, (rows, width)).to(getattr(torch, dtype)) for (_, width), dtype in specs]
        assert_results(module(*(between_guard_pages(x, at_end=True) for x in inputs)), model(*inputs))


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_a_comparison_as_an_index_is_0_or_1(dtype):
    def model(lib):
        def indices(x, y):
            late = lib.arange(x.shape[0]) >= 50
            return (x > y).long(), (~(x <= y)).to(torch.int32), lib.where(x > y, 1, 0), (x > y).long() * 2, late.long()

        return lambda x, y, table: [table[index] for index in indices(x, y)]

    for i in range(5):  # each in a kernel of its own
        graph = trace(lambda *inputs, i=i: model(nox)(*inputs)[i], (N,), (N,), ((3,), dtype), domain={N: (1, 300)})
        inputs = torch.randn(200), torch.randn(200), torch.tensor([5, 6, 7]).to(getattr(torch, dtype))
        assert_results(nox.compile(graph, backend="c")(*inputs), [model(torch)(*inputs)[i]])
