"""Convolution and pooling over `[N, C, *spatial]`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nox import symbolic as S
from nox.api.factories.creation import arange, full
from nox.api.factories.layers import per_channel
from nox.api.factories.support import as_dim, builder, emit, factory, named, per_axis, promote
from nox.api.tensor import Tensor
from nox.errors import ShapeError
from nox.ir.vocabulary import identity
from nox.ops import indexing, linear
from nox.symbolic import Dim, Shape

__all__ = [
    "adaptive_avg_pool", "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "avg_pool",
    "avg_pool1d", "avg_pool2d", "avg_pool3d", "conv", "conv1d", "conv2d", "conv3d", "conv_transpose",
    "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "max_pool", "max_pool1d", "max_pool2d",
    "max_pool3d",
]  # fmt: skip


def _sides(padding: Any, rank: int) -> tuple[Shape, Shape]:
    """Padding given once, for each axis, or for each axis as a (before, after) pair."""
    pairs = [per_axis(each, 2) for each in per_axis(padding, rank)]
    return tuple(as_dim(pair[0]) for pair in pairs), tuple(as_dim(pair[1]) for pair in pairs)


def _spatial_rank(x: Tensor, expected: int | None = None) -> int:
    if x.ndim < 3 or expected not in (None, x.ndim - 2):
        raise ShapeError(f"{builder().where}expected [N, C] and {expected or 'some'} spatial axes, not {x!r}")
    return x.ndim - 2


@factory
def conv(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Tensor:
    """Convolution in 1 to 3 dims. `padding` is also "same", "valid", or a (before, after) pair for each axis."""
    x, w = promote(input, weight)
    rank = _spatial_rank(x, _spatial_rank(w))
    strides, dilations = per_axis(stride, rank), per_axis(dilation, rank)
    if padding in ("same", "valid"):
        spans = [(k - 1) * d * (padding == "same") for k, d in zip(w.dims[2:], dilations)]
        padding = [(span // 2, span - span // 2) for span in spans]
    y = emit(linear.conv, x, w, linear.Conv(strides, dilations, *_sides(padding, rank), groups))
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

    Each of the `stride` phases of the output meets only every `stride`-th tap. So this is one ordinary conv that has
    a set of filters for each phase, and a view that interleaves them: no zeros are multiplied.
    """
    x, w = promote(input, weight)
    rank = _spatial_rank(x, _spatial_rank(w))
    strides, extra, (before, after) = per_axis(stride, rank), per_axis(output_padding, rank), _sides(padding, rank)
    if min(*strides, *per_axis(dilation, rank), groups) < 1:
        raise ShapeError(f"{builder().where}stride, dilation and groups must be positive")
    for axis, gap in enumerate(per_axis(dilation, rank), 2):
        spaced = _padded(w.unsqueeze(axis + 1), {axis + 1: (0, gap - 1)})
        w = spaced.flatten(axis, axis + 1).narrow(axis, 0, (w.dims[axis] - 1) * gap + 1)
    channels, per_group, *spans = w.dims
    taps = [S.ceildiv(span, step) for span, step in zip(spans, strides)]
    w = _padded(w, {2 + i: (0, taps[i] * strides[i] - spans[i]) for i in range(rank)})
    w = w.reshape(groups, channels // groups, per_group, *(n for pair in zip(taps, strides) for n in pair))
    tap_axes, phase_axes = range(3, 3 + 2 * rank, 2), range(4, 3 + 2 * rank, 2)
    w = w.flip(tap_axes).permute(0, *phase_axes, 2, 1, *tap_axes)
    w = w.reshape(groups * S.product(strides) * per_group, channels // groups, *taps)

    y = conv(x, w, padding=[n - 1 for n in taps], groups=groups)
    batch, _, *counts = y.dims
    y = y.reshape(batch, groups, *strides, per_group, *counts)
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
    """`[N, C, *counts, *kernel_size]`: the window behind each element of a pooling, with `fill` outside the input."""
    rank = _spatial_rank(x)
    sizes, dilations = per_axis(kernel_size, rank), per_axis(dilation, rank)
    strides, amounts = per_axis(stride or kernel_size, rank), {}
    for axis, (low, high, size, step, gap) in enumerate(zip(*_sides(padding, rank), sizes, strides, dilations), 2):
        if ceil_mode and step > 0:  # one more window may hang over the end, unless it would start in the padding
            n, span = x.dims[axis], gap * (size - 1) + 1
            last = S.minimum(S.ceildiv(n + low + high - span, step), (n + low - 1) // step)
            high = last * step + span - n - low
        amounts[axis] = (low, high)
    return emit(linear.windows, _padded(x, amounts, fill), sizes, strides, dilations)


@factory
def max_pool(
    input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Tensor:
    """The maximum of each window."""
    windows = pooling_windows(input, identity("max", input.dtype), kernel_size, stride, padding, dilation, ceil_mode)
    return windows.amax(range(input.ndim, windows.ndim))


@factory
def avg_pool(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    dilation: Any = 1,
) -> Tensor:
    """The mean of each window. What hangs over the padding under `ceil_mode` never counts."""
    x, rank = input.cast(input.dtype.compute), _spatial_rank(input)
    windows = pooling_windows(x, 0, kernel_size, stride, padding, dilation, ceil_mode)
    total, count = windows.sum(range(x.ndim, windows.ndim)), full((), 1, "int64", x.device)
    settings = (per_axis(each, rank) for each in (kernel_size, stride or kernel_size, dilation))
    for axis, (low, high, size, step, gap) in enumerate(zip(*_sides(padding, rank), *settings), 2):
        first, end = (-low, x.dims[axis] + high) if count_include_pad else (0, x.dims[axis])
        start = arange(total.dims[axis], device=x.device) * step - low
        skipped, reached = (((edge - start + gap - 1) // gap).clamp(0, size) for edge in (first, end))
        count = count * (reached - skipped).reshape(total.dims[axis], *[1] * (x.ndim - 1 - axis))
    return (total / count).cast(input.dtype)


@factory
def adaptive_avg_pool(input: Tensor, output_size: Any) -> Tensor:
    """Means over windows that cover the input in `output_size` steps."""
    x = input.cast(input.dtype.compute)
    counts = per_axis(output_size, _spatial_rank(x))
    if set(counts) == {1}:
        return input.mean(range(2, x.ndim), True)
    for axis, count in enumerate(counts, 2):
        if count is not None:
            n, step = x.dims[axis], arange(count, device=x.device).unsqueeze(1)
            start, end = step * n // count, ((step + 1) * n + count - 1) // count
            at = start + arange(n // count + 2, device=x.device)
            windows = x.movedim(axis, -1).index_select(-1, at.minimum(n - 1)).masked_fill(at >= end, 0)
            x = (windows.sum(-1) / (end - start).flatten()).movedim(-1, axis)
    return x.cast(input.dtype)


def _in_dims(general: Callable[..., Tensor]) -> Sequence[Callable[..., Tensor]]:
    """The forms of a factory for 1, 2 and 3 spatial dims."""

    def form(rank: int) -> Callable[..., Tensor]:
        def function(input: Any, *args: Any, **kwargs: Any) -> Tensor:
            _spatial_rank(input, rank)
            return general(input, *args, **kwargs)

        vars(function).update(__wrapped__=vars(general)["__wrapped__"])
        return named(f"{general.__name__}{rank}d", f"`{general.__name__}` in {rank} dims.", function)

    return [form(rank) for rank in (1, 2, 3)]


conv1d, conv2d, conv3d = _in_dims(conv)
conv_transpose1d, conv_transpose2d, conv_transpose3d = _in_dims(conv_transpose)
max_pool1d, max_pool2d, max_pool3d = _in_dims(max_pool)
avg_pool1d, avg_pool2d, avg_pool3d = _in_dims(avg_pool)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = _in_dims(adaptive_avg_pool)
