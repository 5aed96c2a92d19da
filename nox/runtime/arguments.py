"""Turns what the caller passes into the dense tensors that generated code reads and writes."""

from __future__ import annotations

import sys
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch

from nox.dtypes import DataType, as_torch
from nox.errors import InputError, ShapeError, UnsupportedError
from nox.runtime.signature import TensorSpec, channels_last_order


def name_among(key: Any, names: Container[str]) -> Any:
    """The name that a key stands for. It may be a tensor of the graph, or TensorFlow's spelling "name:0"."""
    name = getattr(key, "name", key)
    return name if name in names or not isinstance(name, str) or name[:-2] not in names else name.removesuffix(":0")


def in_order(specs: Sequence[TensorSpec], args: Sequence[Any], named: Mapping[Any, Any]) -> list[Any]:
    """The arguments, one for each input."""
    names = [spec.name for spec in specs]
    given = dict(zip(names, args))
    problems = [f"{len(args)} inputs were given"] if len(args) > len(names) else []
    for key, value in named.items():
        name = name_among(key, names)
        if name not in names or name in given:
            problems.append(f"the input {name!r} is {'given twice' if name in given else 'unknown'}")
        given[name] = value
    problems += [f"the input {name!r} is missing" for name in names if name not in given]
    if problems:
        raise InputError(f"{', and '.join(problems)}; the module takes {'; '.join(map(str, specs)) or 'no inputs'}")
    return [given[name] for name in names]


def as_tensor(spec: TensorSpec, value: Any, role: str = "input") -> torch.Tensor:
    """The value as a torch tensor of the declared type, on any device and with any strides."""
    if isinstance(value, bool | int | float) and not hasattr(value, "dtype"):
        low, high = (-sys.float_info.max, sys.float_info.max) if spec.dtype.is_float else spec.dtype.limits
        if not (spec.dtype.is_float if isinstance(value, float) else low <= value <= high):
            shown = repr(value) if isinstance(value, float) or abs(value) < 10**40 else "an int of over 40 digits"
            raise InputError(f"the {role} {spec.name!r} is {shown}, which is no {spec.dtype}")
        return torch.tensor(value, dtype=torch.float64 if spec.dtype.is_float else spec.dtype.torch).to(
            spec.dtype.torch
        )
    if not hasattr(value, "dtype") or hasattr(value, "is_declared"):
        raise InputError(f"the {role} {spec.name!r} is a {type(value).__name__}; pass a torch tensor or a NumPy array")
    try:
        tensor = as_torch(value)
    except UnsupportedError:
        tensor = None
    if tensor is None or tensor.dtype is not spec.dtype.torch:
        raise InputError(f"the {role} {spec.name!r} has the type {value.dtype}, but must be {spec.dtype}; convert it")
    if not _has_data(tensor):
        raise InputError(f"the {role} {spec.name!r} holds no ordinary dense data; pass a plain tensor")
    return tensor


def _has_data(tensor: torch.Tensor) -> bool:
    """Whether memory stands behind each element. Offloading frees a tensor's storage, and leaves its shape."""
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested or not torch._C._has_storage(tensor):
        return False
    if not tensor.numel():
        return True
    stored = tensor.untyped_storage()
    return not (tensor._is_zerotensor() or stored.device.type == "meta") and stored.nbytes() > 0


def as_dense(spec: TensorSpec, tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as it must lie in memory. It is copied only if it does not already."""
    if spec.channels_last:
        tensor = tensor.permute(channels_last_order(range(tensor.ndim)))
    tensor = tensor.resolve_neg().to(torch_device(spec.device)).contiguous()
    return tensor.clone() if tensor.data_ptr() % alignment_bytes(spec) else tensor


def alignment_bytes(spec: TensorSpec) -> int:
    """What kernels assume of the address of an input or output. On a GPU they make 16-byte accesses."""
    return spec.dtype.itemsize if spec.device == "cpu" else 16


def torch_device(name: str) -> torch.device:
    """To torch a bare "cuda" is whichever GPU is current; to nox it is the first."""
    return torch.device("cuda:0" if name == "cuda" else name)


class Destinations:
    """The caller's tensors for some outputs. Kernels write straight into one unless that could be seen too early."""

    def __init__(self, specs: Sequence[TensorSpec], out: Any, in_use: Sequence[torch.Tensor]) -> None:
        self._specs = specs
        names = [spec.name for spec in specs]
        listed = [out] if hasattr(out, "dtype") else out
        if not isinstance(listed, Mapping | Sequence) or (isinstance(listed, Sequence) and len(listed) > len(names)):
            raise InputError(f"out is a dict, or a list of at most {len(names)} tensors, for the outputs {names}")
        self._given: dict[int, torch.Tensor] = {}
        for name, value in listed.items() if isinstance(listed, Mapping) else zip(names, listed):
            if name not in names:
                raise InputError(f"out names {name!r}, which is no output; the module gives {names}")
            tensor = as_tensor(specs[names.index(name)], value, "out tensor")
            flags = getattr(value, "flags", None)
            is_copy = flags is not None and (
                not flags.writeable or (value.size and tensor.data_ptr() != value.ctypes.data)
            )
            if is_copy or any(step == 0 and n > 1 for step, n in zip(tensor.stride(), tensor.shape)):
                raise InputError(f"the out tensor {name!r} cannot be written to; pass an ordinary, writable one")
            self._given[names.index(name)] = tensor
        self._others = [*in_use, *self._given.values()]
        self._targets: dict[int, torch.Tensor] = {}

    def direct(self, index: int, shape: Sequence[int]) -> torch.Tensor | None:
        """The tensor into which kernels may write an output of this shape, if the caller gave such a one."""
        if index not in self._given:
            return None
        spec, given = self._specs[index], self._given[index]
        target = (
            given.permute(channels_last_order(range(given.ndim))) if spec.channels_last and given.ndim > 2 else given
        )
        dims = channels_last_order(spec.dims) if spec.channels_last else spec.dims
        from_data = [any(sym.kind == "bound" for sym in getattr(dim, "symbols", ())) for dim in dims]
        if target.ndim != len(shape) or any(
            n < k if data else n != k for n, k, data in zip(target.shape, shape, from_data)
        ):
            raise ShapeError(
                f"the out tensor {spec.name!r} has shape {list(given.shape)}, but the result {list(shape)}"
            )
        self._targets[index] = target = target[tuple(map(slice, shape))] if any(from_data) else target
        usable = target.is_contiguous() and target.device == torch_device(spec.device) and not target.is_neg()
        shared = sum(overlap(target, other) for other in self._others) > 1
        return target if usable and not shared and target.data_ptr() % alignment_bytes(spec) == 0 else None

    def fill(self, results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Copies the results that were not written directly, and returns the caller's tensors in their place."""
        targets = [self._targets.get(i, result) for i, result in enumerate(results)]
        with torch.inference_mode():
            for target, result in zip(targets, results):
                if target is not result:
                    target.copy_(result)
        return targets


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether the stretches of memory from each one's first element to its last meet."""
    (low, high), (start, end) = _span(a), _span(b)
    return a.device == b.device and low < end and start < high


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride())) if tensor.numel() else -1
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * DataType.of(tensor.dtype).itemsize
