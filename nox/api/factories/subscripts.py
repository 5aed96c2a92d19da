"""`tensor[...]`, by NumPy's rules."""

from __future__ import annotations

from typing import Any

from nox.api.factories.selection import index
from nox.api.factories.support import builder, emit, factory, tensor
from nox.api.tensor import Tensor
from nox.dtypes import DataType
from nox.errors import ShapeError
from nox.ops import views

__all__ = [
    "getitem",
]  # fmt: skip


@factory
def getitem(input: Tensor, key: Any) -> Tensor:
    """Indexes with ints, dims, slices, None, an ellipsis, integer tensors and bool masks."""
    written = key if isinstance(key, tuple) else (key,)
    keys = [k if k is None or k is ... or isinstance(k, slice) else tensor(k) for k in written]
    spans = [_span(k) for k in keys]
    if sum(spans) > input.ndim or sum(k is ... for k in keys) > 1:
        raise ShapeError(f"{builder().where}too many indices for a tensor of rank {input.ndim}")
    chosen: list[Tensor | None] = []  # one for each axis of `result` that has been passed
    result = input
    for k in keys:
        axis = len(chosen)
        if k is ...:
            chosen += [None] * (input.ndim - sum(spans))
        elif k is None or isinstance(k, slice):
            result = result.unsqueeze(axis) if k is None else result.slice_axis(axis, k.start, k.stop, k.step)
            chosen.append(None)
        elif k.dtype is DataType.BOOL:
            if not k.ndim:
                raise ShapeError(f"{builder().where}a mask has at least one axis")
            mask = emit(views.conform, k, result.dims[axis : axis + k.ndim], "the mask does not fit")
            chosen += mask.nonzero(as_tuple=True)
        elif k.ndim == 0:
            result = result.index_select(axis, k)
        else:
            chosen.append(k)
    return index(result, chosen) if any(k is not None for k in chosen) else result


def _span(key: Any) -> int:
    """How many axes a key consumes."""
    if key is None or key is ...:
        return 0
    return key.ndim if isinstance(key, Tensor) and key.dtype is DataType.BOOL else 1
