"""Ragged batches: `values[total, ...]` holds sequences end to end, and `offsets[count + 1]` says where each begins."""

from __future__ import annotations

from typing import Any

from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import InputError, ShapeError, UnsupportedError
from nox.functional.arithmetic import where
from nox.functional.creation import arange, full
from nox.functional.promotion import as_float, promote, typed
from nox.functional.support import as_dim, builder, emit, factory, one_of, tensor, value
from nox.graph.tensor import Tensor
from nox.ops import views
from nox.ops.segments import SegmentAttention, SegmentReduce
from nox.passes.attention import MAX_HEAD_DIM
from nox.symbolic import Dim

__all__ = [
    "segment_attention", "segment_ids", "segment_positions", "segment_reduce",
]  # fmt: skip

_COMBINERS = {"sum": "add", "mean": "add", "prod": "mul", "max": "max", "min": "min"}


def _checked_count(offsets: Tensor, total: Dim, name: str = "offsets") -> Dim:
    """The number of segments. The host checks the offsets once, however many ops share them."""
    b = builder()
    if offsets.ndim != 1 or offsets.dtype not in (DataType.INT32, DataType.INT64):
        raise ShapeError(f"{b.where}{name} must be a vector of int32 or int64, not {offsets!r}")
    (length,) = offsets.dims
    b.require(S.ge(length, 1), f"{name} is empty, but must begin with 0; pass [0] for an empty batch", error=InputError)
    falls = where(offsets[1:] < offsets[:-1], arange(length, device=offsets.device)[1:], length).amin()
    first, last, fall = (as_dim(each) for each in (offsets[0], offsets[-1], falls))
    rules: list[tuple[Dim, *tuple[str | Dim, ...]]] = [
        (S.eq(first, 0), "[0] is ", first, ", but the first offset must be 0"),
        (S.ge(fall, length), "[", fall, "] is less than the one before it, but offsets must not fall"),
        (S.eq(last, total), "[-1] is ", last, ", but the last offset must be the number of rows, ", total),
    ]
    for condition, *problem in rules:
        b.require(condition, name, *problem, "; nox.pack_sequences makes valid ones", error=InputError)
    return S.maximum(length - 1, 0)


@factory
def segment_ids(offsets: Tensor, total: Any) -> Tensor:
    """For each of `total` rows, the number of its segment."""
    rows = builder().extent(as_dim(total), "total is negative")
    _checked_count(offsets, rows)
    begun = full([rows + 1], 0, "int64", offsets.device).index_add(0, offsets[1:-1], 1)
    return begun.narrow(0, 0, rows).cumsum(0)


@factory
def segment_positions(offsets: Tensor, total: Any) -> Tensor:
    """For each of `total` rows, its position in its segment."""
    ids = segment_ids(offsets, total)
    return arange(ids.dims[0], device=offsets.device) - offsets[ids]


@factory
def segment_reduce(input: Tensor, offsets: Tensor, reduce: str) -> Tensor:
    """The sum, mean, prod, max or min of the rows of each segment: `[total, ...]` becomes `[count, ...]`."""
    one_of("reduce", reduce, _COMBINERS)
    if input.ndim == 0:
        raise ShapeError(f"{builder().where}expected [total, ...], not {input!r}")
    total, *rest = input.dims
    count = _checked_count(offsets, total)
    x = as_float(input) if reduce == "mean" else input
    if reduce in ("sum", "prod") and not x.dtype.is_float:
        x = x.cast("int64")
    rows = (x.cast("uint8") if x.dtype is DataType.BOOL else x).reshape(total, S.product(rest))
    result = Tensor.of(builder().emit(SegmentReduce(_COMBINERS[reduce]), value(rows), value(offsets)))
    if reduce == "mean":
        result = result / offsets.diff().unsqueeze(1)
    return result.cast(x.dtype).reshape(count, *rest)


@factory
def segment_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    is_causal: bool = False,
    scale: Any = None,
    *,
    key_offsets: Any = None,
) -> Tensor:
    """Attention inside each segment of `[total, heads, head_dim]`. Groups of query heads may share a key head.

    With `key_offsets`, keys and values are a ragged batch of their own, of as many segments.
    """
    b = builder()
    q, k, v = _heads(query, key, value)
    count = _checked_count(offsets, q.dims[1])
    if key_offsets is None:
        b.require(S.eq(k.dims[1], q.dims[1]), q.dims[1], " queries meet ", k.dims[1], " keys; pass key_offsets")
        k, v = (x.narrow(1, 0, q.dims[1]) for x in (k, v))
        key_offsets = offsets
    elif is_causal and key_offsets is not offsets:
        raise UnsupportedError(f"{b.where}is_causal needs queries and keys at the same positions; omit key_offsets")
    else:
        key_offsets = emit(views.conform, tensor(key_offsets), [count + 1], "key_offsets must be as long as offsets")
        _checked_count(key_offsets, k.dims[1], "key_offsets")
    factor = typed(S.bounds(q.dims[2])[0] ** -0.5 if scale is None else scale, DataType.FLOAT32, q.device)
    b.require(S.eq(S.product(factor.dims), 1), f"scale must be one number, not {factor!r}")
    op, operands = SegmentAttention(causal=bool(is_causal)), (q, k, v, offsets, key_offsets, factor.reshape(()))
    return emit(lambda b, *values: b.emit(op, *values), *operands).transpose(0, 1)


def _heads(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """The three as `[heads, total, head_dim]`, in one type and with equally many heads."""
    b = builder()
    if {query.ndim, key.ndim, value.ndim} != {3}:
        raise ShapeError(f"{b.where}expected [total, heads, head_dim], not {query!r}, {key!r} and {value!r}")
    q, k, v = promote(query, key, value, at_least=DataType.FLOAT32)
    if q.dtype.compute is not DataType.FLOAT32:
        raise UnsupportedError(f"{b.where}attention by segment has no kernel for {q.dtype}; cast to float32")
    head_dim, value_dim = b.simplify(q.dims[2]), b.simplify(v.dims[2])
    if not all(isinstance(n, int) and 1 <= n <= MAX_HEAD_DIM for n in (head_dim, value_dim)):
        raise UnsupportedError(
            f"{b.where}the head dims are {head_dim} and {value_dim}, but attention by segment needs fixed "
            f"head dims from 1 to {MAX_HEAD_DIM}; pad the batch and use scaled_dot_product_attention"
        )
    heads, (keys, groups, _) = q.dims[1], k.dims
    q = emit(views.conform, q, (*q.dims[:2], head_dim), "the queries' head dim is not fixed")
    k = emit(views.conform, k, (keys, groups, head_dim), "the keys' head dim must be the queries'")
    v = emit(views.conform, v, (keys, groups, value_dim), "there must be one value for each key")
    if groups != heads:
        each = heads // S.maximum(groups, 1)
        b.require(S.eq(each * groups, heads), groups, " key heads do not divide ", heads, " query heads")
        k, v = (x.repeat_interleave(each, 1).narrow(1, 0, heads) for x in (k, v))
    return [x.transpose(0, 1) for x in (q, k, v)]
