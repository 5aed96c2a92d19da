"""`Job`: a function on its devices, with the target that takes each of them."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nox.codegen.target import Options, Target
from nox.compiler.interface import signature_of
from nox.compiler.targets import default_on, implied_device, target_type
from nox.errors import CompileError, DeviceError, UnsupportedError
from nox.ir.graph import Function
from nox.ir.verify import verify_function
from nox.passes.rewrite import rewrite
from nox.runtime.signature import Signature
from nox.sharding.splitting import Parted, Request, split_function
from nox.symbolic import Sym
from nox.utils.devices import device_name


@dataclass(frozen=True)
class Job:
    function: Function
    signature: Signature
    options: Options
    gears: Sequence[Mapping[Sym, int]]
    targets: Mapping[str, Target]  # by device; the reference back end has none
    parted: Parted | None = None  # if the function is one rank's part

    @classmethod
    def of(
        cls,
        function: Function,
        options: Options,
        gears: Any = None,
        to_build: bool = False,
        signature: Signature | None = None,
        split: Request | None = None,
    ) -> Job:
        function = _placed(function, options)
        verify_function(function)
        signature, parted = signature or signature_of(function), None
        points = () if gears is None else signature.points(gears)
        if split and split.member.ranks > 1:
            if options.defer_index_checks:
                raise UnsupportedError(
                    "ranks must agree on a bad index in each call, so they cannot defer_index_checks"
                )
            parted = split_function(function, split, repr((options.backend == "reference", options.dtype, points)))
            function, given = parted.function, len(signature.inputs)
            state = tuple(replace(x, dims=dims) for x, dims in zip(signature.state, function.declared[given:]))
            signature = replace(signature, state=state)
        return cls(function, signature, options, points, _targets(function, options, to_build), parted)


def _devices(function: Function) -> list[str]:
    values = [*function.body.params, *function.body.results]
    values += [value for node in function.body.walk() for value in (*node.inputs, *node.outputs)]
    return list(dict.fromkeys(value.device for value in values)) or ["cpu"]


def _placed(function: Function, options: Options) -> Function:
    """The function on the device that was asked for. A CUDA architecture or TensorRT asks for CUDA."""
    device = options.device and device_name(options.device)
    if _devices(function) == ["cpu"]:
        device = device or ("cuda" if options.architectures(cuda=True) else implied_device(options.backend))
    return rewrite(function, device=device) if device and _devices(function) != [device] else function


def _targets(function: Function, options: Options, to_build: bool) -> dict[str, Target]:
    if options.backend == "reference":
        return {}
    devices, named = _devices(function), None if options.backend == "auto" else target_type(options.backend)
    kinds = {
        each: named if named and named.serves(each, devices) else target_type(default_on(each)) for each in devices
    }
    for cuda in (True, False):
        if (names := options.architectures(cuda)) and all((device != "cpu") != cuda for device in devices):
            raise DeviceError(f"arch asks for {list(names)}, but the graph runs on {devices}; change arch or device")
    targets = {device: kind(device, options, function.domain) for device, kind in kinds.items()}
    missing = next(filter(None, (target.missing_tool() for target in targets.values())), None) if to_build else None
    if missing and (named or options.arch or len(devices) > 1):
        raise CompileError(missing)
    if missing:
        warnings.warn(f"{missing}. The model will run on the slow reference back end.", stacklevel=5)
    return {} if missing else targets
