"""Matmuls."""

from __future__ import annotations

from typing import Any

from nox.dtypes import DataType
from nox.errors import ShapeError
from nox.functional.promotion import promote
from nox.functional.support import builder, emit, factory
from nox.graph.tensor import Tensor
from nox.ops import linear as primitives

__all__ = ["addmm", "bmm", "dot", "linear", "matmul", "mm", "mv", "outer"]


@factory
def matmul(a: Any, b: Any) -> Tensor:
    """Matrix multiplication, with torch's rules for vectors and for stacks."""
    x, y = promote(a, b)
    if not x.ndim or not y.ndim or x.dtype is DataType.BOOL:
        raise ShapeError(f"{builder().where}matmul takes numbers of rank 1 or more, not {x!r} and {y!r}")
    product = emit(primitives.matmul, x.unsqueeze(0) if x.ndim == 1 else x, y.unsqueeze(1) if y.ndim == 1 else y)
    *stack, rows, columns = product.dims
    kept = [n for n, operand in ((rows, x), (columns, y)) if operand.ndim > 1]  # a vector's added axis goes again
    return product.reshape([*stack, *kept])


@factory
def linear(input: Tensor, weight: Any, bias: Any = None) -> Tensor:
    """`input @ weight.T + bias`."""
    x, w = promote(input, weight)
    return matmul(x, w.T) if bias is None else matmul(x, w.T) + bias


@factory
def addmm(input: Any, mat1: Any, mat2: Any, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta * input + alpha * (mat1 @ mat2)`. With `beta` 0, `input` is not read."""
    product = matmul(mat1, mat2) * alpha
    return product if beta == 0 else product + (promote(product, input)[1] * beta).expand(product.dims)


@factory
def outer(input: Tensor, vec2: Any) -> Tensor:
    """The product of each element of one vector with each of another."""
    a, b = promote(input, vec2)
    if (a.ndim, b.ndim) != (1, 1):
        raise ShapeError(f"{builder().where}outer takes two vectors, not {a!r} and {b!r}")
    return a.unsqueeze(1) * b


mm, bmm, mv, dot = matmul, matmul, matmul, matmul
