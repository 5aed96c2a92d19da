"""The table of operators, and how a node finds its row."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx
from torch._export.utils import _special_op_to_preserve_cia
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.utils import _pytree as pytree

from nox import functional as F
from nox.errors import UnsupportedError
from nox.frontends.pytorch.operators.complex_values import complex_map
from nox.frontends.pytorch.sizes import TracedSizes

Row = TypeVar("Row", bound=Callable[..., Any])

op_map: dict[str, Callable[..., Any]] = {}
"""Functions that take an operator's own arguments, by "namespace.name.overload", or by "namespace.name" for its plain
overloads. An operator that is not listed is decomposed by torch. It runs in torch if that fails, or if its function
raises UnsupportedError."""

_KEPT_WHOLE: dict[Any, Callable[..., Any]] = {}
_PLAIN_OVERLOADS = ("default", "Tensor", "Scalar", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")


class ModelRefused(UnsupportedError):
    """A fault of the model, which running the operator in torch would only hide."""


def name_of(target: Any) -> str:
    """The full name of what an FX node calls: "aten.add.Tensor", "higher_order.cond" or "python.floordiv"."""
    if isinstance(target, torch._ops.OpOverload):
        return str(target)
    return f"{'higher_order' if isinstance(target, torch._ops.HigherOrderOperator) else 'python'}.{target.__name__}"


def row_of(node: fx.Node) -> Callable[..., Any] | None:
    name = name_of(node.target)
    is_operator = isinstance(node.target, torch._ops.OpOverload) and not name.startswith(("aten.sym_", "aten._assert"))
    table = complex_map if is_operator and _is_complex(node) else op_map
    stem, _, overload = name.rpartition(".")
    return table.get(name) or (table.get(stem) if overload in _PLAIN_OVERLOADS else None)


def _is_complex(node: fx.Node) -> bool:
    traced = pytree.tree_leaves([*node.args, *(each.meta.get("val") for each in (node, *node.all_input_nodes))])
    return any(x.is_complex() if isinstance(x, torch.Tensor) else isinstance(x, complex) for x in traced)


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


class Walk(NamedTuple):
    """The node that is being built, and what is known of those before it."""

    node: fx.Node
    values: Mapping[fx.Node, Any]
    sizes: TracedSizes


def with_walk(function: Row) -> Row:
    """Marks a function whose first argument is a `Walk`."""
    vars(function)["takes_walk"] = True
    return function


def keep_whole(name: str, *overloads: str) -> None:
    """Registers an ATen operator that torch would decompose while it traces, before `op_map` is asked."""
    _KEPT_WHOLE.update(
        {getattr(getattr(torch.ops.aten, name), each): _special_op_to_preserve_cia for each in overloads}
    )


def whole_operators() -> list[Any]:
    return list(_KEPT_WHOLE)


def kept_whole() -> AbstractContextManager[None]:
    """Stops torch from decomposing the operators given to `keep_whole`."""
    return _override_composite_implicit_decomp(_KEPT_WHOLE)
