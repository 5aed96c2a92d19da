"""A kernel in the making, and the `Lowering` through which primitives add to it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from nox import symbolic as S
from nox.codegen.fusion.mask_tables import Bands
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.graph import Node, Region, TensorType, Value
from nox.ir.kernel import ScoreModifier, extent
from nox.ir.scalar import Read, Scalar
from nox.ops import folding
from nox.ops.elementwise import uniform
from nox.ops.primitive import Order, Primitive, ViewPrimitive
from nox.passes.layouts import Address, is_intricate
from nox.symbolic import Dim, Shape, Sym


@dataclass(frozen=True)
class Write:
    target: Value
    index: Shape
    value: Scalar
    guard: Scalar | None = None
    combine: str | None = None


@dataclass(frozen=True)
class Fault:
    """An index from data, to be reported where `failed` holds."""

    position: Scalar
    failed: Scalar
    extent: Dim
    node: Node


@dataclass(frozen=True)
class Anchor:
    """The templated node of a group. `renaming` gives the group's axes in terms of `axes`, the dims of its result."""

    node: Node
    axes: tuple[Sym, ...]
    renaming: dict[Sym, Dim]
    operands: tuple[Address, ...]  # without the first, if `modifier` is the prologue that computes it
    modifier: ScoreModifier | None
    has_prologue: bool = False


@dataclass(eq=False)
class Group:
    """The kernel that runs in the place of `root`, once for each point of `axes`."""

    root: Node
    region: Region
    position: int
    axes: tuple[Sym, ...]  # in the order of the result's layout
    collides: bool = False
    rows: frozenset[Sym] | None = None  # the axes that its reductions keep, once it has any
    columns: tuple[Sym, ...] = ()  # some of `axes`, or new ones
    anchor: Anchor | None = None
    writes: list[Write] = field(default_factory=list)
    definitions: dict[Read, Scalar] = field(default_factory=dict)  # users before their producers
    lookups: dict[Sym, Scalar] = field(default_factory=dict)
    faults: dict[Scalar, Fault] = field(default_factory=dict)
    nodes: set[Node] = field(default_factory=set)

    @property
    def loops(self) -> tuple[Sym, ...]:
        return tuple(dict.fromkeys((*self.axes, *self.columns)))

    def keep_rows(self, rows: Collection[Sym]) -> None:
        """Divides the axes into these rows and the columns, unless that has been done."""
        if self.rows is None:
            self.rows = frozenset(rows)
            self.columns = tuple(axis for axis in self.axes if axis not in rows)

    def axes_of(self, *dims: Dim) -> set[Sym]:
        """The loop axes that the expressions depend on, also by way of lookups."""
        found: set[Sym] = set()
        for sym in S.symbols(*dims):
            if sym in self.lookups:
                for scalar in K.walk([self.lookups[sym]]):
                    found |= self.axes_of(*((*scalar.index, scalar.mask) if isinstance(scalar, Read) else scalar.dims))
            elif sym.kind == "axis":
                found.add(sym)
        return found


@dataclass(frozen=True)
class Demand:
    """A group's need for an element of a value. If a score modifier reads it, `modifier_axes` are its loops."""

    group: Group
    read: Read
    modifier_axes: tuple[Sym, ...] | None = None


class Fuser(Protocol):
    def is_rematerialised(self, value: Value) -> bool:
        """Whether the value is so cheap that each user computes it."""

    def is_mask(self, value: Value, in_mask: bool) -> bool:
        """Whether each score modifier computes it. With `in_mask` its user is such a value."""

    def bands(self, value: Value) -> Bands | None:
        """The formula by which a score modifier computes a constant, if it has one."""

    def order(self, value: Value) -> Order:
        """The value's layout."""

    def demand(self, demand: Demand) -> None:
        """Records a read. Whether it is loaded or computed is decided when fusion visits its producer."""


def fresh_axes(shape: Shape, order: Sequence[int]) -> tuple[tuple[Sym, ...], Shape]:
    """Loop axes over a shape, outermost first and without those of extent 1, and the index that they make."""
    axes = {dim: S.axis(f"i{i}", shape[dim]) for i, dim in enumerate(d for d in order if shape[d] != 1)}
    return tuple(axes.values()), tuple(axes.get(dim, 0) for dim in range(len(shape)))


