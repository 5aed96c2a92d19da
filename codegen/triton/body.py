"""Prints a kernel's scalar DAG and its stores over a tile. Generic kernels and templates share it.

Atomics serve sums of 32 and 64 bits, and the minimum and maximum of such integers.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from nox import symbolic as S
from nox.codegen.triton import spelling
from nox.codegen.triton.frame import truth
from nox.codegen.triton.multiply_add import fused_sums
from nox.codegen.triton.spelling import Argument, Text
from nox.codegen.triton.tile import Tile
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.kernel import Kernel, Store
from nox.ir.scalar import Scalar

_LONGEST_INLINED = 44  # characters
_WORDS = {DataType.INT32, DataType.INT64, DataType.UINT32, DataType.UINT64}
ATOMICS = {
    "add": {*_WORDS, DataType.FLOAT32, DataType.FLOAT64},
    **dict.fromkeys(("min", "max", "and", "or", "xor"), _WORDS),  # those of floats do not pass a NaN on
}
"""The types in which a GPU merges a value into memory by itself."""


def needs(kernel: Kernel, roots: Iterable[Scalar], known: Iterable[Scalar] = ()) -> list[Scalar]:
    """The nodes that must be computed for the roots, also by way of lookups, each after its operands."""
    lookups = {lookup.symbol: lookup.value for lookup in kernel.lookups}
    stack, done, wanted = list(roots), set(known), set()
    while stack:
        scalar = stack.pop()
        if scalar not in done and scalar not in wanted:
            wanted.add(scalar)
            stack += [*scalar.operands, *(lookups[sym] for sym in S.symbols(*scalar.dims) if sym in lookups)]
    return [scalar for scalar in kernel.scalars if scalar in wanted]


def store_roots(kernel: Kernel, stores: Sequence[Store]) -> list[Scalar]:
    """The values, guards and lookups that the stores use."""
    used = S.symbols(*(store.offset for store in stores))
    own = (part for store in stores for part in (store.value, store.guard) if part)
    return [*(lookup.value for lookup in kernel.lookups if lookup.symbol in used), *own]


class TritonBody:
    """One scope of a kernel. It knows what the scopes around it have computed."""

    def __init__(self, tile: Tile, outer: TritonBody | None = None) -> None:
        self.tile, self.frame, self.kernel = tile, tile.frame, tile.frame.kernel
        self.known: dict[Scalar, Argument] = dict(outer.known) if outer else {}
        self.lines: list[str] = []
        operands = (operand for scalar in self.kernel.scalars for operand in scalar.operands)
        self._uses = Counter([*operands, *self.kernel.roots()])
        self._fused: dict[Scalar, K.Apply] = outer._fused if outer else fused_sums(self.frame.launch)

    def compute(self, roots: Iterable[Scalar]) -> None:
        """Prints what the roots need. A short value with one use is kept to be printed there."""
        for scalar in needs(self.kernel, roots, self.known):
            value = self.known[scalar] = self._spell(scalar)
            if isinstance(value, Text) and scalar not in self._fused.values():
                is_short = self._uses[scalar] == 1 and len(value.code) <= _LONGEST_INLINED
                if not is_short or isinstance(scalar, K.Load | K.Reduce):
                    self.keep(scalar)
            self._publish(scalar)

    def supply(self, scalar: Scalar, value: Text) -> None:
        """Gives the value of a reduction or a hole, which the schedule or the template has computed."""
        self.known[scalar] = value
        self.keep(scalar)
        self._publish(scalar)

    def fill(self, hole: str, variable: str, dtype: DataType) -> None:
        """Supplies the hole of this name from a variable of the given type."""
        for scalar in self.kernel.scalars:
            if isinstance(scalar, K.Hole) and scalar.name == hole:
                self.supply(scalar, spelling.convert(Text(variable), dtype, scalar.dtype))

    def keep(self, scalar: Scalar) -> None:
        """Puts a value that has been computed into a variable."""
        value = self.known[scalar]
        if isinstance(value, Text) and not value.code.isidentifier():
            self.known[scalar] = Text(self.variable(scalar))
            self.lines.append(f"{self.variable(scalar)} = {value.code}")

    def _publish(self, scalar: Scalar) -> None:
        """Defines the lookups that a value is."""
        for lookup in self.kernel.lookups:
            if lookup.value is scalar:
                index = spelling.convert(self.known[scalar], scalar.dtype, self.frame.index_type)
                self.lines.append(f"{self.frame.name(lookup.symbol)} = {index.code}")

    def variable(self, scalar: Scalar) -> str:
        if isinstance(scalar, K.Reduce):
            stems = {"add": "total", "mul": "product", "min": "least", "max": "peak", "and": "every", "or": "some"}
            return self.frame.variable(scalar, stems[scalar.op])
        return self.frame.variable(scalar, "x" if isinstance(scalar, K.Load) else "v")

    def text(self, scalar: Scalar) -> Text:
        self.compute([scalar])
        return spelling.typed(self.known[scalar], scalar.dtype)

    def store(self, stores: Sequence[Store]) -> None:
        """Every load comes before the first store, because a slot that is written may also be one that is read."""
        self.compute(store_roots(self.kernel, stores))
        if any(self._may_overtake(store, stores) for store in stores):
            self.lines.append("tl.debug_barrier()")
        for store in stores:
            dtype, along = store.value.dtype, {*self.kernel.axes_of(store)}
            is_fault = self.frame.launch.buffers[store.slot].kind == "faults"
            along.update(self.kernel.rows)
            guard = self.text(store.guard).code if store.guard else None
            access = self.tile.access(store.slot, store.offset, guard=guard, along=along)
            value = self.text(store.value)
            if is_fault or dtype in ATOMICS.get(store.combine or "", ()):
                self.lines.append(access.atomic(store.combine or "xchg", value.code))
                continue
            if store.combine:
                held = self.frame.fresh("held")
                self.lines.append(f"{held} = {loaded(access.load(), dtype).code}")
                operands = [spelling.convert(each, dtype, dtype.compute) for each in (Text(held), value)]
                value = spelling.convert(spelling.apply(store.combine, dtype.compute, operands), dtype.compute, dtype)
            self.lines.append(access.store(spelling.convert(value, dtype, spelling.stored_type(dtype)).code))

    def _may_overtake(self, store: Store, stores: Sequence[Store]) -> bool:
        """Whether the store may overwrite what another thread has yet to load.

        It waits for the loads that it uses. But Triton may repeat a small load in other threads for another store,
        and the tile of an update in place, such as that of a bias and its moments, is often small.
        """
        kernel, buffers = self.kernel, self.frame.launch.buffers
        others = set(needs(kernel, store_roots(kernel, [each for each in stores if each is not store])))
        if not buffers[store.slot].is_updated_in_place:
            others -= set(needs(kernel, store_roots(kernel, [store])))
        slots = (each.slot for each in others if isinstance(each, K.Load) and buffers[each.slot].kind != "weight")
        return any(kernel.may_overwrite(slot, store.slot) for slot in slots)

    def _spell(self, scalar: Scalar) -> Argument:
        if isinstance(scalar, K.Const):
            return scalar.value
        if isinstance(scalar, K.Index):
            return self._index(scalar.dim, scalar.dtype)
        if isinstance(scalar, K.Load):
            return loaded(self.tile.access(scalar.slot, scalar.offset, scalar.mask).load(), scalar.dtype)
        assert isinstance(scalar, K.Apply), f"the schedule must compute {scalar}"
        if product := self._fused.get(scalar):
            (other,) = (arg for arg in scalar.args if arg is not product)
            operands = [self.known[arg] for arg in (*product.args, other)]
            if scalar.op == "sub":
                value = operands[place := 2 if other is scalar.args[1] else 0]
                operands[place] = spelling.apply("neg", scalar.dtype, [value]) if isinstance(value, Text) else -value
            return spelling.apply("fma", scalar.dtype, operands)
        first = scalar.args[0]
        if scalar.op == "cast" and isinstance(first, K.Index) and DataType.BOOL not in (first.dtype, scalar.dtype):
            return self._index(first.dim, scalar.dtype)
        if scalar.op in ("cast", "bitcast"):
            return spelling.convert(self.known[first], first.dtype, scalar.dtype, scalar.op == "bitcast")
        return spelling.apply(scalar.op, scalar.args[-1].dtype, [self.known[arg] for arg in scalar.args])

    def _index(self, dim: S.Dim, dtype: DataType) -> Argument:
        if isinstance(dim, int):
            return dim
        if dtype is not DataType.BOOL:
            return Text(f"tl.cast({self.frame.dim(self.tile.flattened(dim))}, {spelling.type_name(dtype)})")
        return truth(self.frame.conditions(self.tile.flattened(dim)))


def loaded(load: str, dtype: DataType) -> Text:
    """The value of a load from a buffer of `dtype`."""
    return spelling.convert(Text(load), spelling.stored_type(dtype), dtype)
