"""The element types of tensors."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np
import torch

from nox.errors import UnsupportedError


class DataType(enum.Enum):
    """An element type. Its value is the name that torch and NumPy give it."""

    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    BOOL = "bool"

    def __init__(self, value: str) -> None:
        self.torch: torch.dtype = getattr(torch, value)
        self.itemsize: int = self.torch.itemsize
        self.is_float = "float" in value
        self.is_integer = "int" in value
        self.is_unsigned = value.startswith("uint")

    def __str__(self) -> str:
        return self.value

    @classmethod
    def of(cls, dtype: Any) -> DataType:
        """Read a `DataType`, a torch or NumPy dtype, or the name of one."""
        if isinstance(dtype, cls):
            return dtype
        try:
            named = isinstance(dtype, str | torch.dtype)
            return cls(str(dtype).removeprefix("torch.").lower() if named else np.dtype(dtype).name)
        except (TypeError, ValueError):
            raise UnsupportedError(f"unknown element type {dtype}; nox has {', '.join(map(str, cls))}") from None

    @property
    def compute(self) -> DataType:
        """The type in which arithmetic on this one is done: 16-bit floats are only ever stored."""
        return DataType.FLOAT32 if self.is_float and self.itemsize == 2 else self

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer or boolean type."""
        if self is DataType.BOOL:
            return 0, 1
        info = torch.iinfo(self.torch)
        return info.min, info.max


def as_torch(value: Any) -> torch.Tensor:
    """View a torch tensor, a NumPy array or a nest of numbers as a torch tensor, copying only where torch must."""
    if isinstance(value, torch.Tensor):
        return value.detach()
    array = np.asarray(value)
    dtype = DataType.of(array.dtype)
    if not array.dtype.isnative or not array.flags.aligned or any(s < 0 or s % array.itemsize for s in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if not array.flags.writeable:
        array = np.asarray(_Writable(array))
    if dtype is DataType.BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array.view(dtype.value))


class _Writable:
    """Presents a read-only array as writable. torch warns about read-only memory, and nox only ever reads it."""

    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self._owner = array
        interface = array.__array_interface__
        typestr = f"<i{array.itemsize}" if array.dtype.name == "bfloat16" else interface["typestr"]
        self.__array_interface__ = {
            "version": 3,
            "shape": array.shape,
            "strides": interface["strides"],
            "typestr": typestr,
            "data": (interface["data"][0], False),
        }
