"""Convolution and pooling over `[N, C, *spatial]`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import ShapeError
from nox.functional.arithmetic import where
from nox.functional.creation import arange, extents, full, zeros
from nox.functional.gradients import differentiated_as
from nox.functional.joining import cat
from nox.functional.normalisation import per_channel
from nox.functional.phases import Phases, by_phase, overlap_add
from nox.functional.promotion import in_float32, promote
from nox.functional.reductions import Picked, mean, reduce
from nox.functional.support import (
    Factory,
    P,
    as_count,
    as_dim,
    builder,
    emit,
    factory,
    named,
    one_of,
    per_axis,
    tensor,
    value,
)
from nox.graph.tensor import Tensor
from nox.ir.scalar_ops import identity
from nox.ops import conv as primitives
from nox.ops import indexing
from nox.ops.folding import constant_of
from nox.symbolic import Dim, Shape

__all__ = [
    "adaptive_avg_pool", "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool",
    "adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d", "avg_pool", "avg_pool1d", "avg_pool2d",
    "avg_pool3d", "conv", "conv1d", "conv2d", "conv3d", "conv_transpose", "conv_transpose1d", "conv_transpose2d",
    "conv_transpose3d", "max_pool", "max_pool1d", "max_pool2d", "max_pool3d",
]  # fmt: skip


R = TypeVar("R")


def _sides(padding: Any, rank: int) -> tuple[Shape, Shape]:
    """Padding given once, for each axis, or for each axis as a (before, after) pair."""
    pairs = [per_axis(each, 2) for each in per_axis(padding, rank)]
    return tuple(as_dim(pair[0]) for pair in pairs), tuple(as_dim(pair[1]) for pair in pairs)


def _steps(name: str, setting: Any, rank: int) -> tuple[int, ...]:
    return tuple(as_count(name, each) for each in per_axis(setting, rank))


def same_padding(n: Dim, size: Dim, step: int, gap: int) -> Dim:
    """The padding, of both sides together, with which an extent `n` has `ceil(n / step)` windows."""
    covered = (n - 1) % step + 1  # the elements from the start of the last window on
    return builder().simplify(S.maximum((size - 1) * gap + 1 - covered, 0))


def _spatial_rank(x: Tensor, expected: int | None = None) -> int:
    if x.ndim < 3 or expected not in (None, x.ndim - 2):
        raise ShapeError(f"{builder().where}expected [N, C] and {expected or 'some'} spatial axes, not {x!r}")
    return x.ndim - 2


@factory
def conv(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1
) -> Tensor:
    """Convolution in 1 to 3 dims. `padding` is also "same", "valid", or a (before, after) pair for each axis."""
    x, w = promote(input, weight)
    rank = _spatial_rank(x, _spatial_rank(w))
    strides, dilations = _steps("stride", stride, rank), _steps("dilation", dilation, rank)
    if isinstance(padding, str):
        one_of("padding at this stride", padding, ("same", "valid") if set(strides) == {1} else ("valid",))
        spans = [(k - 1) * d if padding == "same" else 0 for k, d in zip(w.dims[2:], dilations)]
        padding = [(span // 2, span - span // 2) for span in spans]
    y = emit(
        primitives.conv, x, w, primitives.Conv(strides, dilations, *_sides(padding, rank), as_count("groups", groups))
    )
    return y if bias is None else y + per_channel(y, bias)[0]


@factory
def conv_transpose(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    """Transposed convolution in 1 to 3 dims, for a weight `[C, O / groups, *taps]`.

    Each of the `stride` phases of the output meets only every `stride`-th tap. So this is an ordinary conv that has
    a set of filters for each phase, or a few where the phases differ, and a view that interleaves them.
    """
    x, w = promote(input, weight)
    rank = _spatial_rank(x, _spatial_rank(w))
    strides, (before, after) = _steps("stride", stride, rank), _sides(padding, rank)
    extra, groups = [as_dim(n) for n in per_axis(output_padding, rank)], as_count("groups", groups)
    builder().require(S.eq(w.dims[0] % groups, 0), f"{groups} groups do not divide ", w.dims[0], " channels")
    gaps, (channels, per_group, *sizes), batch = _steps("dilation", dilation, rank), w.dims, x.dims[0]
    spans = [(size - 1) * gap + 1 for size, gap in zip(sizes, gaps)]
    taps = [S.ceildiv(span, step) for span, step in zip(spans, strides)]
    counts = [n + k - 1 for n, k in zip(x.dims[2:], taps)]
    known = constant_of(value(w))
    if S.symbols(*sizes) or (known is not None and not known.float().isfinite().all()):
        # Several times slower. The convs below need fixed taps, and an infinite weight makes NaN of their padding.
        lengths = [(x.dims[2 + i] - 1) * strides[i] + spans[i] + extra[i] - before[i] - after[i] for i in range(rank)]
        filters = w.unflatten(0, (groups, channels // groups)).movedim(1, -1)
        filters = filters.reshape(groups * per_group * S.product(sizes), channels // groups, *[1] * rank)
        terms = conv(x, filters, groups=groups).unflatten(1, (groups * per_group, *sizes))
        y = overlap_add(terms, extents(lengths), strides, gaps, before)
        return y if bias is None else y + per_channel(y, bias)[0]

    def phases(w: Tensor, runs: Sequence[Phases]) -> Tensor:
        """`[N, groups, *phases, O / groups, *counts]`, for these runs along the first axes and all along the others."""
        if (i := len(runs)) < rank:
            parts = [phases(part, [*runs, run]) for run, part in by_phase(w, 2 + 2 * i, strides[i], gaps[i])]
            return parts[0] if len(parts) == 1 else cat(parts, 2 + i)
        shape = (batch, groups, *(run.count for run in runs), per_group, *counts)
        if any(run.taps == 0 for run in runs):
            return zeros(shape, dtype=x.dtype, device=x.device)
        tap_axes, phase_axes = range(3, 3 + 2 * rank, 2), range(4, 3 + 2 * rank, 2)
        w = w.reshape(groups, channels // groups, *w.dims[1:]).flip(tap_axes).permute(0, *phase_axes, 2, 1, *tap_axes)
        w = w.reshape(S.product(shape[1 : 3 + rank]), channels // groups, *(run.taps for run in runs))
        sides = [(run.start + (run.taps - 1) * run.gap, k - 1 - run.start) for run, k in zip(runs, taps)]
        return conv(x, w, padding=sides, dilation=[run.gap for run in runs], groups=groups).reshape(shape)

    y = phases(w, [])
    y = y.permute(0, 1, 2 + rank, *(axis for i in range(rank) for axis in (3 + rank + i, 2 + i)))
    y = y.reshape(batch, groups * per_group, *(n * step for n, step in zip(counts, strides)))
    surplus = [n * step - span for n, step, span in zip(taps, strides, spans)]
    y = _padded(y, {2 + i: (-before[i], extra[i] - after[i] - surplus[i]) for i in range(rank)})
    return y if bias is None else y + per_channel(y, bias)[0]


def _padded(x: Tensor, amounts: dict[int, tuple[Dim, Dim]], fill: float = 0) -> Tensor:
    before, after = zip(*(amounts.get(axis, (0, 0)) for axis in range(x.ndim)))
    return emit(indexing.pad, x, before, after, fill)


def pooling_windows(
    x: Tensor, fill: float, kernel_size: Any, stride: Any, padding: Any, dilation: Any = 1, ceil_mode: bool = False
) -> Tensor:
    """`[N, C, *counts, *kernel_size]`: the window behind each element of a pooling, with `fill` outside the input.

    Under `ceil_mode` a window may be far larger than the input. It is then cut after its first tap beyond the end.
    """
    rank = _spatial_rank(x)
    sizes, strides, dilations = _geometry(rank, kernel_size, stride, dilation)
    amounts, taps = {}, list(sizes)
    for axis, (low, high, size, step, gap) in enumerate(zip(*_sides(padding, rank), sizes, strides, dilations), 2):
        if ceil_mode:  # one more window may hang over the end, unless it would start in the padding
            high = S.minimum(high + step - 1, gap * (size - 1))
            needed = S.ceildiv(S.maximum(low + x.dims[axis], 0), gap) + 1
            if S.bounds(needed)[1] < S.bounds(size)[0]:
                taps[axis - 2], high = needed, high - gap * (size - needed)
        amounts[axis] = (low, high)
    return emit(primitives.windows, _padded(x, amounts, fill), tuple(taps), strides, dilations)


def _geometry(
    rank: int, kernel_size: Any, stride: Any, dilation: Any
) -> tuple[Shape, tuple[int, ...], tuple[int, ...]]:
    sizes = tuple(map(as_dim, per_axis(kernel_size, rank)))
    if stride is None or (isinstance(stride, list | tuple) and not stride):
        stride = sizes
    return sizes, _steps("stride", stride, rank), _steps("dilation", dilation, rank)


@factory
def max_pool(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window, and with `return_indices` its position in the flattened plane, as in torch."""
    settings = (kernel_size, stride, padding, dilation, ceil_mode)
    windows = pooling_windows(input, identity("max", input.dtype), *settings)
    taps = range(input.ndim, windows.ndim)
    if not return_indices:
        return _first_maximum(windows, taps)
    places = pooling_windows(_plane(input), identity("min", DataType.INT64), *settings)
    return located_maxima(windows, places, taps)


