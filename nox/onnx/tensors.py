"""Turns the tensors and attributes of a model into torch tensors and Python values. External data is mapped."""

from __future__ import annotations

import math
import mmap
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import AttributeProto, SparseTensorProto, TensorProto

from nox import limits
from nox.dtypes import DataType, as_torch
from nox.errors import ModelError, UnsupportedError
from nox.onnx.narrow import NARROW_TYPES, bits_of_proto

_SPELLINGS = {DataType.FLOAT32: "FLOAT", DataType.FLOAT64: "DOUBLE"}
ELEMENT_CODES: dict[DataType, int] = {kind: getattr(TensorProto, _SPELLINGS.get(kind, kind.name)) for kind in DataType}
ELEMENT_TYPES = {code: kind for kind, code in ELEMENT_CODES.items()}


def element_type(code: int, owner: str) -> DataType:
    """The type that ONNX numbers `code`. `owner` says what has it, for an error."""
    if code in NARROW_TYPES:
        return NARROW_TYPES[code][0]
    if code in ELEMENT_TYPES:
        return ELEMENT_TYPES[code]
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise ModelError(f"{owner} has no valid element type (its code is {code})")
    found = TensorProto.DataType.Name(code).lower()
    way_out = "; export a model that takes and gives integer codes" if code == TensorProto.STRING else ""
    raise UnsupportedError(f"{owner} has the element type {found}; nox has {', '.join(map(str, DataType))}{way_out}")


class TensorReader:
    """Reads the tensors of one model, whose external data lies beside `model_path`."""

    def __init__(self, model_path: Path | None) -> None:
        self._model_path = model_path
        self._dense_bytes = 0  # of all sparse tensors
        self._maps: dict[str, mmap.mmap] = {}

    def tensor(self, proto: TensorProto | SparseTensorProto) -> torch.Tensor:
        """The elements, which may lie in read-only memory."""
        if isinstance(proto, SparseTensorProto):
            return self._dense(proto)
        owner, shape = f"the tensor {proto.name!r}", tuple(proto.dims)
        dtype = element_type(proto.data_type, owner)
        try:
            if min(shape, default=0) < 0:
                raise ValueError("a dim is negative")
            if (bits := bits_of_proto(proto)) and math.prod(shape):
                return as_torch(self._widened(proto, bits).astype(dtype.value))
            if proto.data_location == TensorProto.EXTERNAL and math.prod(shape):
                data = self._external(proto, math.prod(shape) * dtype.itemsize)
                stored = onnx.helper.tensor_dtype_to_np_dtype(proto.data_type)
                return as_torch(np.frombuffer(data, stored).reshape(shape))
            if not math.prod(shape):
                return torch.empty(shape, dtype=dtype.torch)
            return as_torch(onnx.numpy_helper.to_array(proto))
        except ModelError:
            raise
        except ValueError as error:
            raise ModelError(f"the data of {owner} does not fit its type, {dtype}{list(shape)}: {error}") from None

    def attribute(self, proto: AttributeProto) -> Any:
        """The value, with text as str and tensors as torch tensors."""
        value = onnx.helper.get_attribute_value(proto)
        if proto.type in (AttributeProto.INTS, AttributeProto.FLOATS):  # a forest has millions
            return value
        return [self._plain(item) for item in value] if isinstance(value, list) else self._plain(value)

    def _plain(self, item: Any) -> Any:
        if isinstance(item, TensorProto | SparseTensorProto):
            return self.tensor(item)
        return item.decode(errors="replace") if isinstance(item, bytes) else item

    def _widened(self, proto: TensorProto, bits: int) -> np.ndarray[Any, Any]:
        if proto.data_location == TensorProto.EXTERNAL:
            data = self._external(proto, math.ceil(math.prod(proto.dims) * bits / 8))
            proto = TensorProto(data_type=proto.data_type, dims=proto.dims, raw_data=bytes(data))
        return onnx.numpy_helper.to_array(proto)

    def _dense(self, proto: SparseTensorProto) -> torch.Tensor:
        values, indices = self.tensor(proto.values), self.tensor(proto.indices)
        self._dense_bytes += math.prod(proto.dims) * values.itemsize
        limits.require_computed(self._dense_bytes, values.nbytes, f"the sparse tensor {proto.values.name!r}: ")
        dense = torch.zeros(tuple(proto.dims), dtype=values.dtype)
        try:
            if indices.ndim == 1:
                dense.view(-1)[indices] = values
            else:
                dense[tuple(indices.t())] = values
        except (IndexError, RuntimeError) as error:
            raise ModelError(f"the sparse tensor {proto.values.name!r} is malformed: {error}") from None
        return dense

    def _external(self, proto: TensorProto, size_bytes: int) -> memoryview:
        entries = {entry.key: entry.value for entry in proto.external_data}
        location, start = entries.get("location", ""), int(entries.get("offset", 0))
        place = f"the tensor {proto.name!r} keeps its data in {location!r}"
        if location not in self._maps:
            self._maps[location] = self._map(location, place)
        data = self._maps[location]
        if int(entries.get("length", size_bytes)) != size_bytes:
            raise ModelError(f"{place} with a length of {entries['length']}, but its shape needs {size_bytes} bytes")
        if start < 0 or start + size_bytes > len(data):
            found = f"that file has {len(data)} bytes; it is truncated or a Git LFS pointer, so download it again"
            raise ModelError(f"{place} at bytes {start} to {start + size_bytes}, but {found}")
        return memoryview(data)[start : start + size_bytes]

    def _map(self, location: str, place: str) -> mmap.mmap:
        if self._model_path is None:
            raise ModelError(f"{place}, so the model must be loaded by its path, or with that data read in")
        path = (self._model_path.parent / location).resolve()
        # A download cache makes the model and its data links into one store, which then counts as the folder too.
        folders = self._model_path.parent.resolve(), self._model_path.resolve().parent
        if os.path.isabs(location) or not any(map(path.is_relative_to, folders)):
            raise ModelError(f"{place}, which is outside the model's folder; put the data beside the model")
        try:
            if not path.is_file():
                raise ModelError(f"{place}, but {str(path)!r} is missing; copy it along with the model")
            with path.open("rb") as file:
                if file.read(23) == b"version https://git-lfs":
                    raise ModelError(f"{place}, which is a Git LFS pointer; fetch the real file with `git lfs pull`")
                if not file.tell():
                    raise ModelError(f"{place}, which is empty; download it again")
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise ModelError(f"{place}, which cannot be read: {error.strerror}") from None
