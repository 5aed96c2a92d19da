"""Reductions and running totals. Each keeps the type of its input."""

from __future__ import annotations

from collections.abc import Callable

import nox
from nox import symbolic as S
from nox.functional.reductions import position_of_extreme, running_total
from nox.functional.support import as_axis, as_dim, builder
from nox.graph.tensor import Tensor
from nox.onnx.operator import ONNXNode, operator
from nox.onnx.operators.common import static_values


def _real(x: Tensor) -> Tensor:
    return x if x.dtype.is_float else x.cast("float64")


def _mean(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if x.dtype.is_float:
        return x.mean(axes, keep)
    return x.sum(axes, keep).div(S.product(x.dims[axis] for axis in axes), "trunc")


_REDUCTIONS: dict[str, Callable[[Tensor, list[int], bool], Tensor]] = {
    "ReduceL1": lambda x, axes, keep: x.abs().sum(axes, keep, x.dtype),
    "ReduceL2": lambda x, axes, keep: _real(x).norm(2, axes, keep),
    "ReduceLogSum": lambda x, axes, keep: _real(x).sum(axes, keep).log(),
    "ReduceLogSumExp": lambda x, axes, keep: _real(x).logsumexp(axes, keep),
    "ReduceMax": nox.amax,
    "ReduceMean": _mean,
    "ReduceMin": nox.amin,
    "ReduceProd": lambda x, axes, keep: x.prod(axes, keep, x.dtype),
    "ReduceSum": lambda x, axes, keep: x.sum(axes, keep, x.dtype),
    "ReduceSumSquare": lambda x, axes, keep: x.square().sum(axes, keep, x.dtype),
}


@operator(*_REDUCTIONS)
def reduce(node: ONNXNode, x: Tensor, axes: Tensor | None = None) -> Tensor:
    """With `noop_with_empty_axes` nothing is combined, but a step such as the square or the logarithm still applies."""
    named = static_values(node, "axes", axes) or range(0 if node.get("noop_with_empty_axes") else x.ndim)
    along = sorted({as_axis(axis, x.ndim) for axis in named})
    return _REDUCTIONS[node.op_type](x.cast(x.dtype.compute), along, bool(node["keepdims"])).cast(x.dtype)


@operator("ArgMax", "ArgMin")
def arg_extreme(node: ONNXNode, x: Tensor) -> Tensor:
    op = "max" if node.op_type == "ArgMax" else "min"
    return position_of_extreme(op, x, node["axis"], bool(node["keepdims"]), bool(node.get("select_last_index")))


@operator("CumSum", "CumProd")
def running(node: ONNXNode, x: Tensor, axis: Tensor) -> Tensor:
    """An axis that only data tells picks among the results for every axis."""
    along = as_dim(axis)
    if isinstance(along, int):
        return _running_along(node, x, as_axis(along, x.ndim))
    problem = ("axis ", along, f" is out of range for a tensor of rank {x.ndim}")
    builder().require(S.ge(along, -x.ndim) * S.lt(along, x.ndim), *problem)
    result = _running_along(node, x, as_axis(0, x.ndim))
    for candidate in range(1, x.ndim):
        result = nox.where(S.eq(along % x.ndim, candidate), _running_along(node, x, candidate), result)
    return result


def _running_along(node: ONNXNode, x: Tensor, along: int) -> Tensor:
    scan = nox.cumsum if node.op_type == "CumSum" else nox.cumprod
    return running_total(scan, x, along, node["exclusive"], node["reverse"])
