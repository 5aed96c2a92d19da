"""Picking and placing by index, sorting, and the results whose length data decides.

An index that is out of range is an error. A negative one counts from the end, but with `wrap=False` it is an error too,
as in most operators of torch and TensorFlow. The kernel that reads the index checks it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import ShapeError
from nox.functional.creation import arange, extents, full, positions
from nox.functional.gradients import differentiated_as
from nox.functional.joining import stack
from nox.functional.promotion import typed
from nox.functional.reductions import Picked
from nox.functional.shaping import broadcast_tensors
from nox.functional.support import along_axis, as_axis, as_dim, builder, emit, factory, one_of, tensor, value
from nox.graph.tensor import Tensor
from nox.ops import indexing, ordering, views

__all__ = [
    "argsort", "compress", "embedding", "gather", "index", "index_add", "index_copy", "index_put",
    "index_select", "masked_scatter", "masked_select", "nms", "nonzero", "nonzero_static", "one_hot", "scatter",
    "scatter_add", "scatter_reduce", "sort", "take_along_dim", "topk",
]  # fmt: skip

_COMBINERS = {None: None, "add": "add", "sum": "add", "multiply": "mul", "prod": "mul", "amax": "max", "amin": "min"}


def as_indices(index: Any) -> Tensor:
    """An integer tensor."""
    indices = typed(index, DataType.INT64) if isinstance(index, list) and not index else tensor(index)
    if not indices.dtype.is_integer:
        raise ShapeError(f"{builder().where}indices are integers, not {indices.dtype}")
    return indices


@factory
def index_select(input: Tensor, dim: int, index: Any, *, wrap: bool = True) -> Tensor:
    """Replaces one axis by the axes of `index`. A negative index counts from the end, unless `wrap` is off."""
    return emit(indexing.take, input, as_axis(dim, input.ndim), as_indices(index), wrap)


@factory
def embedding(
    input: Any, weight: Any, padding_idx: int | None = None, *, scale_grad_by_freq: bool = False, wrap: bool = True
) -> Tensor:
    """The rows of `weight` that `input` names.

    The row `padding_idx` gets no gradient. With `scale_grad_by_freq`, a row gets the mean of its gradients.
    """
    table, ids = tensor(weight), as_indices(input)
    rows = stand_in = index_select(table, 0, ids, wrap=wrap)
    if value(table).is_literal or not table.dtype.is_float:
        return rows
    ids, count = ids.cast("int64").reshape((*ids.dims, *[1] * (table.ndim - 1))), table.dims[0]
    ids = (ids < 0).where(ids + count, ids) if wrap else ids
    if padding_idx is not None:
        stand_in = stand_in.masked_fill(ids == (padding_idx if padding_idx >= 0 else padding_idx + count), 0)
    if scale_grad_by_freq:
        uses = index_put(full([count], 0, "int32", ids.device), [ids], 1, True)
        stand_in = stand_in / index_select(uses, 0, ids)
    return rows if stand_in is rows else differentiated_as(rows, stand_in)


def checked(input: Tensor, holds: Tensor, problem: str) -> Tensor:
    """`input`, whose use fails the call wherever `holds` does not. The kernel that reads it checks, not the host."""
    op = indexing.Gather((*range(input.ndim), None), wrap=False, problem=problem)
    return Tensor.of(builder().emit(op, value(input.unsqueeze(-1)), value((~holds).cast("int64"))))


def _along(input: Tensor, dim: int, index: Tensor) -> indexing.Sources:
    axis = as_axis(dim, input.ndim)
    fits = (S.le(k, n) for i, (k, n) in enumerate(zip(index.dims, input.dims)) if i != axis)
    problem = ("indices ", *views.spell(index.dims), " do not fit in ", *views.spell(input.dims))
    builder().require(int(index.ndim == input.ndim) * S.product(fits), *problem)
    return tuple(None if i == axis else i for i in range(input.ndim))


@factory
def gather(input: Tensor, dim: int, index: Any, *, wrap: bool = True) -> Tensor:
    """For each element of `index`, the element of `input` at the same place but for its position along `dim`."""
    index = as_indices(index)
    return Tensor.of(builder().emit(indexing.Gather(_along(input, dim, index), wrap), value(input), value(index)))


@factory
def scatter(input: Tensor, dim: int, index: Any, src: Any, reduce: str | None = None, *, wrap: bool = True) -> Tensor:
    """The inverse of `gather`. `reduce` (sum, prod, mean, amax or amin) merges updates with what is there."""
    index, src = as_indices(index), typed(src, input.dtype, input.device)
    for axis, n in enumerate(index.dims if src.ndim == index.ndim else ()):
        src = src.narrow(axis, 0, n)
    return _scatter(input, _along(input, dim, index), [index], src, reduce, wrap)


@factory
def scatter_add(input: Tensor, dim: int, index: Any, src: Any) -> Tensor:
    """`scatter` that adds."""
    return scatter(input, dim, index, src, "sum")


@factory
def scatter_reduce(input: Tensor, dim: int, index: Any, src: Any, reduce: str) -> Tensor:
    """`scatter` that merges. What is there takes part."""
    return scatter(input, dim, index, src, reduce)


@factory
def index_add(input: Tensor, dim: int, index: Any, source: Any) -> Tensor:
    """Adds each slice of `source` at the position along `dim` that `index` gives it."""
    return index_put(input, [*[None] * as_axis(dim, input.ndim), index], source, True)


@factory
def index_copy(input: Tensor, dim: int, index: Any, source: Any) -> Tensor:
    """Puts each slice of `source` at the position along `dim` that `index` gives it."""
    return index_put(input, [*[None] * as_axis(dim, input.ndim), index], source)


def _scatter(
    input: Tensor, sources: indexing.Sources, indices: list[Tensor], src: Any, reduce: str | None, wrap: bool
) -> Tensor:
    one_of("reduce", reduce, [*_COMBINERS, "mean"])
    updates = emit(views.broadcast, typed(src, input.dtype, input.device), indices[0].dims)
    if reduce == "mean":
        return _scattered_mean(input, sources, indices, updates, wrap)
    wide = DataType.INT32 if input.dtype is DataType.BOOL else input.dtype.compute
    if reduce and wide is not input.dtype:
        return _scatter(input.cast(wide), sources, indices, updates, reduce, wrap).cast(input.dtype)
    op = indexing.Scatter(sources, _COMBINERS[reduce], wrap=wrap)
    return Tensor.of(builder().emit(op, value(input), value(updates), *map(value, indices)))


def _scattered_mean(
    input: Tensor, sources: indexing.Sources, indices: list[Tensor], updates: Tensor, wrap: bool
) -> Tensor:
    """An integer mean is rounded down. Quotients and remainders are added up apart, so no sum overflows."""
    if input.dtype is DataType.BOOL:
        raise ShapeError(f"{builder().where}bools have no mean; cast them to a number type")

    def total(start: Tensor, terms: Any) -> Tensor:
        return _scatter(start, sources, indices, terms, "sum", wrap)

    wide = input.dtype.compute if input.dtype.is_float or input.dtype.itemsize == 8 else DataType.INT64
    x, terms, counts = input.cast(wide), updates.cast(wide), total(input.ones_like(dtype="int64"), 1).cast(wide)
    if wide.is_float:
        return (total(x, terms) / counts).cast(input.dtype)
    shares = Tensor.of(builder().emit(indexing.Gather(sources, wrap), value(counts), *map(value, indices)))
    return (total(x // counts, terms // shares) + total(x % counts, terms % shares) // counts).cast(input.dtype)


def mask_positions(input: Tensor, axis: int, mask: Tensor) -> list[Tensor]:
    """The index vectors that a mask over the axes from `axis` on stands for."""
    if not mask.ndim:
        raise ShapeError(f"{builder().where}a mask has at least one axis")
    fitted = emit(views.conform, mask, input.dims[axis : axis + mask.ndim], "the mask does not fit")
    return list(nonzero(fitted, as_tuple=True))


def _spread(input: Tensor, indices: Sequence[Any]) -> tuple[indexing.Sources, list[Tensor]]:
    """NumPy's advanced indexing: the index tensors' common axes stand where they were, or first if they are apart."""
    keys: list[Any] = []
    for key in indices:
        is_mask = key is not None and tensor(key).dtype is DataType.BOOL
        keys += mask_positions(input, len(keys), tensor(key)) if is_mask else [key]
    given = {axis: as_indices(key) for axis, key in enumerate(keys) if key is not None}
    if not given or len(keys) > input.ndim:
        raise ShapeError(f"{builder().where}{len(given)} indices do not suit a tensor of rank {input.ndim}")
    tensors = broadcast_tensors(*given.values())
    kept = [axis for axis in range(input.ndim) if axis not in given]
    place = min(given) if max(given) - min(given) < len(given) else 0
    before, after = ([input.dims[axis] for axis in part] for part in (kept[:place], kept[place:]))
    target = {axis: i + tensors[0].ndim if i >= place else i for i, axis in enumerate(kept)}
    shape = (*before, *tensors[0].dims, *after)
    spread = [emit(views.broadcast, index.reshape((*index.dims, *[1] * len(after))), shape) for index in tensors]
    return tuple(map(target.get, range(input.ndim))), spread


@factory
def index(input: Tensor, indices: Sequence[Any], *, wrap: bool = True) -> Tensor:
    """`input[indices]` for integer tensors and masks, from the first axis on; None keeps an axis whole."""
    sources, spread = _spread(input, indices)
    return Tensor.of(builder().emit(indexing.Gather(sources, wrap), value(input), *map(value, spread)))


@factory
def index_put(
    input: Tensor, indices: Sequence[Any], values: Any, accumulate: bool | str = False, *, wrap: bool = True
) -> Tensor:
    """A copy of `input` with `[indices]` set to `values`. `accumulate` adds, or names a `reduce` of `scatter`."""
    reduce = accumulate if isinstance(accumulate, str) else "sum" if accumulate else None
    return _scatter(input, *_spread(input, indices), values, reduce, wrap)


@factory
def take_along_dim(input: Tensor, indices: Any, dim: int) -> Tensor:
    """`gather` whose operands broadcast along the other axes."""
    axis, chosen = as_axis(dim, input.ndim), as_indices(indices)
    builder().require(int(chosen.ndim == input.ndim), f"the indices have rank {chosen.ndim}, the input {input.ndim}")
    common = views.broadcast_shape(builder(), *(views.replaced(x.dims, axis, 1) for x in (input, chosen)))
    x, index = (each.expand(views.replaced(common, axis, each.dims[axis])) for each in (input, chosen))
    return gather(x, axis, index)


@factory
def masked_scatter(input: Tensor, mask: Any, source: Tensor) -> Tensor:
    """Puts the elements of `source`, in order, where the mask holds."""
    chosen = emit(ordering.true_positions, tensor(mask).cast(bool).expand(input.dims).flatten())
    return index_put(input.flatten(), [chosen], source.flatten().narrow(0, 0, chosen.dims[0])).reshape(input.dims)


@factory
def one_hot(input: Tensor, num_classes: Any) -> Tensor:
    """A new last axis that is 1 at each index and 0 elsewhere. An index out of range gives only zeros."""
    classes = positions([num_classes], 0, input.device)
    return (as_indices(input).cast("int64").unsqueeze(-1) == classes).cast("int64")


@along_axis
def argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """The positions that sort along an axis. The sort is always stable, and NaN is the greatest."""
    return emit(ordering.along_rows, ordering.Argsort(descending), input, as_axis(dim, input.ndim))


@along_axis
def sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> Picked:
    """The sorted values and where they came from."""
    order = argsort(input, dim, descending)
    return Picked(gather(input, dim, order), order)


@along_axis
def topk(input: Tensor, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Picked:
    """The `k` largest or smallest along an axis, in order. `k` may be a tensor."""
    axis = as_axis(dim, input.ndim)
    count, n = as_dim(k), input.dims[axis]
    builder().require(S.ge(count, 0) * S.le(count, n), "k is ", count, ", but must lie between 0 and ", n)
    order = emit(ordering.along_rows, ordering.Argsort(largest, S.clamp(count, 0, n)), input, axis)
    return Picked(gather(input, dim, order), order)


@factory
def nonzero(input: Tensor, as_tuple: bool = False) -> Any:
    """The index of each element that is not zero, as the rows of `[count, rank]`, or as one vector for each axis."""
    flat = emit(ordering.true_positions, input.cast(bool).flatten())
    return tuple(_coordinates(flat, input.dims) or [flat]) if as_tuple else _as_rows(flat, input.dims)


@factory
def nonzero_static(input: Tensor, *, size: Any, fill_value: int = -1) -> Tensor:
    """`nonzero`, cut or filled up to `size` rows. So no size depends on data."""
    mask, (count,) = input.cast(bool).flatten(), extents([size])
    slots = mask.where(mask.cumsum(0) - 1, count).minimum(count)  # one more slot takes all that is not wanted
    flat = scatter(full([count + 1], -1, "int64", input.device), 0, slots, arange(mask.dims[0], device=input.device))
    return _as_rows(flat[:count], input.dims).masked_fill(flat[:count, None] < 0, fill_value)


def _coordinates(flat: Tensor, shape: S.Shape) -> list[Tensor]:
    digits = [flat.div(stride, "trunc") for stride in S.dense_strides(shape)]
    return [digit.fmod(n) if axis else digit for axis, (digit, n) in enumerate(zip(digits, shape))]


def _as_rows(flat: Tensor, shape: S.Shape) -> Tensor:
    return stack(_coordinates(flat, shape), 1) if shape else full((flat.dims[0], 0), 0, "int64", flat.device)


@factory
def compress(input: Tensor, condition: Any, dim: int | None = None) -> Tensor:
    """The positions along an axis, or of the flattened tensor, at which the vector `condition` holds."""
    chosen = emit(ordering.true_positions, tensor(condition).cast(bool).flatten())
    return index_select(input.flatten() if dim is None else input, dim or 0, chosen)


@factory
def masked_select(input: Tensor, mask: Any) -> Tensor:
    """The elements at which the mask holds, as a vector."""
    values, keep = broadcast_tensors(input, mask)
    return compress(values, keep)


def suppress(boxes: Tensor, labels: Tensor, iou_threshold: Any, limit: Any) -> Tensor:
    """Which of the boxes `[rows, n, 4]`, best first, survive among those of their label. See `ordering.Suppress`."""
    settings = full((), iou_threshold, "float32", boxes.device), full((), limit, "int64", boxes.device)
    operands = boxes.cast("float32"), labels.cast("int64"), *settings
    return Tensor.of(builder().emit(ordering.Suppress(), *map(value, operands)))


@factory
def nms(
    boxes: Any,
    scores: Any,
    iou_threshold: Any,
    score_threshold: Any = None,
    max_output: Any = None,
    classes: Any = None,
) -> Tensor:
    """Non-maximum suppression: the indices of the kept boxes (x1, y1, x2, y2), by falling score.

    Only boxes that score above `score_threshold` take part, and only boxes of one class suppress each other.
    """
    boxes, scores = tensor(boxes), tensor(scores)
    scores = emit(views.conform, scores, boxes.dims[:1], "there must be one score for each box")
    boxes = emit(views.conform, boxes, (*scores.dims, 4), "each box has four corners")
    if score_threshold is None:
        order = argsort(scores, 0, True)
    else:
        candidates = emit(ordering.true_positions, (scores > score_threshold).reshape(scores.dims))
        order = index_select(candidates, 0, argsort(index_select(scores, 0, candidates), 0, True))
    labels = order.zeros_like()
    if classes is not None:
        classes = emit(views.conform, tensor(classes), scores.dims, "there must be one class for each box")
        labels = index_select(classes.cast("int64"), 0, order)
        labels = labels - labels.amin()  # a negative label would mean "no box"
    limit = S.UNBOUNDED if max_output is None else max_output
    keep = suppress(index_select(boxes, 0, order).unsqueeze(0), labels.unsqueeze(0), iou_threshold, limit).flatten()
    kept = compress(order, keep)
    return kept if max_output is None or isinstance(max_output, Tensor) else kept.slice_axis(0, 0, max_output)
