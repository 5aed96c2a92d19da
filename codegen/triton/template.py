"""What the printers of templates share: the sides of the result, the operands and the fused epilogue."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nox import symbolic as S
from nox.codegen.render import render
from nox.codegen.triton import spelling
from nox.codegen.triton.body import TritonBody, loaded
from nox.codegen.triton.frame import Definition, Frame, defined
from nox.codegen.triton.spec import Settings
from nox.codegen.triton.tile import ACROSS, Side, Tile
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.kernel import Operand, extent
from nox.symbolic import Dim, Sym

BANKING_VARIABLES = ("section", "banked", "banked_peak", "banked_total", "banked_fading")
# By the bytes of an operand: the longest sum that is left whole, and the additions of a section of a longer one.
_LONGEST_WHOLE, _SECTION_ADDITIONS = {4: 4096, 2: 65536}, {4: 512, 2: 8192}


def section(dtype: DataType, length: int, step: int, lanes: int = 1) -> int | None:
    """After how many terms a loop must bank its running sums, if it must. `lanes` sums share the terms of a step.

    Each addition to a float32 sum rounds, and on tensor cores always towards zero, so the error grows with their
    number. A result of 16 bits hides that for longer.
    """
    if dtype.compute is not DataType.FLOAT32:
        return None
    terms = max(_SECTION_ADDITIONS[dtype.itemsize] * lanes, step)
    return terms if length > max(_LONGEST_WHOLE[dtype.itemsize], terms) else None


def side(frame: Frame, name: str, axis: Sym, size: int, lie: str = "", group: int = 1, origin: Dim = 0) -> Side:
    """A side along one axis, which the template calls `name`."""
    return Side(frame, name, [frame.alias(axis, name)], size, lie, group, origin)


def batch_sides(frame: Frame, axes: Sequence[Sym]) -> list[Side]:
    """A program takes one point of each of these axes."""
    return [side(frame, frame.variable(("batch", i), f"b{i}"), axis, 1) for i, axis in enumerate(axes)]


def index_of(sides: Sequence[Side]) -> list[Dim]:
    return [0 if extent(each.position) == 1 and each.size == 1 else each.position for each in sides]


def tile_of(*sides: Side) -> Tile:
    return Tile(sides[0].frame, *sorted(sides, key=lambda each: each.lie))


def load(operand: Operand, *sides: Side, padded: bool = True) -> str:
    """A tile of an operand, with a side for each of its dims. If `padded`, it is zero past the ends."""
    access = tile_of(*sides).access(operand.slot, operand.at(*index_of(sides)), along=[each.position for each in sides])
    return loaded(access.load("0" if padded else None), operand.dtype).code


def computed(operand: Operand, load: str) -> str:
    """A loaded tile in the type that arithmetic uses."""
    return spelling.convert(spelling.Text(load), operand.dtype, operand.dtype.compute).code


def epilogue(tile: Tile, result: str, dtype: DataType) -> list[str]:
    """The kernel's stores, given the variable that holds a tile of the result, and its type."""
    if any(isinstance(scalar, K.Hole) and scalar.name == "partner" for scalar in tile.frame.kernel.scalars):
        return _paired_epilogue(tile, result, dtype)
    body = TritonBody(tile)
    body.fill("result", result, dtype)
    body.store(body.kernel.stores)
    return body.lines


def _paired_epilogue(tile: Tile, result: str, dtype: DataType) -> list[str]:
    """Splits the tile into its even and its odd columns, and stores over a tile that is half as wide."""
    kernel = tile.frame.kernel
    (columns,) = tile.sides_of(kernel.rows[-1:])
    assert columns.size >= 4 and columns.lie and columns.origin == 0, "a tile of pairs has two or more, aligned"
    axis = S.axis("pair", columns.extent // 2)
    halved = kernel.map_dims(lambda dim: S.substitute(dim, {columns.position: 2 * axis}))
    frame = tile.frame.around(replace(halved, rows=(*kernel.rows[:-1], axis)))
    pairs = Side(frame, "pair", [axis], columns.size // 2, columns.lie)
    height = math.prod(each.size for each in tile.sides) // columns.size
    if columns.lie == ACROSS:
        paired = f"tl.reshape({result}, [{height}, {pairs.size}, 2])"
    else:
        paired = f"tl.permute(tl.reshape({result}, [{pairs.size}, 2, {height}]), [0, 2, 1])"
    even, odd = frame.fresh("even"), frame.fresh("odd")
    body = TritonBody(Tile(frame, *(pairs if each is columns else each for each in tile.sides)))
    body.fill("result", even, dtype)
    body.fill("partner", odd, dtype)
    body.store(frame.kernel.stores)
    lines = [f"{even}, {odd} = tl.split({paired})", *body.lines]
    return defined(pairs.enter(columns.start and f"({columns.start}) // 2"), lines)


def lines_of(file: str, definitions: Sequence[Definition] = (), **values: Any) -> list[str]:
    """The body that a file in kernels/triton prints, after the definitions that it needs."""
    return defined(definitions, render(f"kernels/triton/{file}.py.j2", **values).rstrip().split("\n"))


def assignments(definitions: Sequence[Definition], *uses: str) -> list[str]:
    """The lines of those definitions that the given code needs."""
    return defined(definitions, uses)[: -len(uses)]


def dot_options(dtype: DataType, settings: Settings, may_split: bool = True) -> str:
    """The last argument of `nm.dot`.

    Splitting float32 operands into two TF32 halves, for three matmuls, keeps their accuracy. It pays on the large
    GPUs, but takes more registers.
    """
    if dtype is not DataType.FLOAT32:
        return ", out_dtype=tl.int32" if dtype is DataType.INT8 else ""
    exact = "tf32x3" if may_split and all(gpu.has_fast_tf32 for gpu in settings.gpus) else "ieee"
    return f', input_precision="{"tf32" if settings.tf32 else exact}"'
