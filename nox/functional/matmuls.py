"""Matmuls and attention."""

from __future__ import annotations

import math
from typing import Any

from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import ShapeError
from nox.functional.arithmetic import where
from nox.functional.creation import full
from nox.functional.promotion import promote
from nox.functional.support import builder, emit, factory, tensor
from nox.graph.tensor import Tensor
from nox.ops import linear as primitives

__all__ = ["addmm", "bmm", "dot", "linear", "matmul", "mm", "mv", "outer", "scaled_dot_product_attention"]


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


@factory
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    *,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention over `[..., heads, length, depth]`. A bool mask says what may be seen; a float mask is added."""
    if min(query.ndim, key.ndim, value.ndim) < (3 if enable_gqa else 2):
        raise ShapeError(f"{builder().where}expected [..., heads, length, depth], not {query!r}, {key!r} and {value!r}")
    if enable_gqa:
        key, value = (x.repeat_interleave(query.dims[-3] // S.maximum(x.dims[-3], 1), -3) for x in (key, value))
    shrinks = scale is None or (isinstance(scale, int | float) and abs(scale) <= 1)
    if scale is None:
        scale = full((), query.dims[-1], query.dtype.compute, query.device).rsqrt().cast(query.dtype)
    if shrinks and query.dtype is DataType.FLOAT16:  # the unscaled matmul can overflow where the scores do not
        scores = matmul(query * scale, key.transpose(-1, -2))
    else:
        scores = matmul(query, key.transpose(-1, -2)) * scale
    if is_causal:
        scores = where(full(scores.dims[-2:], True, device=query.device).tril(), scores, -math.inf)
    if attn_mask is not None:
        mask = tensor(attn_mask)
        scores = where(mask, scores, -math.inf) if mask.dtype is DataType.BOOL else scores + mask.cast(scores.dtype)
    weights = scores.softmax(-1)
    if attn_mask is not None:  # as in torch, a row that sees nothing gives zeros
        weights = where(scores.cast(scores.dtype.compute).amax(-1, True) == -math.inf, 0, weights)
    return matmul(weights, value)


mm, bmm, mv, dot = matmul, matmul, matmul, matmul
