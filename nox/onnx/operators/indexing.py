"""The gather and scatter family, and the operators that pick by value."""

from __future__ import annotations

import nox
from nox.errors import ModelError, UnsupportedError
from nox.functional.support import as_axis, builder, emit
from nox.graph.tensor import Tensor
from nox.onnx.operator import ONNXNode, operator
from nox.onnx.operators.common import choice, of_one_type
from nox.ops import views

_REDUCTIONS = {"none": None, "add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


@operator("Gather")
def gather(node: ONNXNode, data: Tensor, indices: Tensor) -> Tensor:
    return data.index_select(node["axis"], indices)


@operator("GatherElements")
def gather_elements(node: ONNXNode, data: Tensor, indices: Tensor) -> Tensor:
    return data.gather(node["axis"], indices)


@operator("GatherND")
def gather_nd(node: ONNXNode, data: Tensor, indices: Tensor) -> Tensor:
    batch = node.get("batch_dims", 0)
    if not 0 <= batch < min(data.ndim, indices.ndim):
        raise ModelError(f"{node} has batch_dims={batch}, for {data!r} and {indices!r}")
    indices = emit(views.conform, indices, data.dims[:batch] + indices.dims[batch:], "the batch dims differ")
    samples = [nox.positions(indices.dims[:-1], axis, data.device) for axis in range(batch)]
    return data.index([*samples, *_coordinates(node, indices)])


@operator("Scatter", "ScatterElements")
def scatter_elements(node: ONNXNode, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    updates = emit(views.conform, updates, indices.dims, "there must be one update for each index")
    return data.scatter(node["axis"], indices, updates, _reduction(node, data, updates))


@operator("ScatterND")
def scatter_nd(node: ONNXNode, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    depth = indices.dims[as_axis(-1, indices.ndim)]
    if not isinstance(depth, int):  # the ranks tell it
        told = max(data.ndim + indices.ndim - 1 - updates.ndim, 0)
        indices = emit(views.conform, indices, (*indices.dims[:-1], told), "the indices do not fit the updates' rank")
    coordinates = _coordinates(node, indices)
    expected = indices.dims[:-1] + data.dims[len(coordinates) :]
    updates = emit(views.conform, updates, expected, "there must be one update for each index")
    # An index with no coordinates means the whole tensor, which is position 0 of a new axis.
    target = data if coordinates else data.unsqueeze(0)
    where = coordinates or [nox.zeros(indices.dims[:-1], dtype="int64", device=data.device)]
    return target.index_put(where, updates, _reduction(node, data, updates) or False).reshape(data.dims)


def _coordinates(node: ONNXNode, indices: Tensor) -> list[Tensor]:
    if not isinstance(depth := builder().simplify(indices.dims[as_axis(-1, indices.ndim)]), int):
        raise UnsupportedError(
            f"{node} has indices of {depth} coordinates, which decides its rank, so that number must be known at "
            "import; fix it with load_onnx's domain={...}, shapes={...} or constants={...}"
        )
    return list(nox.unbind(indices, -1))


def _reduction(node: ONNXNode, data: Tensor, updates: Tensor) -> str | None:
    of_one_type(node, data, updates)
    return _REDUCTIONS[choice(node, "reduction", list(_REDUCTIONS), "none")]


@operator("TopK")
def top_k(node: ONNXNode, x: Tensor, k: Tensor | None = None) -> tuple[Tensor, ...]:
    return tuple(nox.topk(x, node["k"] if k is None else k, node["axis"], bool(node.get("largest", 1))))


@operator("NonZero")
def non_zero(node: ONNXNode, x: Tensor) -> Tensor:
    return x.nonzero().T  # type: ignore[no-any-return]


@operator("Compress")
def compress(node: ONNXNode, x: Tensor, condition: Tensor) -> Tensor:
    return x.compress(condition, node.get("axis"))


@operator("ReverseSequence")
def reverse_sequence(node: ONNXNode, x: Tensor, lengths: Tensor) -> Tensor:
    time = choice(node, "time_axis", (0, 1))
    batch = as_axis(choice(node, "batch_axis", [1 - time]), x.ndim)
    lengths = emit(views.conform, lengths, [x.dims[batch]], "there must be one length for each sequence")
    length = lengths.reshape(views.replaced((1,) * x.ndim, batch, x.dims[batch]))
    step = nox.positions(x.dims, time, x.device)
    return x.gather(time, nox.where(step < length, length - 1 - step, step))
