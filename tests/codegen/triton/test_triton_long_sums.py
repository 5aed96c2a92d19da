"""Sums of very many terms keep their digits, however the GPU orders the additions within a step."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import nox
from bench import cubins
from nox.codegen.triton import library
from nox.runtime import libraries as calls
from nox.runtime import triton_math
from tests.codegen.triton.cases import CASES, F16, LONG, attend
from tests.codegen.triton.quantised_cases import weights_of
from tests.support import K, M, N, check, trace

TERMS = 12000


def one_by_one(x, y, start=0):
    """A matmul that rounds after each term, as a GPU's float32 cores do."""
    terms = x[..., None] * y[..., None, :, :]
    terms[..., :1, :] += start
    return np.add.accumulate(terms, -2)[..., -1, :]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """The interpreter's dot and the CPU's libraries sum in a better order, which would hide a long chain."""

    def dot(a, b, sums=None, **options):
        data = one_by_one(a.handle.data, b.handle.data, 0 if sums is None else sums.handle.data[:, None])
        return triton_math._interpreted(data, a, a.dtype, data.shape)

    def matmul(x, y, out):
        out.copy_(torch.tensor(one_by_one(x.numpy(), y.numpy())))

    def conv_of_one_window(x, weight, out, **options):
        matmul(x.flatten(1), weight.flatten(1).t(), out[..., 0, 0])

    monkeypatch.setattr(triton_math, "dot", dot)
    monkeypatch.setattr(calls, "matmul", matmul)
    monkeypatch.setattr(calls, "conv", conv_of_one_window)


def error(function, exact, specs, inputs, domain=None):
    (found,) = nox.compile(trace(function, *specs, domain=domain), backend="triton")(*inputs).values()
    return float((found / exact(*(x.double() if x.is_floating_point() else x for x in inputs)) - 1).abs().max())


def tenths(*shape):
    """Equal terms round the same way each time, so a few thousand of them lose what a million random ones do."""
    return torch.full(shape, 0.1)


@pytest.mark.parametrize("depth", [10**6, K])
def test_a_deep_and_narrow_matmul(depth, as_on_a_gpu):
    def gram(x):
        return x @ x.t()

    domain = {K: (1, 10**8)} if depth is K else None
    assert error(gram, gram, [(2, depth)], [torch.rand(2, 10**6)], domain) < 1e-5


def test_a_matmul_in_chunks_takes_stacks_and_any_k():
    points = [{K: k} for k in (0, 5, library.CHUNK, 2 * library.CHUNK + 1)]
    specs = (2, 3, K), (2, K, 5)
    check(nox.matmul, torch.matmul, *specs, domain={K: (0, LONG)}, points=points, atol=2e-4, backend="triton")


def test_a_deep_and_wide_matmul(as_on_a_gpu):
    domain, inputs = {N: (1, 1100), M: (1, 1100), K: (1, LONG)}, [tenths(2, TERMS), torch.ones(TERMS, 3)]
    assert error(nox.matmul, torch.matmul, [(N, K), (K, M)], inputs, domain) < 1e-5


@pytest.mark.parametrize("rows", [1, 9])
def test_a_matmul_of_constant_weights(rows, as_on_a_gpu):
    terms = 3 * TERMS
    inputs, domain = [tenths(rows, terms)], {N: (1, 9)}
    assert error(lambda x: x @ torch.ones(terms, 3), lambda x: x.sum(1, True), [(N, terms)], inputs, domain) < 1e-5


def test_a_matmul_of_quantised_weights(as_on_a_gpu):
    def product(x):
        return x @ nox.dequantize_linear(torch.ones(TERMS, 16, dtype=torch.int8), 1.0)

    assert error(product, lambda x: x.sum(1, True), [(9, TERMS)], [tenths(9, TERMS)]) < 1e-5


@pytest.mark.parametrize("rise", [0, 3])
def test_attention_over_many_keys(rise, as_on_a_gpu):
    q, k, v = torch.ones(1, 2, 1), torch.linspace(0, rise, TERMS).view(1, -1, 1), tenths(1, TERMS, 2)
    v[0, : TERMS // 2, 1] = 0.7
    specs = [(1, 2, 1), (1, M, 1), (1, M, 2)]
    assert error(attend, F.scaled_dot_product_attention, specs, [q, k, v], {M: (1, LONG)}) < 1e-5


def test_the_sum_of_a_long_segment():
    rows, total = 3 * TERMS, partial(nox.segment_reduce, reduce="sum")
    inputs = [tenths(rows, 64), torch.tensor([0, rows])]
    assert error(total, lambda x, _: x.sum(0), [(rows, 64), ((2,), "int64")], inputs) < 1e-5


@pytest.mark.parametrize("shape", [(2, 1, 500, 500), (2, 250_000, 1, 1)])
def test_a_conv_with_long_filters(shape, as_on_a_gpu):
    assert error(nox.conv2d, F.conv2d, [shape] * 2, [torch.rand(shape)] * 2) < 1e-5


@pytest.mark.parametrize("taps", [5, K])
def test_a_halved_conv_keeps_its_groups_strides_and_padding(taps, monkeypatch):
    monkeypatch.setattr(library, "LONGEST_SUM", 8)
    options = {"stride": (2, 3), "padding": (1, 4), "dilation": (1, 2), "groups": 2}
    convs, specs = (partial(each.conv2d, **options) for each in (nox, F)), [(2, 6, 4, N), (4, 3, 2, taps)]
    domain = {N: (1, 20), K: (1, 5)} if taps is K else {N: (1, 20)}
    check(*convs, *specs, domain=domain, points=[{N: 1, K: 5}, {N: 18, K: 3}], backend="triton")


@pytest.mark.slow
def test_long_loops_build_without_spills():
    graphs = [case.graph() for case in CASES.values() if case.shows == "nm.bank"]
    for spec in [((8, N, 128), F16), (8, N, 64), (8, N, 128)]:
        graphs.append(trace(attend, *[spec] * 3, domain={N: (1, LONG)}))
    for depth, dtype in [(8192, "float32"), (2**17, F16)]:
        weights = weights_of((256, depth), (256, depth // 64), 4, block_size=64)
        graph = trace(lambda x, w=weights: nox.linear(x, w().cast(x.dtype)), ((N, depth), dtype), domain={N: (1, 8192)})
        graphs.append(graph)
    checked = cubins.check([cubins.program_of(graph) for graph in graphs])
    assert len({(each.launch, each.gpu) for each in checked if "nm.bank" in each.printed.source}) == 2 * len(graphs)
    assert [(each.printed.source, each.gpu.name, each.problems) for each in checked if each.problems] == []
