"""Squeeze. With no axes, the rank of its result may depend on the dims, and the rest of the model then branches."""

from __future__ import annotations

import warnings
from typing import Any

from nox import symbolic as S
from nox.functional.support import as_axis, builder
from nox.graph.tensor import Tensor
from nox.onnx.operator import ONNXNode, operator
from nox.onnx.operators.common import static_values
from nox.onnx.operators.control_flow import branch, given_the_path
from nox.onnx.subgraph import Divergence
from nox.symbolic import Dim


@operator("Squeeze")
def squeeze(node: ONNXNode, x: Tensor, axes: Tensor | None = None) -> Any:
    named = static_values(node, "axes", axes)
    if named is None:
        return _without_ones(node, x, {})
    dropped = {as_axis(axis, x.ndim) for axis in named}
    for axis in dropped:
        builder().require(S.eq(x.dims[axis], 1), f"cannot squeeze axis {axis}, whose extent is ", x.dims[axis])
    return x.squeeze(dropped)


def _without_ones(node: ONNXNode, x: Tensor, decided: dict[Dim, int]) -> tuple[Any, ...]:
    """`decided` says of some extents whether they are 1."""
    ones = {n: given_the_path(builder().simplify(S.eq(n, 1))) for n in x.dims} | decided
    unsure = next((n for n, is_one in ones.items() if not isinstance(is_one, int)), None)
    if unsure is None:
        y = x.squeeze([axis for axis, n in enumerate(x.dims) if ones[n] == 1])
        return tuple(node.rest([y])) if node.rest else (y,)
    cause = f"{node} names no axes, so its rank depends on whether {unsure} is 1"
    divergence = Divergence(f"{cause}; narrow the domain to decide that, or give the node its axes")
    if node.rest is None:
        raise divergence
    usual: list[Any] = []

    def keep() -> list[Any]:
        usual[:] = _without_ones(node, x, decided | {unsure: 0})
        return usual

    def drop() -> list[Any]:
        results = list(_without_ones(node, x, decided | {unsure: 1}))
        if not (usual and node.rest_ends_model):
            return results
        outputs = [_with_axes_of(like, y, unsure) for like, y in zip(usual, results)]
        if any(output is not y and output.ndim != y.ndim for output, y in zip(outputs, results)):
            consequence = "An output has one rank, so it keeps that axis where ONNX would drop it"
            warnings.warn(f"{cause}. {consequence}", stacklevel=2)
        return outputs

    try:
        return branch(node, S.negate(ones[unsure]), {True: keep, False: drop})
    except Divergence:
        raise divergence from None


def _with_axes_of(like: Any, y: Any, n: Dim) -> Any:
    """An output for `n == 1`, with the axes of extent `n` that it has otherwise."""
    if not (isinstance(like, Tensor) and isinstance(y, Tensor)):
        return y
    if y.ndim == like.ndim:
        return y.reshape([n if (usual, k) == (n, 1) else k for usual, k in zip(like.dims, y.dims)])
    if y.ndim + like.dims.count(n) != like.ndim:
        return y
    others = iter(y.dims)
    return y.reshape([n if usual == n else next(others) for usual in like.dims])
