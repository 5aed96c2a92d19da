"""Tensors from nothing, copies and conversions. The walker gives every result the type that torch gave it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx

from nox import functional as F
from nox.dtypes import DataType
from nox.frontends.pytorch.operators.pointwise import wrapped
from nox.frontends.pytorch.operators.table import aten, with_node
from nox.graph.tensor import Tensor

aten("alias clone lift_fresh lift_fresh_copy")(lambda x: x)
aten("detach detach_copy")(F.detach)
aten("_to_copy")(lambda x, dtype=None: x)
aten("copy")(lambda target, source, non_blocking=False: source.expand(target.dims))
aten("fill")(lambda x, value: x.full_like(wrapped(value, x.dtype)))
aten("zero")(F.zeros_like)


def _typed(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A default type depends on torch's settings, so it is read from the trace."""

    @with_node
    def create(node: fx.Node, *args: Any, dtype: Any = None) -> Tensor:
        return function(*args, dtype=DataType.of(node.meta["val"].dtype))

    return create


aten("arange arange.start arange.start_step")(_typed(F.arange))
aten("empty.memory_format empty_strided empty_permuted")(_typed(lambda size, *_, dtype: F.full(size, 0, dtype)))
aten("scalar_tensor")(_typed(lambda number, dtype: F.full((), wrapped(number, dtype), dtype)))
aten("full")(_typed(lambda size, number, dtype: F.full(size, wrapped(number, dtype), dtype)))
aten("full_like")(_typed(lambda x, number, dtype: x.full_like(wrapped(number, dtype), dtype)))


def linspace(start: Any, end: Any, steps: Any, **options: Any) -> Tensor:
    """In torch, the ends get no gradient."""
    start, end = (F.detach(x) if isinstance(x, Tensor) else x for x in (start, end))
    return F.linspace(start, end, steps, **options)


aten("linspace")(_typed(linspace))
