"""Shapes, views, joins, splits and padding. Their extents stay symbolic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nox import functional as F
from nox import symbolic as S
from nox.frontends.tensorflow.operators.common import OPERATORS, dims, ints, operator, pairs, require_all
from nox.frontends.tensorflow.structure import TFNode
from nox.functional.creation import range_length
from nox.functional.support import builder
from nox.graph.tensor import Tensor
from nox.symbolic import Dim

OPERATORS.update(
    BroadcastTo=lambda node, x, shape: x.expand(dims(shape)),
    ExpandDims=lambda node, x, axis: x.unsqueeze(*ints(axis)),
    Fill=lambda node, shape, fill: fill.expand(dims(shape)),
    Rank=lambda node, x: F.full((), x.ndim, "int32", x.device),
    Reshape=lambda node, x, shape: x.reshape(dims(shape)),
    ReverseV2=lambda node, x, axes: x.flip(ints(axes)),
    Size=lambda node, x: F.full((), S.product(x.dims), node["out_type"], x.device),
    Tile=lambda node, x, counts: x.repeat(dims(counts)),
    Transpose=lambda node, x, order: x.permute(ints(order)),
)


@operator("ConcatV2")
def concat(node: TFNode, *operands: Tensor) -> Tensor:
    return F.cat(operands[:-1], *ints(operands[-1]))


@operator("Pack")
def pack(node: TFNode, *parts: Tensor) -> Tensor:
    return F.stack(parts, node["axis"])


@operator("Shape", "ShapeN")
def shape(node: TFNode, *operands: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.shape_of().cast(node["out_type"]) for x in operands)


@operator("EnsureShape")
def ensure_shape(node: TFNode, x: Tensor) -> Tensor:
    for axis, (n, expected) in enumerate(zip(x.dims, node["shape"] or [None] * x.ndim, strict=True)):
        if expected is not None:
            builder().require(S.eq(n, expected), f"axis {axis} must have the extent {expected}, not ", n)
    return x


@operator("Range")
def range_(node: TFNode, *bounds: Tensor) -> Tensor:
    """Floats are counted and stepped in their own type, where 1 / 0.01 is 100. In float64 it is a little more."""
    start, end, step = (x.reshape(()) for x in bounds)
    leads_to_end = ((step > 0) & (start <= end)) | ((step < 0) & (start >= end))
    require_all(leads_to_end, "the step of a range must lead from its start towards its end, and cannot be 0")
    dtype, device = start.dtype, start.device
    if not dtype.is_float:
        first, limit, delta = (dims(x)[0] for x in bounds)
        return F.arange(first, limit, delta, dtype, device)
    count = range_length((end - start) / step, start, end, step)
    return start + F.arange(count, device=device).cast(dtype) * step


@operator("Squeeze")
def squeeze(node: TFNode, x: Tensor) -> Tensor:
    for axis in node["squeeze_dims"]:
        builder().require(S.eq(x.dims[axis], 1), f"cannot squeeze axis {axis}, whose extent is ", x.dims[axis])
    return x.squeeze(node["squeeze_dims"] or None)


@operator("Unpack")
def unpack(node: TFNode, x: Tensor) -> tuple[Tensor, ...]:
    axis, count = node["axis"], node["num"]
    builder().require(S.eq(x.dims[axis], count), f"cannot unpack {count} tensors from ", x.dims[axis])
    return tuple(x.select(axis, i) for i in range(count))


@operator("Split")
def split(node: TFNode, axis: Tensor, x: Tensor) -> Any:
    (along,), count = ints(axis), node["num_split"]
    return F.split(x, [x.dims[along] // count] * count, along)


@operator("SplitV")
def split_by_sizes(node: TFNode, x: Tensor, sizes: Tensor, axis: Tensor) -> Any:
    (along,), given = ints(axis), dims(sizes)
    rest = x.dims[along] - S.total(n for n in given if n != -1)
    return F.split(x, [rest if n == -1 else n for n in given], along)


def _padded(x: Tensor, sides: Sequence[tuple[Dim, Dim]], mode: str = "constant", fill: Any = 0) -> Tensor:
    """`sides` are those of the last axes."""
    return x.pad([n for pair in reversed(sides) for n in pair], mode, fill)


@operator("Pad", "PadV2")
def pad(node: TFNode, x: Tensor, paddings: Tensor, fill: Any = 0) -> Tensor:
    return _padded(x, pairs(paddings), "constant", fill)


@operator("MirrorPad")
def mirror_pad(node: TFNode, x: Tensor, paddings: Tensor) -> Tensor:
    if node["mode"] == "REFLECT":
        return _padded(x, pairs(paddings), "reflect")
    for axis, (before, after) in enumerate(pairs(paddings)):
        head, tail = x.narrow(axis, 0, before), x.narrow(axis, x.dims[axis] - after, after)
        x = F.cat([head.flip(axis), x, tail.flip(axis)], axis)
    return x


@operator("SpaceToBatchND")
def space_to_batch(node: TFNode, x: Tensor, block_shape: Tensor, paddings: Tensor) -> Tensor:
    blocks = ints(block_shape)
    count, rest = len(blocks), x.dims[1 + len(blocks) :]
    x = _padded(x, [*pairs(paddings), *[(0, 0)] * len(rest)])
    outer = [n // k for n, k in zip(x.dims[1:], blocks)]
    y = x.reshape(x.dims[0], *(n for pair in zip(outer, blocks) for n in pair), *rest)
    y = y.movedim(list(range(2, 2 * count + 1, 2)), list(range(count)))
    return y.reshape(S.product(blocks) * x.dims[0], *outer, *rest)


@operator("BatchToSpaceND")
def batch_to_space(node: TFNode, x: Tensor, block_shape: Tensor, crops: Tensor) -> Tensor:
    blocks = ints(block_shape)
    count, batch = len(blocks), x.dims[0] // S.product(blocks)
    y = x.reshape(*blocks, batch, *x.dims[1:]).movedim(list(range(count)), list(range(2, 2 * count + 1, 2)))
    y = y.reshape(batch, *(n * k for n, k in zip(x.dims[1:], blocks)), *x.dims[1 + count :])
    for axis, (before, after) in enumerate(pairs(crops), 1):
        y = y.narrow(axis, before, y.dims[axis] - before - after)
    return y
