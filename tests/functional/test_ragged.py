import math
from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import nox
from nox.graph import scope
from tests.support import K, M, N, assert_results, trace

DOMAIN = {N: (0, 400), M: (0, 12), K: (0, 400)}
OFFSETS = ((M + 1,), "int64")
BATCHES = [[5, 0, 1, 70, 3, 0], [130], [1], [], [0, 0], [16, 17, 64, 4]]
REDUCTIONS = ("sum", "mean", "prod", "max", "min")


def offsets_of(lengths, dtype=torch.int64):
    return torch.tensor([0, *accumulate(lengths)], dtype=dtype)


def attend(q, k, v, offsets, key_offsets=None, **options):
    """Torch's attention on each segment."""
    result = q.new_zeros(*q.shape[:2], v.shape[2])
    keys = pairwise((offsets if key_offsets is None else key_offsets).tolist())
    for (a, b), (c, d) in zip(pairwise(offsets.tolist()), keys):
        parts = (x.transpose(0, 1) for x in (q[a:b], k[c:d], v[c:d]))
        result[a:b] = F.scaled_dot_product_attention(*parts, enable_gqa=True, **options).transpose(0, 1)
    return result


def reduce(x, offsets, how):
    return torch.segment_reduce(x, how, offsets=offsets) if len(offsets) > 1 else x[:0]


def pooled(x, offsets):
    return nox.segment_reduce(nox.segment_attention(x, x, x, offsets), offsets, "max")


def expected_pooled(x, offsets):
    return reduce(attend(x, x, x, offsets), offsets, "max")


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_stays_inside_each_segment(target, is_causal):
    specs = (N, 4, 20), (N, 2, 20), (N, 2, 9), ((M + 1,), "int32")
    module = nox.compile(trace(lambda *x: nox.segment_attention(*x, is_causal), *specs, domain=DOMAIN), **target)
    for lengths in BATCHES:
        inputs = [*(torch.randn(sum(lengths), *spec[1:]) for spec in specs[:3]), offsets_of(lengths, torch.int32)]
        assert_results(module(*inputs), attend(*inputs, is_causal=is_causal))


def test_keys_may_be_a_batch_of_their_own_and_a_query_without_keys_gives_zeros(target):
    def model(q, kv, offsets, key_offsets, scale):
        return nox.segment_attention(q, kv, kv, offsets, scale=scale, key_offsets=key_offsets)

    module = nox.compile(trace(model, (N, 1, 8), (K, 1, 8), OFFSETS, OFFSETS, (), domain=DOMAIN), **target, debug=True)
    for queries, keys in [([1, 9, 0, 70, 2], [110, 0, 5, 3, 0]), ([3], [0]), ([0], [3])]:
        q, kv, offsets = torch.randn(sum(queries), 1, 8), torch.randn(sum(keys), 1, 8), map(offsets_of, (queries, keys))
        offsets = list(offsets)
        assert_results(module(q, kv, *offsets, 0.7), attend(q, kv, kv, *offsets, scale=0.7))


def test_a_nan_reaches_no_other_segment(target):
    module = nox.compile(trace(pooled, (N, 2, 8), OFFSETS, domain=DOMAIN), **target)
    x, offsets = torch.randn(20, 2, 8), offsets_of([7, 3, 10])
    x[7:10] = math.nan
    assert_results(module(x, offsets), expected_pooled(x, offsets))


def test_reductions_ids_and_positions_match_torch(target):
    def model(x, offsets):
        places = nox.segment_ids(offsets, x.shape[0]), nox.segment_positions(offsets, x.shape[0])
        return *(nox.segment_reduce(x, offsets, how) for how in REDUCTIONS), *places

    module = nox.compile(trace(model, (N, 2, 67), OFFSETS, domain=DOMAIN), **target)
    for lengths in BATCHES[:5]:
        x, offsets = torch.randn(sum(lengths), 2, 67), offsets_of(lengths)
        x[2:3, 0, 0], x[3:4, 0, 1] = math.nan, -math.inf
        ids = torch.repeat_interleave(offsets.diff())
        expected = [*(reduce(x, offsets, how) for how in REDUCTIONS), ids, torch.arange(len(x)) - offsets[ids]]
        assert_results(module(x, offsets), expected)


