"""Work on a large tensor goes chunk by chunk, so that its temporaries stay in the cache and no wide copy is made."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

CHUNK_ELEMENTS = 1 << 17


def chunks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Views of the same positions of each tensor's first axis. The first tensor decides how many at a time."""
    rows = max(CHUNK_ELEMENTS // max(math.prod(tensors[0].shape[1:]), 1), 1)
    return zip(*(torch.split(each, rows) for each in tensors))
