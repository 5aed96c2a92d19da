"""Turns a matmul or conv of two quantised tensors into a matmul of their 8-bit values, summed in int32.

`(x - zx) @ (y - zy)` is `x @ y - zx * sum(y) - zy * sum(x - zx)`, so a back end needs only the plain matmul. The
corrections and the scales are ordinary nodes, which fold or fuse into its epilogue. It applies where no scale or zero
point changes along K.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nox import symbolic as S
from nox.dtypes import DataType, as_torch
from nox.ir.graph import Operation, Value
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.conv import Conv
from nox.ops.elementwise import Bitcast, Cast, Map, apply, cast, full, uniform
from nox.ops.indexing import pad
from nox.ops.linear import Matmul
from nox.ops.primitive import ViewPrimitive
from nox.ops.quantised import Dequantize, Quantised, parts_of, quantised
from nox.ops.reduction import reduce
from nox.passes.rewrite import Match

_WIDE = DataType.INT32
_MAX_K = (2**31 - 1) // 255**2  # up to which no sum can wrap round

Multiply = Callable[[Builder, Matmul | Conv, Value, Value], Value]
"""A back end's int32 matmul of quantised activations by int8 weights. A conv has several channels to a group."""


@dataclass
class IntegerMatmuls:
    """A rule for `rewrite`. `activations` is the type, int8 or uint8, in which `multiply` takes its first operand."""

    multiply: Multiply
    activations: DataType
    _rounded: set[Value] = field(default_factory=set)  # what follows, element by element, from a rescaled matmul

    def __call__(self, b: Builder, match: Match) -> Value | None:
        op, inputs = match.op, match.inputs
        if isinstance(op, Matmul | Conv):
            return self._in_integers(b, op, *inputs)
        result = None
        if isinstance(op, Dequantize) and inputs[0].dtype.itemsize == 1 and inputs[0].made_by(Cast) is not None:
            # Every user of freshly quantised values takes them in the same type, so that they are stored once.
            result = _with_type(b, parts_of(b, op, inputs), self.activations).emit(b, op.dtype)
        if isinstance(op, Map | Cast | Dequantize | ViewPrimitive) and not self._rounded.isdisjoint(inputs):
            result = result or _without_division(b, op, inputs) or b.emit(op, *inputs)
            self._rounded.add(result)
        return result

    def _in_integers(self, b: Builder, op: Matmul | Conv, left: Value, right: Value) -> Value | None:
        dtype = left.dtype
        x = quantised(b, left) if dtype.compute in (DataType.FLOAT32, _WIDE) else None
        y = quantised(b, right) if x else None
        if not (x and y and _applies(op, x, y, may_wrap=dtype is _WIDE)):
            return None
        x, y = _with_type(b, x, self.activations), _with_type(b, y, DataType.INT8)
        if isinstance(op, Conv):  # one number for each filter lines up with the channels of the result
            y = replace(y, scale=views.move_axis(b, y.scale, 0, 1), zero=views.move_axis(b, y.zero, 0, 1))
        sums = self._conv(b, op, x, y) if isinstance(op, Conv) else self._matmul(b, op, x, y)
        scales = [cast(b, each.scale, dtype.compute) for each in (x, y)]
        if not x.varying:  # or their product would be as large as the result
            scales = [apply(b, "mul", *scales)]
        result = functools.reduce(functools.partial(apply, b, "mul"), scales, cast(b, sums, dtype.compute))
        result = cast(b, result, dtype)
        if dtype.is_float:
            self._rounded.add(result)
        return result

    def _matmul(self, b: Builder, op: Matmul, x: Quantised, y: Quantised) -> Value:
        sums = _less(
            b, self.multiply(b, op, x.values, y.values), x.zero, lambda: _total(b, y.values, [y.values.rank - 2])
        )
        centred = apply(b, "sub", cast(b, x.values, _WIDE), cast(b, x.zero, _WIDE))
        return _less(b, sums, y.zero, lambda: _total(b, centred, [x.values.rank - 1]))

    def _conv(self, b: Builder, op: Conv, x: Quantised, w: Quantised) -> Value:
        pixels, none = x.values, (0,) * len(op.before)
        if uniform(x.zero) != 0:  # the padding stands for a real zero
            pixels = pad(b, pixels, (0, 0, *op.before), (0, 0, *op.after), views.reshape(b, x.zero, ()))
            op = replace(op, before=none, after=none)

        def centred(filters: Value) -> Value:
            def totals() -> Value:
                return views.move_axis(b, _total(b, filters, range(1, filters.rank)), 0, 1)

            return _less(b, self.multiply(b, op, pixels, filters), x.zero, totals)

        def windows() -> Value:
            """The sum of each window, for each filter of its group."""
            sums = centred(full(b, (op.groups, *w.values.shape[1:]), 1, DataType.INT8, pixels.device))
            (batch, _, *counts), filters = sums.shape, w.values.shape[0]
            grouped = views.reshape(b, sums, (batch, op.groups, 1, *counts))
            repeated = views.broadcast(b, grouped, (batch, op.groups, filters // op.groups, *counts))
            return views.reshape(b, repeated, (batch, filters, *counts))

        return _less(b, centred(w.values), w.zero, windows)


def _applies(op: Matmul | Conv, x: Quantised, y: Quantised, may_wrap: bool) -> bool:
    if any(each.values.dtype.itemsize > 1 or max(each.blocks) > 1 for each in (x, y)):
        return False
    shape, rank = y.values.shape, y.values.rank
    k_size = S.product(shape[1:]) if isinstance(op, Conv) else shape[-2]
    if not (may_wrap or S.at_most(k_size, _MAX_K)) or 0 in (*shape, *x.values.shape):
        return False
    if isinstance(op, Matmul):
        return rank - 1 not in x.varying and rank - 2 not in y.varying
    is_depthwise = shape[1] == 1 and op.groups > 1
    return x.varying | y.varying <= {0} and x.zero.type.numel == 1 and y.values.type.is_static and not is_depthwise


def _with_type(b: Builder, q: Quantised, dtype: DataType) -> Quantised:
    """The same tensor with values of the other sign, if need be: both they and the zero point move by 128."""

    def moved(values: Value) -> Value:
        sign = b.scalar(128 if dtype.is_unsigned else -128, dtype, values.device)
        return apply(b, "xor", b.emit(Bitcast(dtype), values), sign)

    return q if q.values.dtype is dtype else replace(q, values=moved(q.values), zero=moved(q.zero))


def _total(b: Builder, values: Value, axes: Sequence[int]) -> Value:
    if values.constant is None:
        return reduce(b, "add", cast(b, values, _WIDE), axes)
    sums = values.constant.numpy().sum(tuple(axes), np.int32, keepdims=True)  # with no wide copy of the weights
    return b.constant(as_torch(sums), values.device)


def _less(b: Builder, sums: Value, zero: Value, totals: Callable[[], Value]) -> Value:
    """`sums - zero * totals()`, where the totals are not computed for a zero point of 0."""
    if uniform(zero) == 0:
        return sums
    return apply(b, "sub", sums, apply(b, "mul", cast(b, zero, _WIDE), totals()))


def _without_division(b: Builder, op: Operation, inputs: Sequence[Value]) -> Value | None:
    """Requantising a matmul's result divides it by a scale. Multiplying by the inverse is faster, and as accurate."""
    divisor = uniform(inputs[1]) if op == Map("div") and inputs[0].dtype is DataType.FLOAT32 else None
    if divisor is None or not 2**-64 < abs(divisor) < 2**64:
        return None
    return apply(b, "mul", inputs[0], b.scalar(1 / divisor, DataType.FLOAT32, inputs[0].device))
