"""Chooses attention's tiles, and among how many programs it splits the keys.

The *rows* of a tile are queries, each once for every head of a group that shares keys and values. A tile is given as
(rows, keys of a step).
"""

from __future__ import annotations

from dataclasses import replace

from nox import symbolic as S
from nox.codegen.attention_groups import group_size
from nox.codegen.triton import splitting, template
from nox.codegen.triton.schedule import VECTOR_BYTES, coarsening, longest
from nox.codegen.triton.spec import Settings, Variant
from nox.codegen.triton.tile import SMALLEST_SIDE, power_of_two
from nox.dtypes import DataType
from nox.ir.kernel import Kernel, Operand, extent
from nox.symbolic import Dim

KEY_RUN = 8  # a part of a split is made of runs of so many keys
_MOST_WHOLE_KEYS = 64  # so few cost less than the merging of parts would
_MOST_PARTS = 32  # one program merges them all
_LARGEST_GROUP = 256
_BUSY_INTERPRETED = 4  # programs, of which each costs milliseconds there

# By the bytes of an element and the padded head dim up to which the registers suffice.
_TILES = {
    (2, 64): [Variant((64, 64), 4, 2), Variant((128, 64), 8, 3), Variant((64, 32), 4, 3)],
    (2, 128): [Variant((64, 32), 4, 2), Variant((128, 32), 8, 2), Variant((128, 64), 8, 2)],
    (2, 256): [Variant((32, 32), 4, 1), Variant((32, 16), 4, 2)],
    (4, 32): [Variant((64, 32), 4, 2), Variant((32, 32), 4, 2)],
    (4, 64): [Variant((64, 16), 4, 2), Variant((32, 32), 4, 2)],
    (4, 128): [Variant((16, 32), 4, 1), Variant((16, 16), 4, 2)],
    (4, 256): [Variant((16, 16), 8, 1)],
}
# For few rows or a small grid. Such a program waits for memory, so it keeps more keys in flight.
_LOW_TILES = {
    (2, 64): Variant((16, 64), 4, 3),
    (2, 128): Variant((16, 64), 4, 2),
    (2, 256): Variant((16, 32), 4, 2),
    (4, 32): Variant((16, 32), 4, 3),
    (4, 64): Variant((16, 32), 4, 3),
    (4, 128): Variant((16, 32), 4, 2),
    (4, 256): Variant((16, 16), 8, 1),
}
# For a gradient, as (own rows, rows of the other side in a step).
_GRADIENT_TILES = {
    (2, 64): [Variant((64, 32), 4, 2), Variant((32, 32), 4, 2)],
    (2, 128): [Variant((64, 16), 4, 2), Variant((32, 32), 4, 2)],
    (2, 256): [Variant((16, 16), 4, 1)],
    (4, 32): [Variant((32, 16), 4, 2), Variant((16, 32), 4, 2)],
    (4, 64): [Variant((32, 16), 4, 2), Variant((16, 16), 4, 2)],
    (4, 128): [Variant((16, 16), 4, 1)],
    (4, 256): [Variant((16, 16), 8, 1)],
}


def heads_in_tile(kernel: Kernel) -> int:
    """A ragged batch has one, since its blocks are found by the queries alone."""
    return 1 if _is_ragged(kernel) else group_size(kernel, _LARGEST_GROUP)


def padded_width(operand: Operand, settings: Settings) -> int:
    return max(power_of_two(longest(operand.axes[-1:], settings)), SMALLEST_SIDE)


def variants(kernel: Kernel, settings: Settings) -> list[Variant]:
    return list(dict.fromkeys([*_high_tiles(kernel, settings), *(each for _, each in by_size(kernel, settings))]))


