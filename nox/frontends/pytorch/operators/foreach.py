"""The `_foreach_*` operators. Each applies the row of a plain operator to every position of its lists."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import fx

from nox.frontends.pytorch.operators import creation, pointwise, reductions  # noqa: F401 (their rows are used here)
from nox.frontends.pytorch.operators.table import aten, op_map, with_node
from nox.graph.tensor import Tensor

_AS_PLAIN = (
    "abs acos add asin atan ceil clamp_max clamp_min clone copy cos cosh div erf erfc exp expm1 floor frac lerp lgamma "
    "log log10 log1p log2 max maximum minimum mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan "
    "tanh trunc zero"
)


def _for_each(row: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    @with_node
    def apply(node: fx.Node, *args: Any, **kwargs: Any) -> list[Tensor]:
        results = []
        for i, traced in enumerate(node.meta["val"]):
            operands = [x[i] if isinstance(x, list | tuple) else x for x in args]
            if hasattr(row, "takes_node"):
                operands.insert(0, SimpleNamespace(meta={"val": traced}))  # these rows read only the result's type
            results.append(row(*operands, **kwargs))
        return results

    return apply


def _with_factor(row: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    """The factors of `addcmul` and `addcdiv` may also come as one vector."""
    apply = _for_each(with_node(lambda node, x, a, b, value: row(node, x, a, b, value=value)))
    return with_node(lambda node, x, a, b, f=1: apply(node, x, a, b, f.unbind() if isinstance(f, Tensor) else f))


def _sum_of_powers(x: Tensor, p: float = 2, dtype: Any = None) -> Tensor:
    x = x.cast(dtype or x.dtype)
    return (x.cast(x.dtype.compute).abs() ** p).sum()


_ROWS = {
    **{name: _for_each(op_map[f"aten.{name}"]) for name in _AS_PLAIN.split()},
    **{name: _with_factor(op_map[f"aten.{name}"]) for name in ("addcdiv", "addcmul")},
    "norm": _for_each(lambda x, p=2, dtype=None: reductions.vector_norm(x, p, dtype=dtype)),
    "powsum": _for_each(_sum_of_powers),
}
for _name, _row in _ROWS.items():
    aten(" ".join(f"_foreach_{_name}{overload}" for overload in ("", ".List", ".ScalarList", ".ScalarAndTensor")))(_row)
