"""Builds one region's engine, or finds it in the cache."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import torch

from nox.codegen.tensorrt import package
from nox.codegen.tensorrt.engines import Shapes
from nox.errors import CompileError, DeviceError
from nox.runtime import cache
from nox.runtime.cuda import gpu
from nox.utils.scratch import scratch_folder

Profile = tuple[Shapes, Shapes, Shapes]
"""The inputs' smallest shapes, those to be fastest at, and the largest."""


@dataclass(frozen=True)
class Toolchain:
    package: str
    version: str
    capabilities: tuple[int, ...]
    gpu_name: str | None
    tf32: bool

    @classmethod
    def of(cls, name: str, device: str, capabilities: Sequence[int], own: int | None, tf32: bool) -> Toolchain:
        """`own` is the capability of the device, if it is present."""
        trt = package.load(name)
        if name == package.PLAIN:
            if list(capabilities) != [own]:
                raise DeviceError(
                    f"the package {name} builds only for the GPU at hand, so {device!r} must be present, with no other "
                    f"arch; {package.RTX}, which nox's extra `tensorrt` installs, builds without one"
                )
            return cls(name, trt.__version__, (*capabilities,), torch.cuda.get_device_name(gpu.index_of(device)), tf32)
        known = sorted(int(each[2:]) for each in trt.ComputeCapability.__members__ if each.startswith("SM"))
        if unknown := [each for each in capabilities if each not in known]:
            raise DeviceError(
                f"TensorRT for RTX has no sm_{unknown[0]}, only {', '.join(f'sm_{each}' for each in known)}; "
                "for other GPUs install the package tensorrt in its place, or use backend='triton'"
            )
        return cls(name, trt.__version__, (*capabilities,), None, tf32)


def build_engine(
    model: onnx.ModelProto, profiles: Sequence[Profile], tools: Toolchain, device: str
) -> tuple[bytes, bool]:
    """The engine, and whether it had to be built. The model loses its weights."""
    with scratch_folder("nox-build-") as folder:
        # In a file of their own, weights may pass the 2 GiB that protobuf holds.
        weights = [cache.key_of(each.raw_data) for each in model.graph.initializer]
        onnx.save(model, folder / "region.onnx", save_as_external_data=True, location="weights")
        name = f"nox_{cache.key_of(repr((tools, profiles)), (folder / 'region.onnx').read_bytes(), *weights)}.engine"
        if (plan := cache.read(name)) is not None:
            return plan, False
        with torch.cuda.device(gpu.index_of(device)) if tools.gpu_name else contextlib.nullcontext():
            plan = _built(package.load(tools.package), str(folder / "region.onnx"), model, profiles, tools)
    cache.write(name, plan)
    return plan, True


def _built(trt: Any, path: str, model: onnx.ModelProto, profiles: Sequence[Profile], tools: Toolchain) -> bytes:
    builder = trt.Builder(package.logger(trt))
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, package.logger(trt))
    if not parser.parse_from_file(path):
        raise _failure("; ".join(parser.get_error(i).desc() for i in range(parser.num_errors)))
    config = builder.create_builder_config()
    (config.set_flag if tools.tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    config.set_flag(trt.BuilderFlag.STRICT_NANS)
    config.max_aux_streams = 0
    if tools.package == package.RTX:
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # without which a caller cannot capture a call
        config.num_compute_capabilities = len(tools.capabilities)
        for place, capability in enumerate(tools.capabilities):
            config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{capability}"), place)
    for shapes in profiles:
        profile = builder.create_optimization_profile()
        for each, low, typical, high in zip(model.graph.input, *shapes):
            if any(dim.dim_param for dim in each.type.tensor_type.shape.dim):
                profile.set_shape(each.name, low, typical, high)
        config.add_optimization_profile(profile)
    if (plan := builder.build_serialized_network(network, config)) is None:
        raise _failure(package.complaints(trt))
    return bytes(plan)


def _failure(reason: str) -> CompileError:
    return CompileError(f"TensorRT could not build an engine: {reason}; backend='triton' runs the model without it")
