"""What the Triton target builds, as an artifact holds it. The kernels' source lies in the generated module.

Loading imports this file, and none of the compiler.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from msgspec import Struct
from msgspec.structs import replace

from nox.errors import CompileError, DeviceError
from nox.runtime import storage
from nox.runtime.cuda import driver, gpu
from nox.runtime.cuda.gpu import CudaDevice
from nox.runtime.cuda.launch import Cubin
from nox.runtime.executable import Binary
from nox.runtime.listing import KernelInfo
from nox.runtime.program import Argument
from nox.runtime.stored import Built, Count, folder_of
from nox.runtime.triton_device import Device, Entry, require_interpreter
from nox.utils.units import human

if TYPE_CHECKING:
    from nox.codegen.triton.spec import PrintedKernel


class TritonKernel(Entry, frozen=True):
    name: str
    ops: tuple[str, ...]
    divisibility: tuple[Count, ...] = ()  # a number that always divides each argument
    registers: Count | None = None  # on the first architecture
    spill_bytes: Count | None = None

    @classmethod
    def of(cls, kernel: PrintedKernel, ops: tuple[str, ...]) -> TritonKernel:
        types, divisibility = zip(*((each.type, each.divisibility) for each in kernel.parameters))
        return cls(types, kernel.num_warps, kernel.num_stages, kernel.name, ops, divisibility)


class BuiltKernel(Struct, frozen=True):
    cubin: Built
    ptx: Built
    hidden_pointers: Count
    threads: Count
    shared_bytes: Count


class CudaBuild(Struct, frozen=True):
    """The kernels for one architecture."""

    name: str
    capability: Count  # 90 for sm_90
    shared_bytes: Count  # the most that a kernel may have
    kernels: list[BuiltKernel]


class TritonBinary(Binary, frozen=True):
    kernels: list[TritonKernel]
    architectures: list[CudaBuild] = []  # noqa: RUF012  (none for the interpreter)
    uses_cudnn: bool = False
    debug: bool = False
    packages = ("triton",)

    def __post_init__(self) -> None:
        if (self.device == "cpu") == bool(self.architectures):
            raise ValueError(f"the architectures do not suit {self.device}")

    def load(self, threads: int | None) -> Device:
        device, entries = self.device, {kernel.name: kernel for kernel in self.kernels}
        if device == "cpu":
            require_interpreter()
            return Device(device, entries)
        built = ", ".join(each.name for each in self.architectures)
        try:
            storage.require_present(device)
        except DeviceError as error:
            raise DeviceError(f"this module was built for {built} and cannot run here: {error}") from None
        own, limit_bytes = gpu.capability_of(device), driver.shared_limit_bytes(gpu.index_of(device))
        fitting = [
            each
            for each in self.architectures
            if gpu.runs_on(each.capability, own) and all(kernel.shared_bytes <= limit_bytes for kernel in each.kernels)
        ]
        if not fitting:
            raise DeviceError(
                f"this module was built for {built}, but {device} is sm_{own}, with {human(limit_bytes)} of "
                f"shared memory; {gpu.way_out(own)}"
            )
        if self.uses_cudnn and not torch.backends.cudnn.is_available():  # type: ignore[no-untyped-call]
            raise DeviceError("the module's convs need cuDNN, which this torch lacks; install a standard CUDA build")
        cubins = [
            Cubin(kernel.name, x.cubin.content, kernel.types, x.hidden_pointers, x.threads, x.shared_bytes)
            for kernel, x in zip(self.kernels, max(fitting, key=lambda each: each.capability).kernels)
        ]
        return CudaDevice(device, entries, cubins, self.debug)

    def listing(self, module_source: str) -> list[KernelInfo]:
        sources = self._statements(module_source)
        if not self.architectures:
            return [KernelInfo(k.name, sources[k.name], k.ops) for k in self.kernels]
        return [
            KernelInfo(
                k.name,
                sources[k.name],
                k.ops,
                x.ptx.content.decode(),
                x.cubin.content,
                k.registers,
                k.spill_bytes,
                x.shared_bytes,
            )
            for k, x in zip(self.kernels, self.architectures[0].kernels)
        ]

    def built(self, module_source: str) -> tuple[TritonBinary, int]:
        """Each kernel is built with whatever else the module's top level holds."""
        from nox.codegen.triton.spec import Parameter, PrintedKernel

        statements, printed = self._statements(module_source), []
        own = {"instantiate", *(kernel.name for kernel in self.kernels)}
        common = [text for name, text in statements.items() if name not in own]
        for k in self.kernels if self.architectures else ():
            names = [each.arg for each in ast.parse(statements[k.name]).body[0].args.args]  # type: ignore[attr-defined]
            if len(names) != len(k.types):
                raise CompileError(f"{k.name} now has {len(names)} parameters, but is launched with {len(k.types)}")
            parameters = tuple(Parameter(*each, Argument("dim")) for each in zip(names, k.types, k.divisibility))
            source = "\n".join([*common, statements[k.name], ""])
            printed.append(PrintedKernel(k.name, source, parameters, (), k.num_warps, k.num_stages))
        return self.with_cubins(printed) if self.architectures else (self, 0)

    def with_cubins(self, printed: Sequence[PrintedKernel]) -> tuple[TritonBinary, int]:
        """The binary with these kernels built for each architecture, and how many were not in the cache."""
        from nox.codegen.triton.build import build_cubins
        from nox.codegen.triton.spec import GpuSpec

        specs = [GpuSpec(each.capability, each.shared_bytes, processors=1) for each in self.architectures]
        results = build_cubins([(kernel, spec) for spec in specs for kernel in printed])
        remaining, builds = iter(results), []
        for each in self.architectures:
            builds.append(replace(each, kernels=[]))
            for kernel, x in zip(printed, remaining):
                if x.cubin.shared_bytes > each.shared_bytes:
                    raise CompileError(
                        f"the kernel {kernel.name} needs {x.cubin.shared_bytes} bytes of shared memory, but "
                        f"{each.name} has {each.shared_bytes}; unless you edited it, please report this with the model"
                    )
                stem, cubin = f"{folder_of(self.device)}/{each.name}/{kernel.name}", x.cubin
                files = Built(f"{stem}.cubin", cubin.image), Built(f"{stem}.ptx", x.ptx.encode())
                builds[-1].kernels.append(BuiltKernel(*files, cubin.hidden_pointers, cubin.threads, cubin.shared_bytes))
        kernels = [replace(k, registers=x.registers, spill_bytes=x.spill_bytes) for k, x in zip(self.kernels, results)]
        return replace(self, kernels=kernels, architectures=builds), sum(x.is_new for x in results)

    def _statements(self, source: str) -> dict[str, str]:
        """The text of each top-level statement: of a function by its name, and of anything else by its line number."""
        lines, found = source.split("\n"), {}
        for node in ast.parse(source, "module.py").body:
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            found[getattr(node, "name", str(first))] = "\n".join(lines[first - 1 : node.end_lineno])
        if missing := [kernel.name for kernel in self.kernels if kernel.name not in found]:
            raise CompileError(f"module.py no longer defines the kernels {missing}; keep their names and parameters")
        return found


BINARY = TritonBinary