def test_reductions_of_other_types_follow_those_of_whole_tensors(target):
    def model(half, small, flags, offsets):
        cases = (half, "mean"), (small, "sum"), (small, "max"), (flags, "min")
        return [nox.segment_reduce(x, offsets, how) for x, how in cases]

    specs = ((N,), "float16"), ((N,), "int8"), ((N,), "bool"), OFFSETS
    module = nox.compile(trace(model, *specs, domain=DOMAIN), **target)
    half, small = torch.full((302,), 300.0).half(), torch.tensor([100] * 300 + [-5, -3], dtype=torch.int8)
    found = module(half, small, small > 0, offsets_of([300, 0, 2]))
    means, peaks = torch.tensor([300, math.nan, 300]).half(), torch.tensor([100, -128, -3], dtype=torch.int8)
    assert_results(found, [means, torch.tensor([30000, 0, -8]), peaks, torch.tensor([True, True, False])])


BAD_OFFSETS = [
    ([2, 5, 9], r"offsets\[0\] is 2, but the first offset must be 0"),
    ([0, 6, 4, 9], r"offsets\[2\] is less than the one before it"),
    ([0, -(2**63), 9], r"offsets\[1\] is less"),
    ([0, 2**63 - 1, 9], r"offsets\[2\] is less"),
    ([0, 5, 8], r"offsets\[-1\] is 8, but the last offset must be the number of rows, 9"),
    ([0, 5, 10], r"offsets\[-1\] is 10"),
    ([0], r"offsets\[-1\] is 0"),
]


def test_bad_offsets_are_named_and_harm_neither_state_nor_later_calls(target):
    def model(x, offsets):
        graph = scope.current()
        graph.set_state("calls", graph.get_state("calls") + 1)
        return pooled(x, offsets)

    state = {"calls": nox.Tensor("calls", ())}
    module = nox.compile(trace(model, (N, 2, 8), OFFSETS, domain=DOMAIN, state_tensors=state), **target)
    x, good = torch.randn(9, 2, 8), offsets_of([4, 5])
    for offsets, message in BAD_OFFSETS:
        with pytest.raises(nox.InputError, match=message):
            module(x, torch.tensor(offsets))
    assert_results(module(x, good), expected_pooled(x, good))
    assert module.state["calls"] == 1


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_kernels_stay_inside_their_buffers_whatever_the_offsets(backend, monkeypatch):
    monkeypatch.setattr("nox.functional.ragged._checked_count", lambda offsets, total: offsets.dims[0] - 1)
    module = nox.compile(trace(pooled, (N, 2, 8), OFFSETS, domain=DOMAIN), backend=backend, debug=True)
    for offsets in [*(each for each, _ in BAD_OFFSETS), [-7, 2**40, -(2**40), 3, 2**32 + 1]]:
        assert module(torch.randn(9, 2, 8), torch.tensor(offsets))["y0"].shape == (len(offsets) - 1, 2, 8)


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_threads_share_uneven_segments_without_gaps(threads):
    module = nox.compile(trace(pooled, (N, 3, 160), OFFSETS, domain=DOMAIN), backend="c", threads=threads)
    for lengths in [[390, 1, 2], [1, 0, 2, 390], [33] * 12, [400]]:
        x, offsets = torch.randn(sum(lengths), 3, 160) / 2, offsets_of(lengths)
        assert_results(module(x, offsets), expected_pooled(x, offsets))


def test_memory_follows_the_total_alone():
    plan = nox.plan(trace(pooled, (N, 2, 8), OFFSETS, domain={N: (0, 100_000), M: (0, 50_000)}), backend="c")
    assert plan.arena_bytes["cpu"] < 1.1 * 100_000 * 2 * 8 * 4


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_float16_gears_and_a_saved_module_give_the_same_results(backend, tmp_path):
    graph = trace(pooled, (N, 2, 16), OFFSETS, domain=DOMAIN)
    gears = [{N: 21, M: 3}, {N: 1, M: 1}, {N: 0, M: 2}, {N: 0, M: 0}]
    nox.compile(graph, backend=backend, dtype="float16", gears=gears).save(tmp_path / "model.nox")
    module = nox.load(tmp_path / "model.nox")
    for lengths in [[20, 0, 1], [1], [0, 0], [], [6, 9]]:
        x, offsets = torch.randn(sum(lengths), 2, 16), offsets_of(lengths)
        assert_results(module(x, offsets), expected_pooled(x, offsets), 5e-3, 5e-3)
    with pytest.raises(nox.InputError, match="is 20"):
        module(torch.randn(21, 2, 16), offsets_of([20, 0, 0]))


