"""`tensor[...]`, by NumPy's rules."""

from __future__ import annotations

from typing import Any

from nox.dtypes import DataType
from nox.errors import ShapeError
from nox.functional.selection import as_indices, index, mask_positions
from nox.functional.support import builder, factory, tensor
from nox.graph.tensor import Tensor

__all__ = ["getitem"]


@factory
def getitem(input: Tensor, key: Any) -> Tensor:
    """Indexes with ints, dims, slices, None, an ellipsis, integer tensors and bool masks."""
    written = key if isinstance(key, tuple) else (key,)
    keys = [k if k is None or k is ... or isinstance(k, slice) else _as_key(k) for k in written]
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
            chosen += mask_positions(result, axis, k)
        elif k.ndim == 0:
            result = result.index_select(axis, k)
        else:
            chosen.append(k)
    indexed = {axis: k for axis, k in enumerate(chosen) if k is not None}
    if not indexed:
        return result
    # The axes of the index tensors come first if anything parts two of them, and here an int counts as one of them.
    places = [i for i, k in enumerate(keys) if isinstance(k, Tensor)]
    if places[-1] - places[0] >= len(places):
        return index(result.movedim(list(indexed), range(len(indexed))), list(indexed.values()))
    return index(result, chosen)


def _as_key(key: Any) -> Tensor:
    given = tensor(key)
    return given if given.dtype is DataType.BOOL else as_indices(key)


def _span(key: Any) -> int:
    """How many axes a key consumes."""
    if key is None or key is ...:
        return 0
    return key.ndim if isinstance(key, Tensor) and key.dtype is DataType.BOOL else 1
