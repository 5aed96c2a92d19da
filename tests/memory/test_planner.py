import dataclasses
import functools
import itertools
import random

import pytest
import torch

import nox
from nox import symbolic as S
from nox.codegen.target import Options
from nox.compiler.job import Job
from nox.compiler.passes import run_passes
from nox.compiler.pipeline import plan_memory
from nox.errors import CompileError, DomainError
from nox.graph.freeze import freeze
from nox.memory.validate import validate
from nox.runtime import program as P
from tests.fuzz import generator, subject
from tests.processors import tiny_processor
from tests.support import M, N, trace


def scheduled(graph):
    """The graph's versions and their placement."""
    versions = run_passes(job := Job.of(freeze(graph), Options("c")))
    return versions, plan_memory(job, versions)


def one_path(steps, rng):
    """The steps of one way through a program: one branch of each If, and two iterations of each Loop."""
    for step in steps:
        if isinstance(step, P.Branch):
            yield from one_path(rng.choice(P.blocks(step)), rng)
        elif isinstance(step, P.Repeat):
            yield from one_path(step.body * 2, rng)
        else:
            yield from step.steps if isinstance(step, P.Commit) else [step]


def live_spans(program, path):
    """For each buffer of the arena, the pairs of a write and a later read that may see it."""
    mentions = [buffer for step in P.walk(program.steps) for buffer in (*P.reads(step), *P.writes(step))]
    loops = [step for step in P.walk(program.steps) if isinstance(step, P.Repeat)]
    inside = [[b for step in P.walk(loop.body) for b in (*P.reads(step), *P.writes(step))] for loop in loops]
    per_iteration = {buffer for found in inside for buffer in found if found.count(buffer) == mentions.count(buffer)}
    spans = [(buffer, 0, len(path)) for buffer in program.buffers() if buffer.kind in ("state", "faults", "counters")]
    written = {}
    for time, step in enumerate(path):
        spans += [(buffer, written[buffer], time) for buffer in P.reads(step) if buffer in written]
        for buffer in (buffer for buffer in P.writes(step) if buffer.kind == "temporary"):
            written[buffer] = time if buffer in per_iteration else written.get(buffer, time)
            spans.append((buffer, written[buffer], time))
    return spans


def lengths_after_ifs(program, rng):
    """What each symbol that an If binds is, where a random branch of each is taken."""
    found = {}
    for branch in (step for step in P.walk(program.steps) if isinstance(step, P.Branch)):
        sides = [dict(zip(block[-1].symbols, block[-1].values)) for block in P.blocks(branch) if ends_in_bind(block)]
        found |= rng.choice(sides) if sides else {}
    return found


def ends_in_bind(block):
    return bool(block) and isinstance(block[-1], P.Bind)


def bytes_at(buffer, point, lengths, rng):
    """The size at a point, with any value for each other symbol that only the run decides."""

    def evaluate(dim):
        return S.evaluate(dim, {sym: value(sym) for sym in S.ordered(S.symbols(dim))})

    @functools.cache
    def value(sym):
        if sym.kind == "dim" or sym in lengths:
            return point.get(sym.name, sym.hi) if sym.kind == "dim" else evaluate(lengths[sym])
        top = max(sym.lo, evaluate(sym.limit))
        return top if rng.random() < 0.7 else rng.randint(sym.lo, top)

    return evaluate(buffer.size_bytes)


@pytest.mark.parametrize("seed", range(300, 312))
def test_live_buffers_never_overlap_or_outgrow_their_slots(seed):
    case, rng = generator.generate(seed), random.Random(seed)
    (program,), placement = scheduled(subject.build(case))
    for point in case.points:
        spans = live_spans(program, list(one_path(program.steps, rng)))
        lengths = lengths_after_ifs(program, rng)
        sizes = {buffer: bytes_at(buffer, point, lengths, rng) for buffer, _, _ in spans}
        for buffer, size in sizes.items():
            assert size <= placement.sizes[buffer]
            assert placement.offsets[buffer] + size <= placement.plan.arena_bytes["cpu"]
        for (a, a_first, a_last), (b, b_first, b_last) in itertools.combinations(spans, 2):
            if a is not b and a_first <= b_last and b_first <= a_last:
                shared = min(placement.offsets[x] + sizes[x] for x in (a, b)) - max(map(placement.offsets.get, (a, b)))
                assert shared <= 0, f"{a.name} and {b.name} overlap at {point}"


def layers(x):
    for width in (32, 48, 32):
        x = nox.relu(x @ torch.randn(int(x.shape[-1]), width))
    return x @ torch.randn(32, 4)


def looped(x):
    """`captured` is read early in each iteration, and so must outlast the later buffers of the iteration before."""
    captured = x @ torch.randn(16, 16)
    loop = nox.Loop(3)
    loop.init_inputs = [x]
    with loop.body() as body:
        y = (body.inputs[0] + captured) @ torch.randn(16, 16)
        body.add_output(y @ torch.randn(16, 16) @ torch.randn(16, 16))
    return loop.output.flip(0)


def temporaries(steps):
    return list(dict.fromkeys(b for step in P.walk(steps) for b in P.writes(step) if b.kind == "temporary"))


def moved(placement, buffer, offset):
    return dataclasses.replace(placement, offsets={**placement.offsets, buffer: offset})


def test_the_validator_rejects_a_result_on_top_of_its_operand():
    (program,), placement = scheduled(trace(layers, (N, 16), domain={N: (1, 64)}))
    first, second, _ = temporaries(program.steps)
    with pytest.raises(CompileError, match="overwrite"):
        validate(program, moved(placement, first, placement.offsets[second]))


