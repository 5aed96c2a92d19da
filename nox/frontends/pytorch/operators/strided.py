"""Operators that address a tensor's memory, and so depend on the strides that torch traced.

nox's tensors have no strides. So these operators go back to the tensor that owns the memory in torch, and address its
elements. Memory that holds none of them cannot be read or written, and an attempt fails.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from nox import functional as F
from nox import symbolic as S
from nox.frontends.pytorch.operators.table import ModelRefused, Walk, aten, op_map, with_walk
from nox.frontends.pytorch.sizes import formula
from nox.functional.selection import checked
from nox.functional.support import builder, value
from nox.graph.tensor import Tensor
from nox.ops import views
from nox.symbolic import Dim, Shape

_OUTSIDE = "as_strided reaches memory outside of the tensor that the model was given; pass the tensor that owns it all"


def memory_order(traced: torch.Tensor) -> list[int]:
    """The axes from the outermost in memory to the innermost."""
    strides = [n.node.hint if isinstance(n, torch.SymInt) else n for n in traced.stride()]
    return sorted(range(traced.ndim), key=lambda axis: -(strides[axis] or S.UNBOUNDED))


def reads_strides(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", "").startswith("as_strided")


def _base_of(node: fx.Node) -> fx.Node:
    """The first node of the chain of views, all of one element type, that ends in `node`."""

    def memory(node: fx.Node) -> Any:
        traced = node.meta["val"]
        traced = traced[0] if isinstance(traced, list | tuple) else traced  # as from `split`
        is_plain = isinstance(traced, torch.Tensor) and traced.layout is torch.strided
        return (StorageWeakRef(traced.untyped_storage()), traced.dtype) if is_plain else node  # type: ignore[no-untyped-call]

    base = node
    while node.args and isinstance(source := node.args[0], fx.Node) and memory(source) == memory(node):
        if torch.Tag.pointwise in getattr(node.target, "tags", ()):  # it was traced as a write in place
            break
        node = source
        if isinstance(node.meta["val"], torch.Tensor):
            base = node
    _require_true_strides(base)
    return base


def _require_true_strides(node: fx.Node) -> None:
    """torch traces `roll` as row-major, but its kernel keeps channels last. Later operators inherit that."""
    pending, seen = [node], {node}
    while pending:
        node = pending.pop()
        if node.target is torch.ops.aten.roll.default:
            rolled = node.all_input_nodes[0].meta["val"]
            if rolled.ndim in (4, 5) and memory_order(rolled) == [0, *range(2, rolled.ndim), 1]:
                raise ModelRefused("torch misreports the strides of this roll; call contiguous() before it")
        elif getattr(node.target, "is_view", False) or torch.Tag.pointwise in getattr(node.target, "tags", ()):
            pending += [each for each in node.all_input_nodes if each not in seen]
            seen.update(pending)


@dataclass(frozen=True)
class _View:
    size: Sequence[Dim]
    stride: Sequence[Dim]
    offset: Dim  # from the first element of the base


@dataclass(frozen=True)
class _Memory:
    """The tensor that owns some memory, with its axes from the outermost to the innermost, and their strides."""

    base: Tensor
    strides: Shape

    @classmethod
    def of(cls, walk: Walk, x: Tensor, traced: torch.Tensor) -> _Memory:
        order = memory_order(traced)
        return cls(x.permute(order), tuple(_read(walk, formula(traced.stride(axis))) for axis in order))

    @property
    def is_dense(self) -> bool:
        dims = self.base.dims
        options = zip(dims, self.strides, S.dense_strides(dims), S.dense_strides([S.maximum(n, 1) for n in dims]))
        return all(n == 1 or any(builder().simplify(S.eq(step, s)) == 1 for s in dense) for n, step, *dense in options)

    def read(self, view: _View) -> Tensor:
        if not self.is_dense:
            return self.base.flatten().index_select(0, self._elements(view), wrap=False)
        spans = self._spans(view)
        x = views.narrow(builder(), value(self.base.flatten()), 0, view.offset * S.ge(spans[0], 1), spans[0])
        for n, step, span in zip(view.size, view.stride, spans[1:]):
            x = builder().emit(views.Window((n,), (span,), (step,), (1,)), x)
        return Tensor.of(x).reshape(view.size)

    def write(self, view: _View, source: Tensor) -> _Memory:
        written = self.base.flatten().index_put([self._elements(view)], source.cast(self.base.dtype), wrap=False)
        return _Memory(written.reshape(self.base.dims), self.strides)

    def _spans(self, view: _View) -> list[Dim]:
        """How far the view reaches in dense memory, and then each of its parts with one axis fewer."""
        b, has_elements = builder(), S.product(S.ge(n, 1) for n in view.size)
        b.require(S.product(S.ge(n, 0) for n in (*view.size, *view.stride)), "as_strided takes no negative numbers")
        reaches = [S.maximum(n - 1, 0) * S.maximum(step, 0) for n, step in zip(view.size, view.stride, strict=True)]
        spans = [b.simplify((1 + S.total(reaches[i:])) * has_elements) for i in range(len(reaches) + 1)]
        is_inside = S.ge(view.offset, 0) * S.le(view.offset + spans[0], S.product(self.base.dims))
        b.require(S.either(is_inside, S.negate(has_elements)), _OUTSIDE)
        return spans

    def _elements(self, view: _View) -> Tensor:
        """For each element of the view, which of the base's it is."""
        rest = F.full(view.size, view.offset, "int64")
        for axis, step in enumerate(view.stride):
            rest = rest + F.positions(view.size, axis) * step
        if self.is_dense:
            self._spans(view)
            return rest
        found = rest.zeros_like()
        for n, step in zip(self.base.dims, self.strides):
            digit = (rest // S.maximum(step, 1)).clamp(0, S.maximum(n - 1, 0))
            found, rest = found * n + digit, rest - digit * step
        return checked(found, rest == 0, _OUTSIDE)


def _read(walk: Walk, expr: Any) -> Dim:
    if (dim := walk.sizes.read(expr)) is None:
        raise ModelRefused(f"the model depends on a stride or an offset that no shape tells ({expr}); clone the tensor")
    return dim


def _offset(walk: Walk, base: torch.Tensor, viewed: torch.Tensor, given: Dim | None) -> Dim:
    """torch counts an offset from the start of the memory, and by default keeps that of the operand."""
    if given is None:
        return _read(walk, formula(viewed.storage_offset()) - formula(base.storage_offset()))
    return given - _read(walk, formula(base.storage_offset()))


@aten("as_strided as_strided_copy")
@with_walk
def strided_view(walk: Walk, x: Tensor, size: Shape, stride: Shape, storage_offset: Any = None) -> Tensor:
    base = _base_of(viewed := walk.node.all_input_nodes[0])
    view = _View(size, stride, _offset(walk, base.meta["val"], viewed.meta["val"], storage_offset))
    return _Memory.of(walk, walk.values[base], base.meta["val"]).read(view)


@aten("as_strided_scatter")
@with_walk
def strided_scatter(
    walk: Walk, x: Tensor, src: Tensor, size: Shape, stride: Shape, storage_offset: Any = None
) -> Tensor:
    """torch copies the operand's whole memory, writes to the copy, and takes the operand's view of that."""
    operand = walk.node.all_input_nodes[0]
    viewed, base = operand.meta["val"], _base_of(operand)
    owner, traced = walk.values[base], base.meta["val"]
    if any(formula(step) == 0 for step in viewed.stride()):  # of an expanded tensor it makes a dense copy
        owner, traced, viewed = x, walk.node.meta["val"], walk.node.meta["val"]
    view = _View(size, stride, _offset(walk, traced, viewed, storage_offset))
    own = _View(x.dims, [_read(walk, formula(n)) for n in viewed.stride()], _offset(walk, traced, viewed, None))
    return _Memory.of(walk, owner, traced).write(view, src).read(own)


@aten("sym_storage_offset")
@with_walk
def traced_offset(walk: Walk, x: Tensor) -> Dim:
    """torch makes a new symbol for the offset of a slice whose start is data."""
    view, offset = walk.node.all_input_nodes[0], formula(walk.node.meta["val"])
    if walk.sizes.read(offset) is not None or view.target not in (
        torch.ops.aten.slice.Tensor,
        torch.ops.aten.select.int,
    ):
        return _read(walk, offset)
    operands: Any = fx.map_arg(view.args, walk.values.__getitem__)
    source, axis, start = operands[:3]
    traced, n, start = view.all_input_nodes[0].meta["val"], source.dims[axis], 0 if start is None else start
    skipped = S.clamp(start + n * S.lt(start, 0), 0, n)
    return _read(walk, formula(traced.storage_offset())) + skipped * _read(walk, formula(traced.stride(axis)))


@aten("sym_stride.int")
@with_walk
def traced_stride(walk: Walk, *_: Any) -> Dim:
    return _read(walk, formula(walk.node.meta["val"]))


op_map.update({"prims.as_strided": strided_view, "prims.as_strided_scatter": strided_scatter})
