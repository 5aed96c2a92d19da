"""Einsum and Det."""

from __future__ import annotations

import nox
from nox.functional.support import builder, emit
from nox.graph.tensor import Tensor
from nox.onnx.operator import ONNXNode, operator
from nox.onnx.operators.common import of_one_type
from nox.ops import views


@operator("Einsum")
def einsum(node: ONNXNode, *operands: Tensor) -> Tensor:
    of_one_type(node, *operands)
    return nox.einsum(node["equation"], *operands)


@operator("Det")
def det(node: ONNXNode, x: Tensor) -> Tensor:
    """Gaussian elimination with partial pivoting. Iteration `k` clears column `k`, and no later one reads row `k`."""
    builder().require(int(x.ndim >= 2), f"a determinant needs matrices, not a tensor of rank {x.ndim}")
    *stack, n, _ = x.dims
    square = emit(views.conform, x, (*stack, n, n), "the matrices are not square").cast(x.dtype.compute)
    if n == 0:
        return nox.ones(stack, dtype=x.dtype, device=x.device)
    rows = nox.arange(n, device=x.device).unsqueeze(1)
    loop = nox.Loop(n)
    loop.init_inputs = [square, nox.ones(*stack, 1, 1, dtype=square.dtype, device=x.device)]
    with loop.body() as body:
        (matrix, product), k = body.inputs, loop.iteration
        best = nox.where(rows >= k, matrix.narrow(-1, k, 1).abs(), -1).argmax(-2, True)
        pivot_row = matrix.gather(-2, best.expand(*stack, 1, n))
        pivot = pivot_row.narrow(-1, k, 1)
        swapped = nox.where(rows == best, matrix.narrow(-2, k, 1), matrix)
        body.add_output(swapped - swapped.narrow(-1, k, 1) / nox.where(pivot == 0, 1, pivot) * pivot_row)
        body.add_output(product * nox.where(best == k, pivot, -pivot))
    return loop.outputs[1].reshape(stack).cast(x.dtype)
