"""ONNX Runtime's GroupQueryAttention, with the semantics of its CPU kernel."""

from __future__ import annotations

from typing import NamedTuple

import nox
from nox import symbolic as S
from nox.errors import ModelError
from nox.functional.attention import attend, rotated
from nox.functional.support import as_dim, builder, emit
from nox.graph.tensor import Tensor
from nox.onnx.operator import ONNXNode
from nox.onnx.operators.attention import join_heads, split_heads
from nox.onnx.operators.control_flow import branch
from nox.onnx.operators.microsoft import contributed, rows_of
from nox.onnx.operators.microsoft_attention import refuse
from nox.ops import views
from nox.symbolic import Dim

_ATTRIBUTES = (
    "causal do_rotary kv_num_heads local_window_size num_heads qk_output rotary_interleaved scale sliding_window_cache "
    "smooth_softmax softcap k_quant_type v_quant_type kv_cache_bit_width k_norm_epsilon q_norm_epsilon qk_norm_epsilon"
)


class _Placement(NamedTuple):
    """Where the tokens of one call lie in the caches."""

    is_first: Dim  # whether this is the first prompt, in which all samples start at 0 and some may end early
    capacity: Dim  # of the new caches
    kept: Tensor  # [batch, 1]: how many entries of the past stay
    places: Tensor  # [batch, length]: of the queries, and of any new keys
    ends: Tensor  # [batch, 1]: how many entries count after the call


