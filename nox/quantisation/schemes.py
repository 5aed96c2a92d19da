"""The schemes, and the ways in which people spell them."""

from __future__ import annotations

import operator
import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from nox.errors import InputError
from nox.ops.linear import ROW_BLOCK


@dataclass(frozen=True)
class Scheme:
    name: str
    activations: Literal["float", "blockwise", "dynamic", "static"] = "float"
    group_size: int | None = None  # of 4-bit weights; those of 8 bits have one scale for each output channel


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("int8"),
        Scheme("int4", group_size=32),
        Scheme("dynamic-int8", "dynamic"),
        Scheme("static-int8", "static"),
    )
}
_SYNONYMS = {"w8": "int8", "w8a16": "int8", "w4": "int4", "w4a16": "int4", "calibrated": "static"}
_FILLERS = {"weight", "weights", "only", "group", "groups", "grouped", "groupwise", ""}


def scheme_of(spelling: Any, group_size: Any = None, activations: Any = "float") -> Scheme:
    scheme = _named(spelling, group_size)
    if not isinstance(activations, str) or activations not in ("float", "int8"):
        raise InputError(f"activations is {activations!r}; use 'float' or 'int8'")
    if activations == "float":
        return scheme
    if scheme.activations != "float":
        raise InputError(
            f"{scheme.name!r} quantises activations in its own way; give activations only with 'int8' or 'int4'"
        )
    if scheme.group_size and scheme.group_size % ROW_BLOCK:
        raise InputError(
            f"activations come in blocks of {ROW_BLOCK}; make the group size, {scheme.group_size}, a multiple of that"
        )
    return replace(scheme, name=f"{scheme.name} with int8 activations", activations="blockwise")


def _named(spelling: Any, group_size: Any) -> Scheme:
    """The order of the words, their case and what separates them do not matter."""
    words = {_SYNONYMS.get(word, word) for word in re.split(r"[-_\s]", str(spelling).lower())} - _FILLERS
    words |= {"int8"} if words in ({"dynamic"}, {"static"}) else set()
    scheme = next((each for name, each in SCHEMES.items() if set(name.split("-")) == words), None)
    if scheme is None:
        raise InputError(f"unknown quantisation scheme {spelling!r}; use one of {list(SCHEMES)}")
    if group_size is None:
        return scheme
    if scheme.group_size is None:
        raise InputError(f"{scheme.name!r} has one scale for each channel, so it takes no group size; 'int4' does")
    if not hasattr(type(group_size), "__index__") or operator.index(group_size) < 2:
        raise InputError(f"the group size is {group_size!r}; give an int of at least 2, best a multiple of 8")
    return replace(scheme, group_size=operator.index(group_size))
