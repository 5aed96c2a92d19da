"""Work on a large tensor goes chunk by chunk, so that its temporaries stay in the cache and no wide copy is made."""

from __future__ import annotations

import math

import torch

CHUNK_ELEMENTS = 1 << 17


def rows_in_chunk(x: torch.Tensor) -> int:
    """How many positions of the first axis to take at a time."""
    return max(CHUNK_ELEMENTS // max(math.prod(x.shape[1:]), 1), 1)
