"""Runs a float32 function in float16 or bfloat16.

Narrow values begin at matmuls, convs, attention and embedding tables, and stay narrow through what only moves, adds or
selects them. All else reads them widened, which fusion makes free: so statistics, powers and exponentials are float32,
and so are floats that stand for positions or sizes, or become indices. A constant that the narrow type cannot hold,
such as a mask of -3.4e38, keeps its operation in float32. Inputs, outputs, state and the values that cross control flow
keep their types, except for key-value caches.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from nox.dtypes import DataType
from nox.errors import UnsupportedError
from nox.ir.graph import Function, Node, Value
from nox.ir.users import Users
from nox.ops import views
from nox.ops.attention import Attention, AttentionGradient
from nox.ops.builder import Builder
from nox.ops.conv import Conv, ConvGradient
from nox.ops.elementwise import Cast, Map, apply, cast, unbroadcast, uniform
from nox.ops.indexing import Gather
from nox.ops.linear import Matmul
from nox.ops.marks import Recalled
from nox.ops.primitive import Primitive, ViewPrimitive
from nox.ops.quantised import Dequantize
from nox.ops.widen import Widen, stored
from nox.passes.attention import recover_attention
from nox.passes.dead_code import remove_dead_code
from nox.passes.narrow_caches import can_attend_in, narrow_caches
from nox.passes.patterns import leading_to, makes_indices
from nox.passes.rewrite import Match, Rule, passing_on, rewrite, rewrite_nodes
from nox.utils.blanks import is_blank

_WIDE = DataType.FLOAT32
_STAYING_NARROW = {"add", "sub", "neg", "abs", "min", "max", "where"}
_LEAST_TABLE_ELEMENTS = 4096
_HEADROOM = 4  # a constant must leave room for what is added to it
_LEAST_GRID = 16  # whole and half numbers that reach this far are coordinates, and would swallow what is added to them
_LEAST_EARLY_FACTOR = 2**-6  # a smaller one would push an operand into the subnormal numbers


def narrow_type(dtype: Any) -> DataType | None:
    """The 16-bit type that the option `dtype` asks for, if it asks for one."""
    narrow = _WIDE if dtype is None else DataType.of(dtype)
    if narrow.compute is not _WIDE:
        raise UnsupportedError(f"dtype is {narrow}, but a float32 model can run only in 'float16' or 'bfloat16'")
    return None if narrow is _WIDE else narrow


def lower_precision(function: Function, dtype: Any) -> Function:
    if (narrow := narrow_type(dtype)) is None:
        return function
    function = remove_dead_code(rewrite(function, recover_attention))  # first, so that scores are never rounded
    function = _scaled_early(function) if narrow is DataType.FLOAT16 else function
    function = narrow_caches(function, narrow)
    mixed = {x for x in function.body.walk() if isinstance(x.op, Attention) and not can_attend_in(narrow, x)}
    narrower = _Narrower(narrow, mixed | making_indices(function))
    return remove_dead_code(rewrite(function, narrower.rule))


def _scaled_early(function: Function) -> Function:
    """Turns `(q @ k) * c` into `(q * c) @ k`. The unscaled scores of attention that was not recovered overflow."""

    def scaled(factor: float, b: Builder, match: Match) -> Value:
        q, k = match.inputs
        return b.emit(Matmul(), apply(b, "mul", q, b.scalar(factor, _WIDE, q.device)), k)

    users, rules = Users(function), dict[Node, Rule]()
    for node in function.body.walk():
        if not isinstance(node.op, Map) or node.op.op not in ("mul", "div") or node.output.dtype is not _WIDE:
            continue
        place = int(node.op.op == "mul" and uniform(node.inputs[0]) is not None)
        value, number = node.inputs[place], uniform(node.inputs[1 - place])
        while value.made_by(views.Reshape) and users.only(value):
            value = value.operands[0]
        if number and value.producer and value.made_by(Matmul) and users.only(value):
            factor = number if node.op.op == "mul" else 1 / number
            if _LEAST_EARLY_FACTOR <= abs(factor) < 1 and not any(map(_is_weight, value.operands)):
                rules |= {value.producer: partial(scaled, factor), node: passing_on(place)}
    return rewrite_nodes(function, rules)


def _is_weight(value: Value) -> bool:
    return value.behind(ViewPrimitive, Dequantize, Widen).is_literal


def making_indices(function: Function) -> set[Node]:
    """The nodes, back to the nearest matmul, whose floats become integers. 16 bits count only to 256 or 2048."""
    floats = leading_to(node.inputs[0] for node in function.body.walk() if makes_indices(node))
    return {x.producer for x in floats if x.producer}


class _Narrower:
    """Each replaced value is a narrow value cast back up. Its users take the narrow one, so the cast is dead."""

    def __init__(self, dtype: DataType, staying_wide: set[Node]) -> None:
        self._dtype, self._staying_wide = dtype, staying_wide
        self._constants: dict[Value, Value] = {}
        self._stored: dict[tuple[Builder, Value], Value] = {}  # the narrow copies that matmuls and convs asked for
        self._from_shapes: set[Value] = set()  # computed from dims and constants alone

    def rule(self, b: Builder, match: Match) -> Value | Sequence[Value] | None:
        op, inputs = match.op, match.inputs
        if isinstance(op, AttentionGradient) or (isinstance(op, Attention) and op.keeps_statistics):
            return self._attention_for_gradient(b, op, inputs)
        if not isinstance(op, Primitive) or len(match.node.outputs) > 1:
            return None
        if all(x.is_literal or x in self._from_shapes for x in inputs):
            self._from_shapes.add(b.emit(op, *inputs))
            return None
        data = [x for x in (inputs[:3] if isinstance(op, Attention) else inputs) if x.dtype is _WIDE]
        if match.node in self._staying_wide or not data:
            return None
        if not self._applies(b, op, data) or not all(self._fits(op, x) for x in data):
            return None
        count = 3 if isinstance(op, Attention) else len(inputs)
        operands = [self._narrowed(b, x) if i < count and x in data else x for i, x in enumerate(inputs)]
        return cast(b, b.emit(op, *operands), _WIDE)

    def _attention_for_gradient(
        self, b: Builder, op: Attention | AttentionGradient, inputs: Sequence[Value]
    ) -> Sequence[Value] | None:
        """Both passes decide by q, k and v alone, since they must find the same scores. The statistics stay wide."""
        qkv = [inputs[i] for i in op.data_operands[-3:]]
        if qkv[0].dtype is not _WIDE or not all(x.dtype in (_WIDE, self._dtype) and self._fits(op, x) for x in qkv):
            return None
        operands = [
            self._narrowed(b, x) if i in op.data_operands and x.dtype is _WIDE else x for i, x in enumerate(inputs)
        ]
        return [cast(b, x, _WIDE) for x in b.emit_all(op, operands)]

    def _applies(self, b: Builder, op: Primitive, data: Sequence[Value]) -> bool:
        if isinstance(op, Attention):
            return True
        if isinstance(op, Matmul | Conv | ConvGradient):
            # An outer product gains nothing, and is how models multiply positions by frequencies.
            return not (isinstance(op, Matmul) and data[0].shape[-1] == 1)
        if isinstance(op, Gather) and (table := stored(data[0])) is not None:
            is_large = table.ndim > 1 and table.numel() >= _LEAST_TABLE_ELEMENTS
            return is_large and (is_blank(table) or bool(table.frac().any()))
        if not op.moves_elements and not (isinstance(op, Map) and op.op in _STAYING_NARROW):
            return False
        known = all(unbroadcast(x).constant is not None or self._existing(b, x) for x in data)
        return known and any(map(self._behind_widening, data))

    def _fits(self, op: Primitive, value: Value) -> bool:
        """False for a constant that is out of the narrow type's range, or holds positions. Infinities are in range."""
        data, limits = stored(unbroadcast(value)), torch.finfo(self._dtype.torch)
        if data is None or not data.numel() or is_blank(data):
            return True
        ends = torch.stack((data.min(), data.max()))
        peak = (ends if ends.isfinite().all() else data.nan_to_num(0, 0, 0)).abs().max().item()
        if op in (Map("add"), Map("sub")) and _LEAST_GRID <= peak < 2**24 and not (data * 2).frac().any():
            return False
        if 2 / limits.eps < peak < 2**24 and not data.frac().any() and (data.to(self._dtype.torch) != data).any():
            return False
        return peak == 0 or limits.tiny <= peak <= limits.max / _HEADROOM

    def _behind_widening(self, value: Value) -> Value | None:
        """The builder moves a cast before a broadcast, so the widening may lie behind one."""
        source = unbroadcast(value)
        return source.operands[0] if source.made_by(Cast) and source.operands[0].dtype is self._dtype else None

    def _existing(self, b: Builder, value: Value) -> Value | None:
        """A narrow form of the value that is there anyway. Reading that one saves storing the wide one too."""
        found, scope = self._behind_widening(value), b
        while (found := found or self._stored.get((scope, value))) is None and scope.parent:
            scope = scope.parent
        return found

    def _narrowed(self, b: Builder, value: Value) -> Value:
        op = value.made_by(ViewPrimitive)
        if isinstance(op, views.Reshape | views.Transpose | views.Broadcast | Recalled):
            return b.emit(op, self._narrowed(b, value.operands[0]))
        if (data := stored(value)) is not None:
            if value not in self._constants:
                self._constants[value] = b.constant(data.to(self._dtype.torch), value.device, value.name)
            return self._constants[value]
        narrow = self._existing(b, value) or cast(b, value, self._dtype)
        if value.producer and value not in self._from_shapes:
            self._stored[b, value] = narrow
        return narrow
