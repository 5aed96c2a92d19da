import itertools
from random import Random

import pytest

from nox.errors import DeviceError, InputError
from nox.memory.allocator import BestFitAllocator


def best_fit(used, size):
    """The offset that best fit picks, worked out from the set of used bytes."""
    top = max(used, default=-1) + 1
    runs = [list(run) for taken, run in itertools.groupby(range(top), used.__contains__) if not taken]
    return min(((len(run), run[0]) for run in runs if len(run) >= size), default=(0, top))[1]


@pytest.mark.parametrize("alignment", [1, 3, 8])
@pytest.mark.parametrize("seed", range(3))
def test_random_use_matches_a_byte_by_byte_model(seed, alignment):
    random, allocator = Random(seed), BestFitAllocator(alignment=alignment)
    live, used, peak = [], set(), 0
    for _ in range(400):
        if live and random.random() < 0.48:
            offset, size, padded = live.pop(random.randrange(len(live)))
            allocator.free(offset, size)
            used -= set(range(offset, offset + padded))
        else:
            size = random.randint(1, 30)
            padded = -(-size // alignment) * alignment
            offset = allocator.allocate(size)
            assert offset == best_fit(used, padded)
            assert offset % alignment == 0
            live.append((offset, size, padded))
            used |= set(range(offset, offset + padded))
            peak = max(peak, offset + padded)
        assert allocator.peak_bytes == peak


@pytest.mark.parametrize("order", list(itertools.permutations([0, 10, 20])))
def test_neighbours_merge_in_any_order(order):
    allocator = BestFitAllocator(capacity=40)
    assert [allocator.allocate(10) for _ in range(4)] == [0, 10, 20, 30]
    for offset in order:
        allocator.free(offset, 10)
    assert allocator.allocate(30) == 0


def test_a_full_arena_reports_its_free_space_and_stays_usable():
    allocator = BestFitAllocator(capacity=25)
    first, _ = allocator.allocate(10), allocator.allocate(10)
    allocator.free(first, 10)
    with pytest.raises(DeviceError, match=r"12 bytes: 15 of 25 are free .* has 10"):
        allocator.allocate(12)
    assert [allocator.allocate(10), allocator.allocate(5)] == [0, 20]


def test_double_unknown_and_missized_frees_are_refused():
    allocator = BestFitAllocator()
    offset = allocator.allocate(16)
    with pytest.raises(InputError, match="no live block starts at offset 4"):
        allocator.free(4, 12)
    with pytest.raises(InputError, match="has 16 bytes, not 8"):
        allocator.free(offset, 8)
    allocator.free(offset, 16)
    with pytest.raises(InputError, match="already freed"):
        allocator.free(offset, 16)


def test_an_empty_block_disturbs_nothing():
    allocator = BestFitAllocator()
    allocator.allocate(8)
    allocator.free(allocator.allocate(0), 0)
    assert allocator.allocate(8) == 8


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("capacity", lambda: BestFitAllocator(capacity=-1)),
        ("alignment", lambda: BestFitAllocator(alignment=0)),
        ("size", lambda: BestFitAllocator().allocate(-1)),
        ("size", lambda: BestFitAllocator().allocate(1.5)),
        ("offset", lambda: BestFitAllocator().free(None, 1)),
    ],
)
def test_a_bad_argument_is_named(name, call):
    with pytest.raises(InputError, match=f"{name} is .*expected an integer"):
        call()
