"""Makes the inputs of a module that takes a ragged batch."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import torch

from nox.dtypes import DataType, as_torch
from nox.errors import InputError


def pack_sequences(sequences: Iterable[Any], dtype: Any = None) -> tuple[torch.Tensor, torch.Tensor]:
    """Lists, arrays or tensors end to end as `values[total, ...]`, and the int64 `offsets[count + 1]` between them."""
    wanted = None if dtype is None else DataType.of(dtype).torch
    parts = [_as_sequence(sequence, i, wanted) for i, sequence in enumerate(sequences)]
    # An empty list says nothing about the type or the shape of a row.
    telling = {i: part for i, part in enumerate(parts) if part.shape != (0,)} or dict(enumerate(parts))
    for (i, one), (j, other) in itertools.pairwise(telling.items()):
        if one.shape[1:] != other.shape[1:] or one.device != other.device:
            raise InputError(
                f"sequence {i} is {list(one.shape)} on {one.device} and sequence {j} is {list(other.shape)} on "
                f"{other.device}, but sequences may differ only in their length"
            )
    values = torch.cat(list(telling.values())) if telling else torch.empty(0, dtype=wanted)
    return values, torch.tensor([0, *itertools.accumulate(map(len, parts))], device=values.device)


def _as_sequence(sequence: Any, place: int, dtype: torch.dtype | None) -> torch.Tensor:
    try:
        part = torch.as_tensor(as_torch(sequence) if hasattr(sequence, "dtype") else sequence, dtype=dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"sequence {place} is not a list, an array or a tensor of numbers: {error}") from None
    if part.ndim == 0:
        raise InputError(f"sequence {place} is a single number; pass a list of sequences, such as [[1, 2], [3]]")
    return part
