"""Chooses where a graph runs, and the back end for each of its devices."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nox.codegen.c.compiler import MISSING_COMPILER, find_compiler
from nox.codegen.c.target import CBackend
from nox.codegen.target import Backend
from nox.errors import CompileError, DeviceError, UnsupportedError
from nox.ir.graph import Function
from nox.passes.dead_code import remove_dead_code
from nox.passes.fold_scales import fold_scales
from nox.passes.precision import lower_precision
from nox.passes.rewrite import rewrite
from nox.passes.sibling_matmuls import merge_sibling_matmuls
from nox.utils.devices import device_name

BACKENDS = ("auto", "triton", "c", "reference")


@dataclass(frozen=True)
class Options:
    """The settings that reach a back end."""

    backend: str = "auto"
    device: str | None = None
    arch: str | Sequence[str] | None = None
    debug: bool = False
    dtype: Any = None
    tf32: bool = False
    tune: bool = False

    def architectures(self, cuda: bool) -> tuple[str, ...]:
        names = [self.arch] if isinstance(self.arch, str | int) else list(self.arch or ())
        return tuple(name for name in dict.fromkeys(map(str, names)) if name.startswith("sm_") == cuda)


def devices_of(function: Function) -> list[str]:
    values = [*function.body.params, *function.body.results]
    values += [value for node in function.body.walk() for value in (*node.inputs, *node.outputs)]
    return list(dict.fromkeys(value.device for value in values)) or ["cpu"]


def placed(function: Function, options: Options) -> Function:
    """The function on the device that was asked for. A CUDA architecture asks for CUDA."""
    device = options.device and device_name(options.device)
    if options.architectures(cuda=True) and devices_of(function) == ["cpu"]:
        device = device or "cuda"
    return rewrite(function, device=device) if device and devices_of(function) != [device] else function


def backends_for(function: Function, options: Options, to_build: bool = True) -> dict[str, Backend] | None:
    """A back end for each device, or None for the reference."""
    if options.backend not in BACKENDS:
        raise UnsupportedError(f"unknown backend {options.backend!r}; use one of {list(BACKENDS)}")
    devices = devices_of(function)
    if options.backend == "reference":
        return None
    if options.backend == "c" and devices != ["cpu"]:
        raise DeviceError(f"the C back end runs on the CPU, but the graph uses {devices}; pass device='cpu'")
    for cuda in (True, False):
        if (names := options.architectures(cuda)) and all((device != "cpu") != cuda for device in devices):
            raise DeviceError(f"arch asks for {list(names)}, but the graph runs on {devices}; change arch or device")
    interpreted = options.backend == "triton" and devices == ["cpu"]
    if to_build and "cpu" in devices and not interpreted and find_compiler() is None:
        if options.backend != "auto" or options.arch or devices != ["cpu"]:
            raise CompileError(MISSING_COMPILER)
        warnings.warn(f"{MISSING_COMPILER}. The model will run on the slow reference back end.", stacklevel=5)
        return None
    return {device: _backend(device, interpreted, options) for device in devices}


def prepared(function: Function, options: Options, backends: Mapping[str, Backend] | None) -> Function:
    """The function after the passes that change how it rounds. The reference, as the oracle, takes only `dtype`."""
    if backends is not None:
        on_triton = [device for device, backend in backends.items() if not isinstance(backend, CBackend)]
        function = merge_sibling_matmuls(fold_scales(remove_dead_code(function)), on_triton)
    return lower_precision(function, options.dtype)


def _backend(device: str, interpreted: bool, options: Options) -> Backend:
    if device == "cpu" and not interpreted:
        return CBackend(options.architectures(cuda=False), options.debug)
    from nox.codegen.triton.target import TritonBackend

    return TritonBackend(device, options.architectures(cuda=True), options.debug, options.tf32, options.tune)
