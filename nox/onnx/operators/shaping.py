"""Views, joins, splits and padding. Their extents stay symbolic, and are read at run time where data decides them."""

from __future__ import annotations

import itertools

import nox
from nox import symbolic as S
from nox.errors import ModelError
from nox.functional.support import as_axes, as_axis, builder
from nox.graph.tensor import Tensor
from nox.onnx.operator import ONNXNode, operator
from nox.onnx.operators.common import choice, dim_values, of_one_type, required_dims, static_values
from nox.ops import views
from nox.symbolic import Dim, Shape

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


@operator("Reshape")
def reshape(node: ONNXNode, x: Tensor, shape: Tensor) -> Tensor:
    new = required_dims(node, "shape", shape)
    return x.reshape(new if node.get("allowzero") else [_copied_if_zero(x.dims, new, i) for i in range(len(new))])


def _copied_if_zero(old: Shape, new: Shape, axis: int) -> Dim:
    """A 0 in the new shape stands for the old extent. A symbolic dim stays as it is if that changes nothing."""
    n, simplify = new[axis], builder().simplify
    if axis >= len(old):
        builder().require(int(n != 0), f"a 0 copies axis {axis}, but the input has rank {len(old)}; set allowzero")
        return n
    if n == old[axis] or simplify(S.eq(n, 0) * S.ge(old[axis], 1)) == 0:
        return n
    others = new[:axis] + new[axis + 1 :]
    if n != 0 and S.product(new) == S.product(old) and all(simplify(S.ge(k, 1)) == 1 for k in others):
        return n  # when it is 0 the input is empty, so a copied extent could only be an error
    return n + S.eq(n, 0) * old[axis]


@operator("Flatten")
def flatten(node: ONNXNode, x: Tensor) -> Tensor:
    axis = x.ndim if node["axis"] == x.ndim else as_axis(node["axis"], x.ndim)
    return x.reshape(S.product(x.dims[:axis]), S.product(x.dims[axis:]))


@operator("Unsqueeze")
def unsqueeze(node: ONNXNode, x: Tensor, axes: Tensor | None = None) -> Tensor:
    named = static_values(node, "axes", axes)
    return x.unsqueeze(node["axes"] if named is None else named)


@operator("Transpose")
def transpose(node: ONNXNode, x: Tensor) -> Tensor:
    return x.permute(node["perm"]) if node.get("perm") else x.T


@operator("Expand")
def expand(node: ONNXNode, x: Tensor, shape: Tensor) -> Tensor:
    b = builder()
    wanted = tuple(b.extent(n, "cannot expand to an extent of ", n) for n in required_dims(node, "shape", shape))
    common = views.broadcast_shape(b, x.dims, wanted)
    for n, result in zip(reversed(wanted), reversed(common)):
        problem = ("cannot expand ", *views.spell(x.dims), " to ", *views.spell(wanted))
        b.require(S.either(S.eq(n, result), S.eq(n, 1)), *problem)
    return x.expand(common)


@operator("Tile")
def tile(node: ONNXNode, x: Tensor, repeats: Tensor) -> Tensor:
    counts = required_dims(node, "repeats", repeats, x.ndim)
    _require_count(node, "repeats", counts, x.ndim)
    return x.repeat(counts)


@operator("Concat")
def concat(node: ONNXNode, *parts: Tensor) -> Tensor:
    of_one_type(node, *parts)
    return nox.cat(parts, node["axis"])


@operator("Split")
def split(node: ONNXNode, x: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, ...]:
    count, n = len(node.wanted), x.dims[as_axis(node["axis"], x.ndim)]
    parts = dim_values(node, "split", sizes, count)
    if not parts and node.opset >= 18:
        choice(node, "num_outputs", [count], count)
        ends = [S.minimum(S.ceildiv(n, count) * i, n) for i in range(count)] + [n]
        parts = tuple(end - start for start, end in itertools.pairwise(ends))
    parts = parts or (n // count,) * count
    _require_count(node, "split", parts, count)
    return nox.split(x, parts, node["axis"])


@operator("Slice")
def slice_(
    node: ONNXNode,
    x: Tensor,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    named = static_values(node, "axes", axes)
    firsts = required_dims(node, "starts", starts, len(named) if named else x.ndim)
    lasts, along = required_dims(node, "ends", ends, len(firsts)), as_axes(named or range(len(firsts)), x.ndim)
    strides = dim_values(node, "steps", steps, len(firsts)) or (1,) * len(firsts)
    for name, values in (("ends", lasts), ("axes", tuple(along)), ("steps", strides)):
        _require_count(node, name, values, len(firsts))
    for axis, first, last, step in zip(along, firsts, lasts, strides):
        if not S.nonnegative(step):  # going backwards from before the start, ONNX takes element 0 and Python nothing
            first = S.maximum(first, -S.maximum(x.dims[axis], 1))
        x = x.slice_axis(axis, first, last, step)
    return x


@operator("Pad")
def pad(
    node: ONNXNode, x: Tensor, pads: Tensor | None = None, fill: Tensor | None = None, axes: Tensor | None = None
) -> Tensor:
    mode = _PAD_MODES[choice(node, "mode", list(_PAD_MODES))]
    along = as_axes(static_values(node, "axes", axes), x.ndim)
    amounts = required_dims(node, "pads", pads, 2 * len(along))
    _require_count(node, "pads", amounts, 2 * len(along))
    sides = dict(zip(along, zip(amounts, amounts[len(along) :])))
    pairs = [n for axis in reversed(range(x.ndim)) for n in sides.get(axis, (0, 0))]
    if mode == "constant":
        return x.pad(pairs, mode, node.get("value", 0) if fill is None or 0 in fill.dims else fill)
    cropped = x.pad([S.minimum(n, 0) for n in pairs])  # what is cropped takes no part in the padding
    return cropped.pad([S.maximum(n, 0) for n in pairs], mode)


@operator("Trilu")
def trilu(node: ONNXNode, x: Tensor, k: Tensor | None = None) -> Tensor:
    return (nox.triu if node["upper"] else nox.tril)(x, 0 if k is None else k.reshape(()))


@operator("DepthToSpace")
def depth_to_space(node: ONNXNode, x: Tensor) -> Tensor:
    (n, c, h, w), k = _image_dims(node, x), node["blocksize"]
    if choice(node, "mode", ("DCR", "CRD"), "DCR") == "DCR":
        x = x.reshape(n, k * k, c // (k * k), h, w).transpose(1, 2).reshape(x.dims)
    return x.pixel_shuffle(k)


@operator("SpaceToDepth")
def space_to_depth(node: ONNXNode, x: Tensor) -> Tensor:
    c, k = _image_dims(node, x)[1], node["blocksize"]
    y = x.pixel_unshuffle(k)
    if choice(node, "mode", ("DCR", "CRD"), "DCR") == "DCR":
        return y.unflatten(1, (c, k * k)).transpose(1, 2).reshape(y.dims)
    return y


def _image_dims(node: ONNXNode, x: Tensor) -> Shape:
    if x.ndim != 4 or node["blocksize"] < 1:
        raise ModelError(f"{node} takes [N, C, H, W] and a positive blocksize, not {x!r} and {node['blocksize']}")
    return x.dims


def _require_count(node: ONNXNode, name: str, values: Shape, count: int) -> None:
    if len(values) != count:
        raise ModelError(f"{node} has {len(values)} {name} values; expected {count}")
