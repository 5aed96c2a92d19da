"""The kernel IR: one fused loop nest, as immutable data. Triton and C share its meaning and schedule it separately.

Rows are independent of each other. Every `Reduce` runs over all the columns of one row, so its value depends on the
row alone. A store happens once for each combination of the rows and, if it depends on them, the columns. A kernel
has columns only if it has reductions or stores a value for each row. Kernels name slots and not buffers, so repeated
layers give equal kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from nox import symbolic as S
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.graph import Operation, map_dims
from nox.ir.scalar import Scalar
from nox.symbolic import Dim, Shape, Sym

COMPUTED = -1
"""The slot of a template's first operand if it lies in no buffer, because the template's prologue computes it."""


def extent(axis: Sym) -> Dim:
    """The number of values that an axis takes."""
    return axis.limit + 1


def flattened(axes: Sequence[Sym]) -> Dim:
    """The place among all combinations of the axes, with the last moving fastest."""
    return S.flatten(axes, [extent(axis) for axis in axes])


@dataclass(frozen=True)
class Slot:
    """A buffer parameter. A slot that is written may be the same memory as one that is read at the same offsets."""

    dtype: DataType
    written: bool = False


@dataclass(frozen=True)
class Store:
    """Writes `value` where `guard` holds. With `combine`, a scalar op, it is merged with what the element holds."""

    slot: int
    offset: Dim  # in elements
    value: Scalar
    guard: Scalar | None = None
    combine: str | None = None


@dataclass(frozen=True)
class Lookup:
    """Names an integer that comes from data, so that offsets can use it. The value is always in the symbol's range."""

    symbol: Sym
    value: Scalar


@dataclass(frozen=True)
class Operand:
    """Where the elements of a template's operand lie: `offset` is an expression over `axes`, one for each dim."""

    slot: int
    dtype: DataType
    axes: tuple[Sym, ...]
    offset: Dim
    mask: Dim = 1  # where it is 0 the element is the op's padding; it never depends on the last axis

    @property
    def shape(self) -> Shape:
        return tuple(map(extent, self.axes))

    @property
    def strides(self) -> tuple[Dim | None, ...]:
        return strides_of(self.offset, self.axes)

    def at(self, *index: Dim) -> Dim:
        """The offset of one element."""
        return S.substitute(self.offset, dict(zip(self.axes, index, strict=True)))

    def exists_at(self, *index: Dim) -> Dim:
        """The condition that an element is not padding."""
        return S.substitute(self.mask, dict(zip(self.axes, index, strict=True)))


@dataclass(frozen=True)
class ScoreModifier:
    """A computation that a template splices in, over its own axes. That of attention starts from a `Hole`.

    That of a matmul is its prologue: an element of the first operand, whose reductions run along the last axis.
    """

    axes: tuple[Sym, ...]
    value: Scalar
    factor: Scalar | None = None  # by which dropout multiplies the score's weight
    slope: Scalar | None = None  # the gradient of the hole "score", from that of `value` in the hole "slope"

    @property
    def roots(self) -> tuple[Scalar, ...]:
        return tuple(each for each in (self.value, self.factor, self.slope) if each is not None)

    def map_scalars(self, rewrite: Callable[[Scalar], Scalar]) -> ScoreModifier:
        factor, slope = (each and rewrite(each) for each in (self.factor, self.slope))
        return ScoreModifier(self.axes, rewrite(self.value), factor, slope)


@dataclass(frozen=True)
class Template:
    """A hand-scheduled body. It computes the hole "result" for each point of the kernel's rows, which are the dims of
    the operation's result, and hands it to the kernel's stores.

    If they also use the hole "partner", they run only at even places of the last axis, and that is the next element.
    """

    op: Operation
    operands: tuple[Operand, ...]
    modifier: ScoreModifier | None
    scratch: int | None  # the slot of its workspace
    others: tuple[int, ...] = ()  # the slots of the operation's further results, which it fills in row-major order
    partials: int | None = None  # the two slots through which programs share a sum
    counters: int | None = None
    flags: int | None = None  # the slot in which an earlier launch says where a mask must not be relied on


@dataclass(frozen=True)
class DimTable:
    """Some of a kernel's dims lie in a slot, from the element `first` on. Its grid may then have surplus programs."""

    slot: int
    first: Sym
    symbols: tuple[Sym, ...]
    is_gated: bool  # the kernel does nothing if the slot's element 0 is 0


