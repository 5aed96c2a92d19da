import itertools
import math
import time
from random import Random

import numpy as np
import pytest

from nox.errors import InputError
from nox.memory.packing import COMPILER_STEPS, pack, peak_bytes
from nox.memory.packing.heuristics import fit_in_order, sweep
from nox.memory.packing.presolve import fuse
from nox.memory.packing.problem import Budget, Problem
from nox.memory.packing.search import Search


def arena(buffers, offsets):
    """The arena's size, after a check of every pair that shares nothing with the packer."""
    assert len(offsets) == len(buffers)
    assert all(type(offset) is int and offset >= 0 for offset in offsets)
    live = [(lower, upper, at, at + size) for (lower, upper, size), at in zip(buffers, offsets, strict=True)]
    live = [box for box in live if box[0] < box[1]]
    for a, b in itertools.combinations(live, 2):
        assert max(a[0], b[0]) >= min(a[1], b[1]) or max(a[2], b[2]) >= min(a[3], b[3]), (a, b)
    return max((box[3] for box in live), default=0)


def random_buffers(seed, count, horizon=30, largest=40):
    random = Random(seed)
    lowers = [random.randint(-5, horizon) for _ in range(count)]
    return [(lower, lower + random.randint(0, 12), random.randint(0, largest)) for lower in lowers]


def jigsaw(seed, count):
    """A 64 by 1000 rectangle cut into pieces, so the best packing wastes nothing."""
    random = Random(seed)
    pieces = [(0, 64, 1000)]
    while len(pieces) < count:
        lower, upper, size = pieces.pop(random.randrange(len(pieces)))
        if random.random() < 0.5 and upper - lower > 1:
            cut = random.randrange(lower + 1, upper)
            pieces += [(lower, cut, size), (cut, upper, size)]
        else:
            cut = random.randint(0, size)
            pieces += [(lower, upper, cut), (lower, upper, size - cut)]
    return pieces


def optimum(buffers):
    """Some best packing comes from dropping the buffers in some order."""

    def height(order):
        placed = []
        for lower, upper, size in order:
            below = [top for start, stop, top in placed if max(start, lower) < min(stop, upper)]
            placed.append((lower, upper, max(below, default=0) + size))
        return max(top for _, _, top in placed)

    return min(map(height, itertools.permutations(buffers)))


@pytest.mark.parametrize("steps", [0, 3, 20, 200])
def test_live_buffers_never_overlap_wherever_the_budget_ends(steps):
    for seed in range(40):
        buffers = random_buffers(seed, count=2 * seed)
        assert arena(buffers, pack(buffers, steps=steps)) >= peak_bytes(buffers)


def test_buffers_that_meet_only_between_two_other_deaths_are_kept_apart():
    buffers = [(0, 2, 1), (1, 4, 5), (3, 6, 5), (5, 7, 1)]
    assert arena(buffers, pack(buffers)) == 10


def searched(problem, capacity, random, budget):
    return Search(problem, random, budget).run(capacity, dead_ends=100)


def searched_fused(problem, capacity, random, budget):
    fused = fuse(problem, random, 0.8, budget)
    offsets = searched(fused.problem, capacity, random, budget)
    return None if offsets is None else fused.expand(offsets)


def fitted(problem, capacity, random, budget):
    offsets = fit_in_order(problem, np.argsort(-problem.size), budget, tightest=random.random() < 0.5)
    return offsets if problem.height(offsets) <= capacity else None


@pytest.mark.parametrize("method", [searched, searched_fused, sweep, fitted])
def test_each_method_is_sound_before_the_final_compaction_could_hide_a_fault(method):
    solved = 0
    for seed in range(30):
        buffers = [(lower, upper + 1, size + 1) for lower, upper, size in random_buffers(seed, 30, largest=6)]
        problem = Problem.from_lifetimes([buffer[:2] for buffer in buffers], [buffer[2] for buffer in buffers])
        capacity = peak_bytes(buffers) + seed % 3
        offsets = method(problem, capacity, Random(seed), Budget(steps=1000, deadline=math.inf))
        if offsets is not None:
            solved += 1
            assert arena(buffers, offsets.tolist()) <= capacity
    assert solved >= 15


def test_peak_is_the_largest_sum_of_live_sizes():
    for seed in range(30):
        buffers = random_buffers(seed, count=seed)
        sums = [sum(size for lower, upper, size in buffers if lower <= now < upper) for now in range(-5, 45)]
        assert peak_bytes(buffers) == max(sums)


