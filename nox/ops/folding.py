"""Constant folding, and its extension to small integer tensors whose elements are symbolic.

The second is what turns an exported model's shape arithmetic into host integers. It needs no rule of its own for any
primitive: it runs the primitive's lowering once for each element.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from nox import limits
from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import InputError
from nox.ir import scalar as K
from nox.ir.graph import TensorType, Value
from nox.ir.scalar import Scalar
from nox.ir.scalar_ops import identity
from nox.ops import float_dims
from nox.ops.primitive import Decoder, Primitive, ViewPrimitive, ints
from nox.ops.widen import Widen
from nox.symbolic import Dim, Shape
from nox.utils.blanks import is_blank

if TYPE_CHECKING:
    from nox.ops.builder import Builder

MAX_CONTENTS = 64
"""The most elements that are tracked symbolically."""

_MAX_STEPS_BACK = 24
_MAX_FORMULA_DEPTH = 8
_FORMULA_OPS = {"iota", "reshape", "broadcast", "add", "sub", "lt", "le", "not", "and", "where"}
_MAX_LAZY_BYTES = 256 << 20  # of a formula or a broadcast that is written out for a fold


def fold(b: Builder, op: Primitive, inputs: Sequence[Value], result: TensorType) -> Value | None:
    """The literal that the primitive gives, if it can be known now."""
    if result.numel == 0 and result.is_static:
        return b.constant(torch.empty(ints(result.shape), dtype=result.dtype.torch), result.device)
    if not op.folds or (isinstance(op, Decoder) and len(result.shape) > 1):
        return None
    if not result.is_static or not _is_concrete(op):
        return _fold_contents(b, op, inputs, result)
    is_view_of_widened = isinstance(op, ViewPrimitive) and not op.stays_lazy and inputs[0].made_by(Widen) is not None
    if is_view_of_widened and _is_constant(inputs[0]):
        return b.emit(Widen(), b.emit(op, *inputs[0].operands))
    if not _stays_lazy(op, inputs, result) and all(map(_is_constant, inputs)):
        stored_bytes = sum(v.constant.numel() * v.dtype.itemsize for v in inputs if v.constant is not None)
        is_small = _bytes(result) <= 2 * stored_bytes + limits.MAX_FOLD_GROWTH_BYTES
        if is_small and max(map(_lazy_bytes, inputs), default=0) <= 2 * stored_bytes + _MAX_LAZY_BYTES:
            try:
                return b.folded(op, [_compute(value) for value in inputs], result, _source_name(inputs))
            except InputError:  # an index out of range is an error only if the program gets there
                return None
    return _fold_contents(b, op, inputs, result)


def constant_of(value: Value) -> torch.Tensor | None:
    """The elements of a value that depends on neither an input nor a dim."""
    is_decoded = value.made_by(Decoder) and all(map(_is_constant, value.operands))
    return _compute(value) if is_decoded or (_is_constant(value) and _lazy_bytes(value) <= _MAX_LAZY_BYTES) else None


def _source_name(values: Sequence[Value]) -> str:
    """The name of the largest constant behind these values, which a packed or converted weight keeps."""
    pending, constants = list(values), []
    while pending:
        value = pending.pop()
        if value.constant is None:
            pending += value.operands
        else:
            constants.append((value.constant.numel(), value.name))
    return max(constants, default=(0, ""))[1]


def _bytes(kind: TensorType) -> int:
    return math.prod(ints(kind.shape)) * kind.dtype.itemsize


def _lazy_bytes(value: Value) -> int:
    """The largest step in computing a constant value."""
    return max([_bytes(value.type), *map(_lazy_bytes, value.operands)]) if value.constant is None else 0


def _is_constant(value: Value) -> bool:
    op = value.made_by(Primitive)
    if op is None:
        return value.constant is not None
    if not value.type.is_static or not _is_concrete(op):
        return False
    return _stays_lazy(op, value.operands, value.type) and all(map(_is_constant, value.operands))


def _stays_lazy(op: Primitive, inputs: Sequence[Value], result: TensorType) -> bool:
    """A large mask made from positions stays a formula, from which a kernel can tell what to skip."""
    if op.stays_lazy:
        return True
    return math.prod(ints(result.shape)) > MAX_CONTENTS and _is_formula(op, inputs, result, _MAX_FORMULA_DEPTH)


def _is_formula(op: Primitive, inputs: Sequence[Value], result: TensorType, depth: int) -> bool:
    if depth == 0 or result.dtype.is_float or op.label not in _FORMULA_OPS:
        return False
    makers = ((x, x.made_by(Primitive)) for x in inputs)
    return all(_is_formula(by, x.operands, x.type, depth - 1) if by else x.type.numel == 1 for x, by in makers)


def _compute(value: Value) -> torch.Tensor:
    if value.constant is not None:
        return value.constant
    op = value.made_by(Primitive)
    assert op is not None
    return op.run([value.type], [_compute(operand) for operand in value.operands])[0]


def _is_concrete(op: Primitive) -> bool:
    return op.map_dims(lambda _: 0) == op


def _fold_contents(b: Builder, op: Primitive, inputs: Sequence[Value], result: TensorType) -> Value | None:
    if result.dtype.is_float or not result.is_static or math.prod(ints(result.shape)) > MAX_CONTENTS:
        return None
    if not all(map(_is_small, inputs)):
        return None
    at = _Elements(inputs, result)
    try:
        contents = [float_dims.as_dim(op.lower(at, i)) for i in itertools.product(*map(range, ints(result.shape)))]
    except NotImplementedError:
        return None
    known = tuple(b.simplify(dim) if result.dtype is DataType.BOOL else dim for dim in contents if dim is not None)
    return b.dims(known, result) if len(known) == len(contents) else None


def from_dims(value: Value) -> Scalar | None:
    """The arithmetic that gives the one element of `value`, if that starts from dims and constants alone."""
    try:
        return _Elements([value], value.type).read(0, (0,) * value.rank)
    except NotImplementedError:
        return None


def _is_small(value: Value) -> bool:
    if value.contents is not None:
        return True
    is_rounded = value.dtype is not value.dtype.compute
    return not is_rounded and value.type.is_static and math.prod(ints(value.shape)) <= MAX_CONTENTS


@dataclass
class _Elements:
    """A `Lowering` that reads from contents. It raises NotImplementedError where the answer is not an expression.

    A small tensor without contents is followed back, element by element: it may hold floats that come from dims, or
    data in its other elements only, as the shape `[batch, count, 4]` does.
    """

    values: Sequence[Value]
    result: TensorType
    followed: dict[tuple[Value, Shape], Scalar] = field(default_factory=dict)
    steps_back: int = 0

    @property
    def inputs(self) -> list[TensorType]:
        return [value.type for value in self.values]

    def read(self, operand: int, index: Shape, mask: Dim = 1) -> Scalar:
        value = self.values[operand]
        if mask == 0 or value.contents is not None:
            return K.const(0, value.dtype) if mask == 0 else element(value, index)
        if is_blank(value.constant) or not all(
            isinstance(i, int) and S.within(i, n) for i, n in zip(index, value.shape)
        ):
            raise NotImplementedError
        if value.constant is not None:
            return K.const(value.constant[ints(index)].item(), value.dtype)
        if (value, index) not in self.followed:
            op = value.made_by(Primitive)
            if op is None or self.steps_back == _MAX_STEPS_BACK or not all(map(_is_small, value.operands)):
                raise NotImplementedError
            earlier = _Elements(value.operands, value.type, self.followed, self.steps_back + 1)
            self.followed[value, index] = op.lower(earlier, index)
        return self.followed[value, index]

    def lookup(self, position: Scalar, extent: Dim, report: bool, wrap: bool) -> tuple[Dim, Scalar]:
        known = known_position(position, extent, wrap)
        if known is None:
            raise NotImplementedError
        return known, K.const(True, DataType.BOOL)

    def reduce(self, op: str, axes: Sequence[int], body: Callable[[Shape], Scalar]) -> Scalar:
        extents = ints([self.values[0].shape[axis] for axis in axes])
        start = K.const(identity(op, self.result.dtype), self.result.dtype)
        return functools.reduce(lambda a, i: K.apply(op, a, body(i)), itertools.product(*map(range, extents)), start)


def element(value: Value, index: Shape) -> Scalar:
    """One element of a value that has contents."""
    assert value.contents is not None
    position = S.flatten(index, value.shape)
    chosen = S.total(S.eq(position, i) * dim for i, dim in enumerate(value.contents))
    if len(value.contents) == 1:
        chosen = value.contents[0]
    return K.const(chosen, value.dtype) if isinstance(chosen, int) else K.Index(value.dtype, chosen)


def known_position(position: Scalar, extent: Dim, wrap: bool) -> Dim | None:
    """The index that `position` stands for, if it is an expression that is proved to be in range."""
    dim = K.as_dim(position)
    if dim is None:
        return None
    return next((i for i in ((dim, dim + extent) if wrap else (dim,)) if S.within(i, extent)), None)
