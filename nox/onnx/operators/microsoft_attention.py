"""The attention operators of ONNX Runtime's own domain, with the semantics of its CPU kernels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import nox
from nox import symbolic as S
from nox.errors import ModelError, UnsupportedError
from nox.functional.attention import attend, rotated
from nox.functional.support import builder
from nox.graph.tensor import Tensor
from nox.onnx.operator import ONNXNode
from nox.onnx.operators.attention import join_heads, lookahead, split_heads
from nox.onnx.operators.microsoft import contributed, rows_of
from nox.symbolic import Dim

SCORING = "mask_filter_value num_heads scale unidirectional"
SELF_ATTENTION = f"{SCORING} do_rotary past_present_share_buffer qkv_hidden_sizes rotary_embedding_dim"


def refuse(node: ONNXNode, features: Mapping[str, Any]) -> None:
    """Each feature is a flag, or a tensor that is None unless it is used."""
    if used := [name for name, x in features.items() if isinstance(x, Tensor) or x]:
        raise UnsupportedError(
            f"{node} uses {' and '.join(used)}, which nox does not have; "
            "use the model as it was before ONNX Runtime optimised it"
        )


def _visible(node: ONNXNode, mask: Tensor, batch: Dim, keys: Dim) -> Tensor:
    """The keys that a padding mask leaves. It holds flags, or for each sample an end and maybe then a start.

    One of length `3 * batch + 2` has the ends and then offsets into packed queries and keys, which the CPU ignores.
    """
    if mask.ndim in (2, 3):
        return (mask > 0).unsqueeze([1, 2] if mask.ndim == 2 else [1])
    refuse(node, {f"a mask of rank {mask.ndim}": mask.ndim != 1})
    place, (count,) = nox.arange(keys, device=mask.device), mask.dims
    has_starts = builder().simplify(S.eq(count, 2 * batch))
    fits = S.either(S.either(S.eq(count, batch), has_starts), S.eq(count, 3 * batch + 2))
    expected = "; its length must be batch, 2 * batch or 3 * batch + 2"
    builder().require(fits, "a mask of ", count, " does not fit a batch of ", batch, expected)
    ends, starts = (mask.narrow(0, first, batch).reshape(batch, 1, 1, 1) for first in (0, count - batch))
    return place < ends if has_starts == 0 else (place < ends) & (place >= starts * has_starts)


def _attend(
    node: ONNXNode, q: Tensor, k: Tensor, v: Tensor, past: Dim, mask: Tensor | None, bias: Tensor | None
) -> Tensor:
    masks = [] if bias is None else [bias]
    if mask is not None:  # padding lowers a score by a finite amount, so a sample that is all padding is no NaN
        penalty = nox.full((), node.get("mask_filter_value", -10000.0), q.dtype, q.device)
        masks.append(nox.where(_visible(node, mask, q.dims[0], k.dims[2]), 0, penalty))
    if node.get("unidirectional"):  # the last query sees every key, even where there are more keys than queries
        is_last = nox.arange(q.dims[2], device=q.device).unsqueeze(1) == q.dims[2] - 1
        ahead = lookahead(q, k, past) <= 0
        masks.append(ahead if k.dims[2] - past == q.dims[2] else ahead | is_last)
    return join_heads(attend(q, k, v, masks, node.get("scale") or None).result)


@contributed("Attention", attributes=SELF_ATTENTION)
def attention(
    node: ONNXNode,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_length: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    return self_attention(node, x @ weights if bias is None else x @ weights + bias, mask, past, score_bias)


def self_attention(
    node: ONNXNode, projected: Tensor, mask: Tensor | None, past: Tensor | None, score_bias: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """On queries, keys and values that lie side by side."""
    refuse(node, {name: node.get(name) for name in ("do_rotary", "past_present_share_buffer")})
    widths = node.get("qkv_hidden_sizes") or [projected.dims[-1] // 3] * 3
    q, k, v = (split_heads(part, node["num_heads"]) for part in projected.split(widths, -1))
    if past is not None:
        k, v = nox.cat([past[0], k], 2), nox.cat([past[1], v], 2)
    result = _attend(node, q, k, v, k.dims[2] - q.dims[2], mask, score_bias)
    return result, nox.stack([k, v]) if any(node.wanted[1:]) else None


@contributed("MultiHeadAttention", attributes=SCORING)
def multi_head_attention(
    node: ONNXNode,
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_k: Tensor | None = None,
    past_v: Tensor | None = None,
    past_length: Tensor | None = None,
    indirection: Tensor | None = None,
) -> tuple[Tensor, ...]:
    refuse(node, {"past_sequence_length": past_length, "cache_indirection": indirection, "qk": any(node.wanted[3:])})
    if k is None:  # packed as [batch, length, heads, 3, head_dim]
        q, k, v = (part.flatten(2) for part in q.unbind(3))
    elif v is None:
        k, v = (part.flatten(2) for part in k.unbind(3))
    if bias is not None:
        width = q.dims[2]
        shifts = bias.split([width, width, bias.dims[0] - 2 * width])
        # Keys and values that are already split into heads come from a cache, and have had their bias.
        q, k, v = (x + shift if x.ndim == 3 else x for x, shift in zip((q, k, v), shifts))
    q, k, v = (split_heads(x, node["num_heads"]) if x.ndim == 3 else x for x in (q, k, v))
    if (past_k is None) != (past_v is None):
        raise ModelError(f"{node} takes past_key with past_value")
    if past_k is not None:
        k, v = nox.cat([past_k, k], 2), nox.cat([past_v, v], 2)
    return _attend(node, q, k, v, 0 if past_k is None else past_k.dims[2], mask, score_bias), k, v


@contributed("RotaryEmbedding", attributes="interleaved is_packed_batching num_heads rotary_embedding_dim scale")
def rotary_embedding(node: ONNXNode, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    refuse(node, {"is_packed_batching": node.get("is_packed_batching"), "scale": node.get("scale", 1.0) != 1})
    pairs = node.get("rotary_embedding_dim", 0) // 2 or cos.dims[1]
    heads = x if x.ndim == 4 else split_heads(x, node.get("num_heads") or x.dims[2] // (2 * pairs))
    if positions.ndim < 2:  # only where the sequence starts
        positions = positions.reshape(1, 1) + nox.arange(heads.dims[2], device=x.device)
    # The kernel takes the rows to be `pairs` long, however wide the tables say that they are.
    tables = (table.flatten().narrow(0, 0, table.dims[0] * pairs).reshape(table.dims[0], pairs) for table in (cos, sin))
    cos, sin = (rows_of(table, positions) for table in tables)
    turned = rotated(heads, cos, sin, bool(node.get("interleaved")))
    return turned if x.ndim == 4 else join_heads(turned)