def all_axes(stem: str, shape: Shape) -> tuple[tuple[Sym, ...], Shape]:
    """An axis for every dim, and the index that they make, in which an extent of 1 is plain 0."""
    axes = tuple(S.axis(f"{stem}{i}", n) for i, n in enumerate(shape))
    return axes, tuple(0 if n == 1 else axis for axis, n in zip(axes, shape))


@dataclass(frozen=True)
class Site:
    """One node being lowered into a group, under the mask of its user."""

    fuser: Fuser
    group: Group
    node: Node
    mask: Dim = 1
    modifier_axes: tuple[Sym, ...] | None = None
    in_mask: bool = False  # it is a part of a mask that a score modifier computes

    @property
    def inputs(self) -> list[TensorType]:
        return [value.type for value in self.node.inputs]

    @property
    def result(self) -> TensorType:
        return self.node.output.type

    def lower(self, index: Shape) -> Scalar:
        assert isinstance(self.node.op, Primitive)
        self.group.nodes.add(self.node)
        return self.node.op.lower(self, index)

    def read(self, operand: int, index: Shape, mask: Dim = 1) -> Scalar:
        value, mask = self.node.inputs[operand], self.mask * mask
        while (view := value.made_by(ViewPrimitive)) and value.producer:
            if is_intricate(view, index):  # the view is read like any other value, and so gets storage
                break
            self.group.nodes.add(value.producer)
            index, value = view.source_index(index, value.operands[0].shape), value.operands[0]
        if mask == 0 or 0 in value.shape:
            return K.const(0, value.dtype)
        if (number := uniform(value)) is not None:
            return K.const(number, value.dtype)
        if value.contents is not None and (value.constant is None or not S.symbols(*index)):
            return folding.element(value, index)
        if self.modifier_axes is not None and (bands := self.fuser.bands(value)):
            return bands.element(index)
        is_mask = self.modifier_axes is not None and self.fuser.is_mask(value, self.in_mask)
        if value.producer and not view and (is_mask or self.fuser.is_rematerialised(value)):
            return replace(self, node=value.producer, mask=mask, in_mask=is_mask).lower(index)
        read = Read(value.dtype.compute, value, tuple(0 if n == 1 else i for i, n in zip(index, value.shape)), mask)
        self.fuser.demand(Demand(self.group, read, self.modifier_axes))
        return read

    def store(self, index: Shape, value: Scalar, guard: Scalar | None = None, combine: str | None = None) -> None:
        self.group.writes.append(Write(self.node.output, index, value, guard, combine))

    def lookup(self, position: Scalar, extent: Dim, report: bool, wrap: bool) -> tuple[Dim, Scalar]:
        if (known := folding.known_position(position, extent, wrap)) is not None:
            return known, K.const(True, DataType.BOOL)
        if position.dtype is DataType.UINT64:  # the upper half must not turn into negative indices
            position = K.apply("min", position, K.const(DataType.INT64.limits[1], position.dtype))
        given, size, zero = K.cast(position, DataType.INT64), K.index(extent), K.index(0)
        wrapped = K.apply("where", K.apply("lt", given, zero), K.apply("add", given, size), given) if wrap else given
        valid = K.apply("and", K.apply("le", zero, wrapped), K.apply("lt", wrapped, size))
        if report:
            failed = K.apply("not", valid)
            failed = failed if self.mask == 1 else K.apply("and", failed, K.index(self.mask, DataType.BOOL))
            self.group.faults.setdefault(failed, Fault(given, failed, extent, self.node))
        safe, lookups = K.apply("where", valid, wrapped, zero), self.group.lookups
        # The limit is never below 0, because unlike a loop axis a lookup has a value even when the tensor is empty.
        name = next((sym for sym, each in lookups.items() if each is safe), None)
        name = S.axis(f"t{len(lookups)}", S.maximum(extent, 1)) if name is None else name
        lookups[name] = safe
        return name, valid

    def reduce(self, op: str, axes: Sequence[int], body: Callable[[Shape], Scalar]) -> Scalar:
        source = self.node.inputs[0]
        swept = [dim for dim in self.fuser.order(source) if dim in axes]
        extents = tuple(source.shape[dim] for dim in swept)
        if not self.group.columns:
            self.group.columns = tuple(S.axis(f"r{i}", n) for i, n in enumerate(extents))
        index: Shape = self.group.columns
        if (own := tuple(map(extent, self.group.columns))) != extents:
            index = S.unflatten(S.flatten(index, own), extents)
        element = body(tuple(index[swept.index(dim)] for dim in axes))
        return K.Reduce(element.dtype, op, element)