def test_offsets_are_checked_only_where_control_flow_uses_them(target):
    def model(x, offsets, iterations):
        loop = nox.Loop(iterations)
        loop.init_inputs = [x]
        with loop, loop.body() as body:
            branch = nox.If(loop.iteration > 0)
            with branch.then() as then:
                then.add_output(nox.segment_attention(body.inputs[0], x, x, offsets))
            with branch.else_() as otherwise:
                otherwise.add_output(body.inputs[0])
            body.add_output(branch.output + nox.segment_attention(x, x, x, offsets))
        return loop.output

    module = nox.compile(trace(model, (N, 2, 8), OFFSETS, ((), "int64"), domain=DOMAIN), **target)
    x, good, bad = torch.randn(9, 2, 8), offsets_of([4, 5]), torch.tensor([0, 90, 9])
    once = attend(x, x, x, good)
    assert_results(module(x, good, 2), attend(x + once, x, x, good) + once)
    assert_results(module(x, bad, 0), x)
    with pytest.raises(nox.InputError, match="must not fall"):
        module(x, bad, 1)


def test_constant_offsets_are_checked_while_building(target):
    x = torch.randn(9, 2, 8)
    module = nox.compile(trace(lambda x: pooled(x, [0, 4, 9]), x.shape), **target)
    assert_results(module(x), expected_pooled(x, offsets_of([4, 5])))
    with pytest.raises(nox.InputError, match="must not fall"):
        trace(lambda x: pooled(x, [0, 10, 9]), x.shape)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, o: pooled(x.cast("float64"), o), "no kernel for float64"),
        (lambda x, o: pooled(x.repeat(1, 1, 40), o), "fixed head dims from 1 to 256"),
        (lambda x, o: pooled(x[:, 0], o), r"expected \[total, heads, head_dim\]"),
        (lambda x, o: pooled(x, o.cast("float32")), "vector of int32 or int64"),
        (lambda x, o: pooled(x, o[:0]), r"pass \[0\] for an empty batch"),
        (lambda x, o: nox.segment_attention(x, x[:, :2], x[:, :2], o), "2 key heads do not divide 3"),
        (lambda x, o: nox.segment_attention(x, x[..., :4], x, o), "head dim must be the queries'"),
        (lambda x, o: nox.segment_attention(x, x[1:], x[1:], o), "pass key_offsets"),
        (lambda x, o: nox.segment_attention(x, x, x, o, key_offsets=o[1:]), "as long as offsets"),
        (lambda x, o: nox.segment_attention(x, x, x, o, True, key_offsets=o + 0), "omit key_offsets"),
        (lambda x, o: nox.segment_attention(x, x, x, o, scale=[1, 2]), "one number"),
        (lambda x, o: nox.segment_reduce(x, o, "median"), "use one of"),
    ],
)
def test_misuse_is_refused(call, message):
    with pytest.raises(nox.NoxError, match=message):
        trace(call, (9, 3, 8), ((4,), "int64"))


def test_packing_takes_lists_arrays_and_empty_sequences():
    values, offsets = nox.pack_sequences([[1, 2], [], np.array([4, 3])[::-1], torch.tensor([5])])
    assert (values.dtype, values.tolist(), offsets.tolist()) == (torch.int64, [1, 2, 3, 4, 5], [0, 2, 2, 4, 5])
    assert nox.pack_sequences([[], [[1.0, 2.0]]], "float16")[0].shape == (1, 2)
    values, offsets = nox.pack_sequences([], "int32")
    assert (values.dtype, len(values), offsets.tolist()) == (torch.int32, 0, [0])
    for bad, message in [
        ([1, 2], "single number"),
        (["ab"], "of numbers"),
        ([[[1]], [[1, 2]]], "only in their length"),
    ]:
        with pytest.raises(nox.InputError, match=message):
            nox.pack_sequences(bad)


def test_many_queries_whose_segment_has_no_keys_give_zeros(target):
    q, k = torch.randn(40, 1, 16), torch.randn(3, 1, 16)
    graph = trace(lambda q: nox.segment_attention(q, k, k, [0, 20, 40], key_offsets=[0, 3, 3]), q.shape)
    found = nox.compile(graph, **target)(q)["y0"]
    assert found[:20].all() and not found[20:].any()
