"""The Triton target: what becomes a template or a library call, and which kernel and grid each launch gets."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from msgspec import structs

from nox import symbolic as S
from nox.codegen.target import Options, Target, dispatch
from nox.codegen.triton import printer, runs, splitting, tuning
from nox.codegen.triton.argmax import packed_argmax
from nox.codegen.triton.arrange import arrange
from nox.codegen.triton.binary import CudaBuild, TritonBinary, TritonKernel
from nox.codegen.triton.gpus import gpus_for
from nox.codegen.triton.library import chunked_matmul, halved_conv, is_too_long, library_conv_gradient, library_matmul
from nox.codegen.triton.quantised import multiply
from nox.codegen.triton.side_by_side import merge_small_launches
from nox.codegen.triton.spec import IMPORTS, Choices, PrintedKernel, Settings, Variant
from nox.codegen.triton.templates.pointwise_conv import pointwise_conv
from nox.codegen.triton.weights import TemplateMatmuls
from nox.dtypes import DataType
from nox.ir.graph import Function, Value
from nox.ops.builder import Builder
from nox.ops.conv import Conv, ConvGradient, conv_as_reduction
from nox.ops.linear import Matmul, gathers_matrices, matmul_as_reduction
from nox.ops.reduction import Reduce
from nox.passes.integer_matmuls import IntegerMatmuls
from nox.passes.rewrite import Match
from nox.passes.sibling_matmuls import merge_sibling_matmuls
from nox.runtime import program as P
from nox.runtime import storage
from nox.runtime.signature import Signature
from nox.runtime.triton_device import require_interpreter
from nox.symbolic.domain import Domain
from nox.utils.named import Namer


class TritonTarget(Target):
    """On the CPU the kernels run in Triton's interpreter. On CUDA they are built, for `arch` or for the GPU at hand."""

    takes_branches = True
    is_wide = True

    def __init__(self, device: str, options: Options, domain: Domain) -> None:
        super().__init__(device, options, domain)
        gpus = gpus_for(device, options.architectures(cuda=True))
        self.settings = Settings(domain, gpus, options.tf32, options.debug, device == "cpu")
        self._kernels: dict[Hashable, PrintedKernel] = {}
        self._ops: dict[str, dict[str, None]] = {}  # the model's nodes that each kernel computes
        self._choices: dict[Hashable, Choices] = {}
        self._tuned: dict[Hashable, Choices] = {}
        self._integer_matmuls = IntegerMatmuls(multiply, DataType.INT8)
        self._template_matmuls = TemplateMatmuls()

    @classmethod
    def serves(cls, device: str, devices: Sequence[str]) -> bool:
        return device != "cpu" or len(devices) == 1

    def partition(self, function: Function) -> Function:
        return merge_sibling_matmuls(function, self.device)

    def lower(self, b: Builder, match: Match) -> Value | Sequence[Value] | None:
        op, inputs = match.op, match.inputs
        if (result := printer.TEMPLATES.lower(b, match) or self._integer_matmuls(b, match)) is not None:
            return result
        if isinstance(op, Reduce):
            return packed_argmax(b, op, *inputs)
        if isinstance(op, Conv):
            if not inputs[0].dtype.is_float:
                return conv_as_reduction(b, op, *inputs)
            return pointwise_conv(b, op, *inputs) or halved_conv(b, op, *inputs)
        if isinstance(op, ConvGradient):
            return library_conv_gradient(b, op, *inputs)
        if type(op) is not Matmul:
            return None
        x, y = inputs
        if gathers_matrices(x, y):
            return matmul_as_reduction(b, x, y)
        if (result := self._template_matmuls(b, x, y)) is not None:
            return result
        if is_too_long(x.dtype, x.shape[-1], b.context.domain):
            return chunked_matmul(b, x, y)
        return (library_matmul if x.dtype.is_float else matmul_as_reduction)(b, x, y)

    def add_launches(self, version: P.Version) -> P.Version:
        def one(step: P.Step) -> Sequence[P.Step]:
            if isinstance(step, P.Launch) and step.device == self.device:
                return printer.launches(step)
            return [P.map_blocks(step, block)]

        def block(steps: Sequence[P.Step]) -> tuple[P.Step, ...]:
            return tuple(each for step in steps for each in one(step))

        return structs.replace(version, steps=block(version.steps))

    def merge_launches(self, version: P.Version) -> P.Version:
        return merge_small_launches(version, self.device)

    def add_workspaces(self, version: P.Version) -> P.Version:
        counters = splitting.counters_of(self.device)
        splits: dict[Hashable, list[splitting.Split | None]] = {}

        def one(step: P.Step) -> P.Step:
            if not isinstance(step, P.Launch) or step.device != self.device:
                return P.map_blocks(step, lambda block: tuple(map(one, block)))
            if step.kernel not in splits:
                splits[step.kernel] = printer.splits(step, self.settings)
            return splitting.with_workspace(step, splits[step.kernel], counters)

        return structs.replace(version, steps=tuple(map(one, version.steps)))

    def arrange(self, version: P.Version) -> P.Version:
        if self.options.defer_index_checks:
            steps = (P.CheckFaults(may_wait=False) if isinstance(x, P.CheckFaults) else x for x in version.steps)
            version = structs.replace(version, steps=tuple(steps))
            if version.gear is not None:  # its words stand for other lookups, and outlast the call
                name = "_".join(map(str, ("faults", *version.gear)))
                version = version.renamed({x.buffer: structs.replace(x.buffer, name=name) for x in version.faults})
        return version if self.options.debug else arrange(version, self.device)

    def begin(self, version: P.Version, signature: Signature) -> None:
        if self.options.tune and self.device != "cpu":
            self._tuned = tuning.tune(version, signature, self.device, self.settings) | self._tuned

    def schedule(self, steps: Sequence[P.Step], namer: Namer) -> list[P.Run]:
        scheduled = []
        for run, replay in [(list(steps), "never")] if self.options.debug else runs.split(steps):
            own = tuple(self._scheduled(step, namer) for step in run)
            scheduled.append(P.Run(self.device, own, replay != "never", replay == "at any dims"))
        return scheduled

    def python_source(self) -> tuple[Sequence[str], Sequence[str]]:
        return IMPORTS if self._kernels else (), [kernel.source for kernel in self._kernels.values()]

    def build(self, program: P.Program) -> tuple[TritonBinary, int]:
        printed = list(self._kernels.values())
        kernels = [TritonKernel.of(kernel, tuple(self._ops[kernel.name])) for kernel in printed]
        if self.device == "cpu":
            require_interpreter()
            return TritonBinary(self.device, "triton", kernels), 0
        if not self.options.architectures(cuda=True):
            storage.require_present(self.device)
        builds = [CudaBuild(gpu.name, gpu.capability, gpu.shared_bytes, []) for gpu in self.settings.gpus]
        uses_cudnn = any(each.library == "cuDNN" and each.device == self.device for each in program.externals())
        return TritonBinary(self.device, "triton", kernels, builds, uses_cudnn, self.options.debug).with_cubins(printed)

    def _scheduled(self, step: P.Step, namer: Namer) -> Any:
        if not isinstance(step, P.Launch | P.Call):
            return P.map_blocks(step, lambda block: tuple(self._scheduled(each, namer) for each in block))
        if isinstance(step, P.Call):
            return structs.replace(step, flags={**step.flags, "tf32": True}) if self.options.tf32 else step
        if (key := printer.identity(step)) not in self._choices:
            self._choices[key] = self._tuned.get(key) or printer.choices(step, self.settings)
        return self._chosen(step, [(step.on_host(when), each) for when, each in self._choices[key]], namer)

    def _chosen(self, launch: P.Launch, choices: Choices, namer: Namer) -> P.Dispatch | P.Branch:
        (condition, variant), *others = (each for each in choices if each[0] != 0)
        first = self._dispatch(launch, variant, namer)
        if condition == 1 or all(each == variant for _, each in others):
            return first
        return P.Branch(condition, (first,), (self._chosen(launch, others, namer),), ())

    def _dispatch(self, launch: P.Launch, variant: Variant, namer: Namer) -> P.Dispatch:
        if (key := (printer.identity(launch), variant)) not in self._kernels:
            name = namer.identifier(f"{launch.label}_kernel")
            self._kernels[key] = printer.print_kernel(launch, name, replace(self.settings, variant=variant))
        kernel, values = self._kernels[key], dict(zip(launch.kernel.dims, launch.dims))
        self._ops.setdefault(kernel.name, {}).update(dict.fromkeys(launch.origin))
        grid = tuple(S.substitute(dim, values) for dim in kernel.grid)
        return dispatch(launch, kernel.name, grid, [parameter.argument for parameter in kernel.parameters])


TARGET = TritonTarget
