"""Turns a group into a launch: reads become loads from slots, and the loops are brought into normal form."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from nox import symbolic as S
from nox.codegen.fusion.axes import normalise, parameterise
from nox.codegen.fusion.group import Fault, Group
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.graph import Node, Value
from nox.ir.kernel import COMPUTED, Kernel, Lookup, Operand, Slot, Store, Template, flattened
from nox.ir.scalar import Scalar
from nox.ir.verify import verify_kernel
from nox.ops.elementwise import Copy
from nox.ops.primitive import Templated, ViewPrimitive
from nox.runtime.program import Buffer, Launch, View
from nox.symbolic import Dim, Sym

FIRST_FAULT = S.symbol("first_fault", 0, 2**20, "bound")
"""The parameter that says where a launch's fault words begin, so that equal kernels stay equal."""


class Storage(Protocol):
    def view(self, value: Value) -> View:
        """Where a value lies."""

    def fault_words(self, device: str, faults: list[Fault]) -> tuple[Buffer, int]:
        """Reserves a word for each fault, and returns the buffer and the first of them."""

    def is_incidental(self, node: Node) -> bool:
        """Whether it only rearranges an operand for one of the model's nodes that is computed elsewhere."""

    def position(self, node: Node) -> int:
        """The node's place in the program."""


def finish(group: Group, storage: Storage) -> Launch:
    device = group.root.output.device
    slots: dict[tuple[Buffer, bool], int] = {}
    resolved: dict[Scalar, Scalar] = {}

    def slot(buffer: Buffer, written: bool = False) -> int:
        return slots.setdefault((buffer, written), len(slots))

    def leaf(scalar: Scalar) -> Scalar:
        if not isinstance(scalar, K.Read):
            return scalar
        if scalar in resolved:
            return resolved[scalar]
        view = storage.view(scalar.value)
        offset = view.offset + S.dot(scalar.index, view.strides)
        load = K.Load(view.dtype, slot(view.buffer), offset, scalar.mask * _exists(group, scalar, offset))
        return K.cast(load, scalar.dtype)

    operands = []
    if group.anchor and group.anchor.has_prologue and (prologue := group.anchor.modifier):
        offset = flattened(prologue.axes)
        operands.append(Operand(COMPUTED, prologue.value.dtype, prologue.axes, offset))
    for address in group.anchor.operands if group.anchor else ():
        view = storage.view(address.base)
        operands.append(
            Operand(slot(view.buffer), view.dtype, address.axes, view.offset + address.offset, address.mask)
        )
    resolve = K.rewriter(leaf)
    for read, definition in reversed(group.definitions.items()):
        resolved[read] = resolve(definition)
    lookups = _in_dependence_order({sym: resolve(value) for sym, value in group.lookups.items()})
    modifier = group.anchor.modifier if group.anchor else None
    modifier = modifier and modifier.map_scalars(resolve)
    values = [resolve(write.value) for write in group.writes]

    stores = []
    for write, value in zip(group.writes, values):
        view, guard = storage.view(write.target), write.guard and resolve(write.guard)
        offset = view.offset + S.dot(write.index, view.strides)
        stores.append(Store(slot(view.buffer, True), offset, K.cast(value, view.dtype), guard, write.combine))
    faults = [fault for fault in group.faults.values() if K.as_dim(resolve(fault.failed)) != 0]
    words, first_fault = storage.fault_words(device, faults) if faults else (None, 0)
    for i, fault in enumerate(faults):
        assert words is not None
        failed = resolve(fault.failed)
        if _sweeps_that_may_be_empty(group):  # an index counts only if some element is taken with it
            failed = K.apply("and", failed, K.index(S.ge(fault.node.output.type.numel, 1), DataType.BOOL))
        stores.append(Store(slot(words, True), FIRST_FAULT + i, _fault_word(fault, resolve), failed))

    rows = tuple(axis for axis in group.axes if axis not in group.columns)
    kernel = Kernel(rows, group.columns, tuple(stores), lookups, (), collides=group.collides)
    if anchor := group.anchor:
        op = anchor.node.op
        assert isinstance(op, Templated)
        size = op.scratch_bytes([value.type for value in anchor.node.inputs])
        scratch = None if size == 0 else slot(Buffer("scratch", "temporary", DataType.UINT8, device, size), True)
        others = tuple(slot(storage.view(value).buffer, True) for value in anchor.node.outputs[1:])
        kernel = kernel.map_dims(lambda dim: S.substitute(dim, anchor.renaming))
        kernel = replace(kernel, rows=anchor.axes, template=Template(op, tuple(operands), modifier, scratch, others))
    kernel = replace(kernel, slots=tuple(Slot(buffer.dtype, written) for buffer, written in slots))
    kernel, dims = parameterise(_unmasked_within_sweeps(normalise(kernel), group))
    verify_kernel(kernel)

    first = group.anchor.node if group.anchor else None
    nodes = sorted(group.nodes, key=lambda node: (node is not first, storage.position(node)))
    computed = [node for node in nodes if node.origin and not storage.is_incidental(node)] or nodes
    origin = tuple(dict.fromkeys(name for node in computed for name in node.origin))
    dims = tuple(first_fault if dim is FIRST_FAULT else dim for dim in dims)
    return Launch(kernel, tuple(buffer for buffer, _ in slots), dims, device, _label(nodes), origin)


