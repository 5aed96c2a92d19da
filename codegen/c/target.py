"""The C target: one shared library for a module, and one native call for each straight run of kernels."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import torch

from nox import symbolic as S
from nox.codegen.c import microkernels, toolchain, tuning
from nox.codegen.c.bands import chain_launches, launches_of
from nox.codegen.c.binary import CBinary, CKernel, Library
from nox.codegen.c.compiler import MISSING_COMPILER, find_compiler
from nox.codegen.c.matmuls import MatmulLowering
from nox.codegen.c.printed import Printed, print_kernel
from nox.codegen.c.schedule import cycles
from nox.codegen.c.shortcuts import shortcut
from nox.codegen.c.template import TEMPLATES
from nox.codegen.host.c import CPrinter
from nox.codegen.target import Options, Target, dispatch
from nox.codegen.tuning import safe_launches, typical_point
from nox.errors import DeviceError
from nox.ir.graph import Value
from nox.ir.kernel import Kernel
from nox.ops.builder import Builder
from nox.passes.rewrite import Match
from nox.runtime import program as P
from nox.runtime.cpu.native import cpu_features
from nox.runtime.signature import Signature
from nox.runtime.stored import Built, Source
from nox.symbolic import Dim
from nox.symbolic.domain import Domain
from nox.utils.named import Namer

_LONGEST_RUN = 512  # launches; the C compiler's time grows faster than a function's length


class CTarget(Target):
    def __init__(self, device: str, options: Options, domain: Domain) -> None:
        super().__init__(device, options, domain)
        self._architectures = toolchain.architectures(options.architectures(cuda=False))
        self._matmuls = MatmulLowering(self._architectures[0], options.tune)
        self._kernels: dict[Kernel, Printed] = {}
        self._variants: dict[Kernel, list[Printed]] = {}  # of the kernels that are still to be tuned
        self._weights: dict[Kernel, list[torch.Tensor | None]] = {}  # of a launch of each of those
        self._runs = 0

    @classmethod
    def serves(cls, device: str, devices: Sequence[str]) -> bool:
        if list(devices) != ["cpu"]:
            raise DeviceError(f"the C back end runs on the CPU, but the graph uses {devices}; pass device='cpu'")
        return True

    def missing_tool(self) -> str | None:
        return None if find_compiler() else MISSING_COMPILER

    def lower(self, b: Builder, match: Match) -> Value | Sequence[Value] | None:
        return TEMPLATES.lower(b, match) or self._matmuls(b, match) or shortcut(b, match)

    def merge_launches(self, version: P.Version) -> P.Version:
        """`debug` checks each access against a whole buffer, which a chain does not have."""
        return version if self.options.debug else chain_launches(version, self._architectures[0].processor.cache_bytes)

    def thread_scratch_bytes(self, launches: Sequence[P.Launch]) -> int:
        """Enough for whichever schedule the tuner will choose."""
        return max((each.scratch_bytes for launch in launches for each in self._candidates(launch)), default=0)

    def begin(self, version: P.Version, signature: Signature) -> None:
        if not self.options.tune:
            return
        if self.options.debug or not self._architectures[0].features <= cpu_features():
            warnings.warn(
                "tune=True times kernels on this processor, which must be able to run the first arch, and without "
                "debug; this module has the default schedules",
                stacklevel=2,
            )
            return
        if (point := typical_point(version, signature)) is None:
            return
        launches = {each.kernel: each for each in reversed(safe_launches(version, self.device, point))}
        contests = {x: found for kernel, x in launches.items() if len(found := self._variants.pop(kernel, ())) > 1}
        unnamed = {launch: found for launch, found in contests.items() if not self._printed(launch.kernel).name}
        self._kernels |= tuning.choose(unnamed, self._weights, self._architectures[0], point)

    def schedule(self, steps: Sequence[P.Launch | P.Call], namer: Namer) -> list[P.NativeRun]:
        launches, runs = [step for step in steps if isinstance(step, P.Launch)], []
        most = 1 if self.options.debug else _LONGEST_RUN
        for own in (launches[start : start + most] for start in range(0, len(launches), most)):
            # Threads are worth waking for the steps that can be shared, not for a long row of tiny ones.
            parts = (part for launch in own for part in launches_of(launch))
            work = (each * S.ge(each, 2 * toolchain.GRAIN_CYCLES) for each in map(_shared_cycles, parts))
            dispatches = tuple(self._dispatch(launch, namer) for launch in own)
            runs.append(P.NativeRun(f"run_{self._runs}", dispatches, 0 if self.options.debug else S.total(work)))
            self._runs += 1
        return runs

    def build(self, program: P.Program) -> tuple[CBinary, int]:
        printed = list(self._kernels.values())
        kernels = [CKernel(k.name, Source(f"cpu/kernels/{k.name}.c", k.source), tuple(k.ops)) for k in printed]
        libraries = [
            Library(
                each.name,
                tuple(sorted(each.features)),
                toolchain.flags_for(each),
                Source(f"cpu/{each.name}/prelude.h", toolchain.prelude(each)),
                Built(f"cpu/{each.name}/kernels.so", b""),
            )
            for each in self._architectures
        ]
        runs = Source("cpu/runs.c", CPrinter(program).source([k.prototype for k in printed]))
        tiles = microkernels.source(kernel.source.content for kernel in kernels)
        return CBinary("cpu", "c", libraries, kernels, runs, Source("cpu/tiles.c", tiles) if tiles else None).built("")

    def _printed(self, kernel: Kernel) -> Printed:
        if kernel not in self._kernels:
            self._kernels[kernel] = print_kernel(kernel, self._architectures[0], self.options.debug)
        return self._kernels[kernel]

    def _candidates(self, launch: P.Launch) -> list[Printed]:
        default = self._printed(launch.kernel)
        if self.options.tune and launch.kernel not in self._variants:
            self._variants[launch.kernel] = tuning.variants(launch, default, self._architectures[0])
            self._weights[launch.kernel] = [buffer.data for buffer in launch.buffers]
        return self._variants.get(launch.kernel) or [default]

    def _dispatch(self, launch: P.Launch, namer: Namer) -> P.Dispatch:
        printed = self._printed(launch.kernel)
        printed.name = printed.name or namer.identifier(f"{launch.label}_kernel")
        printed.ops.update(dict.fromkeys(launch.origin))
        return dispatch(launch, printed.name, (), list(printed.parameters.values()), launches_of(launch))


TARGET = CTarget


def _shared_cycles(launch: P.Launch) -> Dim:
    """The work of a launch, if threads can share it."""
    kernel = launch.kernel
    template = TEMPLATES.of(kernel.template.op) if kernel.template else None
    if kernel.collides or not kernel.rows or (template and template.shares_only_rows and kernel.rows[0].hi == 0):
        return 0
    return launch.on_host((template.cycles if template else cycles)(kernel))
