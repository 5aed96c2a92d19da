"""Prints a program as the Python module that runs it. Back ends print their own straight runs of launches."""

from __future__ import annotations

import builtins
import itertools
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import nox
from nox import symbolic as S
from nox.codegen.cost import bytes_moved, operations
from nox.codegen.poison import Poison
from nox.codegen.render import indented, render
from nox.codegen.target import Backend
from nox.ir.control import Check
from nox.memory.plan import human
from nox.memory.planner import Placement
from nox.ops.external import Custom, Transfer
from nox.runtime import program as P
from nox.runtime.listing import Cost, LibraryCall, Site
from nox.runtime.program import Buffer, Program, Step, View
from nox.runtime.signature import Signature
from nox.symbolic import Dim, Sym
from nox.symbolic.printer import Printer
from nox.utils.named import Namer, one_line

_RESERVED = """arenas weights code externals instantiate new_output launches copy_state
torch itertools storage errors Faults Frame ctypes triton tl"""
_MARK = "\0"  # ties a line to its site until the line's number is known


@dataclass(frozen=True)
class Version:
    """One `forward` function, and the dims for which it is chosen; None for all others."""

    name: str
    key: tuple[int, ...] | None
    parameters: Sequence[str]
    body: Sequence[str]


class Host:
    def __init__(self, signature: Signature, placement: Placement, backends: Mapping[str, Backend]) -> None:
        self.signature, self.placement, self.backends = signature, placement, backends
        self.namer = Namer([*_RESERVED.split(), *vars(builtins)])
        self.dim = Printer(self.name)
        self.imports: set[str] = set()
        self.externals: list[Any] = []
        self.library_calls: list[LibraryCall] = []
        self.versions: list[Version] = []
        self._at_load: dict[str, str] = {}
        self.sites: list[Site] = []
        self._names: dict[Any, str] = {}

    def name(self, item: Sym | Buffer) -> str:
        """The variable that holds a host integer, or the tensor of an input or an output."""
        key = (item.kind, item.name)
        if key not in self._names:
            self._names[key] = self.namer.identifier(item.name)
        return self._names[key]

    def at_load(self, stem: str, expression: str) -> str:
        """A variable for what is computed once, when the instance is made."""
        if expression not in self._at_load:
            self._at_load[expression] = self.namer.identifier(stem)
        return self._at_load[expression]

    def storage(self, buffer: Buffer) -> tuple[str, int]:
        """The tensor that holds a buffer, and the buffer's offset in it, in bytes."""
        if buffer.kind in ("input", "output"):
            return self.name(buffer), 0
        stem, table = ("blob", "weights") if buffer.kind == "weight" else ("arena", "arenas")
        stem += "" if len(self.backends) < 2 else f"_{buffer.device}"
        return self.at_load(stem, f"{table}[{buffer.device!r}]"), self.placement.offsets[buffer]

    def view(self, view: View) -> str:
        """An expression for a torch view. One that never changes is made at load."""
        self.imports |= {"import torch", "from nox.runtime import storage"}
        base, offset_bytes = self.storage(view.buffer)
        is_lasting = view.buffer.kind not in ("input", "output")
        if is_lasting:
            base = self.at_load(f"{base}_{view.dtype}", f"storage.typed({base}, torch.{view.dtype})")
        offset = view.offset + offset_bytes // view.dtype.itemsize
        text = f"storage.strided({base}, {self.dim(offset)}, {self.shape(view.shape)}, {self.shape(view.strides)})"
        is_fixed = is_lasting and not S.symbols(offset, *view.shape, *view.strides)
        return self.at_load(view.buffer.name, text) if is_fixed else text

    def shape(self, dims: Sequence[Dim]) -> str:
        return as_tuple([self.dim(dim) for dim in dims])

    def allocation(self, step: P.Allocate) -> str:
        index = self.program.outputs.index(step.buffer)
        return f"{self.name(step.buffer)} = new_output({index}, {self.shape(step.shape)})"

    def site(
        self, lines: Sequence[str], steps: Sequence[tuple[str, P.Launch | P.Call]], native: bool = False
    ) -> list[str]:
        """Notes, for the profile, that one statement carries out these named steps. Print the lines that it returns."""
        costs = (Cost(name, s.origin, self.dim(bytes_moved(s)), self.dim(operations(s))) for name, s in steps)
        self.sites.append(Site(range(len(lines)), tuple(costs), native))
        return [f"{lines[0]}{_MARK}{len(self.sites) - 1}", *lines[1:]]

    def add_version(self, program: Program, key: tuple[int, ...] | None) -> None:
        """Prints the `forward` of a program."""
        function = program.function
        inputs = [self.name(buffer) for buffer in program.params if buffer.kind == "input"]
        parameters = [*inputs, *map(self.name, self.signature.values), "new_output"]
        self.program, self._is_general = program, key is None
        counted = any(P.blocks(step) for step in program.steps)
        steps, copies = _without_commit(program.steps)
        state = as_tuple([self.shape(shape) for shape in function.next_state_shapes()])
        body = [f"launches = {_launches(program.steps)}"] * counted + self._block(steps, False)
        if copies:
            commit = self.at_load("commit", "code['commit']")
            body += ["def copy_state():", *indented(self._block(copies, False)), f"{commit}(copy_state, {state})"]
        entry = [line for backend in self.backends.values() for line in backend.print_entry(self)]
        outputs = as_tuple([self.name(buffer) for buffer in program.outputs])
        launches = "launches" if counted else _launches(program.steps)
        lines = [*entry, *body, f"return {outputs}, {state}, {launches}"]
        self.versions.append(Version(self.namer.unique("forward" if key is None else "gear"), key, parameters, lines))

    def source(self, name: str) -> str:
        """The whole module."""
        signature, plan = self.signature, self.placement.plan
        roles = (("input", signature.inputs), ("state", signature.state), ("output", signature.outputs))
        summary = [f"{role:6} {spec}" for role, specs in roles for spec in specs]
        for sym, values in signature.values.items():
            summary.append(f"dim    {sym}: {f'{sym.lo} to {sym.hi}' if isinstance(values, range) else list(values)}")
        summary += [f"where  {text}" for _, text in signature.constraints]
        summary += [f"arena  {device}: {human(size)}" for device, size in plan.arena_bytes.items() if size]
        definitions = dict.fromkeys(backend.print_definitions() for backend in self.backends.values())
        imports = self.imports.union(*(backend.print_imports() for backend in self.backends.values()))
        marked = render(
            "templates/module.py.j2",
            name=_in_docstring(name),
            version=nox.__version__,
            summary=map(_in_docstring, summary),
            imports=sorted(imports, key=lambda line: (line.startswith("from"), line)),
            definitions=[text for text in definitions if text],
            at_load=[f"{variable} = {expression}" for expression, variable in self._at_load.items()],
            versions=self.versions,
        )
        lines = [line.partition(_MARK) for line in marked.split("\n")]
        for number, (_, mark, index) in enumerate(lines, 1):
            if mark:
                site = self.sites[int(index)]
                self.sites[int(index)] = replace(site, lines=range(number, number + len(site.lines)))
        return "\n".join(text for text, *_ in lines)

    def _block(self, steps: Sequence[Step], counted: bool) -> list[str]:
        lines = [f"launches += {_launches(steps)}"] if counted and _launches(steps) else []
        takers = list(self.backends.values())
        for backend, run in itertools.groupby(steps, lambda step: next((b for b in takers if b.takes(step)), None)):
            taken = list(run)
            lines += backend.print_run(self, taken) if backend else [line for s in taken for line in self._step(s)]
        return lines

    def _step(self, step: Step) -> list[str]:
        if isinstance(step, P.Allocate):
            return [self.allocation(step)]
        if isinstance(step, P.Bind):
            return [f"{', '.join(map(self.name, step.symbols))} = {', '.join(map(self.dim, step.values))}"]
        if isinstance(step, P.Fetch):
            return [f"{self.name(step.symbol)} = {self._fetch(step.view)}"]
        if isinstance(step, Check):
            return self._check(step)
        if isinstance(step, P.CheckFaults):
            return [f"{faults}.check()" for faults in self._faults()]
        if isinstance(step, P.Branch):
            then, otherwise = (indented(self._block(block, True)) for block in P.blocks(step))
            head = [*comment(step.origin), f"if {self.dim.condition(step.condition)}:"]
            return [*head, *(then or ["    pass"]), *["else:"] * bool(otherwise), *otherwise]
        if isinstance(step, P.Repeat):
            return self._loop(step)
        assert isinstance(step, P.Call), f"no back end takes {step}"
        return self._call(step)

    def _fetch(self, view: View) -> str:
        self.imports |= {"import torch", "from nox.runtime import storage"}
        base, offset_bytes = self.storage(view.buffer)
        words = f"storage.integers({base}, torch.{view.dtype})"
        words = words if view.buffer.kind in ("input", "output") else self.at_load(f"{base}_as_{view.dtype}", words)
        return f"{words}[{self.dim(view.offset + offset_bytes // view.dtype.itemsize)}]"

    def _check(self, check: Check) -> list[str]:
        self.imports.add("from nox import errors")
        pieces = (
            "{" + self.dim(part) + "}" if isinstance(part, S.Expr) else _literal(str(part)) for part in check.message
        )
        text = ascii("".join(pieces))
        # A bad index is the cause of whatever goes wrong after it.
        earlier = [f"    {faults}.check()" for faults in self._faults()]
        raising = f"    raise errors.{check.error.__name__}({'f' * ('{' in text or '}' in text)}{text})"
        return [f"if not {self.dim.condition(check.condition, binding=1)}:", *earlier, raising]

    def _faults(self) -> list[str]:
        names = []
        for buffer, sites in self.program.faults.items():
            self.imports.add("from nox.runtime.faults import Faults")
            base, start = self.storage(buffer)
            table = ascii([(site.origin, site.extent, *filter(None, [site.problem])) for site in sites])
            names.append(self.at_load("faults", f"Faults({base}[{start}:{start + 8 * len(sites)}], {table})"))
        return names

    def _loop(self, loop: P.Repeat) -> list[str]:
        self.imports.update(["import itertools"] * (loop.trips is None))
        trips = "itertools.count()" if loop.trips is None else f"range({self.dim(loop.trips)})"
        test = [f"if not {self.dim.condition(loop.condition, binding=1)}:", "    break"] * (loop.condition != 1)
        # With a bad index the data is meaningless, and so may never end the loop.
        checks = [f"{faults}.check()" for faults in self._faults()] * (loop.trips is None)
        body = [*test, *self._block(loop.body, True), *checks] or ["pass"]
        return [*comment(loop.origin), f"for {self.name(loop.counter)} in {trips}:", *indented(body)]

    def _call(self, call: P.Call) -> list[str]:
        inputs, outputs = ([self.view(view) for view in views] for views in (call.inputs, call.outputs))
        if isinstance(call.op, Poison):
            return [f"{outputs[0]}.fill_(255)"]
        if isinstance(call.op, Transfer):
            domain = self.program.function.domain
            copies = [s for s in P.walk(self.program.steps) if isinstance(s, P.Call) and isinstance(s.op, Transfer)]
            largest = max(domain.maximum(copy.outputs[0].buffer.size_bytes) for copy in copies)
            transfer = self.at_load("transfer", f"storage.Transfers({largest})")
            return [*comment(call.origin), *self.site([f"{transfer}({inputs[0]}, {outputs[0]})"], [("copy_to", call)])]
        assert isinstance(call.op, Custom), f"no back end takes {call.op}"
        if call.op.execute not in self.externals:
            self.externals.append(call.op.execute)
        self.note_library_call(call)
        execute = self.at_load(call.op.name, f"externals[{self.externals.index(call.op.execute)}]")
        checks = [f"{faults}.check()" for faults in self._faults()]
        line = f"{execute}([{', '.join(inputs)}], [{', '.join(outputs)}])"
        return [*checks, *comment(call.origin), *self.site([line], [(call.op.name, call)])]

    def note_library_call(self, call: P.Call) -> None:
        """Lists a call in `module.library_calls`."""
        if self._is_general:
            self.library_calls.append(LibraryCall(call.op.label, call.origin))


