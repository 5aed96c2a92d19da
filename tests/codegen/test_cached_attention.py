"""Attention as language models use it: grouped heads, 16-bit caches, and masks that follow from positions."""

import math

import pytest
import sympy
import torch

import nox
from nox.codegen.c.toolchain import ARCHITECTURES
from nox.runtime.cpu.native import cpu_features
from tests.support import M, N, assert_results, trace

RUNNABLE = [each.name for each in ARCHITECTURES if each.features <= cpu_features() and each.name != "x86-64-v2"]
LOWEST = torch.finfo(torch.float32).min
WINDOW = 40


def repeated(x, times):
    return x[:, :, None].expand(*x.shape[:2], times, *x.shape[2:]).flatten(1, 2)


def visible(F, queries, keys, padding):
    """As `transformers` makes a sliding window's mask."""
    query, key = (F.arange(queries) + (keys - queries))[None, None, :, None], F.arange(keys)[None, None, None]
    sample = F.arange(padding.shape[0])[:, None, None, None]
    return (key <= query) & (key > query - WINDOW) & (padding != 0)[sample, key]


def by_bool_mask(F, q, k, v, padding):
    attend = F.scaled_dot_product_attention if F is nox else F.nn.functional.scaled_dot_product_attention
    return attend(q, k, v, visible(F, q.shape[2], k.shape[2], padding), enable_gqa=True)


