"""The Triton back end's host side: what becomes a library call, the lines that launch, and the build."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from nox import symbolic as S
from nox.codegen.host.python import Host, as_tuple, comment
from nox.codegen.render import indented
from nox.codegen.target import Backend, Build
from nox.codegen.triton import printer, tuning
from nox.codegen.triton.build import build_cubins
from nox.codegen.triton.gpus import cards_for
from nox.codegen.triton.library import (
    LibraryConv,
    LibraryMatmul,
    chunked_matmul,
    halved_conv,
    is_too_long,
    library_matmul,
)
from nox.codegen.triton.quantised import decoding_matmul, multiply
from nox.codegen.triton.spec import IMPORTS, Parameter, PrintedKernel, Settings, Variant
from nox.codegen.triton.templates.matmul import TiledMatmul, prefers_template
from nox.dtypes import DataType
from nox.errors import CompileError
from nox.ir.graph import Value
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.linear import Conv, Matmul, conv_as_reduction, matmul_as_reduction
from nox.ops.ordering import Argsort
from nox.passes.integer_matmuls import IntegerProducts
from nox.passes.rewrite import Match
from nox.runtime import program as P
from nox.runtime import storage
from nox.runtime.compiled import CudaRecipe
from nox.runtime.cuda.gpu import Cubins
from nox.runtime.cuda.graphs import LEAST_NODES
from nox.runtime.listing import KernelInfo
from nox.runtime.triton_device import Entry, Interpreted, require_interpreter


@dataclass
class _Known:
    """A kernel that has been printed, the variable that launches it, and the model's nodes that it covers."""

    printed: PrintedKernel
    launcher: str
    ops: dict[str, None] = field(default_factory=dict)


