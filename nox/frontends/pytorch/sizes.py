"""Reads torch's symbolic sizes, and the conditions that a trace put on them, as nox's dims."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._guards import detect_fake_mode

from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import DomainError
from nox.ir import scalar as K
from nox.ir.scalar import Scalar
from nox.ops import float_formulas
from nox.symbolic import Dim
from nox.symbolic.bridge import condition_from_sympy, from_sympy

_FLOAT = DataType.FLOAT64

_PLAIN_FORMS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda a, b: sympy.floor(a / b)),
    **dict.fromkeys(("Mod", "PythonMod"), lambda a, b: a - b * sympy.floor(a / b)),
    "Identity": lambda a: a,
    "PowByNatural": sympy.Pow,
    "Max": lambda *args: sympy.Max(*args, evaluate=False),
    "Min": lambda *args: sympy.Min(*args, evaluate=False),
}
"""torch has its own sympy functions. These are their meanings in sympy's."""

_FLOAT_FORMS: dict[str, Callable[..., Scalar]] = {
    **{
        name: functools.partial(lambda op, *args: functools.reduce(functools.partial(K.apply, op), args), op)
        for name, op in {"Add": "add", "Mul": "mul", "Max": "max", "Min": "min", "And": "and", "Or": "or"}.items()
    },
    **{
        name: functools.partial(K.apply, op)
        for op, names in {
            "div": "IntTrueDiv FloatTrueDiv",
            "pow": "Pow FloatPow PowByNatural",
            "floor": "FloorToInt floor",
            "ceil": "CeilToInt ceiling",
            "round": "RoundToInt",
            "abs": "Abs",
            "not": "Not",
            "eq": "Equality",
            "ne": "Unequality",
            "lt": "StrictLessThan",
            "le": "LessThan",
            **{op: f"OpaqueUnaryFn_{op}" for op in ("sqrt", "exp", "log", "sin", "cos", "tan", "tanh")},
        }.items()
        for name in names.split()
    },
    "StrictGreaterThan": lambda a, b: K.apply("lt", b, a),
    "GreaterThan": lambda a, b: K.apply("le", b, a),
    "OpaqueUnaryFn_log2": lambda a: _log2(a),
    **dict.fromkeys(("ToFloat", "Identity"), lambda a: a),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), lambda a: K.cast(K.cast(a, DataType.INT64), _FLOAT)),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda a, b: _floor_divide(a, b)),
    **dict.fromkeys(("Mod", "PythonMod"), lambda a, b: K.apply("sub", a, K.apply("mul", b, _floor_divide(a, b)))),
}
"""Their meanings in a formula that holds floats. Its integers are floats too, which hold them exactly."""

_ROUNDINGS = ("TruncToInt", "FloorToInt", "CeilToInt", "RoundToInt")


def formula(size: Any) -> Any:
    """A size of a traced tensor, as a sympy expression. Unlike `int(size)` or a comparison, this adds no guard."""
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def limits(allowed: Any) -> tuple[int | None, int | None]:
    """The ends of one of torch's ranges. None is no end."""
    low, high = (
        int(end) if end.is_Integer and abs(end) < S.UNBOUNDED else None for end in (allowed.lower, allowed.upper)
    )
    return low, high


def fixes_a_size(program: torch.export.ExportedProgram) -> bool:
    """Whether the model made a plain number of a symbolic one. Tests for 0 and 1 are usual, and do not count."""
    mode = detect_fake_mode([node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")])
    guards = mode.shape_env.guards if mode and mode.shape_env else []
    equations = (each.expr for each in guards if isinstance(each.expr, sympy.Eq))
    return any(side.is_Number and (side > 1 or _holds_floats(each)) for each in equations for side in each.args)


class TracedSizes:
    """The dim that each of torch's symbols stands for."""

    def __init__(self, known: dict[Any, Dim] | None = None) -> None:
        self.known = dict(known or {})
        self._read: dict[Any, Dim | None] = {}

    def learn(self, expr: Any, dim: Dim) -> None:
        """Takes `expr` to be `dim`, if that decides a new symbol: one that stands alone, or as in `2 * s + 1`.

        It also keeps a float that was rounded to `dim`, of which only the run may know the value.
        """
        if type(expr).__name__ in _ROUNDINGS:
            self.known.setdefault(expr, dim)
        elif len(new := expr.free_symbols - self.known.keys()) == 1:
            offset, term = expr.as_coeff_Add()
            scale, symbol = term.as_coeff_Mul()
            if symbol in new and scale.is_Integer and scale > 0:
                self.known[symbol] = (dim - int(offset)) // int(scale)

    def read(self, expr: Any) -> Dim | None:
        """An integer or a condition. None if it has an unknown symbol, or a function that dims lack."""
        if expr not in self._read:
            if not expr.free_symbols <= self.known.keys():
                return None
            reader = from_sympy if isinstance(expr, sympy.Expr) else condition_from_sympy
            named = {part: sympy.Dummy(integer=True) for part in expr.atoms(sympy.Function) if part in self.known}
            dims = self.known | {name: self.known[part] for part, name in named.items()}
            try:
                if not _holds_floats(renamed := expr.xreplace(named)):
                    self._read[expr] = reader(_plain(renamed), dims.__getitem__)
                else:
                    scalar = self._in_floats(expr)
                    whole = K.cast(scalar, DataType.INT64) if scalar.dtype.is_float else scalar
                    self._read[expr] = float_formulas.formula(whole)
            except DomainError:
                return None
        return self._read[expr]

    def _in_floats(self, expr: Any) -> Scalar:
        if expr.is_Number:
            return K.const(float(expr), _FLOAT)
        if expr in self.known or not _holds_floats(expr):
            if (dim := self.read(expr)) is not None:
                return K.index(dim, _FLOAT if isinstance(expr, sympy.Expr) else DataType.BOOL)
        elif form := _FLOAT_FORMS.get(type(expr).__name__):
            return form(*map(self._in_floats, expr.args))
        raise DomainError(f"{expr} is no formula of dims")


def _holds_floats(expr: Any) -> bool:
    names = (type(part).__name__ for part in sympy.preorder_traversal(expr))
    return any(name in ("Float", "ToFloat", "IntTrueDiv") or name.startswith("OpaqueUnaryFn") for name in names)


def _log2(x: Scalar) -> Scalar:
    """Whole at each power of two."""
    near = K.apply("div", K.apply("log", x), K.const(math.log(2), _FLOAT))
    whole = K.apply("round", near)
    return K.apply("where", K.apply("eq", K.apply("pow", K.const(2, _FLOAT), whole), x), whole, near)


def _floor_divide(a: Scalar, b: Scalar) -> Scalar:
    return K.apply("floor", K.apply("div", a, b))


def _plain(expr: Any) -> Any:
    return _PLAIN_FORMS.get(type(expr).__name__, expr.func)(*map(_plain, expr.args)) if expr.args else expr
