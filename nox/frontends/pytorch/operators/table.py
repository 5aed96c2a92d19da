"""The table of operators, and how a node finds its row."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch._export.utils import _special_op_to_preserve_cia
from torch.export.exported_program import _override_composite_implicit_decomp

from nox import functional as F

Row = TypeVar("Row", bound=Callable[..., Any])

op_map: dict[str, Callable[..., Any]] = {}
"""Functions that take an operator's own arguments, by "namespace.name.overload", or by "namespace.name" for its plain
overloads. An operator that is listed here is kept whole; torch decomposes the others."""

_KEPT_WHOLE: dict[Any, Callable[..., Any]] = {}
_PLAIN_OVERLOADS = ("default", "Tensor", "Scalar", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")


def name_of(target: Any) -> str:
    """The full name of what an FX node calls: "aten.add.Tensor", "higher_order.cond" or "python.floordiv"."""
    if isinstance(target, torch._ops.OpOverload):
        return str(target)
    return f"{'higher_order' if isinstance(target, torch._ops.HigherOrderOperator) else 'python'}.{target.__name__}"


def find(target: Any) -> Callable[..., Any] | None:
    name = name_of(target)
    stem, _, overload = name.rpartition(".")
    return op_map.get(name) or (op_map.get(stem) if overload in _PLAIN_OVERLOADS else None)


def aten(names: str) -> Callable[[Row], Row]:
    """Registers a function for these ATen operators."""

    def register(function: Row) -> Row:
        op_map.update({f"aten.{name}": function for name in names.split()})
        return function

    return register


def same_as_factory(names: str) -> None:
    """Registers operators whose factories have the same names and arguments."""
    op_map.update({f"aten.{name}": getattr(F, name.partition(".")[0]) for name in names.split()})


def with_node(function: Row) -> Row:
    """Marks a function whose first argument is the FX node, in which `meta["val"]` is the result as torch traced it."""
    vars(function)["takes_node"] = True
    return function


def keep_whole(name: str, *overloads: str) -> None:
    """Registers an ATen operator that torch would decompose while it traces, before `op_map` is asked."""
    _KEPT_WHOLE.update(
        {getattr(getattr(torch.ops.aten, name), each): _special_op_to_preserve_cia for each in overloads}
    )


def kept_whole() -> AbstractContextManager[None]:
    """Stops torch from decomposing the operators given to `keep_whole`."""
    return _override_composite_implicit_decomp(_KEPT_WHOLE)
