"""How Triton spells each type, constant, conversion and scalar op."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np

from nox.dtypes import DataType
from nox.symbolic.printer import COMPARISON, LOGIC, PRIMARY, PRODUCT, SUM


@dataclass(frozen=True)
class Text:
    """An expression, and how tightly it binds."""

    code: str
    binding: int = PRIMARY

    def within(self, binding: int) -> str:
        return self.code if self.binding >= binding else f"({self.code})"


Argument = Text | float
"""An operand: an expression of the right type, or a constant that is yet to be spelled."""

# The operator, how tightly its result binds, and how tightly its left and right operands must.
_INFIX = {
    "add": ("+", SUM, SUM, PRODUCT),
    "sub": ("-", SUM, SUM, PRODUCT),
    "mul": ("*", PRODUCT, PRODUCT, PRIMARY),
    "div": ("/", PRODUCT, PRODUCT, PRIMARY),
    "quotient": ("//", PRODUCT, PRODUCT, PRIMARY),
    "remainder": ("%", PRODUCT, PRODUCT, PRIMARY),
    **{op: (sign, LOGIC, PRIMARY, PRIMARY) for op, sign in {"and": "&", "or": "|", "xor": "^"}.items()},
    **{op: (sign, LOGIC, PRIMARY, PRIMARY) for op, sign in {"shl": "<<", "shr": ">>"}.items()},
    **{op: (sign, COMPARISON, SUM, SUM) for op, sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}.items()},
}
# Every other op is the function of its own name in `nm`. In float32, Triton's `/` and `sqrt` only approximate.
_ANY_TYPE = {"abs": "tl.abs", "floor": "tl.floor", "ceil": "tl.ceil", "where": "tl.where"}
_FLOAT64 = {**_ANY_TYPE, "min": "nm.minimum", "max": "nm.maximum", "remainder": "nm.fmod", "sqrt": "tl.sqrt"}
_FLOAT32 = {**_FLOAT64, "div": "tl.div_rn", "sqrt": "tl.sqrt_rn"}
_INTEGER = {
    **_ANY_TYPE,
    "min": "tl.minimum",
    "max": "tl.maximum",
    "pow": "nm.integer_power",
    "quotient": "nm.quotient",
    "remainder": "nm.remainder",
    "shl": "nm.shift_left",
    "shr": "nm.shift_right",
}


def type_name(dtype: DataType) -> str:
    return "tl.int1" if dtype is DataType.BOOL else f"tl.{dtype}"


def stored_type(dtype: DataType) -> DataType:
    """The type that pointers to such elements have."""
    return DataType.INT8 if dtype is DataType.BOOL else dtype


def signature_type(dtype: DataType) -> str:
    stem = "bf" if dtype is DataType.BFLOAT16 else "fp" if dtype.is_float else "u" if dtype.is_unsigned else "i"
    return f"{stem}{dtype.itemsize * 8}"


def literal(value: float, dtype: DataType) -> str:
    """A Python number, which has no Triton type of its own."""
    if not dtype.is_float:
        return str(int(value))
    with np.errstate(over="ignore"):
        number = float(value if dtype is DataType.FLOAT64 else str(np.float32(value)))
    return repr(number) if math.isfinite(number) else f'float("{number}")'


def typed(argument: Argument, dtype: DataType) -> Text:
    """An operand as a value that has its type wherever it stands."""
    if isinstance(argument, Text):
        return argument
    if _is_negative_zero(argument):  # Triton makes +0 of every constant that equals 0
        return Text(f"tl.full((), 0.0, {type_name(dtype)}) * -1.0", PRODUCT)
    return Text(f"tl.full((), {literal(argument, dtype)}, {type_name(dtype)})")


def plain(argument: Argument, dtype: DataType) -> Text:
    """An operand beside a tensor of its type: a bare number, where Triton is sure to give it that type."""
    if isinstance(argument, Text) or _is_negative_zero(argument):
        return typed(argument, dtype)
    if dtype is DataType.FLOAT32:
        is_safe = argument == 0 or not math.isfinite(argument) or 2.0**-125 <= abs(argument) <= 2.0**127
    else:
        is_safe = dtype in (DataType.INT32, DataType.INT64) and abs(argument) < 2**31
    return Text(literal(argument, dtype), SUM if argument < 0 else PRIMARY) if is_safe else typed(argument, dtype)


def apply(op: str, dtype: DataType, arguments: Sequence[Argument]) -> Text:
    """A scalar op on operands of `dtype`. The first operand of `where` is a bool."""
    if op == "pow" and dtype is DataType.FLOAT32 and _is_denormal(base := arguments[0]):
        # The LLVM of Triton 3.6 crashes when it folds libdevice's code for such a base. In float64 it is normal.
        wide: list[Argument] = [float(np.float32(base)), convert(arguments[1], dtype, DataType.FLOAT64)]
        return convert(apply(op, DataType.FLOAT64, wide), DataType.FLOAT64, dtype)
    function = (_FLOAT32 if dtype is DataType.FLOAT32 else _FLOAT64 if dtype.is_float else _INTEGER).get(op)
    head = [typed(arguments[0], DataType.BOOL)] if op == "where" else []
    rest, last = arguments[len(head) :], arguments[-1]
    if not isinstance(last, Text) and _needs_no_guard(op, dtype, last):
        function = None
    is_infix = function is None and op in _INFIX
    has_type = any(isinstance(each, Text) for each in rest) or (op == "where" and dtype is DataType.FLOAT32)
    spell = plain if has_type and (is_infix or op in ("where", "min", "max", "div")) else typed
    operands = [*head, *(spell(each, dtype) for each in rest)]
    if is_infix:
        sign, binding, left, right = _INFIX[op]
        return Text(f"{operands[0].within(left)} {sign} {operands[1].within(right)}", binding)
    if op == "neg" and dtype.is_float:  # some releases of Triton compute `-x` as `0 - x`, which is never -0
        return Text(f"{operands[0].within(PRODUCT)} * -1.0", PRODUCT)
    if op in ("neg", "not"):
        return Text(f"{'-' if op == 'neg' else '~'}{operands[0].within(PRIMARY)}", PRODUCT)
    return Text(f"{function or f'nm.{op}'}({', '.join(each.code for each in operands)})")


def convert(argument: Argument, source: DataType, target: DataType, bitcast: bool = False) -> Text:
    value = typed(argument, source)
    if source is target:
        return value
    if target is DataType.BOOL:
        return Text(f"{value.within(SUM)} != 0", COMPARISON)
    if bitcast and source is not DataType.BOOL:
        return Text(f"{value.within(PRIMARY)}.to({type_name(target)}, bitcast=True)")
    if DataType.BFLOAT16 in (source, target):
        assert DataType.FLOAT32 in (source, target)
        return Text(f"nm.{'to' if target is DataType.BFLOAT16 else 'from'}_bfloat16({value.code})")
    return Text(f"{value.within(PRIMARY)}.to({type_name(target)})")


def reduce(op: str, dtype: DataType, tile: Text, rank: int) -> Text:
    """Combines along the last side of a tile. Of two sides, the first stays where it is."""
    along = "0" if rank == 1 else "1, keep_dims=True"
    if dtype is DataType.BOOL:
        name = "min" if op == "and" else "max"
        return Text(f"nm.reduce_{name}({tile.within(PRIMARY)}.to(tl.int32), {along}) != 0", COMPARISON)
    return Text(f"nm.reduce_{op}({tile.code}, {along})")


def _needs_no_guard(op: str, dtype: DataType, constant: float) -> bool:
    """Whether Triton's own operator is right for this second operand, whatever the first."""
    if op in ("shl", "shr"):
        return 0 < constant < dtype.itemsize * 8
    return op in ("quotient", "remainder") and dtype.is_unsigned and constant > 0


def _is_denormal(argument: Argument) -> TypeGuard[float]:
    return not isinstance(argument, Text) and 0 < abs(argument) < 2.0**-126


def _is_negative_zero(value: float) -> bool:
    return value == 0 and math.copysign(1, value) < 0
