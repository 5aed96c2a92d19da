"""Attention, and the fused forms of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`."""

from __future__ import annotations

import math
from typing import Any

from nox import functional as F
from nox.errors import UnsupportedError
from nox.frontends.pytorch.operators.table import aten
from nox.functional.attention import attend
from nox.graph.tensor import Tensor

_PADDING_MASK = 1  # the `mask_type` of a mask `[batch, keys]`


@aten("scaled_dot_product_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal=is_causal, **options)


# Under torch.compile, attention arrives as the kernel that torch would have picked for the device.
@aten("_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention")
def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *_: Any,
    **options: Any,
) -> list[Tensor | None]:
    if dropout_p:
        raise UnsupportedError("nox cannot give the random state that torch's backward pass of this kernel needs")
    grouped = q.dims[-3] != k.dims[-3]
    return [attention(q, k, v, is_causal=is_causal, enable_gqa=grouped, **options), *[None] * 8]


@aten("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def biased_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    with_logsumexp: bool,
    *args: Any,
    **options: Any,
) -> list[Tensor | None]:
    return flash_attention(q, k, v, *args, attn_mask=bias, **options)


@aten("_masked_softmax")
def masked_softmax(x: Tensor, mask: Tensor, dim: int | None = None, mask_type: int | None = None) -> Tensor:
    return x.masked_fill(_hidden(mask, mask_type) if x.ndim == 4 else mask, -math.inf).softmax(
        -1 if dim is None else dim
    )


def _hidden(mask: Tensor, mask_type: int | None) -> Tensor:
    """The fused operators hide a key wherever the mask is not 0, even if it is a float."""
    return (mask[:, None, None] if mask_type == _PADDING_MASK and mask.ndim == 2 else mask).cast("bool")


@aten("_native_multi_head_attention")
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    parts = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3))
    q, k, v = (F.linear(*part).unflatten(-1, (heads, width // heads)).transpose(1, 2) for part in parts)
    attended = attend(q, k, v, [] if mask is None else [~_hidden(mask, mask_type)], grouped=False)
    result = F.linear(attended.result.transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, F.zeros(0)
    return result, attended.weights.mean(1) if average_attn_weights else attended.weights


@aten("_transformer_encoder_layer_fwd")
def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (use_gelu, norm_first, eps), weights = rest[:4], rest[4:7], rest[7:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attention_block(x: Tensor) -> Tensor:
        arguments: list[Any] = [*projections, mask, False, False, mask_type]
        return multi_head_attention(x, x, x, width, heads, *arguments)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, *weights[4:6])
        return F.linear(hidden.gelu() if use_gelu else hidden.relu(), *weights[6:])

    for block, (scale, shift) in ((attention_block, weights[:2]), (feed_forward, weights[2:4])):
        if norm_first:
            x = x + block(x.layer_norm([width], scale, shift, eps))
        else:
            x = (x + block(x)).layer_norm([width], scale, shift, eps)
    return x
