"""The attention operators of ONNX Runtime's own domain, with the semantics of its CPU kernels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import nox
from nox import symbolic as S
from nox.api.factories.support import as_dim, builder, emit
from nox.api.tensor import Tensor
from nox.errors import ModelError, UnsupportedError
from nox.onnx.operator import Node
from nox.onnx.operators.attention import Attended, attend, join_heads, lookahead, rotated, split_heads
from nox.onnx.operators.microsoft import contributed
from nox.ops import views
from nox.symbolic import Dim


def _refuse(node: Node, features: Mapping[str, Any]) -> None:
    """Each feature is a flag, or a tensor that is None unless it is used."""
    if used := [name for name, x in features.items() if isinstance(x, Tensor) or x]:
        raise UnsupportedError(
            f"{node} uses {' and '.join(used)}, which nox does not have; "
            "use the model as it was before ONNX Runtime optimised it"
        )


def _visible(node: Node, mask: Tensor, batch: Dim, keys: Dim) -> Tensor:
    """The keys that a padding mask leaves. It holds flags, or for each sample an end and maybe then a start."""
    if mask.ndim in (2, 3):
        return (mask > 0).unsqueeze([1, 2] if mask.ndim == 2 else [1])
    _refuse(node, {f"a mask of rank {mask.ndim}": mask.ndim != 1})
    place, (count,) = nox.arange(keys, device=mask.device), mask.dims
    has_starts = builder().settle(S.eq(count, 2 * batch))
    builder().require(S.either(S.eq(count, batch), has_starts), "a mask of ", count, " does not fit a batch of ", batch)
    ends, starts = (mask.narrow(0, first, batch).reshape(batch, 1, 1, 1) for first in (0, count - batch))
    return place < ends if has_starts == 0 else (place < ends) & (place >= starts * has_starts)


def _attend(
    node: Node, q: Tensor, k: Tensor, v: Tensor, past: Dim, mask: Tensor | None, bias: Tensor | None
) -> Attended:
    masks = [] if bias is None else [bias]
    if mask is not None:  # padding lowers a score by a finite amount, so a sample that is all padding is no NaN
        penalty = nox.full((), node.get("mask_filter_value", -10000.0), q.dtype, q.device)
        masks.append(nox.where(_visible(node, mask, q.dims[0], k.dims[2]), 0, penalty))
    if node.get("unidirectional"):  # a lone query sees every key
        masks.append((lookahead(q, k, past) <= 0) | nox.full((), S.eq(q.dims[2], 1), bool, q.device))
    return attend(q, k, v, masks, node.get("scale") or None)


@contributed("Attention")
def attention(
    node: Node,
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
    node: Node, projected: Tensor, mask: Tensor | None, past: Tensor | None, score_bias: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """On queries, keys and values that lie side by side."""
    _refuse(node, {name: node.get(name) for name in ("do_rotary", "past_present_share_buffer")})
    widths = node.get("qkv_hidden_sizes") or [projected.dims[-1] // 3] * 3
    q, k, v = (split_heads(part, node["num_heads"]) for part in projected.split(widths, -1))
    if past is not None:
        k, v = nox.cat([past[0], k], 2), nox.cat([past[1], v], 2)
    found = _attend(node, q, k, v, k.dims[2] - q.dims[2], mask, score_bias)
    return join_heads(found.result), nox.stack([k, v]) if any(node.wanted[1:]) else None


@contributed("MultiHeadAttention")
def multi_head_attention(
    node: Node,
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
    _refuse(node, {"past_sequence_length": past_length, "cache_indirection": indirection, "qk": any(node.wanted[3:])})
    if k is None:  # packed as [batch, length, heads, 3, depth]
        q, k, v = (part.flatten(2) for part in q.unbind(3))
    elif v is None:
        k, v = (part.flatten(2) for part in k.unbind(3))
    if bias is not None:
        width = q.dims[2]
        shifts = bias.split([width, width, bias.dims[0] - 2 * width])
        # Keys and values that are already split into heads come from a cache, and have had their bias.
        q, k, v = (x + shift if x.ndim == 3 else x for x, shift in zip((q, k, v), shifts))
    q, k, v = (split_heads(x, node["num_heads"]) if x.ndim == 3 else x for x in (q, k, v))
    if past_k is not None:
        k, v = nox.cat([past_k, k], 2), nox.cat([past_v, v], 2)
    return join_heads(_attend(node, q, k, v, 0 if past_k is None else past_k.dims[2], mask, score_bias).result), k, v


@contributed("RotaryEmbedding")
def rotary_embedding(node: Node, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    _refuse(node, {"is_packed_batching": node.get("is_packed_batching"), "scale": node.get("scale", 1.0) != 1})
    pairs = node.get("rotary_embedding_dim", 0) // 2 or cos.dims[1]
    heads = x if x.ndim == 4 else split_heads(x, node.get("num_heads") or x.dims[2] // (2 * pairs))
    if positions.ndim < 2:  # only where the sequence starts
        positions = positions.reshape(1, 1) + nox.arange(heads.dims[2], device=x.device)
    cos, sin = (table.narrow(1, 0, pairs)[positions] for table in (cos, sin))
    turned = rotated(heads, cos, sin, bool(node.get("interleaved")))
    return turned if x.ndim == 4 else join_heads(turned)


@contributed("GroupQueryAttention")
def group_query_attention(
    node: Node,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_k: Tensor | None,
    past_v: Tensor | None,
    last_positions: Tensor,
    longest: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    score_bias: Tensor | None = None,
    *extras: Tensor | None,
) -> tuple[Tensor, ...]:
    """The caches may be longer than what they hold. Each sample's new keys go right after its own old ones."""
    later_inputs = ("head_sink", "k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens")
    flags = {name: node.get(name, 0) > 0 for name in ("smooth_softmax", "sliding_window_cache", "qk_output")}
    _refuse(node, {**flags, **dict(zip(later_inputs, extras)), "causal=0": not node.get("causal", 1)})
    heads, shared = node["num_heads"], node["kv_num_heads"]
    if k is None or v is None:
        q, k, v = split_heads(q, heads + 2 * shared).split([heads, shared, shared], 1)
    else:
        q, k, v = split_heads(q, heads), split_heads(k, shared), split_heads(v, shared)
    (batch, _, length, _), total, held = q.dims, as_dim(longest), 0 if past_k is None else past_k.dims[2]
    problem = ("total_sequence_length is ", total, ", of at least ", length, " and at most ", held + length)
    builder().require(S.ge(total, length) * S.le(total, held + length), *problem)
    ends = last_positions.reshape(batch, 1).cast("int64") + 1
    starts = (ends - length) * S.negate(S.eq(total, length))  # in the first prompt all start at 0, and some end early
    places = starts + nox.arange(length, device=q.device)
    if node.get("do_rotary"):
        if cos is None or sin is None:
            raise ModelError(f"{node} has do_rotary, so it needs both caches")
        angles = [table[places if positions is None else positions] for table in (cos, sin)]
        q, k = (rotated(x, angles[0], angles[1], bool(node.get("rotary_interleaved"))) for x in (q, k))
    capacity = S.clamp(total, S.maximum(held, length), held + length)
    k, v = (_appended(past, new, places, capacity) for past, new in ((past_k, k), (past_v, v)))

    ahead, window = lookahead(q, k, starts[:, None, None]), node.get("local_window_size", -1)
    masks = [] if score_bias is None else [score_bias.pad((0, capacity - score_bias.dims[3]))]
    masks.append((ahead <= 0) & (ahead > -window) if window > 0 else ahead <= 0)
    return join_heads(attend(q, k, v, masks, node.get("scale") or None, node.get("softcap", 0.0)).result), k, v


def _appended(past: Tensor | None, new: Tensor, places: Tensor, capacity: Dim) -> Tensor:
    """A cache of `capacity` positions: the past up to the first of `places`, then the new entries, and then zeros."""
    cache = nox.zeros(views.replaced(new.dims, 2, capacity), dtype=new.dtype, device=new.device)
    if past is not None:
        past = emit(views.conform, past, views.replaced(new.dims, 2, past.dims[2]), "a cache does not fit")
        is_old = nox.positions(cache.dims, 2, new.device) < places[:, None, :1, None]
        cache = nox.where(is_old, past.pad((0, 0, 0, capacity - past.dims[2])), 0)
    return cache.scatter(2, places[:, None, :, None].expand(new.dims), new)
