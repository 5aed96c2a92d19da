import math

import pytest
import torch

import nox
from nox.codegen.c.toolchain import ARCHITECTURES
from nox.runtime.cpu.native import cpu_features
from tests.support import M, N, assert_results, trace

RUNNABLE = [each.name for each in ARCHITECTURES if each.features <= cpu_features() and each.name != "x86-64-v2"]
DOMAIN = {N: (0, 200), M: (1, 300)}


def over_a_cache(q, k, v, bias):
    """Keys and values lie as [length, batch, heads, head_dim]."""
    return (q @ k.permute(1, 2, 3, 0) * 0.2 + bias).softmax(-1) @ v.permute(1, 2, 0, 3)


@pytest.mark.parametrize(
    ("head_dim", "value_dim", "arch"), [(1, 1, None), (64, 256, None), *((37, 119, arch) for arch in RUNNABLE[:3])]
)
def test_one_kernel_serves_few_queries_and_many(head_dim, value_dim, arch):
    specs = (2, 3, N, head_dim), (M, 2, 3, head_dim), (M, 2, 3, value_dim), (2, 1, N, M)
    module = nox.compile(trace(over_a_cache, *specs, domain=DOMAIN), backend="c", arch=arch, threads=2)
    for n, m in [(1, 1), (1, 17), (1, 96), (1, 300), (2, 97), (4, 200), (5, 33), (66, 100), (0, 4)]:
        shapes = (2, 3, n, head_dim), (m, 2, 3, head_dim), (m, 2, 3, value_dim), (2, 1, n, m)
        inputs = [torch.randn(shape) for shape in shapes]
        assert_results(module(*inputs), over_a_cache(*inputs))
    assert module.stats.launches == 1 and [buffer.name for buffer in module.plan.buffers] == ["scratch"]


def zeroing_nan(q, k, v, bias):
    weights = (q @ k.transpose(-1, -2) + bias).softmax(-1)
    return nox.where(weights != weights, 0, weights) @ v


ATTENTIONS = {
    "none": lambda q, k, v, bias: (q @ k.transpose(-1, -2) + bias).softmax(-1) @ v,
    "masked": nox.scaled_dot_product_attention,
    "nan": zeroing_nan,
}


@pytest.mark.parametrize("zeroed", ATTENTIONS)
def test_few_queries_and_many_treat_nan_and_infinity_as_the_reference_does(zeroed):
    graph = trace(ATTENTIONS[zeroed], (6, N, 20), (6, M, 20), (6, M, 20), (6, N, M), domain=DOMAIN)
    module, reference = nox.compile(graph, backend="c", debug=True), nox.compile(graph, backend="reference")
    for n in (1, 3, 9):
        q, k, v, bias = torch.randn(6, n, 20), torch.randn(6, 130, 20), torch.randn(6, 130, 20), torch.randn(6, n, 130)
        bias[0, 0], bias[1, 0, :100], bias[2, 0, 3:] = -math.inf, -math.inf, -math.inf
        bias[3, 0, 5], bias[4, 0, 129], v[5, 7, 19] = math.nan, math.inf, math.inf
        assert_results(module(q, k, v, bias), tuple(reference(q, k, v, bias).values()))


def test_skipping_the_keys_that_a_causal_mask_hides_changes_no_result():
    def model(q, k, v):
        return nox.scaled_dot_product_attention(q, k, v, is_causal=True)

    graph = trace(model, (3, N, 8), (3, M, 8), (3, M, 8), domain=DOMAIN)
    module, reference = nox.compile(graph, backend="c", debug=True), nox.compile(graph, backend="reference")
    assert "nox_are_moderate" in module.kernels[0].source
    for n, m in [(1, 1), (2, 150), (200, 200), (130, 40), (70, 300)]:
        q, k, v = torch.randn(3, n, 8), torch.randn(3, m, 8), torch.randn(3, m, 8)
        k[1, -1, 0], v[2, -1, 3] = math.nan, math.inf
        assert_results(module(q, k, v), tuple(reference(q, k, v).values()))


@pytest.mark.parametrize("queries", [1, 9])
def test_a_wholly_masked_row_is_zero_except_where_a_value_is_not_finite(target, queries):
    q, k, v, mask = torch.randn(queries, 16), torch.randn(3, 16), torch.randn(3, 16), torch.zeros(queries, 3).bool()
    v[1, 5] = torch.inf
    graph = trace(nox.scaled_dot_product_attention, *(x.shape for x in (q, k, v)), (mask.shape, "bool"))
    assert_results(nox.compile(graph, **target)(q, k, v, mask), torch.zeros(queries, 3) @ v)
