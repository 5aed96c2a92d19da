"""Rewrites matmul for the C back end, into a `Gemm`. Convs get their operands here too, and go on to `convs`."""

from __future__ import annotations

from nox import symbolic as S
from nox.codegen.c.convs import MOST_TAPS, ConvLowering
from nox.codegen.c.gemm import Packer, StagedGemm, in_words, is_fixed
from nox.codegen.c.templates import winograd
from nox.codegen.c.toolchain import Architecture
from nox.dtypes import DataType
from nox.ir.graph import Node, Value
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.conv import Conv, ConvGradient
from nox.ops.elementwise import cast, unbroadcast
from nox.ops.linear import Matmul, matmul_as_reduction
from nox.ops.primitive import ViewPrimitive
from nox.ops.quantised import quantised
from nox.ops.widen import folded
from nox.passes.integer_matmuls import IntegerMatmuls
from nox.passes.patterns import updates_in_place
from nox.passes.rewrite import Match
from nox.passes.transposed_weights import sharing_transposed

_FEW_COLUMNS = 3
_FEW_ROWS = 2


class MatmulLowering:
    """A rule for `rewrite`."""

    def __init__(self, target: Architecture, is_tuned: bool) -> None:
        self._target, self._packer = target, Packer(target, is_tuned or target.processor.has_spare_adders is not False)
        self._convs = ConvLowering(target, self._packer)
        self._integers = IntegerMatmuls(self._multiply, target.activation_dtype)
        self._updates: set[Value] | None = None
        self._shared: set[Node] | None = None

    def __call__(self, b: Builder, match: Match) -> Value | None:
        op, inputs = match.op, match.inputs
        if (result := self._integers(b, match)) or not isinstance(op, Matmul | Conv | ConvGradient):
            return result
        if isinstance(op, Matmul | Conv) and self._stays_bfloat16(b, match, op):
            return cast(b, self._multiply(b, op, inputs[0], inputs[1], False), DataType.BFLOAT16)
        wide = [_widened(b, x) for x in inputs]
        wide = [x if op.reads_narrow(i) else folded(b, x) for i, x in enumerate(wide)]
        if isinstance(op, ConvGradient):
            return cast(b, self._convs.gradient(b, op, *wide), inputs[0].dtype)
        if isinstance(op, Matmul) and self._stages(b, match, *wide):
            result = b.emit(StagedGemm(wide[1].shape[-1], "matmul"), _with_one_tap(b, wide[0]), wide[1])
        else:
            result = self._multiply(b, op, wide[0], wide[1], False)
        return cast(b, result, inputs[0].dtype)

    def _multiply(self, b: Builder, op: Matmul | Conv, x: Value, y: Value, is_integer: bool = True) -> Value:
        """With `is_integer`, the operands are 8-bit integers and the sums are int32."""
        if isinstance(op, Conv):
            return self._convs.conv(b, op, x, y, is_integer)
        if _suits_template(b, x, y) and (is_integer or x.dtype.compute is DataType.FLOAT32):
            x, y = in_words(b, x, -1), in_words(b, y, -2)
            return self._packer.matmul(b, _with_one_tap(b, x), y, op.quantises_rows)
        x, y = (cast(b, each, DataType.INT32) if is_integer else each for each in (x, y))
        return matmul_as_reduction(b, x, y)

    def _stays_bfloat16(self, b: Builder, match: Match, op: Matmul | Conv) -> bool:
        """Whether to use the processor's dot products. Winograd's algorithm and a transposed matmul need floats."""
        x, y = match.inputs
        if not self._target.processor.may_have_bfloat16_dots or x.dtype is not DataType.BFLOAT16:
            return False
        if not unbroadcast(y).is_literal or x.is_literal or 0 in y.shape:
            return False
        if isinstance(op, Conv):
            return S.at_most(S.product(y.shape[2:]), MOST_TAPS) and y.shape[1] != 1 and not winograd.suits(op, y.shape)
        if self._shared is None:
            self._shared = sharing_transposed(match.function)
        return not op.quantises_rows and _suits_template(b, x, y) and match.node not in self._shared

    def _stages(self, b: Builder, match: Match, x: Value, y: Value) -> bool:
        """Whether the template should pack the weights as it goes, and not find them packed in the arena.

        They must be an input or state, since the kernel that computes any other value can store it packed. No other
        matmul or iteration may be able to use the packed copy. And an epilogue must not overwrite them meanwhile.
        """
        source, old = y, match.node.inputs[1]
        while source.made_by(ViewPrimitive) and not source.made_by(views.Broadcast):
            source = source.operands[0]
        if source.producer or source.is_literal or b.loops or y.dtype is not DataType.FLOAT32:
            return False
        others = (node for node in match.users.of(old) if node and node is not match.node)
        if any(isinstance(node.op, Matmul) and node.inputs[1] is old for node in others):
            return False
        if self._updates is None:
            self._updates = updates_in_place(match.function)
        return _suits_template(b, x, y) and match.node.output not in self._updates


def _suits_template(b: Builder, x: Value, y: Value) -> bool:
    few_rows = S.at_most(x.shape[-2], _FEW_ROWS) and not is_fixed(b, y)  # packing would cost too much
    return not (few_rows or S.at_most(y.shape[-1], _FEW_COLUMNS) or S.at_most(x.shape[-1], 1))


def _with_one_tap(b: Builder, x: Value) -> Value:
    return views.reshape(b, x, (*x.shape[:-1], 1, x.shape[-1]))


def _widened(b: Builder, x: Value) -> Value:
    """The operand in its compute type. A quantised operand stays quantised, and is not rounded."""
    q = None if x.dtype is x.dtype.compute else quantised(b, x)
    return q.emit(b, x.dtype.compute) if q else cast(b, x, x.dtype.compute)
