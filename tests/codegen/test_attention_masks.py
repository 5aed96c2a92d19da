"""Masks as models spell them become formulas: no kernel makes them, keys are skipped, and no result changes."""

import math
from dataclasses import replace
from functools import partial
from unittest import mock

import onnx
import pytest
import torch
import torch.nn.functional as F
from triton.runtime.interpreter import interpreter_builder

import nox
from bench import cubins
from nox.codegen.attention_masks import visible_keys
from nox.runtime.program import Launch
from tests.codegen.triton.mask_cases import LOWEST, MASKS
from tests.codegen.triton.races import watched
from tests.support import M, N, assert_results, trace

TRIANGLE = torch.ones(1, 1, 256, 256).tril()
BAND = TRIANGLE.bool() ^ TRIANGLE.bool().tril(-20)


def part(table, scores):
    queries, keys = scores.shape[2:]
    return table[:, :, keys - queries : keys, :keys]


def causal(scores):
    queries, keys = scores.shape[2:]
    return torch.arange(keys) <= torch.arange(keys - queries, keys)[:, None]


def concatenated(scores, padding):
    queries, keys = scores.shape[2:]
    own = torch.full((queries, queries), LOWEST).masked_fill(torch.arange(queries) <= torch.arange(queries)[:, None], 0)
    inverted = 1.0 - padding.float()
    mask = torch.cat([torch.zeros(queries, keys - queries), own], 1) + inverted.masked_fill(inverted.bool(), LOWEST)
    return scores + mask


def assigned(scores, padding):
    mask = torch.full(scores.shape[2:], LOWEST).triu(1) * ~causal(scores)
    mask, length = mask.expand(scores.shape[0], 1, -1, -1).clone(), padding.shape[-1]
    mask[..., :length] = mask[..., :length].masked_fill(mask[..., :length] + padding == 0, LOWEST)
    return mask


def unmasked(scores, padding):
    mask = assigned(scores, padding)
    return scores + mask * ~(mask == LOWEST).all(-1, keepdim=True)


def packed(scores, padding):
    """As transformers looks for several sequences in a row."""
    batch, _, queries, keys = scores.shape
    positions = torch.arange(keys).expand(batch, -1)
    steps = positions - torch.cat([positions[:, :1] - 1, positions], 1)[:, :-1]
    sequence, rows = (steps != 1).long().cumsum(-1), torch.arange(batch)[:, None, None, None]
    own = sequence[rows, torch.arange(keys - queries, keys)[:, None]] == sequence[rows, torch.arange(keys)]
    return scores + torch.where(own & causal(scores) & padding[:, 0, 0].bool()[rows, torch.arange(keys)], 0.0, LOWEST)


# Each with the kernels that may stand before attention. None of those stores a number for each score.
SPELLINGS = {
    "table": (lambda s, p: s.masked_fill(part(TRIANGLE, s) == 0, -math.inf), 0),
    "table as a factor": (lambda s, p: s * part(TRIANGLE, s) - 1e4 * (1 - part(TRIANGLE, s)), 0),
    "band and a bias": (lambda s, p: torch.where(part(BAND, s), s, LOWEST) + (1.0 - p.float()) * LOWEST, 1),
    "trilu": (lambda s, p: s.masked_fill((torch.ones(s.shape[2:]).tril() * p) == 0, -1e9), 0),
    "logarithm": (lambda s, p: s + torch.ones(s.shape[2:]).tril().triu(-20).log(), 0),
    "product of integers": (lambda s, p: s + (1.0 - (causal(s).long() * p).float()) * LOWEST, 0),
    "concat": (concatenated, 0),
    "slice assignment": (lambda s, p: s + assigned(s, p), 0),
    "unmasked rows": (unmasked, 2),
    "packed sequences": (packed, 0),
}


class Attention(torch.nn.Module):
    def __init__(self, spelling):
        super().__init__()
        self.masked = SPELLINGS[spelling][0]

    def forward(self, q, k, v, padding):
        return self.masked(q @ k.transpose(2, 3) / 4, padding[:, None, None]).softmax(-1) @ v


