"""Lets the kernels of a run read their dims from the arena, so that one CUDA graph serves many shapes.

The run's first kernel takes the host's integers and fills a table. Only its node of the graph changes with the shape.
The other kernels may then be launched with more programs than they need, and those return at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from nox import symbolic as S
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.kernel import DimTable, Kernel, Slot, Store
from nox.ir.scalar import Scalar
from nox.runtime import program as P
from nox.runtime.program import Buffer, Launch, Step
from nox.symbolic import Dim, Shape

FIRST_DIM = S.symbol("first_dim", 0, 2**20, "bound")
"""The parameter that says where in the table a launch's dims begin, so that equal kernels stay equal."""


def with_table(run: Sequence[Step], device: str, gate: tuple[Scalar, Buffer] | None = None) -> list[Step]:
    """`gate` is a condition on a buffer, which it loads from slot 1. Unless it holds, the run does nothing."""
    launches = [step for step in P.walk(run) if isinstance(step, Launch)]
    values = [K.cast(gate[0], DataType.INT64)] if gate else []
    starts: dict[Shape, int] = {}
    for dims in dict.fromkeys(map(_varying, launches)):
        starts[dims] = len(values)
        values += map(K.index, dims)
    if not values:
        return list(run)
    table = Buffer("dims", "temporary", DataType.INT64, device, len(values))

    def reading(step: Step) -> Step:
        if not isinstance(step, Launch):
            return P.map_blocks(step, lambda block: tuple(map(reading, block)))
        if not (gate or _varying(step)):
            return step
        kernel = step.kernel
        symbols = tuple(sym for sym, dim in zip(kernel.dims, step.dims) if not isinstance(dim, int))
        kernel = replace(
            kernel,
            slots=(*kernel.slots, Slot(table.dtype)),
            dims=(*kernel.dims, FIRST_DIM),
            table=DimTable(len(kernel.slots), FIRST_DIM, symbols, gate is not None),
        )
        dims = (*step.dims, starts[_varying(step)])
        return structs.replace(step, kernel=kernel, buffers=(*step.buffers, table), dims=dims)

    return [storing("set_dims", table, values, [gate[1]] if gate else []), *map(reading, run)]


def storing(label: str, target: Buffer, values: Sequence[Scalar], sources: Sequence[Buffer] = ()) -> Launch:
    """One program that fills a buffer with a few scalars. Its parameters are plain symbols, and no formulas."""
    stores = tuple(Store(0, place, value) for place, value in enumerate(values))
    slots = (Slot(target.dtype, written=True), *(Slot(source.dtype) for source in sources))
    kernel = Kernel((), (), stores, (), slots)
    dims = tuple(S.ordered(S.symbols(*kernel.index_expressions())))
    return Launch(replace(kernel, dims=dims), (target, *sources), dims, target.device, label, ())


def _varying(launch: Launch) -> tuple[Dim, ...]:
    return tuple(dim for dim in launch.dims if not isinstance(dim, int))