def _high_tiles(kernel: Kernel, settings: Settings) -> list[Variant]:
    q, k, v, *offsets = _operands(kernel)
    options = _TILES[_kind(kernel, settings)]
    if any(_burdens(kernel, settings)):
        options = sorted(options, key=lambda variant: variant.tile[0])
    head_dim = max(longest(operand.axes[-1:], settings) for operand in (q, v))
    sizes = [settings.domain.maximum(n) for n in (_rows(kernel), k.shape[-2])]
    is_banked = template.section(q.dtype, sizes[1], SMALLEST_SIDE) is not None
    holds_keys = not all(gpu.has_asynchronous_dots for gpu in settings.gpus)
    if is_banked and holds_keys and head_dim > 64 and q.dtype.itemsize == 2:
        options = [Variant((32, 32), 4, options[0].num_stages)]  # higher ones leave no registers for the banked sums
    if offsets:  # a segment wastes half a block, so blocks are half as high as the segments of a full batch are long
        sizes[0] //= 2 * max(longest(offsets[0].axes, settings) - 1, 1)
        if q.dtype is DataType.FLOAT32 and head_dim > 64:  # a longer step leaves no registers for the segment's ends
            sizes[1] = SMALLEST_SIDE

    def fitted(variant: Variant) -> Variant:
        programs = settings.domain.maximum(_blocks(kernel, variant.tile[0]))
        scale = coarsening(programs, 4) if settings.interpreted else 1
        tile = tuple(_fitted(side * scale, n) for side, n in zip(variant.tile, sizes))
        filled = max(tile[0] * power_of_two(head_dim) * q.dtype.itemsize // (32 * VECTOR_BYTES), 1)  # warps, by a block
        stages = 1 if all(_burdens(kernel, settings)) else variant.num_stages
        return Variant(tile, min(variant.num_warps, filled) if offsets else variant.num_warps, stages)

    return list(map(fitted, options))


def gradient_variants(kernel: Kernel, settings: Settings, others: Dim, terms: Dim) -> list[Variant]:
    """A program passes `others` rows for each member of a group, and each of its sums has `terms` in all."""
    q, _, v = _operands(kernel)[3:6]
    options = _GRADIENT_TILES[_kind_of(q, v, settings)]
    if q.dtype is DataType.FLOAT32 and template.section(q.dtype, settings.domain.maximum(terms), SMALLEST_SIDE):
        options = options[-1:]  # a higher one leaves no registers for the banked sums
    sizes, scale = (
        (longest(kernel.rows[-2:-1], settings), settings.domain.maximum(others)),
        2 if settings.interpreted else 1,
    )
    tiles = (tuple(_fitted(side * scale, n) for side, n in zip(each.tile, sizes)) for each in options)
    return list(dict.fromkeys(replace(each, tile=tile) for each, tile in zip(options, tiles)))


def by_size(kernel: Kernel, settings: Settings) -> list[tuple[Dim, Variant]]:
    """High tiles where over half their rows are real and they keep the GPU busy, and otherwise the lowest."""
    high = _high_tiles(kernel, settings)[0]
    if _is_ragged(kernel):
        return [(1, high)]
    low, height = _LOW_TILES[_kind(kernel, settings)], high.tile[0]
    step = _fitted(low.tile[1], longest(_operands(kernel)[1].axes[-2:-1], settings))
    low = Variant((SMALLEST_SIDE, step), low.num_warps, 1 if all(_burdens(kernel, settings)) else low.num_stages)
    busy = _BUSY_INTERPRETED if settings.interpreted else _busy(settings)
    tests = S.ge(_rows(kernel), max(height // 2, SMALLEST_SIDE) + 1), S.ge(_blocks(kernel, height), busy)
    suits = S.product(test for test in tests if settings.domain.maximum(S.negate(test)))
    return [(suits, high), (1, low)] if height > SMALLEST_SIDE and settings.domain.maximum(suits) else [(1, low)]


def split(kernel: Kernel, settings: Settings, variant: Variant) -> splitting.Split | None:
    """The lowest tiles split their keys: into as many parts as fit the processors, or as it takes to keep them busy."""
    if _is_ragged(kernel) or variant.tile[0] > SMALLEST_SIDE:
        return None
    _, k, v = _operands(kernel)
    blocks, keys = _blocks(kernel, SMALLEST_SIDE), k.shape[-2]
    some = S.maximum(blocks, 1)
    wanted = S.maximum(splitting.processors(settings) // some, (_busy(settings) - 1) // some + 1)
    possible = S.minimum(keys // KEY_RUN, _MOST_PARTS) * S.ge(keys, _MOST_WHOLE_KEYS + 1)
    shapes = [(SMALLEST_SIDE, 1), (SMALLEST_SIDE, 1), (SMALLEST_SIDE, padded_width(v, settings))]
    return splitting.split(blocks, S.minimum(wanted, possible), shapes, settings)


def _busy(settings: Settings) -> int:
    """The programs that three quarters of the processors need."""
    return -(-3 * splitting.processors(settings) // 4)


def _burdens(kernel: Kernel, settings: Settings) -> tuple[bool, bool]:
    """These take more registers: the queries where there are no tensor cores, and keys or values that are widened."""
    q, k, v, *_ = _operands(kernel)
    lacks_tensor_cores = q.dtype is DataType.FLOAT32 and not all(gpu.has_fast_tf32 for gpu in settings.gpus)
    return lacks_tensor_cores, {k.dtype, v.dtype} != {q.dtype}


def _operands(kernel: Kernel) -> tuple[Operand, ...]:
    assert kernel.template
    return kernel.template.operands


def _is_ragged(kernel: Kernel) -> bool:
    return len(_operands(kernel)) > 3


def _kind(kernel: Kernel, settings: Settings) -> tuple[int, int]:
    q, _, v, *_ = _operands(kernel)
    return _kind_of(q, v, settings)


def _kind_of(q: Operand, v: Operand, settings: Settings) -> tuple[int, int]:
    width = max(padded_width(q, settings), padded_width(v, settings))
    return next((size, most) for size, most in _TILES if size == q.dtype.itemsize and width <= most)


def _rows(kernel: Kernel) -> Dim:
    return extent(kernel.rows[-2]) * heads_in_tile(kernel)


def _blocks(kernel: Kernel, height: int) -> Dim:
    groups = S.product(map(extent, kernel.rows[:-2])) // heads_in_tile(kernel)
    return groups * S.ceildiv(_rows(kernel), height)


def _fitted(side: int, longest: int) -> int:
    return max(min(side, power_of_two(longest)), SMALLEST_SIDE)