def comment(origin: Sequence[str], title: str = "") -> list[str]:
    """Names the model's nodes behind a step."""
    names = ", ".join(origin if len(origin) <= 4 else [*origin[:2], f"{len(origin) - 3} more", origin[-1]])
    text = one_line(": ".join(filter(None, (title, names))), 330)
    return [f"# {line}" for line in textwrap.wrap(text, 108, subsequent_indent="    ")]


def as_tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _without_commit(steps: Sequence[Step]) -> tuple[list[Step], list[Step]]:
    """Splits off the last copies, which replace the state. The runtime repeats them if an interrupt comes between."""

    def commits(step: Step) -> bool:
        if not isinstance(step, P.Launch) or step.kernel.copied is None:
            return False
        return P.writes(step)[0].kind == "state" != P.reads(step)[0].kind

    start = len(steps)
    for i, step in reversed(list(enumerate(steps))):
        if commits(step):
            start = i
        elif not (isinstance(step, P.Call) and isinstance(step.op, Poison)):  # which would spoil a repetition
            break
    return list(steps[:start]), list(filter(commits, steps[start:]))


def _launches(steps: Sequence[Step]) -> int:
    return sum(isinstance(s, P.Launch) or (isinstance(s, P.Call) and not isinstance(s.op, Poison)) for s in steps)


def _literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _in_docstring(text: str) -> str:
    return one_line(text, 116).replace('"', "'")
