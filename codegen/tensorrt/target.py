"""The TensorRT target. It partitions, and adds its engines to what the Triton target builds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import structs

from nox import symbolic as S
from nox.codegen.target import Options
from nox.codegen.tensorrt import onnx_model, package, regions
from nox.codegen.tensorrt.binary import TensorRTBinary
from nox.codegen.tensorrt.build import Profile, Toolchain, build_engine
from nox.codegen.tensorrt.engines import EngineCall, EngineFile, Shapes
from nox.codegen.tensorrt.regions import Part
from nox.codegen.triton.gpus import own_gpu
from nox.codegen.triton.target import TritonTarget
from nox.codegen.tuning import typical_point
from nox.errors import DeviceError
from nox.ir.graph import Function
from nox.passes.attention import recover_attention
from nox.passes.dead_code import remove_dead_code
from nox.passes.index_formulas import simplify_indexing
from nox.passes.precision import lower_precision, narrow_type
from nox.passes.rewrite import rewrite
from nox.runtime import program as P
from nox.runtime.signature import Signature
from nox.runtime.stored import Kept, folder_of
from nox.symbolic import Sym
from nox.symbolic.domain import Domain


class TensorRTTarget(TritonTarget):
    def __init__(self, device: str, options: Options, domain: Domain) -> None:
        super().__init__(device, options, domain)
        self.parts: list[Part] = []
        self._typical: Mapping[Sym, int] = {}
        self._gears: dict[int, dict[Shapes, None]] = defaultdict(dict)  # by part

    @classmethod
    def serves(cls, device: str, devices: Sequence[str]) -> bool:
        if list(devices) == ["cpu"]:
            raise DeviceError("TensorRT runs on CUDA, but the graph is on the CPU; pass device='cuda'")
        return device != "cpu"

    def missing_tool(self) -> str | None:
        return None if package.installed() else package.MISSING

    def partition(self, function: Function) -> Function:
        return super().partition(self.with_engines(function))

    def with_engines(self, function: Function) -> Function:
        def new_part(region: Function) -> Part:
            self.parts.append(Part(len(self.parts), self.device, lower_precision(region, self.options.dtype)))
            return self.parts[-1]

        function = remove_dead_code(rewrite(simplify_indexing(function), recover_attention))
        return regions.with_engines(function, self.device, new_part, narrow_type(self.options.dtype) is not None)

    def begin(self, version: P.Version, signature: Signature) -> None:
        super().begin(version, signature)
        if version.gear is None:
            self._typical = typical_point(version, signature) or {}
            return
        for step in P.walk(version.steps):
            if isinstance(step, P.Call) and isinstance(step.external, EngineCall) and step.external.gpu == self.device:
                shapes = (*(view.shape for view in step.inputs), *((n,) for n in step.options.get("extents", ())))
                if self.parts[step.external.number].symbols and not S.symbols(*(n for x in shapes for n in x)):
                    self._gears[step.external.number][_evaluated(shapes, {})] = None

    def build(self, program: P.Program) -> tuple[TensorRTBinary, int]:
        name, own = package.installed(), own_gpu(self.device)
        assert name is not None
        capabilities = [each.capability for each in self.settings.gpus]
        tools = Toolchain.of(name, self.device, capabilities, own.capability if own else None, self.options.tf32)
        kernels, compilations = super().build(program)
        used = {x.number for x in program.externals() if isinstance(x, EngineCall) and x.gpu == self.device}
        files = []
        for part in (each for each in self.parts if each.number in used):
            gears = tuple(self._gears[part.number])
            profiles = [self.profile(part), *((each, each, each) for each in gears)]
            plan, is_new = build_engine(onnx_model.model_of(part.function), profiles, tools, self.device)
            files.append(
                EngineFile(part.number, Kept(f"{folder_of(self.device)}/engines/{part.number}.plan", plan), gears)
            )
            compilations += is_new
        fields: dict[str, Any] = structs.asdict(kernels) | {"backend": "tensorrt", "engines": files}
        built_by = {key: getattr(tools, key) for key in ("package", "version", "capabilities", "gpu_name")}
        return TensorRTBinary(**fields, **built_by), compilations

    def profile(self, part: Part) -> Profile:
        """For the whole domain. It is to be fastest in the middle, if that is a point at which the shapes fit."""
        body, (low, high) = part.function.body, onnx_model.corners(part.symbols)
        typical = {sym: self._typical.get(sym, (sym.lo + sym.hi + 1) // 2) for sym in part.symbols}
        best = typical if all(onnx_model.is_valid_at(node, typical) for node in body.nodes) else high
        shapes = onnx_model.input_shapes(body)
        return _evaluated(shapes, low), _evaluated(shapes, best), _evaluated(shapes, high)


TARGET = TensorRTTarget


def _evaluated(shapes: Sequence[S.Shape], point: Mapping[Sym, int]) -> Shapes:
    return tuple(tuple(S.evaluate(n, point) for n in shape) for shape in shapes)