class TritonBackend(Backend):
    """On the CPU the kernels run in Triton's interpreter. On CUDA they are built, for `architectures` or this card."""

    def __init__(
        self,
        device: str,
        architectures: Sequence[str] = (),
        debug: bool = False,
        tf32: bool = False,
        tune: bool = False,
    ) -> None:
        super().__init__(device)
        self._is_for_this_machine, self._debug, self._tf32, self._tune = not architectures, debug, tf32, tune
        self._cards = cards_for(device, architectures)
        self._kernels: dict[Hashable, _Known] = {}
        self._variants: dict[Hashable, Variant] = {}
        self._tuned: set[P.Program] = set()
        self._uses_cudnn = False
        self._integer_products = IntegerProducts(multiply, DataType.INT8)

    def lower(self, b: Builder, match: Match) -> Value | None:
        op, inputs = match.op, match.inputs
        if isinstance(op, Argsort) and op.count is not None:
            return views.narrow(b, b.emit(Argsort(op.descending), *inputs), 1, 0, op.count)
        if (integer := self._integer_products(b, match)) is not None:
            return integer
        if isinstance(op, Conv):
            return (halved_conv if inputs[0].dtype.is_float else conv_as_reduction)(b, op, *inputs)
        if type(op) is not Matmul:
            return None
        x, y = inputs
        if (decoding := decoding_matmul(b, x, y)) is not None:
            return decoding
        if prefers_template(x.type, y.type, b.context.domain):
            return b.emit(TiledMatmul(), x, y)
        if is_too_long(x.dtype, x.shape[-1], b.context.domain):
            return chunked_matmul(b, x, y)
        return (library_matmul if x.dtype.is_float else matmul_as_reduction)(b, x, y)

    def takes(self, step: P.Step) -> bool:
        if isinstance(step, P.Call):
            return isinstance(step.op, LibraryConv | LibraryMatmul) and step.outputs[0].buffer.device == self.device
        return super().takes(step)

    def print_run(self, host: Host, steps: Sequence[P.Step]) -> list[str]:
        if self._tune and self.device != "cpu" and host.program not in self._tuned:
            self._tuned.add(host.program)
            self._variants = tuning.tune(host, self.device, self._settings(host)) | self._variants
        lines = [f"{self._handle(host)}.make_current()"] * (sum(device != "cpu" for device in host.backends) > 1)
        for is_replayable, group in itertools.groupby(steps, _is_replayable):
            run = list(group)
            body = [line for step in run for line in self._step(host, step)]
            is_long = len(run) >= LEAST_NODES and not self._debug
            lines += self._straight_run(host, run, body) if is_replayable and is_long else body
        return lines

    def print_imports(self) -> list[str]:
        return list(IMPORTS) if self._kernels else []

    def print_definitions(self) -> str:
        return "\n\n\n".join(known.printed.source.strip() for known in self._kernels.values())

    def build(self) -> Build:
        printed = [known.printed for known in self._kernels.values()]
        entries = {k.name: Entry(tuple(p.type for p in k.parameters), k.num_warps, k.num_stages) for k in printed}
        infos = [KernelInfo(k.printed.name, k.printed.source, tuple(k.ops)) for k in self._kernels.values()]
        if self.device == "cpu":
            require_interpreter()
            return Build(Interpreted(entries), infos, 0)
        if self._is_for_this_machine:
            storage.require_present(self.device)
        jobs = [(kernel, card) for card in self._cards for kernel in printed]
        built = build_cubins(jobs)
        cubins = {card.capability: [x.cubin for x, job in zip(built, jobs) if job[1] is card] for card in self._cards}
        for each, (kernel, card) in zip(built, jobs):
            if each.cubin.shared_bytes > card.shared_bytes:
                raise CompileError(
                    f"the kernel {kernel.name} needs {each.cubin.shared_bytes} bytes of shared memory, but {card.name} "
                    f"has {card.shared_bytes}; this is a fault in nox, so please report it with the model"
                )
        infos = [  # of the first architecture
            replace(
                info,
                ptx=each.ptx,
                cubin=each.cubin.image,
                registers=each.registers,
                spill_bytes=each.spill_bytes,
                shared_bytes=each.cubin.shared_bytes,
            )
            for info, each in zip(infos, built)
        ]
        recipe = CudaRecipe(
            {k.name: tuple(p.divisibility for p in k.parameters) for k in printed},
            {card.capability: card.shared_bytes for card in self._cards},
            {card.capability: [x.ptx for x, job in zip(built, jobs) if job[1] is card] for card in self._cards},
        )
        binary = Cubins(entries, cubins, self._uses_cudnn, self._debug)
        return Build(binary, infos, sum(x.is_new for x in built), recipe)

    def _settings(self, host: Host) -> Settings:
        return Settings(host.program.function.domain, self._cards, self._tf32, self._debug, self.device == "cpu")

    def _handle(self, host: Host) -> str:
        return host.at_load(
            "device" if len(host.backends) < 2 else self.device, f"code[{self.device!r}].using(arenas, weights)"
        )

    def _straight_run(self, host: Host, steps: Sequence[P.Step], body: Sequence[str]) -> list[str]:
        """Wraps steps in a function, with all that they depend on spelt out, so that a card can replay them."""
        tensors = dict.fromkeys(host.name(buffer) for step in steps for buffer in _movable(step))
        dims = [host.name(sym) for sym in S.ordered(S.symbols(*(dim for step in steps for dim in _dims(step))))]
        name = host.namer.unique("steps")
        call = f"{self._handle(host)}.run({', '.join([name, as_tuple(dims), *tensors])})"
        return ["", f"def {name}({', '.join(tensors)}):", *indented(body), "", call]

    def _step(self, host: Host, step: P.Step) -> list[str]:
        if isinstance(step, P.Launch):
            return self._launch(host, step)
        assert isinstance(step, P.Call) and isinstance(step.op, LibraryConv | LibraryMatmul)
        host.note_library_call(step)
        op = step.op
        arguments = [host.view(op.for_torch(view)) for view in (*step.inputs, *step.outputs)]
        if isinstance(op, LibraryConv):
            self._uses_cudnn, conv = True, op.conv
            options = f"padding={host.shape(conv.before)}, stride={conv.strides}, dilation={conv.dilations}"
            arguments.append(options + f", groups={conv.groups}" * (conv.groups != 1))
        arguments += ["tf32=True"] * self._tf32
        return [
            *comment(step.origin),
            *host.site(_call(f"{self._handle(host)}.{op.label}", arguments, one_per_line=True), [(op.label, step)]),
        ]

    def _launch(self, host: Host, launch: P.Launch) -> list[str]:
        known = self._kernel(host, launch)
        known.ops.update(dict.fromkeys(launch.origin))
        kernel, values = known.printed, dict(zip(launch.kernel.dims, launch.dims))
        grid = host.shape([S.substitute(dim, values) for dim in kernel.grid])
        arguments = [self._argument(host, launch, parameter) for parameter in kernel.parameters]
        lines = [
            *comment(launch.origin),
            *host.site(_call(known.launcher, [grid, *arguments], one_per_line=False), [(kernel.name, launch)]),
        ]
        if any(parameter.role == "violation" for parameter in kernel.parameters):
            names = ascii([buffer.name for buffer in launch.buffers])
            lines.append(f"{self._handle(host)}.check_accesses({kernel.name!r}, {names})")
        return lines

    def _kernel(self, host: Host, launch: P.Launch) -> _Known:
        key = printer.identity(launch)
        if key not in self._kernels:
            name = host.namer.identifier(f"{launch.label}_kernel")
            printed = printer.print_kernel(launch, name, replace(self._settings(host), variant=self._variants.get(key)))
            launcher = host.at_load(name.replace("_kernel", ""), f"{self._handle(host)}.launcher({name})")
            self._kernels[key] = _Known(printed, launcher)
        return self._kernels[key]

    def _argument(self, host: Host, launch: P.Launch, parameter: Parameter) -> str:
        if parameter.role == "violation":
            return f"{self._handle(host)}.violation"
        if parameter.role == "dim":
            return host.dim(launch.dims[parameter.index])
        buffer = launch.buffers[parameter.index]
        if parameter.role == "numel":  # not `buffer.numel`, whose symbols a branch or a trip binds only at its end
            planned_bytes = host.placement.sizes.get(buffer)
            return (
                f"{host.name(buffer)}.numel()" if planned_bytes is None else str(planned_bytes // buffer.dtype.itemsize)
            )
        base, offset_bytes = host.storage(buffer)
        return base if parameter.role == "base" else str(offset_bytes)


def _movable(step: P.Step) -> list[P.Buffer]:
    """The buffers whose address changes from call to call."""
    return [buffer for buffer in (*P.reads(step), *P.writes(step)) if buffer.kind in ("input", "output")]


def _is_replayable(step: P.Step) -> bool:
    """A graph can be told new addresses for our own kernels, but not for a library's."""
    return isinstance(step, P.Launch) or not _movable(step)


def _dims(step: P.Step) -> list[S.Dim]:
    if isinstance(step, P.Launch):
        return list(step.dims)
    assert isinstance(step, P.Call)
    padding = step.op.conv.before if isinstance(step.op, LibraryConv) else ()
    return [*padding, *(dim for v in (*step.inputs, *step.outputs) for dim in (v.offset, *v.shape, *v.strides))]


def _call(function: str, arguments: Sequence[str], one_per_line: bool) -> list[str]:
    text = ", ".join(arguments)
    if len(function) + len(text) <= 104:
        return [f"{function}({text})"]
    return [f"{function}(", *indented([f"{each}," for each in arguments] if one_per_line else [text]), ")"]
