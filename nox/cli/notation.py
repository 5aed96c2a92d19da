"""Reads the values of options: ranges, points, shapes and conditions. No text is ever evaluated."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import sympy

from nox.errors import DomainError, InputError

_WHOLE = r"\s*[0-9]{1,18}\s*"
_MAX_OPERANDS = 64  # of a condition; sympy is slow, and each bracket costs stack
_COMPARISONS = {
    "<=": sympy.Le,
    ">=": sympy.Ge,
    "==": sympy.Eq,
    "!=": sympy.Ne,
    "<": sympy.Lt,
    ">": sympy.Gt,
    "=": sympy.Eq,
}
_SUMS = {"+": operator.add, "-": operator.sub}
_PRODUCTS = {
    "*": operator.mul,
    "//": lambda a, b: sympy.floor(a / b),
    "/": operator.truediv,
    "%": lambda a, b: a - b * sympy.floor(a / b),  # sympy's own Mod is wrong when nested
}
_FUNCTIONS = {"min": sympy.Min, "max": sympy.Max}


def assignments(option: str, texts: Iterable[str], example: str) -> dict[str, str]:
    """Splits each `NAME=VALUE`. The name of a dim may itself hold an equals sign."""
    found: dict[str, str] = {}
    for text in texts:
        name, equals, value = (part.strip() for part in (text.rpartition if option == "--dim" else text.partition)("="))
        if not (name and equals):
            raise InputError(f"{option} is given {text!r}, but takes a name and a value, as in {option} {example}")
        if name in found:
            raise InputError(f"{option} is given {name!r} twice; give it once")
        found[name] = value
    return found


def ranges(texts: Iterable[str]) -> dict[str, Any]:
    """The `--dim` options, as a domain takes them."""
    found: dict[str, Any] = {}
    for name, text in assignments("--dim", texts, "batch=1:32").items():
        if re.fullmatch(f"{_WHOLE}:{_WHOLE}", text):
            found[name] = tuple(map(int, text.split(":")))
        elif re.fullmatch(f"{_WHOLE}(,{_WHOLE})*", text) and not re.search(r",0[0-9]", text):  # not 1,024
            found[name] = list(map(int, text.split(",")))
        else:
            raise DomainError(f"--dim gives {name!r} as {text!r}; write a range 1:32, a list 224,256 or one number")
    return found


def point(option: str, text: str) -> dict[str, int]:
    given = assignments(option, text.split(",") if text.strip() else (), "batch=1,seq=128")
    if wrong := [name for name, value in given.items() if not re.fullmatch(_WHOLE, value)]:
        raise DomainError(f"{option} gives {wrong[0]!r} as {given[wrong[0]]!r}; write one whole number for each dim")
    return {name: int(value) for name, value in given.items()}


def shape(text: str) -> list[int | str | None]:
    """Numbers and names between commas. -1 or ? is a dim with no name, and no text at all is a scalar's shape."""
    parts = [part.strip() for part in text.strip("[]()").removesuffix(",").split(",")] if text.strip("[]()") else []
    if "" in parts or any(re.match(r"-?[0-9]", p) and not re.fullmatch(f"-1|{_WHOLE}", p) for p in parts):
        raise InputError(f"--shape is given {text!r}; write whole numbers and names between commas: batch,3,224,224")
    return [None if part in ("-1", "?") else int(part) if re.fullmatch(_WHOLE, part) else part for part in parts]


def number(text: str) -> bool | int | float | None:
    """None if the text is no number."""
    if text.strip().lower() in ("true", "false"):
        return text.strip().lower() == "true"
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return None


def conditions(text: str, dims: Collection[str]) -> list[Any]:
    """The relations in a `--where`: one, or several for a chain such as `1 < a <= b`."""
    try:
        return _Condition(text, dims).read()
    except (TypeError, ValueError, ZeroDivisionError) as error:  # sympy's, for what cancels to a division by zero
        if isinstance(error, DomainError):
            raise
        raise DomainError(f"--where {text!r} has no value ({error}); correct it") from None


class _Condition:
    """Recursive descent. A dim's name may be any text, even `past + 1`, so the longest one that fits is taken."""

    def __init__(self, text: str, dims: Collection[str]) -> None:
        self._text, self._rest, self._dims = text, text.strip(), sorted(dims, key=len, reverse=True)
        self._operands = 0

    def read(self) -> list[Any]:
        left, relations = self._sum(), []
        while sign := self._take(_COMPARISONS):
            relations.append(_COMPARISONS[sign](left, right := self._sum()))
            left = right
        if self._rest or not relations:
            raise self._expected("an operator" if relations else "a comparison such as <=")
        return relations

    def _sum(self) -> Any:
        return self._chain(_SUMS, functools.partial(self._chain, _PRODUCTS, self._factor))

    def _chain(self, operators: Mapping[str, Any], operand: Callable[[], Any]) -> Any:
        before, value = self._operands, operand()
        while sign := self._take(operators):
            right = operand()
            if right == 0 and sign in ("//", "/", "%"):
                raise DomainError(f"--where {self._text!r} divides by zero; correct it")
            self._count(self._operands - before if sign == "%" else 0)  # a modulo writes its operands twice
            value = operators[sign](value, right)
        return value

    def _count(self, operands: int) -> None:
        self._operands += operands
        if self._operands > _MAX_OPERANDS:
            raise DomainError(f"--where {self._text[:60]!r}... is too long; split it, or simplify it")

    def _factor(self) -> Any:
        self._count(1)
        if name := self._take(self._dims):
            return sympy.Symbol(name)
        if self._take(["-"]):
            return -self._factor()
        if digits := self._take(re.findall(r"^[0-9]{1,18}", self._rest)):
            return sympy.Integer(int(digits))
        function = self._take(_FUNCTIONS)
        if not self._take(["("]):
            raise self._expected(f"a number or one of the dims that --dim gives, {sorted(self._dims)},")
        arguments = [self._sum()]
        while function and self._take([","]):
            arguments.append(self._sum())
        if not self._take([")"]):
            raise self._expected("a closing parenthesis")
        return _FUNCTIONS[function](*arguments, evaluate=False) if function else arguments[0]

    def _take(self, tokens: Iterable[str]) -> str | None:
        """Consumes the first of the tokens that comes next, unless that would cut a word in two."""
        for token in tokens:
            if self._rest.startswith(token) and not re.fullmatch(r"\w\w", self._rest[len(token) - 1 : len(token) + 1]):
                self._rest = self._rest[len(token) :].lstrip()
                return token
        return None

    def _expected(self, what: str) -> DomainError:
        place = f"at {self._rest!r}" if self._rest else "at its end"
        return DomainError(f'--where {self._text!r} needs {what} {place}; write it as in "batch*seq<=4096"')