@contributed("GroupQueryAttention", attributes=_ATTRIBUTES)
def group_query_attention(
    node: ONNXNode,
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
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    query_counts: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The caches may be longer than what they hold. Each sample's new keys go right after its own old ones.

    Keys and values of length 0 add nothing: the caches are another layer's, and already hold this call's tokens.
    """
    refuse(
        node,
        {
            **{name: node.get(name, 0) > 0 for name in ("sliding_window_cache", "qk_output")},
            **{name: node.get(name, "NONE").upper() != "NONE" for name in ("k_quant_type", "v_quant_type")},
            "k_scale": k_scale,
            "v_scale": v_scale,
            "q_norm_weight": q_norm,
            "k_norm_weight": k_norm,
        },
    )
    if not node.get("causal", 1) and node.get("local_window_size", -1) != -1:
        raise ModelError(f"{node} is not causal, so it takes no local_window_size")
    if (k is None) != (v is None) or (past_k is None) != (past_v is None):
        raise ModelError(f"{node} takes key with value, and past_key with past_value")
    heads, shared = node["num_heads"], node["kv_num_heads"]
    if k is None or v is None:
        q, k, v = split_heads(q, heads + 2 * shared).split([heads, shared, shared], 1)
    else:
        q, k, v = split_heads(q, heads), split_heads(k, shared), split_heads(v, shared)
    held = 0 if past_k is None else past_k.dims[2]
    step = _placement(q, k.dims[2], held, as_dim(longest), last_positions, query_counts)
    if node.get("do_rotary"):
        if cos is None or sin is None:
            raise ModelError(f"{node} has do_rotary, so it needs both caches")
        turns = step.places if positions is None else _given_positions(positions, step)
        q, k = (_rotated(node, x, turns, cos, sin) for x in (q, k))
    if sinks is None and node.get("smooth_softmax") == 1:
        sinks = nox.zeros(heads, dtype=q.dtype, device=q.device)
    pairs = (past_k, k), (past_v, v)

    def in_general() -> list[Tensor]:
        keys, values = (_appended(past, new, step) for past, new in pairs)
        return [join_heads(_attended(node, q, keys, values, step, score_bias, sinks)), keys, values]

    def at_the_end() -> list[Tensor]:
        keys, values = (nox.cat([_fitted(past, new), new], 2) for past, new in pairs if past is not None)
        places = (nox.arange(q.dims[2], device=q.device) + held).expand(step.places.dims)
        own = step._replace(capacity=keys.dims[2], places=places)
        return [join_heads(_attended(node, q, keys, values, own, score_bias, sinks)), keys, values]

    if node.stateful[3:5] != (True, True) or isinstance(held, int) or k.dims[2] != q.dims[2]:
        return tuple(in_general())
    # State is appended to in place where the caches are full for every sample, which the host then has to know.
    is_full = S.eq(step.capacity, held + k.dims[2]) * as_dim((step.kept == held).all())
    return branch(node, is_full, {True: at_the_end, False: in_general})


def _placement(
    q: Tensor, added: Dim, held: Dim, total: Dim, last_positions: Tensor, query_counts: Tensor | None
) -> _Placement:
    b, (batch, _, length, _) = builder(), q.dims
    is_shared = b.simplify(S.lt(added, length))
    b.require(S.either(S.eq(added, length), S.eq(added, 0)), added, " keys are neither none nor as many as ", length)
    problem = ("total_sequence_length is ", total, ", of at least ", length, " and at most ", held + added)
    b.require(S.ge(total, length) * S.le(total, held + added), *problem)
    capacity = S.clamp(total, S.maximum(held, added), held + added)

    ends = last_positions.reshape(batch, 1).cast("int64") + 1
    if query_counts is None:
        is_first = S.eq(total, length)
        starts = (ends - length) * S.negate(is_first)
    else:
        is_first, starts = 0, ends - query_counts.reshape(batch, 1)
    fits = (ends >= 1) & (ends <= capacity) & (starts >= 0) & (starts <= held) & (ends - starts <= length)
    # A lookup fails the call where the lengths do not fit the caches, and the host need not wait to read them.
    starts = nox.arange(held + 1, device=q.device)[nox.where(fits, starts, ends.maximum(held + 1))]
    kept = starts if is_shared == 0 else starts + (ends - starts) * is_shared
    return _Placement(is_first, capacity, kept, starts + nox.arange(length, device=q.device), ends)


def _given_positions(positions: Tensor, step: _Placement) -> Tensor:
    """In the first prompt only the first element counts, and every sample's positions run on from it."""
    batch, length = step.places.dims
    flat = positions.flatten()
    is_first = nox.full((), step.is_first, bool, flat.device)
    builder().require(
        S.either(step.is_first, S.ge(flat.dims[0], batch * length)),
        *("position_ids has ", flat.dims[0], " elements, but there are ", batch * length, " queries"),
    )
    each = nox.arange(batch * length, device=flat.device).reshape(batch, length)
    return flat[nox.where(is_first, 0, each)].cast("int64") + nox.where(is_first, step.places, 0)


def _rotated(node: ONNXNode, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    own = positions.narrow(1, 0, x.dims[2])
    return rotated(x, rows_of(cos, own), rows_of(sin, own), bool(node.get("rotary_interleaved")))


def _fitted(past: Tensor, new: Tensor) -> Tensor:
    return emit(views.conform, past, views.replaced(new.dims, 2, past.dims[2]), "a cache does not fit")


def _appended(past: Tensor | None, new: Tensor, step: _Placement) -> Tensor:
    """The entries of the past that stay, then the new ones, and then zeros."""
    cache = nox.zeros(views.replaced(new.dims, 2, step.capacity), dtype=new.dtype, device=new.device)
    if past is not None:
        past = _fitted(past, new)
        is_old = nox.positions(cache.dims, 2, new.device) < step.kept[:, None, :, None]
        cache = nox.where(is_old, past.pad((0, 0, 0, step.capacity - past.dims[2])), 0)
    return cache.scatter(2, step.places.narrow(1, 0, new.dims[2])[:, None, :, None].expand(new.dims), new)


def _attended(
    node: ONNXNode, q: Tensor, k: Tensor, v: Tensor, step: _Placement, score_bias: Tensor | None, sinks: Tensor | None
) -> Tensor:
    """A sink is one more key, which every query sees with the head's own score, and whose value is zero."""
    window = node.get("local_window_size", -1)
    if window == 0:  # it holds no key
        return q.zeros_like()
    if sinks is not None:
        k, v = k.pad((0, 0, 0, 1)), v.pad((0, 0, 0, 1))
    keys = nox.arange(k.dims[2], device=q.device)
    places, ends = step.places[:, None, :, None], step.ends[:, None, :, None]
    visible = (keys < ends) & (keys <= places) if node.get("causal", 1) else keys < ends
    if window > 0:
        visible = visible & (keys > places.minimum(ends - 1) - window)
    masks = []
    if score_bias is not None:
        masks.append(score_bias.pad((0, step.capacity - score_bias.dims[3])).pad((0, k.dims[2] - step.capacity)))
    if sinks is not None:
        is_sink = keys == step.capacity
        visible = visible | is_sink
        masks.append(nox.where(is_sink, sinks.reshape(q.dims[1], 1, 1), 0))
    return attend(q, k, v, [*masks, visible], node.get("scale") or None, softcap=node.get("softcap", 0.0)).result
