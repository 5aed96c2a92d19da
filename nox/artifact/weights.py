"""One device's weights as a safetensors file that kernels can read where it is mapped.

The safetensors library cannot write it: its data starts at a multiple of 8 bytes, and kernels assume 256.
"""

from __future__ import annotations

import json
import struct

import torch

from nox.artifact.folder import Reader, Writer
from nox.runtime import storage

_DATA_START_BYTES = 256
_HEADER_SIZE = struct.Struct("<Q")


def write(writer: Writer, name: str, blob: torch.Tensor) -> str:
    header = json.dumps({"weights": {"dtype": "U8", "shape": [len(blob)], "data_offsets": [0, len(blob)]}})
    padded = header.ljust(_DATA_START_BYTES - _HEADER_SIZE.size)
    return writer.add(name, _HEADER_SIZE.pack(len(padded)), padded, blob.numpy().data)


def read(reader: Reader, name: str) -> torch.Tensor:
    pages = reader.mapped(name)
    start = _HEADER_SIZE.size + _HEADER_SIZE.unpack_from(pages)[0]
    if start == len(pages):
        return storage.allocate(0, "cpu", "the weights")
    with torch.inference_mode(False):
        return torch.frombuffer(pages, dtype=torch.uint8, offset=start)
