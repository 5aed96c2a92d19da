"""Tensor lists of a fixed length, which `tf.TensorArray`, `tf.map_fn` and Keras's recurrent layers are made of."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from nox import functional as F
from nox import symbolic as S
from nox.errors import UnsupportedError
from nox.frontends.tensorflow.operators.common import OPERATORS, dims, operator
from nox.frontends.tensorflow.structure import TFNode
from nox.functional.support import builder, emit
from nox.graph.tensor import Tensor
from nox.ops import views
from nox.symbolic import Dim


@dataclass(frozen=True, eq=False)
class TensorList:
    """Elements of one shape, along the first axis of a tensor. A new list has none until its first write."""

    length: Dim
    dtype: str
    device: str
    elements: Tensor | None = None
    origin: object = field(default_factory=object)  # shared by all versions of one list

    def sized(self, shape: Sequence[Dim]) -> TensorList:
        """With elements of this shape, if it has none yet. Those that are never written are zero."""
        if self.elements is not None:
            return self
        return replace(self, elements=F.full([self.length, *shape], 0, self.dtype, self.device))

    def stacked(self, element_shape: Tensor) -> Tensor:
        if self.elements is not None:
            return self.elements
        if not element_shape.ndim or -1 in (shape := dims(element_shape)):
            raise UnsupportedError("a TensorArray is read before its first write; give it a full element_shape")
        return F.full([self.length, *shape], 0, self.dtype, self.device)


OPERATORS.update(
    TensorListFromTensor=lambda node, x, shape: TensorList(x.dims[0], node["element_dtype"], x.device, x),
    TensorListGather=lambda node, items, indices, shape: items.stacked(shape).index_select(0, indices, wrap=False),
    TensorListGetItem=lambda node, items, index, shape: items.stacked(shape).index_select(0, index, wrap=False),
    TensorListLength=lambda node, items: F.full((), items.length, "int32", items.device),
    TensorListStack=lambda node, items, shape: items.stacked(shape),
)


@operator("TensorListReserve")
def reserve(node: TFNode, shape: Tensor, count: Tensor) -> TensorList:
    length = builder().extent(dims(count)[0], "the size of a TensorArray is negative")
    items = TensorList(length, node["element_dtype"], count.device)
    return items.sized(dims(shape)) if shape.ndim and all(map(S.nonnegative, dims(shape))) else items


@operator("TensorListSetItem")
def set_item(node: TFNode, items: TensorList, index: Tensor, item: Tensor) -> TensorList:
    if node.get("resize_if_index_out_of_bounds"):
        raise UnsupportedError(f"{node} writes to a TensorArray with dynamic_size=True; give the array its size")
    elements = items.sized(item.dims).elements
    assert elements is not None
    item = emit(views.conform, item, elements.dims[1:], "the elements of a TensorArray must have one shape")
    return replace(items, elements=elements.index_put([index.reshape(1)], item.unsqueeze(0), wrap=False))
