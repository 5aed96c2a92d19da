"""Lays out the weights of each device in one block. Equal ones lie there once, whoever refers to them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from nox.memory.units import aligned
from nox.runtime import storage
from nox.runtime.program import Buffer, Version
from nox.utils.blanks import identity, is_blank

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SAMPLED = 256  # elements that are compared before all are


class WeightLayout:
    def __init__(self, versions: Sequence[Version]) -> None:
        buffers = [buffer for version in versions for buffer in version.buffers()]
        self.offsets: dict[Buffer, int] = {}
        self.sizes_bytes = dict.fromkeys(["cpu", *(buffer.device for buffer in buffers)], 0)
        self._distinct: dict[Any, list[tuple[torch.Tensor, int]]] = defaultdict(list)  # each with its offset
        for buffer in (each for each in buffers if each.kind == "weight"):
            bits = buffer.data.squeeze().view(_BITS[buffer.data.itemsize])
            alike = self._distinct[buffer.device, bits.dtype, bits.numel(), sample_of(bits)]
            offset = next((at for other, at in alike if _are_equal(bits, other)), None)
            if offset is None:
                alike.append((bits, offset := self.sizes_bytes[buffer.device]))
                self.sizes_bytes[buffer.device] += aligned(bits.nbytes)
            self.offsets[buffer] = offset

    def blobs(self) -> dict[str, torch.Tensor]:
        """The bytes of each device's block, on the CPU."""
        blobs = {device: storage.allocate(size, "cpu", "the weights") for device, size in self.sizes_bytes.items()}
        for (device, *_), alike in self._distinct.items():
            for bits, offset in alike:
                storage.typed(blobs[device][offset : offset + bits.nbytes], bits.dtype).view(bits.shape).copy_(bits)
        return blobs


def _are_equal(bits: torch.Tensor, other: torch.Tensor) -> bool:
    return bits.is_set_to(other) or torch.equal(bits.reshape(other.shape), other)


def sample_of(data: torch.Tensor) -> bytes:
    """The bits of some evenly spaced elements."""
    if is_blank(data):
        return identity(data)
    array = data.view(_BITS[data.itemsize]).numpy()
    return array.flat[:: max(array.size // _SAMPLED, 1)].tobytes()