@pytest.mark.parametrize("offset", [4, -256, 1 << 30])
def test_the_validator_rejects_a_place_that_is_misaligned_or_outside(offset):
    (program,), placement = scheduled(trace(layers, (N, 16), domain={N: (1, 64)}))
    with pytest.raises(CompileError, match="no place for it"):
        validate(program, moved(placement, temporaries(program.steps)[0], offset))


def test_the_validator_rejects_a_capture_that_only_the_next_iteration_misses():
    (program,), placement = scheduled(trace(looped, (N, 16), domain={N: (1, 64)}))
    (loop,) = [step for step in program.steps if isinstance(step, P.Repeat)]
    captured, inside = temporaries(program.steps)[0], temporaries(loop.body)
    assert captured not in inside
    # With a place for each buffer, the one overlap below is the only one.
    offsets = {buffer: i << 16 for i, buffer in enumerate(temporaries(program.steps))}
    roomy = dataclasses.replace(placement.plan, arena_bytes={"cpu": 1 << 24})
    apart = dataclasses.replace(placement, plan=roomy, offsets={**placement.offsets, **offsets})
    validate(program, apart)
    with pytest.raises(CompileError, match=f"overwrite '{captured.name}'"):
        validate(program, moved(apart, inside[1], offsets[captured]))


def test_a_joint_limit_sizes_buffers_for_the_product_and_not_for_the_corner():
    ranges = {N: (1, 64), M: (1, 512)}
    with tiny_processor(cache_bytes=2 << 20):  # with less, bands would shrink the larger plan's buffers
        free, joint = (
            nox.plan(trace(layers, (N, M, 16), domain=nox.Domain(ranges, limits)), backend="c")
            for limits in ([], [N * M <= 2048])
        )
    assert max(buffer.max_bytes for buffer in joint.buffers) == 2048 * 48 * 4
    assert free.arena_bytes["cpu"] == 16 * joint.arena_bytes["cpu"]


def test_a_buffer_is_sized_for_its_maximum_even_inside_the_domain():
    def function(x):
        return nox.cumsum(nox.outer(x, nox.ones(100 - x.shape[0])), 1).sum(0).sum()

    plan = nox.plan(trace(function, (N,), domain={N: (1, 99)}), backend="c")
    assert max(buffer.max_bytes for buffer in plan.buffers) == 50 * 50 * 4


def test_the_branches_of_an_if_share_their_workspace():
    def function(x):
        branch = nox.If(N > 8)
        for opened in (branch.then, branch.else_):
            with opened() as graph:
                graph.add_output(layers(x))
        return branch.output

    one, both = (nox.plan(trace(each, (N, 16), domain={N: (1, 64)}), backend="c") for each in (layers, function))
    assert both.arena_bytes == one.arena_bytes


def either(condition, *results):
    branch = nox.If(condition)
    for opened, result in zip((branch.then, branch.else_), results):
        with opened() as graph:
            graph.add_output(result())
    return branch.output


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_what_follows_an_if_is_sized_for_a_branch_and_not_for_the_longest_of_each_axis(turns):
    def function(x, turn):
        for i in range(turns):
            x = nox.cumsum(either(turn[i], lambda x=x: x.t() + 1, lambda x=x: x * 2), 0)
        return x.sum()

    graph = trace(function, (N, 2), ((turns,), "bool"), domain={N: (1, 1000)})
    assert max(buffer.max_bytes for buffer in nox.plan(graph, backend="c").buffers) == 1000 * 2 * 4
    if turns == 2:
        module, x = nox.compile(graph, backend="c", debug=True), torch.ones(1000, 2, dtype=torch.float32)
        for turn in itertools.product([False, True], repeat=turns):
            right = x
            for is_turned in turn:
                right = (right.t() + 1 if is_turned else right * 2).cumsum(0)
            torch.testing.assert_close(module(x, torch.tensor(turn))["y0"], right.sum())


def test_a_row_of_ifs_with_too_many_ways_to_try_is_still_sized_for_the_largest():
    def function(x, widen):
        for i in range(12):
            x = either(widen[i], lambda x=x: nox.pad(x, (0, 1)), lambda x=x: nox.pad(x, (0, 0, 0, 1)))
        return nox.cumsum(x, 0).sum()

    plan = nox.plan(trace(function, (1, 1), ((12,), "bool")), backend="c")
    assert 7 * 7 * 4 <= max(buffer.max_bytes for buffer in plan.buffers) < 13 * 13 * 4


def test_gears_share_the_arena_and_the_weights():
    graph = trace(layers, (N, 16), domain={N: (1, 64)})
    general, geared = (nox.plan(graph, backend="c", gears=gears) for gears in (None, [{N: 1}, {N: 64}]))
    assert (geared.arena_bytes, geared.weight_bytes) == (general.arena_bytes, general.weight_bytes)


def test_a_stack_that_only_data_bounds_asks_for_a_bound():
    def function(count):
        loop = nox.Loop(count)
        loop.init_inputs = [count]
        with loop.body() as body:
            loop.continue_if(body.inputs[0] > 0)
            stack = loop.collect(body.inputs[0] * 2)
            body.add_output(body.inputs[0] - 2)
        return stack

    with pytest.raises(DomainError, match="max_data_dim"):
        nox.plan(trace(function, ((), "int64")), backend="c")
