"""Attention, and the operators around it."""

from __future__ import annotations

import functools
import math

import nox
from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import ModelError
from nox.functional.attention import attend, rotated
from nox.functional.support import as_axis, builder, emit
from nox.graph.tensor import Tensor
from nox.onnx.operator import ONNXNode, operator
from nox.onnx.operators.common import choice, element_type
from nox.ops import views
from nox.symbolic import Dim


def split_heads(x: Tensor, heads: Dim) -> Tensor:
    """`[batch, length, heads * head_dim]` as `[batch, heads, length, head_dim]`."""
    builder().require(
        S.ge(heads, 1) if x.ndim == 3 else 0, f"cannot split a tensor of rank {x.ndim} into ", heads, " heads"
    )
    return x.unflatten(2, (heads, x.dims[2] // heads)).transpose(1, 2)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def lookahead(q: Tensor, k: Tensor, offset: Tensor | Dim) -> Tensor:
    """How far each key lies after each query, where `offset` keys come before the first query."""
    return nox.arange(k.dims[2], device=q.device) - nox.arange(q.dims[2], device=q.device).unsqueeze(1) - offset


@operator("Attention")
def attention(
    node: ONNXNode,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_k: Tensor | None = None,
    past_v: Tensor | None = None,
    lengths: Tensor | None = None,
) -> tuple[Tensor, ...]:
    if (past_k is None) != (past_v is None) or (past_k is not None and lengths is not None):
        raise ModelError(f"{node} takes past_key with past_value, and then no nonpad_kv_seqlen")
    packed = q.ndim != 4
    if packed:
        q, k, v = split_heads(q, node["q_num_heads"]), *(split_heads(x, node["kv_num_heads"]) for x in (k, v))
    builder().require(int(k.ndim == v.ndim == 4), "queries, keys and values must be alike in rank")
    offset: Tensor | Dim = 0
    if past_k is not None:
        k, v, offset = nox.cat([past_k, k], 2), nox.cat([past_v, v], 2), past_k.dims[2]
    masks = [] if mask is None else [_widened(mask, k.dims[2], q.dtype)]
    if lengths is not None:
        lengths = lengths.reshape(q.dims[0], 1, 1, 1)
        masks.append(nox.arange(k.dims[2], device=q.device) < lengths)
        offset = lengths - q.dims[2]
    before, after = node.get("left_window_size", -1), 0 if node["is_causal"] else node.get("right_window_size", -1)
    may_hide_all = bool(masks) or before >= 0
    if before >= 0:
        masks.append(lookahead(q, k, offset) >= -before)
    if after >= 0:
        masks.append(lookahead(q, k, offset) <= after)

    precision = element_type(node["softmax_precision"]) if node.get("softmax_precision") else None
    result, *stages = attend(
        q, k, v, masks, node.get("scale"), softcap=node["softcap"], softmax_dtype=precision, may_hide_all=may_hide_all
    )
    stage = stages[choice(node, "qk_matmul_output_mode", range(len(stages)))]
    return (join_heads(result) if packed else result).cast(q.dtype), k, v, stage.cast(q.dtype)


def _widened(mask: Tensor, keys: Dim, dtype: DataType) -> Tensor:
    """A mask may end early, and then hides the other keys."""
    if not mask.ndim:
        return mask.expand(keys)
    builder().require(S.le(mask.dims[-1], keys), "the mask covers ", mask.dims[-1], " keys, but there are only ", keys)
    if mask.dtype is DataType.BOOL:
        return mask.pad((0, keys - mask.dims[-1]), value=False)
    return mask.cast(dtype).pad((0, keys - mask.dims[-1]), value=-math.inf)


@operator("RotaryEmbedding")
def rotary_embedding(node: ONNXNode, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None) -> Tensor:
    heads = x if x.ndim == 4 else split_heads(x, node["num_heads"])
    pairs = (node.get("rotary_embedding_dim") or heads.dims[3]) // 2
    problem = "a cache needs an angle for each pair of features that turns"
    tables = (emit(views.conform, table, (*table.dims[:-1], pairs), problem) for table in (cos, sin))
    cos, sin = (table if positions is None else table[positions] for table in tables)
    turned = rotated(heads, cos, sin, bool(node.get("interleaved")))
    return turned if x.ndim == 4 else join_heads(turned)


@operator("TensorScatter")
def tensor_scatter(node: ONNXNode, cache: Tensor, update: Tensor, starts: Tensor | None = None) -> Tensor:
    axis = as_axis(node["axis"], cache.ndim)
    if axis == 0:
        raise ModelError(f"{node} cannot write along axis 0, which is the batch")
    update = emit(views.conform, update, views.replaced(cache.dims, axis, update.dims[axis]), "the update does not fit")
    places = nox.positions(update.dims, axis, cache.device)
    if starts is not None:
        places = places + starts.reshape(cache.dims[0], *[1] * (cache.ndim - 1))
    if choice(node, "mode", ("linear", "circular")) == "circular":
        places = places % S.maximum(cache.dims[axis], 1)
    return cache.scatter(axis, places, update)


@operator("CausalConvWithState")
def causal_conv_with_state(
    node: ONNXNode, x: Tensor, w: Tensor, bias: Tensor | None = None, past: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    builder().require(int(x.ndim == w.ndim == 3), f"the input and the weight have rank 3, not {x.ndim} and {w.ndim}")
    gap, length = node.get("dilation", 1), x.dims[2]
    history = (w.dims[2] - 1) * gap
    if past is None:
        past = nox.zeros(*x.dims[:2], history, dtype=x.dtype, device=x.device)
    joined = nox.cat([emit(views.conform, past, (*x.dims[:2], history), "past_state does not fit"), x], 2)
    # Each channel has its own few taps, so this is elementwise work, which also suits an input of no length.
    taps = w.cast(x.dtype.compute).unbind(2)
    y = functools.reduce(nox.add, (joined.narrow(2, i * gap, length) * tap for i, tap in enumerate(taps)))
    y = y if bias is None else y + bias.unsqueeze(1)
    y = y if choice(node, "activation", ("none", "silu", "swish")) == "none" else y.silu()
    return y.cast(x.dtype), joined.narrow(2, length, history)


@operator("LinearAttention")
def linear_attention(
    node: ONNXNode,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    past: Tensor | None = None,
    decay: Tensor | None = None,
    rate: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """A Loop over the tokens, whose carry is a matrix `[key dim, value dim]` for each value head."""
    rule = choice(node, "update_rule", ("linear", "gated", "delta", "gated_delta"))
    if ("gated" in rule, "delta" in rule) != (decay is not None, rate is not None):
        raise ModelError(f"{node} takes decay for a gated rule, and beta for a delta rule")
    dtype, kept = q.dtype, q.dtype if past is None else past.dtype
    keys, heads = node["kv_num_heads"], node.get("v_num_heads") or node["kv_num_heads"]
    q, k, v = (split_heads(x.cast("float32"), n) for x, n in ((q, node["q_num_heads"]), (k, keys), (v, heads)))
    q, k = (x.repeat_interleave(heads // keys, 1) for x in (q, k))
    q, shape = q.unflatten(1, (heads, q.dims[1] // heads)), (q.dims[0], heads, k.dims[3], v.dims[3])
    start = (
        nox.zeros(shape, device=q.device)
        if past is None
        else emit(views.conform, past, shape, "past_state does not fit")
    )
    fading = None if decay is None else split_heads(decay.cast("float32"), heads).exp()

    loop, trajectory = nox.Loop(k.dims[2]), None
    loop.init_inputs = [start.cast("float32")]
    with loop.body() as body:
        state, t = body.inputs[0], loop.iteration
        key, update = k[:, :, t, :, None], v[:, :, t, None, :]
        state = state if fading is None else state * fading[:, :, t, :, None]
        if rate is not None:
            update = rate[:, t, :, None, None] * (update - (state * key).sum(2, True))
        state = body.add_output(state + key * update)
        outputs = loop.collect(q[:, :, :, t] @ state)
        if any(node.wanted[2:]):
            trajectory = loop.collect(state.cast(kept))
    scale = node["scale"] or nox.full((), k.dims[3], "float32", q.device).rsqrt()
    y = (outputs.transpose(0, 1).flatten(2) * scale).cast(dtype)
    return y, loop.output.cast(kept), None if trajectory is None else trajectory.transpose(0, 1)