@dataclass(frozen=True)
class Kernel:
    rows: tuple[Sym, ...]  # outermost first
    columns: tuple[Sym, ...]
    stores: tuple[Store, ...]
    lookups: tuple[Lookup, ...]  # each may use those before it
    slots: tuple[Slot, ...]
    dims: tuple[Sym, ...] = ()  # the integer parameters
    template: Template | None = None
    collides: bool = False  # two rows may store to one element, as in a scatter
    table: DimTable | None = None

    def roots(self) -> Iterator[Scalar]:
        yield from (lookup.value for lookup in self.lookups)
        for store in self.stores:
            yield from (store.value, store.guard) if store.guard else (store.value,)
        if self.template and self.template.modifier:
            yield from self.template.modifier.roots

    @cached_property
    def scalars(self) -> tuple[Scalar, ...]:
        """Every node, each after its operands."""
        return tuple(K.walk(self.roots()))

    def index_expressions(self) -> list[Dim]:
        """The offsets, masks and index values in the body."""
        return [*(dim for scalar in self.scalars for dim in scalar.dims), *(store.offset for store in self.stores)]

    def axes_of(self, item: Scalar | Store | Dim) -> frozenset[Sym]:
        """The axes that a value, a store or an index depends on, also by way of lookups."""
        if isinstance(item, Store):
            parts: list[Scalar | Dim] = [item.offset, item.value, *([item.guard] if item.guard else [])]
            return frozenset().union(*map(self.axes_of, parts))
        if isinstance(item, Scalar):
            return self._dependence[item]
        return _axes_of_dims([item], self._dependence)

    @cached_property
    def _dependence(self) -> dict[Scalar | Sym, frozenset[Sym]]:
        found: dict[Scalar | Sym, frozenset[Sym]] = {}
        modifier_axes = self.template.modifier.axes if self.template and self.template.modifier else ()
        for scalar in self.scalars:
            axes = _axes_of_dims(scalar.dims, found).union(*(found[operand] for operand in scalar.operands))
            if isinstance(scalar, K.Hole):
                axes = S.symbols(*(self.rows if scalar.name in ("result", "partner") else modifier_axes))
            found[scalar] = axes - {*self.columns, *modifier_axes[-1:]} if isinstance(scalar, K.Reduce) else axes
            found.update((lookup.symbol, found[scalar]) for lookup in self.lookups if lookup.value is scalar)
        return found

    def may_overwrite(self, read: int, written: int) -> bool:
        """Whether two slots may be the same memory: each element is then read only by the step that writes it."""
        stores = [store for store in self.stores if store.slot == written]
        if len(stores) != 1 or self.collides or self.slots[read].dtype is not self.slots[written].dtype:
            return False
        if self.template:
            in_modifier = K.walk(self.template.modifier.roots if self.template.modifier else [])
            slots = [
                *(operand.slot for operand in self.template.operands),
                *(getattr(s, "slot", None) for s in in_modifier),
            ]
            if read in slots:
                return False
        loads = [scalar for scalar in self.scalars if isinstance(scalar, K.Load) and scalar.slot == read]
        # What is stored once for a row is stored between the reductions and the last sweep.
        swept = K.walk(s.value for s in self.stores if not self.axes_of(s).isdisjoint(self.columns))
        is_plain = not self.lookups and not any(store.guard for store in self.stores)
        axes = self.rows if is_plain and set(loads).isdisjoint(swept) else (*self.rows, *self.columns)
        everywhere = {axis for axis in axes if axis.limit != 0} <= self.axes_of(stores[0].offset)
        return everywhere and all(load.offset == stores[0].offset for load in loads)

    @property
    def copied(self) -> Dim | None:
        """The number of elements, if all that the kernel does is to copy them from one slot to the other in order."""
        store = self.stores[0]
        if len(self.slots) != 2 or len(self.stores) > 1 or len(self.rows) > 1:
            return None
        if self.template or store.guard or store.combine:
            return None
        position = self.rows[0] if self.rows else 0
        same = isinstance(store.value, K.Load) and store.value.dims == (position, 1) and store.offset == position
        return S.product(map(extent, self.rows)) if same else None

    def map_scalars(self, rewrite: Callable[[Scalar], Scalar]) -> Kernel:
        """Applies `rewrite` to what the stores and the lookups compute."""
        stores = (replace(s, value=rewrite(s.value), guard=s.guard and rewrite(s.guard)) for s in self.stores)
        lookups = (replace(each, value=rewrite(each.value)) for each in self.lookups)
        return replace(self, stores=tuple(stores), lookups=tuple(lookups))

    def map_dims(self, change: Callable[[Dim], Dim]) -> Kernel:
        """Applies `change` to the body. The lists of rows, columns and dims are the caller's to replace."""
        rewrite = K.dim_rewriter(change)
        stores = tuple(replace(store, offset=change(store.offset)) for store in self.stores)
        lookups = tuple(replace(each, symbol=map_dims(each.symbol, change)) for each in self.lookups)
        template = self.template
        if template:
            modifier = template.modifier and replace(
                template.modifier.map_scalars(rewrite), axes=map_dims(template.modifier.axes, change)
            )
            template = replace(map_dims(replace(template, modifier=None), change), modifier=modifier)
        return replace(self, stores=stores, lookups=lookups, template=template).map_scalars(rewrite)


def strides_of(offset: Dim, axes: Sequence[Sym]) -> tuple[Dim | None, ...]:
    """How far `offset` moves for one step along each axis; None where the steps are not all alike."""
    strides: list[Dim | None] = []
    for axis in axes:
        stride, rest = S.split(offset, axis)
        uneven = axis in S.symbols(rest) or any(sym.kind == "axis" for sym in S.symbols(stride))
        strides.append(None if uneven else stride)
    return tuple(strides)


def _axes_of_dims(dims: Sequence[Dim], found: dict[Scalar | Sym, frozenset[Sym]]) -> frozenset[Sym]:
    return frozenset().union(*(found.get(sym, {sym}) for sym in S.symbols(*dims) if sym.kind == "axis"))
