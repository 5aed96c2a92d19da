"""The C back end: one shared library for a module, and one native call for each straight run of kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nox import symbolic as S
from nox.codegen.c import spelling, toolchain
from nox.codegen.c.body import Body
from nox.codegen.c.loops import print_loops
from nox.codegen.c.matmuls import Products
from nox.codegen.c.schedule import cycles
from nox.codegen.c.template import print_template, template_cycles
from nox.codegen.c.unroll import unrolled
from nox.codegen.host.python import Host, comment
from nox.codegen.render import indented, render
from nox.codegen.target import Backend, Build
from nox.ir.graph import Value
from nox.ir.kernel import Kernel
from nox.ops.builder import Builder
from nox.ops.ordering import Argsort, Scan, Suppress
from nox.passes.rewrite import Match
from nox.runtime import program as P
from nox.runtime.compiled import CRecipe
from nox.runtime.cpu.native import NativeBinary
from nox.runtime.listing import KernelInfo
from nox.runtime.program import Buffer, Launch
from nox.symbolic import Dim, Sym
from nox.symbolic.printer import Printer
from nox.utils.named import Namer

_LONGEST_RUN = 512  # launches; the C compiler's time grows faster than a function's length


@dataclass
class _Printed:
    name: str
    prototype: str
    source: str
    ops: dict[str, None]


@dataclass(frozen=True)
class _Run:
    name: str
    lines: Sequence[str]
    cycles: str


class CBackend(Backend):
    def __init__(self, architectures: Sequence[str] = (), debug: bool = False) -> None:
        super().__init__("cpu")
        self._architectures, self._debug = toolchain.architectures(architectures), debug
        self._products = Products(self._architectures[0])
        self._kernels: dict[Kernel, _Printed] = {}
        self._bodies: dict[Kernel, Body] = {}
        self._scratch_bytes = 0  # for each thread
        self._runs: list[_Run] = []
        self._fields: dict[str, str] = {}  # of the frame, with their C declarations
        self._at_entry: dict[str, None] = {}  # the fields that stay the same throughout a call, as assignments
        self._namer = Namer()

    def lower(self, b: Builder, match: Match) -> Value | None:
        return self._products(b, match)

    def thread_scratch_bytes(self, launches: Sequence[Launch]) -> int:
        self._scratch_bytes = max((self._body(launch.kernel).scratch_bytes for launch in launches), default=0)
        return self._scratch_bytes

    def takes(self, step: P.Step) -> bool:
        return step.buffer.device == self.device if isinstance(step, P.Allocate) else super().takes(step)

    def print_run(self, host: Host, steps: Sequence[P.Step]) -> list[str]:
        lines = []
        for step in steps:
            if isinstance(step, P.Allocate):
                lines += [host.allocation(step), self._field(host, step.buffer)[1]]
        launches = [step for step in steps if isinstance(step, Launch)]
        most = 1 if self._debug else _LONGEST_RUN
        for start in range(0, len(launches), most):
            lines += self._run(host, launches[start : start + most])
        return lines

    def _handles(self, host: Host) -> tuple[str, str]:
        """The variables of the loaded library and of the frame."""
        native = host.at_load("native", "code['cpu']")
        memory = f"arena=arenas['cpu'], weights=weights['cpu'], scratch={native}.scratch({self._scratch_bytes})"
        return native, host.at_load("frame", f"{native}.make_frame(Frame, {memory})")

    def _field(self, host: Host, item: Sym | Buffer) -> tuple[str, str]:
        """The frame's field for a dim or a tensor, and the statement that fills it."""
        is_dim = isinstance(item, Sym)
        name = f"{'dim' if is_dim else 'at'}_{host.name(item)}"
        self._fields[name] = f"int64_t {name}" if is_dim else f"char *{name}"
        return name, f"{self._handles(host)[1]}.{name} = {host.name(item)}{'' if is_dim else '.data_ptr()'}"

    def _run(self, host: Host, launches: Sequence[Launch]) -> list[str]:
        native, frame = self._handles(host)
        self._at_entry[f"{frame}.threads = {native}.threads()"] = None
        updates: dict[str, None] = {}

        def field(item: Sym | Buffer) -> str:
            name, assignment = self._field(host, item)
            if item.kind != "output":  # which is filled when it is allocated
                (updates if item.kind == "bound" else self._at_entry)[assignment] = None
            return f"frame->{name}"

        def address(buffer: Buffer) -> str:
            if buffer.kind in ("input", "output"):
                return f"(void *){field(buffer)}"
            base = "weights" if buffer.kind == "weight" else "arena"
            return f"(void *)(frame->{base} + {host.placement.offsets[buffer]})"

        dim = Printer(field, spelling.SYNTAX)
        lines: list[str] = []
        notes: list[str] = []
        work: list[Dim] = []
        for launch in launches:
            printed = self._printed(launch)
            lines += self.print_call(host, launch, [address(buffer) for buffer in launch.buffers], dim)
            lines.append(f"nox_step(team, frame->clock, &since, {len(work)});")
            notes += comment(launch.origin, printed.name)
            work.append(_shared_cycles(launch))
        # Threads are worth waking for the steps that can be shared, not for a long row of tiny ones.
        shared = S.total(each for each in work if S.bounds(each)[1] >= 2 * toolchain.GRAIN_CYCLES)
        self._runs.append(_Run(f"run_{len(self._runs)}", lines, dim(0 if self._debug else shared)))
        call = host.at_load(self._runs[-1].name, f"{native}.run({self._runs[-1].name!r})")
        named = [(self._kernels[launch.kernel].name, launch) for launch in launches]
        checks = [f"{native}.check_accesses({named[0][0]!r})"] * self._debug
        return [*notes, *updates, *host.site([f"{call}()"], named, native=True), *checks]

    def print_call(self, host: Host, launch: Launch, addresses: Sequence[str], dim: Printer) -> list[str]:
        """The C statements that run a launch on the buffers at these addresses."""
        pointers = [at + f", {self._size(host, b, dim)}" * self._debug for at, b in zip(addresses, launch.buffers)]
        return [f"{self._kernels[launch.kernel].name}({', '.join(['team', *pointers, *map(dim, launch.dims)])});"]

    def print_entry(self, host: Host) -> list[str]:
        lines, self._at_entry = list(self._at_entry), {}
        return lines

    def print_imports(self) -> list[str]:
        return ["import ctypes"] * bool(self._runs or self._fields)

    def print_definitions(self) -> str:
        names = ["threads", "clock", "strayed", "stray_offset", "arena", "weights", "scratch", *self._fields]
        return render("templates/c/frame.py.j2", fields=names) if self._runs or self._fields else ""

    def build(self) -> Build:
        printed = list(self._kernels.values())
        fields = ["char *arena", "char *weights", "char *scratch", *self._fields.values()]
        runs = render(
            "templates/c/runs.c.j2",
            fields=fields,
            prototypes=[k.prototype for k in printed],
            runs=self._runs,
            scratch_bytes=self._scratch_bytes,
            debug=self._debug,
        )
        libraries, compilations = {}, 0
        for each in self._architectures:
            image, built = toolchain.build_library([kernel.source for kernel in printed], runs, each)
            libraries[each.name] = each.features, image
            compilations += built * len(printed)
        kernels = [KernelInfo(kernel.name, kernel.source, tuple(kernel.ops)) for kernel in printed]
        sources = {kernel.name: kernel.source for kernel in printed}
        preludes = {each.name: toolchain.prelude(each) for each in self._architectures}
        flags = {each.name: toolchain.flags_for(each) for each in self._architectures}
        recipe = CRecipe(sources, runs, toolchain.tiles_for(sources.values()), preludes, flags)
        return Build(NativeBinary(libraries), kernels, compilations, recipe)

    def _size(self, host: Host, buffer: Buffer, dim: Printer) -> str:
        if not self._debug or buffer.kind in ("input", "output"):
            return dim(buffer.numel) if self._debug else ""
        return str(host.placement.sizes[buffer] // buffer.dtype.itemsize)

    def _body(self, kernel: Kernel) -> Body:
        if kernel not in self._bodies:
            self._bodies[kernel] = body = Body(unrolled(kernel), self._debug)
            if kernel.template:
                print_template(body, self._architectures[0])
            else:
                print_loops(body)
        return self._bodies[kernel]

    def _printed(self, launch: Launch) -> _Printed:
        kernel = launch.kernel
        if kernel not in self._kernels:
            name, body = self._namer.identifier(f"{launch.label}_kernel"), self._body(kernel)
            prototype = f"NOX_KERNEL void {name}({', '.join(body.parameters())})"
            source = "\n".join([f"{prototype} {{", *indented(body.scopes[0].lines), "}\n"])
            self._kernels[kernel] = _Printed(name, prototype, source, {})
        self._kernels[kernel].ops.update(dict.fromkeys(launch.origin))
        return self._kernels[kernel]


def _shared_cycles(launch: Launch) -> Dim:
    """The work of a launch, if threads can share it."""
    kernel = launch.kernel
    if kernel.collides or not kernel.rows:
        return 0
    in_order = kernel.template and isinstance(kernel.template.op, Scan | Argsort | Suppress)
    if in_order and kernel.rows[0].hi == 0:
        return 0
    own = template_cycles(kernel) if kernel.template else cycles(kernel)
    return S.substitute(own, dict(zip(kernel.dims, launch.dims)))
