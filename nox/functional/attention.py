"""Attention and rotary embedding, over `[..., heads, length, head_dim]`.

The scores go from one matmul through elementwise steps and a softmax into another. That is the form from which
`nox.passes.attention` recovers one fused kernel, as long as nothing else uses them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import ShapeError
from nox.functional.arithmetic import where
from nox.functional.creation import full
from nox.functional.joining import cat, stack
from nox.functional.matmuls import matmul
from nox.functional.promotion import promote, typed
from nox.functional.randomness import dropout
from nox.functional.support import builder, factory, tensor
from nox.graph.tensor import Tensor

__all__ = ["scaled_dot_product_attention"]


class Attended(NamedTuple):
    """The result, and each stage of the scores `[..., heads, queries, keys]`."""

    result: Tensor
    scaled: Tensor
    capped: Tensor
    masked: Tensor
    weights: Tensor


@factory
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    *,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention over `[..., heads, length, head_dim]`. A bool mask says what may be seen; a float mask is added.

    `dropout_p` always applies, as in torch, so pass 0 outside of training.
    """
    if min(query.ndim, key.ndim, value.ndim) < (3 if enable_gqa else 2):
        raise ShapeError(
            f"{builder().where}expected [..., heads, length, head_dim], not {query!r}, {key!r} and {value!r}"
        )
    masks = [full((query.dims[-2], key.dims[-2]), True, device=query.device).tril()] if is_causal else []
    if attn_mask is not None:
        masks.append(tensor(attn_mask))
    return attend(
        query, key, value, masks, scale, grouped=enable_gqa, may_hide_all=attn_mask is not None, dropout_p=dropout_p
    ).result


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    masks: Sequence[Tensor],
    scale: Any = None,
    *,
    softcap: float = 0.0,
    softmax_dtype: DataType | None = None,
    grouped: bool = True,
    may_hide_all: bool = False,
    dropout_p: float = 0.0,
) -> Attended:
    """A bool mask says what may be seen, and any other is added.

    With `grouped`, groups of query heads may share a head of the keys and values. With `may_hide_all`, a query from
    which the masks hide every key gives zeros, and not NaN.
    """
    multiply = _grouped_matmul if grouped else matmul
    q, k = promote(q, k, at_least=DataType.FLOAT32)
    wide, early = q.dtype.compute, _early_factor(q, scale)
    factor = full((), q.dims[-1], wide, q.device).rsqrt() if scale is None else typed(scale, wide, q.device)
    scaled = multiply(q * early, k.transpose(-1, -2)).cast(wide) * (factor / early)
    masked = capped = (scaled / softcap).tanh() * softcap if softcap > 0 else scaled
    for mask in masks:
        mask = mask.expand(masked.dims)
        if mask.dtype is DataType.BOOL:
            masked = where(mask, masked, -math.inf)
        else:  # not widened, so that the fused kernel reads a 16-bit mask where it lies
            masked = masked.cast(q.dtype) + mask.cast(q.dtype)
    scores = masked.cast(softmax_dtype or masked.dtype)
    weights = scores.softmax(-1)
    if may_hide_all:
        weights = where(scores.cast(scores.dtype.compute).amax(-1, True) == -math.inf, 0, weights)
    weights = (dropout(weights, dropout_p) if dropout_p else weights).cast(q.dtype)
    return Attended(multiply(weights, v), scaled, capped, masked, weights)


def _early_factor(q: Tensor, scale: Any) -> float:
    """The part of the scale that comes before the matmul, whose unscaled result can overflow float16.

    It is a power of 2, so it rounds nothing.
    """
    size = max(S.bounds(q.dims[-1])[1], 1) ** -0.5 if scale is None else scale
    if q.dtype is not DataType.FLOAT16 or not isinstance(size, float) or not 0 < abs(size) < 1:
        return 1.0
    return 2.0 ** math.floor(math.log2(abs(size)))


def _grouped_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Each head of `b` broadcasts along a new axis to its group of the heads of `a`, so it is not copied."""
    heads, shared = a.dims[-3], b.dims[-3]
    if heads == shared:
        return matmul(a, b)
    each = heads // S.maximum(shared, 1)
    builder().require(S.eq(each * shared, heads), "cannot share ", shared, " key heads among ", heads)
    result = matmul(a.unflatten(-3, (shared, each)), b.unsqueeze(-3))
    return result.reshape(*result.dims[:-4], heads, *result.dims[-2:])


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotary embedding: turns pairs of the first features of each head by the angles `[batch, length, pairs]`."""
    pairs, axis = cos.dims[-1], -1 if interleaved else -2
    turning, resting = x.split([2 * pairs, x.dims[-1] - 2 * pairs], -1)
    a, b = turning.cast(x.dtype.compute).unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
    cos, sin = cos.unsqueeze(-3), sin.unsqueeze(-3)
    turned = stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2).cast(x.dtype)
    return cat([turned, resting], -1)
