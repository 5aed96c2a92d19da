"""The C target: one shared library for a module, and one native call for each straight run of kernels."""

from __future__ import annotations

from collections.abc import Sequence

from nox import symbolic as S
from nox.codegen.c import microkernels, toolchain
from nox.codegen.c.bands import chain_launches, launches_of
from nox.codegen.c.binary import CBinary, CKernel, Library
from nox.codegen.c.compiler import MISSING_COMPILER, find_compiler
from nox.codegen.c.matmuls import MatmulLowering
from nox.codegen.c.printed import Printed, print_kernel
from nox.codegen.c.schedule import cycles
from nox.codegen.c.template import TEMPLATES
from nox.codegen.host.c import CPrinter
from nox.codegen.target import Options, Target, dispatch
from nox.errors import DeviceError
from nox.ir.graph import Value
from nox.ir.kernel import Kernel
from nox.ops.builder import Builder
from nox.passes.rewrite import Match
from nox.runtime import program as P
from nox.runtime.stored import Built, Source
from nox.symbolic import Dim
from nox.symbolic.domain import Domain
from nox.utils.named import Namer

_LONGEST_RUN = 512  # launches; the C compiler's time grows faster than a function's length


class CTarget(Target):
    def __init__(self, device: str, options: Options, domain: Domain) -> None:
        super().__init__(device, options, domain)
        self._architectures = toolchain.architectures(options.architectures(cuda=False))
        self._matmuls = MatmulLowering(self._architectures[0])
        self._kernels: dict[Kernel, Printed] = {}
        self._runs = 0

    @classmethod
    def serves(cls, device: str, devices: Sequence[str]) -> bool:
        if list(devices) != ["cpu"]:
            raise DeviceError(f"the C back end runs on the CPU, but the graph uses {devices}; pass device='cpu'")
        return True

    def missing_tool(self) -> str | None:
        return None if find_compiler() else MISSING_COMPILER

    def lower(self, b: Builder, match: Match) -> Value | Sequence[Value] | None:
        return TEMPLATES.lower(b, match) or self._matmuls(b, match)

    def merge_launches(self, version: P.Version) -> P.Version:
        """`debug` checks each access against a whole buffer, which a chain does not have."""
        return version if self.options.debug else chain_launches(version, self._architectures[0].processor.cache_bytes)

    def thread_scratch_bytes(self, launches: Sequence[P.Launch]) -> int:
        return max((self._printed(launch.kernel).scratch_bytes for launch in launches), default=0)

    def schedule(self, steps: Sequence[P.Launch | P.Call], namer: Namer) -> list[P.NativeRun]:
        launches, runs = [step for step in steps if isinstance(step, P.Launch)], []
        most = 1 if self.options.debug else _LONGEST_RUN
        for own in (launches[start : start + most] for start in range(0, len(launches), most)):
            # Threads are worth waking for the steps that can be shared, not for a long row of tiny ones.
            parts = (part for launch in own for part in launches_of(launch))
            work = (each for each in map(_shared_cycles, parts) if S.bounds(each)[1] >= 2 * toolchain.GRAIN_CYCLES)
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
    return S.substitute((template.cycles if template else cycles)(kernel), dict(zip(kernel.dims, launch.dims)))