def test_small_problems_that_the_heuristic_misses_are_packed_optimally():
    missed = 0
    for seed in range(300):
        random = Random(seed)
        buffers = [(lower, lower + random.randint(2, 3), random.randint(3, 9)) for lower in range(6)]
        if arena(buffers, pack(buffers, steps=0)) > peak_bytes(buffers) and missed < 25:
            missed += 1
            assert arena(buffers, pack(buffers, steps=300)) == optimum(buffers)
    assert missed == 25


def test_search_reassembles_jigsaws_that_the_heuristic_cannot():
    puzzles = [jigsaw(seed, 60) for seed in range(12)]
    assert sum(arena(pieces, pack(pieces, steps=0)) > 1000 for pieces in puzzles) >= 4
    assert [arena(pieces, pack(pieces, steps=COMPILER_STEPS)) for pieces in puzzles] == [1000] * 12


def test_a_long_chain_needs_only_its_largest_pair():
    random = Random(0)
    buffers = [(step, step + 2, random.randint(1, 1000)) for step in range(1600)]
    assert arena(buffers, pack(buffers, steps=COMPILER_STEPS)) == peak_bytes(buffers)


def test_search_never_does_worse_than_the_heuristic():
    for seed in range(10):
        buffers = random_buffers(seed, 80)
        assert arena(buffers, pack(buffers, steps=100)) <= arena(buffers, pack(buffers, steps=0))


def test_a_step_budget_gives_the_same_offsets_whatever_the_clock(monkeypatch):
    buffers = jigsaw(1, 150)
    expected = pack(buffers, steps=400)
    assert expected != pack(buffers, steps=0)
    monkeypatch.setattr(time, "monotonic", itertools.count(step=1000).__next__)
    assert pack(buffers, time_limit=0, steps=400) == expected


def test_search_stops_at_the_time_limit(monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(time, "monotonic", clock.__next__)
    random = Random(0)
    buffers = [(step, step + random.randint(1, 100), random.randint(1, 4096)) for step in range(200)]
    assert arena(buffers, pack(buffers, time_limit=2500)) > peak_bytes(buffers)
    assert 2500 <= next(clock) < 2520


def test_offsets_are_sums_of_sizes():
    for seed in range(10):
        buffers = random_buffers(seed, 40)
        offsets = pack(buffers, steps=200)
        assert set(offsets) <= {0} | {at + size for at, (_, _, size) in zip(offsets, buffers, strict=True)}


def test_aligned_sizes_give_aligned_offsets():
    buffers = [(lower, upper, 64 * size) for lower, upper, size in random_buffers(0, 60)]
    assert {offset % 64 for offset in pack(buffers, steps=200)} == {0}


@pytest.mark.parametrize("largest", [2**45, 2**53, 2**62, 2**64, 10**400], ids=lambda size: size.bit_length())
def test_huge_sizes_and_times_stay_exact(largest):
    buffers = [(lower * 2**70, upper * 2**70, size) for lower, upper, size in random_buffers(2, 40, largest=largest)]
    buffers += [(0, 2**75, 1), (1, 2, 3)]
    assert peak_bytes(buffers) <= arena(buffers, pack(buffers, steps=200)) < peak_bytes(buffers) * 5 // 4


def test_nothing_empty_or_never_live_takes_room():
    assert pack([]) == []
    assert peak_bytes([]) == 0
    assert pack([(0, 5, 0), (2, 2, 100), (0, 5, 8)]) == [0, 0, 0]
    assert peak_bytes([(0, 5, 0), (2, 2, 100), (0, 5, 8)]) == 8


def test_a_buffer_can_start_where_another_ends():
    assert pack([(0, 1, 8), (1, 2, 8)]) == [0, 0]


def test_numpy_rows_and_generators_are_accepted():
    buffers = [(0, 2, 8), (1, 3, 4)]
    assert pack(np.array(buffers)) == pack(iter(buffers)) == [0, 8]


@pytest.mark.parametrize("function", [pack, peak_bytes])
@pytest.mark.parametrize(
    ("buffer", "message"),
    [
        ((0, 1), "three integers"),
        ((0, 1, 2, 3), "three integers"),
        ((0, 1, 2.0), "three integers"),
        ("012", "three integers"),
        (None, "three integers"),
        ((3, 1, 8), "lower <= upper"),
        ((0, 1, -8), "size -8"),
    ],
)
def test_a_malformed_buffer_is_named(function, buffer, message):
    with pytest.raises(InputError, match=f"buffer 1 .*{message}"):
        function([(0, 1, 8), buffer])


@pytest.mark.parametrize(
    ("name", "value"),
    [("buffers", None), ("steps", -1), ("steps", 1.5)]
    + [("time_limit", value) for value in (-1, None, "1", float("nan"), float("inf"))],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(InputError, match=f"{name} is"):
        pack(**{"buffers": [(0, 1, 8)], name: value})