def inputs(queries, keys):
    padding = (torch.arange(keys) >= torch.tensor([[0], [keys - queries // 2], [keys]])).long()
    return torch.randn(3, 2, queries, 8), *torch.randn(2, 3, 2, keys, 8), padding


def imported(model, route, folder):
    shapes = {"q": (3, 2, N, 8), "k": (3, 2, N + M, 8), "v": (3, 2, N + M, 8), "padding": (3, N + M)}
    options = {"shapes": shapes, "domain": {N: (2, 200), M: (0, 50)}}
    if route == "onnx":
        axes = {"q": {2: "queries"}, "k": {2: "keys"}, "v": {2: "keys"}, "padding": {1: "keys"}}
        path = folder / "model.onnx"
        torch.onnx.export(model, inputs(5, 7), path, dynamo=False, input_names=list(shapes), dynamic_axes=axes)
        if len(onnx.load(path).graph.input) < len(shapes):  # the exporter drops a padding mask that is not used
            del shapes["padding"]
        return nox.load_onnx(path, **options)
    return nox.from_torch(model, inputs(150, 170), **({} if route == "static" else options))


def launches(graph):
    steps = cubins.program_of(graph).steps
    return [step for step in steps if isinstance(step, Launch) and step.label not in ("set_dims", "attention_scan")]


def limits(graph):
    modifier = launches(graph)[-1].kernel.template.modifier
    return visible_keys(modifier, modifier.axes[-2:-1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("route", ["onnx", "torch", "static"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_mask_becomes_a_formula_that_hides_keys(spelling, route, tmp_path):
    model = Attention(spelling)
    graph = imported(model, route, tmp_path)
    assert len(launches(graph)) <= 1 + SPELLINGS[spelling][1]
    assert limits(graph).end is not None
    module = nox.compile(graph, backend="c")
    for shape in [(150, 170)] if route == "static" else [(150, 170), (200, 200), (2, 9)]:
        given = inputs(*shape)
        assert_results(module(*given[: len(graph.inputs)]), model(*given))


@pytest.mark.parametrize("change", [(5, 3), (0, 39), (39, 39)])
def test_a_table_that_is_almost_triangular_is_read_as_it_is(change):
    table = torch.ones(2, 40, 40).tril().bool()
    table[1][change] ^= True
    specs = [(2, 40, 8)] * 3
    for mask in (table, table[1]):
        graph = trace(lambda *qkv, mask=mask: nox.scaled_dot_product_attention(*qkv, mask), *specs)
        q, k, v = torch.randn(3, 2, 40, 8)
        assert_results(nox.compile(graph, backend="c")(q, k, v), F.scaled_dot_product_attention(q, k, v, mask))


@pytest.mark.parametrize(
    "masked",
    [
        lambda s, hidden, x: s + nox.where(hidden, -1e4, 0.0),
        lambda s, hidden, x: nox.where(hidden, -100.0, s),
        lambda s, hidden, x: nox.where(hidden, LOWEST, s) + x,
        lambda s, hidden, x: nox.where(hidden & (s < 5), -math.inf, s),
        lambda s, hidden, x: nox.where(hidden & (s * 1e-20 + 1 == 1), -math.inf, s),
    ],
)
def test_keys_that_data_can_bring_back_are_not_skipped(masked):
    def attention(q, k, v, x):
        return masked(q @ k.t(), nox.arange(N) > nox.arange(N)[:, None], x).softmax(-1) @ v

    assert limits(trace(attention, (N, 8), (N, 8), (N, 8), (N, N), domain={N: (1, 99)})) is None


@pytest.mark.parametrize("name", MASKS)
def test_c_gives_hidden_keys_their_weight_where_a_finite_mask_does(name):
    MASKS[name].check(backend="c", debug=True)


@pytest.mark.parametrize("name", [name for name, case in MASKS.items() if case.specs[0][1] == "float32"])
def test_finite_masks_build_with_wide_loads_and_no_spills(name):
    checked = cubins.check([cubins.program_of(MASKS[name].graph())])
    assert [each.problems for each in checked if each.problems] == []


def test_triton_visits_hidden_keys_only_for_queries_that_see_no_other():
    case, steps = MASKS["attention under a finite mask"], []
    module = nox.compile(replace(case, bounds={N: (1, 512), M: (1, 512)}).graph(), backend="triton")
    for is_token in (1, 0):
        with mock.patch.object(interpreter_builder, "create_dot", wraps=interpreter_builder.create_dot) as dot:
            module(*torch.randn(3, 3, 1, 512, 16), torch.full((3, 512), is_token))
        steps.append(dot.call_count)
    assert steps[0] <= 0.75 * steps[1]


HIDING = {
    "replaced": lambda ops, s, hidden: ops.where(hidden, -math.inf, s),
    "added": lambda ops, s, hidden: s + ops.where(hidden, -math.inf, 0.0),
    "added and finite": lambda ops, s, hidden: s + ops.where(hidden, -1e30, 0.0),
}


def hiding(ops, form, window, q, k, v):
    behind = ops.arange(q.shape[2])[:, None] + (k.shape[2] - q.shape[2]) - ops.arange(k.shape[2])
    hidden = (behind < 0) | (behind >= window) if window else behind < 0
    return HIDING[form](ops, q @ k.transpose(2, 3), hidden).softmax(-1) @ v


def outweighing(q, k):
    """Only the score of the first query and the last key is huge. Either of the two may be the one that is extreme."""
    q[..., 0] = k[..., 0] = 0
    q[0, 0, 0, 0], k[0, 0, -1, 0] = 2.0**39, 2.0**70
    q[1, 1, 0, 0], k[1, 0, -1, 0] = 2.0**70, 2.0**39


@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("form", HIDING)
def test_hidden_keys_and_values_that_are_extreme_reach_the_result(target, form, window):
    specs = (5, 2, N, 8), (5, 1, M, 8), (5, 1, M, 12)
    graph = trace(partial(hiding, nox, form, window), *specs, domain={N: (1, 70), M: (1, 100)})
    module = nox.compile(graph, debug=True, **target)
    for n, m in [(70, 100), (2, 65), (1, 70)]:
        q, k, v = torch.randn(5, 2, n, 8), torch.randn(5, 1, m, 8), torch.randn(5, 1, m, 12)
        outweighing(q, k)
        k[2, 0, -1, 7], v[3, 0, -1, 11], v[4, 0, 0, 2], v[0, 0, m - n + 1 if n > 1 else 1, 3] = [math.nan, math.inf] * 2
        assert_results(module(q, k, v), hiding(torch, form, window, q, k, v))


def test_a_hidden_nan_in_a_bias_reaches_the_result(target):
    def biased(ops, q, k, v, bias):
        return (q @ k.t() + bias + ops.where(ops.arange(99) > ops.arange(99)[:, None], -math.inf, 0.0)).softmax(-1) @ v

    inputs = *torch.randn(3, 99, 8), torch.randn(99, 99)
    inputs[3][0, -1] = math.nan
    module = nox.compile(trace(partial(biased, nox), *(x.shape for x in inputs)), **target)
    assert_results(module(*inputs), biased(torch, *inputs))


def test_a_hidden_key_whose_score_outweighs_a_finite_mask_has_its_gradient(target):
    def gradients(q, k, v, seed):
        return nox.grad(hiding(nox, "added and finite", None, q, k, v), [q, k, v], seed)

    inputs = [torch.randn(2, heads, 70, 8) for heads in (2, 1, 1, 2)]
    outweighing(*inputs[:2])
    graph = trace(gradients, *(x.shape for x in inputs))
    leaves = [x.clone().requires_grad_() for x in inputs[:3]]
    expected = torch.autograd.grad(hiding(torch, "added and finite", None, *leaves), leaves, inputs[3])
    *_, of_values = nox.compile(graph, **target)(*inputs).values()
    torch.testing.assert_close(of_values, expected[2], rtol=1e-4, atol=1e-4)


def test_only_the_keys_that_some_query_cannot_see_are_scanned():
    specs = (1, 2, N, 8), *[(1, 1, N + M, 8)] * 2
    graph = trace(partial(hiding, nox, "replaced", None), *specs, domain={N: (1, 8), M: (0, 99)})
    q, k, v = torch.randn(1, 2, 4, 8), *torch.randn(2, 1, 1, 94, 8)
    module = nox.compile(graph, backend="triton")
    with watched() as launched:
        module(q, k, v)
    assert sum(part.size for parts in launched[-2].reads.values() for part in parts) == v[:, :, -3:].nbytes
