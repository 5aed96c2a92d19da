"""Rewrites matmul for the C back end, into a `Gemm`. Convs get their operands here too, and go on to `convs`."""

from __future__ import annotations

from nox import symbolic as S
from nox.codegen.c.convs import ConvLowering
from nox.codegen.c.gemm import Packer, in_words, is_fixed
from nox.codegen.c.toolchain import Architecture
from nox.dtypes import DataType
from nox.ir.graph import Value
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.conv import Conv, ConvGradient
from nox.ops.elementwise import cast
from nox.ops.linear import Matmul, matmul_as_reduction
from nox.ops.quantised import quantised
from nox.ops.widen import folded
from nox.passes.integer_matmuls import IntegerMatmuls
from nox.passes.rewrite import Match

_FEW_COLUMNS = 3
_FEW_ROWS = 2


class MatmulLowering:
    """A rule for `rewrite`."""

    def __init__(self, target: Architecture) -> None:
        self._target, self._packer = target, Packer(target)
        self._convs = ConvLowering(target, self._packer)
        self._integers = IntegerMatmuls(self._multiply, target.activation_dtype)

    def __call__(self, b: Builder, match: Match) -> Value | None:
        op, inputs = match.op, match.inputs
        if (result := self._integers(b, match)) or not isinstance(op, Matmul | Conv | ConvGradient):
            return result
        wide = [_widened(b, x) for x in inputs]
        wide = [x if op.reads_narrow(i) else folded(b, x) for i, x in enumerate(wide)]
        if isinstance(op, ConvGradient):
            return cast(b, self._convs.gradient(b, op, *wide), inputs[0].dtype)
        result = self._multiply(b, op, wide[0], wide[1], False)
        return cast(b, result, inputs[0].dtype)

    def _multiply(self, b: Builder, op: Matmul | Conv, x: Value, y: Value, is_integer: bool = True) -> Value:
        """With `is_integer`, the operands are 8-bit integers and the sums are int32."""
        if isinstance(op, Conv):
            return self._convs.conv(b, op, x, y, is_integer)
        few_rows = S.at_most(x.shape[-2], _FEW_ROWS) and not is_fixed(b, y)  # packing would cost too much
        suits = not (few_rows or S.at_most(y.shape[-1], _FEW_COLUMNS) or S.at_most(x.shape[-1], 1))
        if suits and (is_integer or x.dtype is DataType.FLOAT32):
            return self._matmul(b, op, x, y)
        x, y = (cast(b, each, DataType.INT32) if is_integer else each for each in (x, y))
        return matmul_as_reduction(b, x, y)

    def _matmul(self, b: Builder, op: Matmul, x: Value, y: Value) -> Value:
        x, y = in_words(b, x, -1), in_words(b, y, -2)
        rows = views.reshape(b, x, (*x.shape[:-1], 1, x.shape[-1]))
        return self._packer.gemm(b, "matmul", rows, y, op.quantises_rows)


def _widened(b: Builder, x: Value) -> Value:
    """The operand in its compute type. A quantised operand stays quantised, and is not rounded."""
    q = None if x.dtype is x.dtype.compute else quantised(b, x)
    return q.emit(b, x.dtype.compute) if q else cast(b, x, x.dtype.compute)
