"""How types, constants and scalar ops are written in C."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nox.dtypes import DataType
from nox.ir import scalar as K

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=",
}  # fmt: skip
_VECTORISED = (  # for float32
    *("exp", "expm1", "log", "log1p", "erf", "tanh", "one_plus_erf", "one_plus_tanh"),  # in math.h
    *("pow", "sin", "cos", "tan", "atan2", "atan", "asin", "acos"),  # in wide_math.h
)
_LIBM = {"abs": "fabs", "remainder": "fmod", "round": "rint"}  # the others have libm's own names


def storage_type(dtype: DataType) -> str:
    """The type of an element in memory."""
    if dtype.is_float:
        return {2: "uint16_t", 4: "float", 8: "double"}[dtype.itemsize]
    return "uint8_t" if dtype is DataType.BOOL else f"{dtype}_t"


def value_type(dtype: DataType) -> str:
    return "bool" if dtype is DataType.BOOL else storage_type(dtype)


def size_bytes(kind: str) -> int:
    """Of a C type that kernels make arrays of."""
    return 8 if kind.endswith("*") else {"int": 4, **{value_type(each): each.itemsize for each in DataType}}[kind]


def constant(value: float, dtype: DataType) -> str:
    if dtype is DataType.BOOL:
        return "true" if value else "false"
    if dtype.is_integer:
        if value == -(2**63):
            return "INT64_MIN"
        unsigned, long = dtype.is_unsigned and dtype.itemsize >= 4, dtype.itemsize == 8 and abs(value) >= 2**31
        return f"{value}{'u' if unsigned else ''}{'ll' if long else ''}"
    with np.errstate(over="ignore"):
        number = np.dtype(dtype.value).type(value)
    if not math.isfinite(number):
        return "NOX_NAN" if math.isnan(number) else "NOX_INF" if number > 0 else "-NOX_INF"
    return f"{number!s}f" if dtype is DataType.FLOAT32 else str(number)


def application(node: K.Apply, args: Sequence[str]) -> tuple[str, bool]:
    """The text of an operation on operands that need no brackets, and whether it needs none itself."""
    op, source, target = node.op, node.args[-1].dtype, value_type(node.dtype)
    if op == "cast":
        return conversion(args[0], source, node.dtype), True
    if op == "bitcast":
        return f"NOX_BITCAST({value_type(source)}, {target}, {args[0]})", True
    if op == "where":
        return f"{args[0]} ? {args[1]} : {args[2]}", False
    if source.is_float and op not in (*_INFIX, "neg"):
        return _float_function(node, args), True
    if op in _INFIX:
        # An int64 constant may be written as a plain int, so a product of two could overflow in 32 bits.
        wide = node.dtype.is_integer and all(isinstance(arg, K.Const) for arg in node.args)
        left = f"({target}){args[0]}" if wide else args[0]
        text, primary = f"{left} {_INFIX[op]} {args[1]}", False
    elif op in ("neg", "not"):
        text, primary = f"{'-' if op == 'neg' else '!' if source is DataType.BOOL else '~'}{args[0]}", False
    elif op == "abs":
        text, primary = f"{args[0]} < 0 ? -{args[0]} : {args[0]}", False
    elif op in ("min", "max"):
        return f"{args[0]} {'<' if op == 'min' else '>'} {args[1]} ? {args[0]} : {args[1]}", False
    elif op in ("quotient", "remainder") and isinstance(divisor := node.args[1], K.Const) and divisor.value > 0:
        text, primary = f"{args[0]} {'/' if op == 'quotient' else '%'} {args[1]}", False
    else:
        suffix = "_unsigned" if source.is_unsigned and op != "shl" else ""
        return f"({target})nox_{op}{suffix}({', '.join(args)})", True
    # C computes on narrow integers as int, so the result is wrapped round by hand.
    return (f"({target})({text})", True) if node.dtype.is_integer and node.dtype.itemsize < 4 else (text, primary)


def conversion(text: str, source: DataType, target: DataType) -> str:
    if source is not source.compute:
        return f"nox_from_{source}({text})"
    if target is not target.compute:
        return f"nox_to_{target}({text})"
    if target is DataType.BOOL:
        return f"({text} != 0)"
    # gcc makes a branch of a bool's direct conversion to a float, which can keep the loop from being vectorised.
    if (source.is_float and target.is_integer and target.itemsize < 4) or (source is DataType.BOOL and target.is_float):
        return f"({value_type(target)})(int32_t){text}"
    return f"({value_type(target)}){text}"


def _float_function(node: K.Apply, args: Sequence[str]) -> str:
    op, single = node.op, node.dtype is DataType.FLOAT32
    if op == "fma":  # only the C back end makes it
        return f"nox_fma({', '.join(args)})"
    if op in ("min", "max"):
        # With a constant operand, one comparison propagates NaN, and compiles to the processor's min or max.
        for bound, other, known in ((args[1], args[0], node.args[1]), (args[0], args[1], node.args[0])):
            if isinstance(known, K.Const) and not math.isnan(known.value):
                return f"nox_{'at_least' if op == 'max' else 'at_most'}{'f' if single else 'd'}({other}, {bound})"
        return f"nox_{op}{'f' if single else 'd'}({', '.join(args)})"
    if single and op in _VECTORISED:
        return f"nox_{op}f({', '.join(args)})"
    return f"__builtin_{_LIBM.get(op, op)}{'f' if single else ''}({', '.join(args)})"