def _first_maximum(x: Tensor, axes: Any, keepdim: bool = False) -> Tensor:
    return reduce("max", x, axes, keepdim, "first")


def _plane(x: Tensor) -> Tensor:
    """The position of each element in its flattened plane, as `[1, 1, *spatial]`."""
    return arange(S.product(x.dims[2:]), device=x.device).reshape(1, 1, *x.dims[2:])


def located_maxima(windows: Tensor, places: Tensor, taps: Any) -> Picked:
    """The maxima along the axes `taps`, each with the first of the `places` that holds it, or the last of a NaN."""
    places = places.expand(windows.dims)
    first = places.masked_fill(windows != windows.amax(taps, True), identity("min", places.dtype)).amin(taps)
    last_nan = places.masked_fill(~windows.isnan(), -1).amax(taps)
    return Picked(_first_maximum(windows, taps), where(last_nan >= 0, last_nan, first))


@in_float32
def avg_pool(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: Any = 1,
) -> Tensor:
    """The mean of each window. What hangs over the padding under `ceil_mode` never counts."""
    x, rank = input, _spatial_rank(input)
    windows = pooling_windows(x, 0, kernel_size, stride, padding, dilation, ceil_mode)
    total, count = windows.sum(range(x.ndim, windows.ndim)), full((), 1, "int64", x.device)
    if divisor_override is not None:
        return total / as_count("divisor_override", divisor_override)
    settings = zip(*_sides(padding, rank), *_geometry(rank, kernel_size, stride, dilation))
    for axis, (low, high, size, step, gap) in enumerate(settings, 2):
        if not ceil_mode and (count_include_pad or low == high == 0):
            count = count * size
            continue
        first, end = (-low, x.dims[axis] + high) if count_include_pad else (0, x.dims[axis])
        start = arange(total.dims[axis], device=x.device) * step - low
        skipped, reached = (((edge - start + gap - 1) // gap).clamp(0, size) for edge in (first, end))
        count = count * (reached - skipped).reshape(total.dims[axis], *[1] * (x.ndim - 1 - axis))
    return total / count


def _adaptive_pool(x: Tensor, output_size: Any, op: str) -> Tensor:
    """Combines windows that cover each axis in `output_size` steps: their mean for "add", or their "max"."""
    sizes = per_axis(output_size, _spatial_rank(x))
    combine = mean if op == "add" else _first_maximum
    if all(type(size) is int and size == 1 for size in sizes):
        return combine(x, range(2, x.ndim), True)

    def pooled(x: Tensor, steps: Iterable[tuple[int, Any]]) -> Tensor:
        for axis, size in steps:
            windows, lengths = _adaptive_windows(x, axis, size, identity(op, x.dtype))
            x = combine(windows, axis + 1) if lengths is None or op == "max" else windows.sum(axis + 1) / lengths
        return x

    steps = [(axis, size) for axis, size in enumerate(sizes, 2) if size is not None]
    if op == "max" and x.dtype.is_float:  # of equal elements, the first in row-major order gets the gradient
        return differentiated_as(pooled(x, steps), pooled(x, reversed(steps)))
    return pooled(x, steps)


def _adaptive_windows(x: Tensor, axis: int, size: Any, fill: float) -> tuple[Tensor, Tensor | None]:
    """`x` with the windows and their taps in place of one axis, and the windows' lengths if they differ."""
    n, (count,) = x.dims[axis], extents([size])
    builder().require(S.ge(n, 1) * S.ge(count, 1), "cannot pool ", n, " elements into ", count)
    if (span := S.exact_quotient(n, count)) is not None:
        return x.unflatten(axis, (count, span)), None
    step, behind = arange(count, device=x.device).unsqueeze(1), [1] * (x.ndim - 1 - axis)
    start, end = step * n // count, ((step + 1) * n + count - 1) // count
    at = start + arange(n // S.maximum(count, 1) + 2, device=x.device)
    windows = x.index_select(axis, at.minimum(n - 1)).masked_fill((at >= end).reshape(*at.dims, *behind), fill)
    return windows, (end - start).reshape(count, *behind)


@in_float32
def adaptive_avg_pool(input: Tensor, output_size: Any) -> Tensor:
    """Means over windows that cover the input in `output_size` steps. None keeps an extent."""
    return _adaptive_pool(input, output_size, "add")


@factory
def adaptive_max_pool(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    """Maxima over windows that cover the input in `output_size` steps. None keeps an extent."""
    if not return_indices:
        return _adaptive_pool(input, output_size, "max")
    x, places = input, _plane(input).expand(input.dims)
    for axis, size in enumerate(per_axis(output_size, _spatial_rank(x)), 2):
        if size is not None:
            windows, _ = _adaptive_windows(x, axis, size, identity("max", x.dtype))
            places, _ = _adaptive_windows(places, axis, size, identity("min", places.dtype))
            x, places = located_maxima(windows, places, axis + 1)
    return Picked(differentiated_as(x, _adaptive_pool(input, output_size, "max")), places)


def _in_dims(general: Factory[P, R]) -> Sequence[Factory[P, R]]:
    """The forms of a factory for 1, 2 and 3 spatial dims, which also take one sample with no batch axis."""

    def form(rank: int) -> Factory[P, R]:
        def function(input: Any, *args: Any, **kwargs: Any) -> Any:
            if tensor(input).ndim != rank + 1:
                _spatial_rank(tensor(input), rank)
                return general(input, *args, **kwargs)
            result: Any = general(tensor(input).unsqueeze(0), *args, **kwargs)
            return Picked(*(x.squeeze(0) for x in result)) if isinstance(result, Picked) else result.squeeze(0)

        vars(function).update(__wrapped__=vars(general)["__wrapped__"])
        return named(f"{general.__name__}{rank}d", f"`{general.__name__}` in {rank} dims.", function)

    return [form(rank) for rank in (1, 2, 3)]


conv1d, conv2d, conv3d = _in_dims(conv)
conv_transpose1d, conv_transpose2d, conv_transpose3d = _in_dims(conv_transpose)
max_pool1d, max_pool2d, max_pool3d = _in_dims(max_pool)
avg_pool1d, avg_pool2d, avg_pool3d = _in_dims(avg_pool)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = _in_dims(adaptive_avg_pool)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = _in_dims(adaptive_max_pool)
