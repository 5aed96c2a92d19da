"""`weights.bin`: a header that tells it from any other, the weights, and the states' initial values."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import torch
import xxhash

from nox.codegen.c.binary import CBinary
from nox.memory.units import ALIGNMENT_BYTES, aligned
from nox.runtime.executable import Executable

MAGIC = b"noxw\x01\0\0\0"
HEADER_BYTES = ALIGNMENT_BYTES


class WeightFile:
    """For modules that share one block of weights."""

    def __init__(self, executables: Sequence[Executable]) -> None:
        blob = executables[0].weights.blobs["cpu"]
        assert all(each.weights.blobs["cpu"].data_ptr() == blob.data_ptr() for each in executables)
        self._parts: list[Any] = []
        self.size_bytes = HEADER_BYTES
        self.initial: dict[tuple[Executable, int], tuple[int, int]] = {}  # a state's offset and size, in bytes
        self._add(blob)
        for executable in executables:
            for index, (spec, slot) in enumerate(zip(executable.signature.state, executable.state_slots)):
                if (value := executable.initial_state.get(spec.name)) is not None:
                    stored = value.movedim(slot.growing_axis, 0) if slot.growing_axis else value
                    self.initial[executable, index] = self._add(stored.to((slot.dtype or spec.dtype).torch))
        digest = xxhash.xxh3_64()
        # With the code, so that a library from before the last export refuses even the same weights.
        for part in (*self._parts, *(text.encode() for each in executables for text in _code(each))):
            digest.update(part)
        self.identity = digest.intdigest()

    def _add(self, tensor: torch.Tensor) -> tuple[int, int]:
        data, offset = tensor.contiguous().view(-1).view(torch.uint8).numpy(), self.size_bytes
        self._parts += [data, bytes(aligned(data.size) - data.size)]
        self.size_bytes += aligned(data.size)
        return offset, data.size

    def content(self) -> list[Any]:
        """Buffers, to be written one behind the other."""
        header = MAGIC + struct.pack("<QQ", self.identity, self.size_bytes)
        return [header.ljust(HEADER_BYTES, b"\0"), *self._parts]


def _code(executable: Executable) -> list[str]:
    binary = executable.binaries["cpu"]
    assert isinstance(binary, CBinary)
    return [executable.source, binary.runs.content, *(kernel.source.content for kernel in binary.kernels)]