def by_finite_mask(F, q, k, v, padding):
    k, v = (repeated(x, q.shape[1] // x.shape[1]) for x in (k, v))
    scores = (q @ k.transpose(-1, -2) / 50).tanh() * 50
    return (scores + F.where(visible(F, q.shape[2], k.shape[2], padding), 0.0, LOWEST)).softmax(-1) @ v


def by_added_infinity(F, q, k, v, padding):
    k, v = (repeated(x, q.shape[1] // x.shape[1]) for x in (k, v))
    distance = F.arange(q.shape[2])[:, None] - F.arange(k.shape[2])
    return (q @ k.transpose(-1, -2) * 0.25 + F.where(distance.abs() <= WINDOW, 0.0, -math.inf)).softmax(-1) @ v


MODELS = {each.__name__: each for each in (by_bool_mask, by_finite_mask, by_added_infinity)}


def decoder(model, dtype, context):
    past, new = sympy.symbols("past new")
    caches = {name: nox.Tensor(name, (2, 2, past, 16), dtype) for name in ("keys", "values")}
    with nox.Graph(domain={past: (0, context), new: (1, 70)}, state_tensors=caches) as graph:
        x, padding = nox.Tensor("x", (2, 10, new, 16)), nox.Tensor("padding", (2, past + new), "int64")
        for name, rows in zip(caches, (x[:, 6:8], x[:, 8:])):
            nox.set_state(name, nox.cat([nox.get_state(name), rows.cast(dtype)], 2))
        k, v = (nox.get_state(name).cast("float32") for name in caches)
        graph.add_output(model(nox, x[:, :6], k, v, padding), "y")
    return graph


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("model", [by_bool_mask, by_finite_mask])
def test_a_16_bit_cache_is_read_where_it_lies(model, dtype, target):
    module, given = nox.compile(decoder(model, dtype, 300), **target), torch.zeros(2, 10, 0, 16)
    for count in (70, 1, 3):
        given = torch.cat([given, x := torch.randn(2, 10, count, 16)], 2)
        padding = (torch.arange(given.shape[2]) >= torch.tensor([[0], [50]])).long()
        k, v = given[:, 6:].to(getattr(torch, dtype)).float().chunk(2, 1)
        assert_results(module(x, padding), model(torch, x[:, :6], k, v, padding))


@pytest.mark.parametrize("backend", ["c", "triton"])
@pytest.mark.parametrize("model", MODELS)
def test_only_the_caches_grow_with_the_context(model, backend):
    short, long = (nox.plan(decoder(MODELS[model], "float16", n), backend=backend) for n in (1024, 2048))
    assert long.arena_bytes["cpu"] - short.arena_bytes["cpu"] == 2 * 1024 * (2 * 2 * 16) * 2


def over_inputs(model, heads, head_dim, dtype):
    specs = (2, heads, N, head_dim), *[((2, 1, M, head_dim), dtype)] * 2, ((2, M), "int64")
    domain = {N: (1, 200), M: (1, 1100)}
    return trace(lambda q, k, v, padding: model(nox, q, k.float(), v.float(), padding), *specs, domain=domain)


@pytest.mark.parametrize(
    ("heads", "head_dim", "dtype", "arch"),
    [(7, 64, "float32", None), (18, 80, "bfloat16", None), *((3, 37, "float16", arch) for arch in RUNNABLE[:3])],
)
def test_threads_that_share_the_keys_give_the_result_of_one(heads, head_dim, dtype, arch):
    graph = over_inputs(lambda F, q, k, v, _: (q @ k.transpose(-1, -2) / 8).softmax(-1) @ v, heads, head_dim, dtype)
    alone, together = (nox.compile(graph, backend="c", arch=arch, threads=n) for n in (1, 2))
    for n, m in [(1, 5), (1, 300), (2, 1100), (4, 700), (150, 200)]:
        q, (k, v) = torch.randn(2, heads, n, head_dim), torch.randn(2, 2, 1, m, head_dim).to(getattr(torch, dtype))
        found = together(q, k, v, padding := torch.ones(2, m).long())
        assert_results(found, (q @ k.float().transpose(-1, -2) / 8).softmax(-1) @ v.float())
        assert_results(found, alone(q, k, v, padding)["y0"], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("model", MODELS)
def test_skipping_hidden_keys_changes_no_result(model, dtype):
    graph = over_inputs(MODELS[model], 2, 8, dtype)
    module, reference = nox.compile(graph, backend="c", debug=True), nox.compile(graph, backend="reference")
    assert (
        "begin = nox_min(begin, nox_max(" in module.kernels[0].source
        and "end = nox_max(end" in module.kernels[0].source
    )
    for n, m in [(1, 1), (1, 600), (3, 300), (200, 200), (130, 40), (70, 500)]:
        for spoilt in range(6):
            q, (k, v) = torch.randn(2, 2, n, 8), torch.randn(2, 2, 1, m, 8).to(getattr(torch, dtype))
            if spoilt < 4:
                (k, v)[spoilt % 2][1, 0, -(spoilt // 2), 3] = (math.nan, math.inf)[spoilt % 2]
            elif spoilt == 4:
                q[1, 1, n // 2, 0] = math.inf
            inputs = q, k, v, (torch.arange(m) >= torch.tensor([[m - n // 2], [0]])).long()
            assert_results(module(*inputs), reference(*inputs)["y0"])


def test_indices_that_only_count_make_a_view(target):
    def model(F, x):
        rows, columns = F.arange(x.shape[0]), F.arange(x.shape[1] - 1)
        return x[rows, columns[:, None]], x[rows[:, None, None], columns], x[:, columns], x[rows, rows * 0]

    module = nox.compile(trace(lambda x: model(nox, x), (N, M), domain={N: (1, 4), M: (1, 5)}), **target)
    for x in (torch.randn(3, 5), torch.randn(4, 1)):
        assert_results(module(x), model(torch, x))
    with pytest.raises(nox.InputError, match="3"):
        nox.compile(trace(lambda x: x[nox.arange(x.shape[0] + 1)], (N,), domain={N: (1, 4)}), **target)(torch.ones(3))


@pytest.mark.parametrize("model", [by_bool_mask, by_finite_mask])
def test_keys_that_may_be_none_are_still_attended_to_in_one_kernel(model, target):
    specs = (2, 2, N, 8), (2, 1, M, 8), (2, 1, M, 8), ((2, M), "int64")
    module = nox.compile(trace(lambda *x: model(nox, *x), *specs, domain={N: (0, 9), M: (0, 200)}), **target)
    for n, m in [(1, 0), (9, 0), (0, 0), (9, 20)]:
        inputs = torch.randn(2, 2, n, 8), *torch.randn(2, 2, 1, m, 8), torch.ones(2, m).long()
        assert_results(module(*inputs), model(torch, *inputs))
    if target["backend"] != "reference":
        assert module.stats.launches == (2 if target["backend"] == "triton" else 1)  # with the scan of hidden keys
