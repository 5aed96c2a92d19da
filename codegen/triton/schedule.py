"""Chooses the tile of a generic kernel from its accesses, the domain and the GPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nox import symbolic as S
from nox.codegen.triton.body import ATOMICS
from nox.codegen.triton.spec import Settings, Variant
from nox.codegen.triton.tile import is_multiple, power_of_two
from nox.ir import scalar as K
from nox.ir.kernel import Kernel, extent, flattened, strides_of
from nox.symbolic import Dim, Sym

VECTOR_BYTES = 16
LONGEST_HELD = 8192  # a row of fixed length that still lies in registers
LONGEST_STEP = 1024  # of a loop over a row
SHORTEST_RUN = 8  # fewer consecutive elements than this do not deserve a side of their own
SHORTEST_ALIGNED = 64  # in a shorter row, little would be left between the ragged ends
MOST_INTERPRETED = 256  # programs, beyond which the interpreter gets larger tiles


@dataclass(frozen=True)
class Stream:
    """An access that moves a different element at nearly every point of the kernel."""

    offset: Dim
    itemsize: int


def streams(kernel: Kernel) -> list[Stream]:
    """The loads and then the stores that depend on the most axes."""
    accesses = [(s.offset, s.dtype) for s in kernel.scalars if isinstance(s, K.Load)]
    accesses += [(store.offset, store.value.dtype) for store in kernel.stores]
    most = max(len(kernel.axes_of(offset)) for offset, _ in accesses)
    return [Stream(offset, dtype.itemsize) for offset, dtype in accesses if len(kernel.axes_of(offset)) == most]


def group_of(kernel: Kernel) -> int:
    """How many consecutive elements a thread must hold for every stream to move 16 bytes at once."""
    return VECTOR_BYTES // min(stream.itemsize for stream in streams(kernel))


def longest(axes: Sequence[Sym], settings: Settings) -> int:
    return settings.domain.maximum(S.product(map(extent, axes)))


def ordered_axes(kernel: Kernel) -> tuple[Sym, ...] | None:
    """For a scatter that has no atomic, the axes along which updates may meet. One program takes these in order."""
    merging = [store for store in kernel.stores if store.combine]
    if all(store.value.dtype in ATOMICS.get(store.combine or "", ()) for store in merging):
        return None
    strides = [strides_of(store.offset, kernel.rows) for store in merging]
    return tuple(axis for axis, *steps in zip(kernel.rows, *strides) if None in steps or 0 in steps)


def divided_at(kernel: Kernel, settings: Settings) -> int | None:
    """How many axes lie on the first side, if the tile of a kernel without reductions should have two.

    That is so if a stream is contiguous along another axis than the last, as in a transpose, or if one loaded value
    serves a whole run along the last.
    """
    if len(kernel.rows) < 2:
        return None
    for stream in streams(kernel):
        strides = strides_of(stream.offset, kernel.rows)
        if 1 in strides[:-1] and strides[-1] not in (0, 1, None):
            count = strides.index(1) + 1
            if longest(kernel.rows[count:], settings) >= SHORTEST_RUN:
                return count
    loaded = (kernel.axes_of(scalar) for scalar in kernel.scalars if isinstance(scalar, K.Load))
    is_shared = any(axes and kernel.rows[-1] not in axes for axes in loaded)
    return len(kernel.rows) - 1 if is_shared and is_multiple(extent(kernel.rows[-1]), 64) else None


def contiguous_row(kernel: Kernel, settings: Settings) -> Sym | None:
    """The row along which a reduction should lay its threads, if its columns are not where memory is contiguous."""
    if not kernel.rows:
        return None
    offset = streams(kernel)[0].offset
    steps, inner = strides_of(offset, kernel.rows), kernel.columns[-1:]
    if strides_of(offset, inner) == (1,):
        is_window = len(kernel.columns) > 1 and longest(inner, settings) < SHORTEST_RUN
        return kernel.rows[-1] if is_window else None
    return next((axis for axis, step in zip(kernel.rows[::-1], steps[::-1]) if step == 1), None)


def variants(kernel: Kernel, settings: Settings) -> list[Variant]:
    """The tile of each is (rows,) or (rows, columns). A transpose divides its rows between the two."""
    group = group_of(kernel)
    # Each thread should have two accesses in flight, unless a long computation needs the registers.
    each = max(group, 8 if len(kernel.scalars) <= 48 else 4)
    if (ordered := ordered_axes(kernel)) is not None:
        tiles = _fitted([(128,), (32,)], [longest([axis for axis in kernel.rows if axis not in ordered], settings)])
        return [Variant(tile, max(1, tile[0] // 32)) for tile in tiles]
    if kernel.columns:
        tiles, sizes = _reduction_tiles(kernel, settings, each), [longest(kernel.rows, settings)]
    elif (count := divided_at(kernel, settings)) is not None:
        sizes = [longest(kernel.rows[:count], settings), longest(kernel.rows[count:], settings)]
        run = power_of_two(longest(kernel.rows[count - 1 : count], settings))
        tiles = [(min(down, run), down * across // min(down, run)) for down, across in ((32, 64), (16, 64), (64, 64))]
    else:
        tiles, sizes = [(128 * each,), (64 * each,), (256 * each,)], [longest(kernel.rows, settings)]
    tiles = _fitted(tiles, sizes)
    if settings.interpreted:
        programs = S.product(-(-size // side) for size, side in zip(sizes, tiles[0]))
        tiles = [(tiles[0][0] * coarsening(S.bounds(programs)[1]), *tiles[0][1:])]
    return [Variant(tile, min(max(S.bounds(S.product(tile))[1] // (32 * each), 1), 16)) for tile in tiles]


def coarsening(programs: int, most: int = 16) -> int:
    """By how much the interpreter's tiles exceed a GPU's. A small domain runs the very source that a GPU would."""
    return min(power_of_two(programs // MOST_INTERPRETED), most)


def _reduction_tiles(kernel: Kernel, settings: Settings, each: int) -> list[tuple[int, ...]]:
    rows, length, group = longest(kernel.rows, settings), longest(kernel.columns, settings), group_of(kernel)
    if contiguous_row(kernel, settings) is not None:
        serial = (128 * max(group, 4), 1)
        shared = [(down, min(256 * each // down, power_of_two(length))) for down in (8 * group, 16 * group)]
        fills_gpu = rows >= serial[0] * settings.gpus[0].processors
        return [serial, *shared] if length <= (256 if fills_gpu else 16) else [*shared]
    held = power_of_two(length if row_origin(kernel, settings) == 0 else length + group - 1)
    is_fixed = isinstance(S.product(map(extent, kernel.columns)), int)
    is_light = sum(isinstance(scalar, K.Load) for scalar in kernel.scalars) <= 6 and len(kernel.scalars) <= 64
    across = held if held <= (LONGEST_HELD if is_fixed and is_light else LONGEST_STEP) else LONGEST_STEP
    choices = [(across, 128), (across, 32), (across, 256), (min(held, LONGEST_STEP // 4), 128)]
    return [(max(threads * each // columns, 1), columns) for columns, threads in choices]


def row_origin(kernel: Kernel, settings: Settings) -> Dim:
    """Where the rows of the first stream begin, if they are contiguous, worth aligning, and not aligned already."""
    rows, columns = (kernel.rows[:-1], kernel.rows[-1:]) if kernel.template else (kernel.rows, kernel.columns)
    if longest(columns, settings) < SHORTEST_ALIGNED:
        return 0
    origin = streams(kernel)[0].offset - flattened(columns)
    is_plain = {sym for sym in S.symbols(origin) if sym.kind == "axis"} <= set(rows)
    return origin if is_plain and S.nonnegative(origin) and not is_multiple(origin, group_of(kernel)) else 0


def _fitted(tiles: Sequence[tuple[int, ...]], sizes: Sequence[int]) -> list[tuple[int, ...]]:
    """The distinct tiles, with their first sides no longer than the domain can fill."""
    fitted = ((*(min(side, power_of_two(n)) for side, n in zip(tile, sizes)), *tile[len(sizes) :]) for tile in tiles)
    return list(dict.fromkeys(fitted))