def copy_launch(source: Buffer, target: Buffer, numel: Dim, origin: tuple[str, ...]) -> Launch:
    """Copies the first elements of one buffer to another."""
    position = 0 if numel == 1 else S.axis("i0", numel)
    store = Store(1, position, K.Load(source.dtype, 0, position, 1))
    rows = (position,) if isinstance(position, Sym) else ()
    kernel, dims = parameterise(Kernel(rows, (), (store,), (), (Slot(source.dtype), Slot(target.dtype, True))))
    return Launch(kernel, (source, target), dims, target.device, "copy", origin)


def _sweeps_that_may_be_empty(group: Group) -> set[Sym]:
    return {axis for axis in group.columns if not S.nonnegative(axis.limit)}


def _exists(group: Group, read: K.Read, offset: Dim) -> Dim:
    """The mask for a load that is moved out of a sweep, and so runs even if the sweep is empty.

    Splitting an axis can still free a load from a sweep that it now depends on.
    """
    sweeps = _sweeps_that_may_be_empty(group)
    if not sweeps:
        return 1
    own = sweeps & group.axes_of(offset)
    inside = [S.ge(i, 0) * S.lt(i, n) for i, n in zip(read.index, read.value.shape)] if own != sweeps else []
    return S.product([*inside, *map(_is_not_empty, own)])


def _is_not_empty(axis: Sym) -> Dim:
    return S.ge(axis.limit, 0)


def _unmasked_within_sweeps(kernel: Kernel, group: Group) -> Kernel:
    """Removes the mask that `_exists` added from each load that stays within all its sweeps."""
    conditions = map(_is_not_empty, _sweeps_that_may_be_empty(group))
    holding: dict[S.Atom, Dim] = {each: 1 for each in conditions if isinstance(each, S.Atom)}
    sweeps = {axis for axis in kernel.columns if not S.nonnegative(axis.limit)}

    def leaf(scalar: Scalar) -> Scalar:
        if isinstance(scalar, K.Load) and sweeps <= kernel.axes_of(scalar):
            return K.Load(scalar.dtype, scalar.slot, scalar.offset, S.substitute(scalar.mask, holding))
        return scalar

    return kernel.map_scalars(K.rewriter(leaf)) if holding else kernel


def _fault_word(fault: Fault, resolve: Callable[[Scalar], Scalar]) -> Scalar:
    """The bad index as a fault word. Zero means no fault, so an index that is not negative is stored plus one."""
    position, zero = resolve(fault.position), K.index(0)
    raised = K.apply("add", K.apply("min", position, K.index(DataType.INT64.limits[1] - 1)), K.index(1))
    return K.apply("where", K.apply("lt", position, zero), position, raised)


def _in_dependence_order(lookups: dict[Sym, Scalar]) -> tuple[Lookup, ...]:
    done: dict[Sym, Lookup] = {}

    def visit(sym: Sym) -> None:
        if sym in lookups and sym not in done:
            for needed in S.ordered(S.symbols(*(dim for scalar in K.walk([lookups[sym]]) for dim in scalar.dims))):
                visit(needed)
            done[sym] = Lookup(sym, lookups[sym])

    for sym in lookups:
        visit(sym)
    return tuple(done.values())


def _label(nodes: list[Node]) -> str:
    """The first few distinct operations."""
    doing = dict.fromkeys(node.op.label for node in nodes if not isinstance(node.op, ViewPrimitive | Copy))
    return "_".join(list(doing)[:4]) or "copy"
