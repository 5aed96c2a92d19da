"""Prints a program as the Python module that runs it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import nox
from nox import symbolic as S
from nox.codegen.host.names import Names, comment
from nox.codegen.host.wrapping import wrapped
from nox.codegen.render import indented, render
from nox.runtime import program as P
from nox.runtime.program import Buffer, Program, Step, Version, View
from nox.symbolic import Dim, Sym
from nox.symbolic.printer import COMPARISON, LOGIC, Printer, Syntax
from nox.utils.named import one_line
from nox.utils.units import human


def print_module(
    program: Program, arena_bytes: Mapping[str, int], imports: Sequence[str], definitions: Sequence[str]
) -> str:
    """`imports` and `definitions` are those of the kernels that are written in Python."""
    printer = _Printer(program)
    versions = {
        printer.names.namer.unique("forward" if each.gear is None else "gear"): each for each in program.versions
    }
    functions = [printer.forward(name, version) for name, version in versions.items()]
    summary = [f"{role:6} {text}" for role, text in program.signature.facts()]
    summary += [f"arena  {device}: {human(size)}" for device, size in arena_bytes.items() if size]
    if printer.has_frame:
        fields = [*P.FRAME_HEADER, *map(printer.names.field, printer.frame)]
        definitions = [*definitions, render("templates/c/frame.py.j2", fields=fields)]
    body = [
        *(f"{variable} = {expression}" for expression, variable in printer.loaded.items()),
        *printer.statements,
        *(line for function in (*printer.runs, *functions) for line in ("", *function)),
        "",
        f"return {{{', '.join(f'{version.gear}: {name}' for name, version in versions.items())}}}",
    ]
    return render(
        "templates/module.py.j2",
        name=one_line(program.name, 80).replace('"', "'"),
        version=nox.__version__,
        summary=[one_line(line, 120).replace('"', "'") for line in summary],
        imports=sorted(printer.imports.union(imports), key=lambda line: (line.startswith("from"), line)),
        offsets=printer.names.offset_tables(),
        definitions=definitions,
        body=[piece for line in indented(body) for piece in wrapped(line)],
    )


class _Printer:
    def __init__(self, program: Program) -> None:
        self.program, self.names = program, Names(program)
        self.variable, self.dim = self.names.variable, Printer(self.names.variable, Syntax(has_words=True))
        self.imports: set[str] = set()
        self.loaded: dict[str, str] = {}  # the variable of each expression that is computed when the instance is made
        self.statements: list[str] = []  # what else is done then
        self.runs: list[list[str]] = []  # the functions that are defined then too
        self.frame, self.has_frame = program.frame(), False
        self._externals = program.externals()
        self._devices = {buffer.device for version in program.versions for buffer in version.buffers()}

    def forward(self, name: str, version: Version) -> list[str]:
        self._version = version
        runs = [step for step in P.walk(version.steps) if isinstance(step, P.NativeRun)]
        needed = {P.key(item): item for run in runs for item in P.needs(run)}
        self._in_frame, entry = needed.keys(), []
        if runs:
            entry = [f"{self._frame()}.threads = {self._native()}.threads()"]
            entry += [self._assignment(item) for item in needed.values() if item.kind in ("input", "dim")]
        is_counted = _is_counted(version.steps)
        launches = str(_launches(version.steps))
        body = [*entry, *([f"launches = {launches}"] if is_counted else []), *self._block(version.steps)]
        outputs = _tuple(list(map(self.variable, version.outputs)))
        body.append(f"return {outputs}, {self._state_shapes()}, {'launches' if is_counted else launches}")
        parameters = [*map(self.variable, version.inputs), *map(self.variable, self.program.signature.values)]
        return [f"def {name}({', '.join([*parameters, 'new_output'])}):", *indented(body)]

    def _at_load(self, stem: str, expression: str) -> str:
        if expression not in self.loaded:
            self.loaded[expression] = self.names.namer.identifier(stem)
        return self.loaded[expression]

    def _block(self, steps: Sequence[Step]) -> list[str]:
        return [line for step in steps for line in self._step(step)]

    def _counted(self, steps: Sequence[Step]) -> list[str]:
        return [*([f"launches += {count}"] if (count := _launches(steps)) else []), *self._block(steps)]

    def _step(self, step: Step) -> list[str]:
        match step:
            case P.Allocate(buffer, shape):
                index = [each.name for each in self._version.outputs].index(buffer.name)
                line = f"{self.variable(buffer)} = new_output({index}, {self._shape(shape)})"
                return [line, self._assignment(buffer)] if P.key(buffer) in self._in_frame else [line]
            case P.Bind(symbols, values):
                return [f"{', '.join(map(self.variable, symbols))} = {', '.join(map(self.dim, values))}"]
            case P.Fetch(symbol, view):
                return [f"{self.variable(symbol)} = {self._element(view)}"]
            case P.Require():
                return self._require(step)
            case P.CheckFaults(may_wait):
                return self._check_faults(may_wait)
            case P.Branch(condition, then, otherwise, origin):
                lines = [*comment(origin), f"if {self.dim.condition(condition)}:"]
                lines += indented(self._counted(then) or ["pass"])
                return [*lines, "else:", *indented(self._counted(otherwise))] if otherwise else lines
            case P.Repeat():
                return self._repeat(step)
            case P.Commit():
                return self._commit(step)
            case P.Call():
                return self._call(step)
            case P.Wait():
                awaited = one_line(", ".join(buffer.name for buffer in step.outputs), 60)
                return [f"{self._started()}.popleft().wait(){f'  # for {awaited}' if awaited else ''}"]
            case P.Run():
                return self._run(step)
            case P.NativeRun():
                return self._native_run(step)
        raise AssertionError(f"{step} is not scheduled")

    def _require(self, step: P.Require) -> list[str]:
        self.imports.add("from nox import errors")
        fields = (f"{{{self.dim(value)}}}" for value in step.values)
        text = re.sub(r"\{\{|\}\}|(\{\})", lambda found: next(fields) if found[1] else found[0], step.message)
        raising = f"raise errors.{step.error}({'f' if '{' in text or '}' in text else ''}{text!a})"
        return [f"if not {self.dim.condition(step.condition, binding=1)}:", *indented([*self._check_faults(), raising])]

    def _check_faults(self, may_wait: bool = True) -> list[str]:
        lines = []
        for each in self._version.faults:
            self.imports.add("from nox.runtime.faults import Faults")
            words = f"{self._base(each.buffer)}[{self.names.offset(each.buffer)}:][:{each.buffer.planned_bytes}]"
            faults = self._at_load("faults", f"Faults({words}, {list(each.sites)!a})")
            if may_wait or each.buffer.device == "cpu":
                lines.append(f"{faults}.check()")
            else:
                self.statements.append(f"code['defer']({faults})  # until module.check_indices()")
        return lines

    def _repeat(self, step: P.Repeat) -> list[str]:
        if step.trips is None:
            self.imports.add("import itertools")
        counts = "itertools.count()" if step.trips is None else f"range({self.dim(step.trips)})"
        test = [] if step.condition == 1 else [f"if not {self.dim.condition(step.condition, binding=1)}:", "    break"]
        body = [*test, *self._counted(step.body)] or ["pass"]
        return [*comment(step.origin), f"for {self.variable(step.counter)} in {counts}:", *indented(body)]

    def _commit(self, step: P.Commit) -> list[str]:
        commit, body = self._at_load("commit", "code['commit']"), self._block(step.steps)
        inside = list(P.walk(step.steps))
        before = {sym for each in P.walk(self._version.steps[:-1]) for sym in P.binds(each)}
        shared = [self.variable(sym) for sym in S.ordered(before & {sym for each in inside for sym in P.binds(each)})]
        if _is_counted(step.steps):
            shared.append("launches")
        body = [f"nonlocal {', '.join(shared)}", *body] if shared else body
        arguments = ["change_state", self._state_shapes(), *([] if step.is_repeatable else ["is_repeatable=False"])]
        return ["", "def change_state():", *indented(body), "", f"{commit}({', '.join(arguments)})"]

    def _call(self, step: P.Call) -> list[str]:
        stem = step.name if step.external.is_collective else f"{step.external.library.lower()}_{step.name}"
        function = self._at_load(stem, f"externals[{self._externals.index(step.external)}]")
        arguments = [f"[{', '.join(map(self._view, views))}]" for views in (step.inputs, step.outputs)]
        arguments += [f"{name}={self._shape(dims)}" for name, dims in step.options.items()]
        line = f"{function}({', '.join([*arguments, *(f'{name}={value}' for name, value in step.flags.items())])})"
        line = f"{self._started()}.append({line})" if step.is_started else line
        return [*comment(step.origin, step.external.remark or step.external.library), line]

    def _started(self) -> str:
        return self._at_load("started", "code['started']")

    def _run(self, run: P.Run) -> list[str]:
        stem = "device" if len(self._devices) < 2 else run.device
        device = self._at_load(stem, f"code[{run.device!r}].using(arenas, weights)")
        lines = [f"{device}.make_current()"] if len(self._devices - {"cpu"}) > 1 else []
        if not isinstance(_enqueued(run.steps), int):
            lines.append(f"launches += {self._count(run.steps)}")
        body = self._enqueue(run.steps, device)
        if not run.is_replayable:
            return [*lines, *body]
        # The function spells out all that the steps depend on, so that a GPU can replay them.
        name, needs = self.names.namer.unique("steps"), P.needs(run)
        tensors = [self.variable(item) for item in needs if isinstance(item, Buffer)]
        symbols = [item for item in needs if isinstance(item, Sym)]
        dims = list(map(self.variable, symbols))
        if not run.fits_any_dims:
            call = f"{device}.run({', '.join([name, _tuple(dims), *tensors])})"
            return [*lines, "", f"def {name}({', '.join(tensors)}):", *indented(body), "", call]
        call, programs = f"{name}({', '.join([*dims, *tensors])})", self.names.namer.unique(f"{name}_programs")
        grids = self._grids(run.steps, [])
        deciding = S.symbols(*(dim for each in grids.values() for dim in each))
        values = [repr(self._values(sym) if sym in deciding else [self._values(sym)[0]]) for sym in symbols]
        counting = [
            f'"""The grids of `{name}` that vary, by which a GPU picks its graph."""',
            *(["return (", *indented([f"{text}," for text in grids]), ")"] if grids else ["return ()"]),
        ]
        self.runs.append([f"def {programs}({', '.join(dims)}):", *indented(counting)])
        self.runs.append([f"@{device}.replayed({', '.join([programs, *values])})", f"def {call}:", *indented(body)])
        return [*lines, call]

    def _count(self, steps: Sequence[Step]) -> str:
        """An expression for the launches among the steps of a run."""
        open_ = [step for step in steps if isinstance(step, P.Branch) and not isinstance(_enqueued([step]), int)]
        sure = _enqueued([step for step in steps if step not in open_])
        choices = [
            f"({self._count(each.then)} if {self.dim.condition(each.condition)} else {self._count(each.otherwise)})"
            for each in open_
        ]
        return " + ".join([str(sure), *choices] if sure or not choices else choices)

    def _grids(self, steps: Sequence[Step], conditions: Sequence[Dim]) -> dict[str, list[Dim]]:
        """An expression for the programs of each launch that varies, and the formulas in it."""
        grids: dict[str, list[Dim]] = {}
        for step in steps:
            if isinstance(step, P.Branch):
                grids |= self._grids(step.then, [*conditions, step.condition])
                grids |= self._grids(step.otherwise, [*conditions, S.negate(step.condition)])
            elif isinstance(step, P.Dispatch) and (conditions or S.symbols(*step.grid)):
                binding = COMPARISON if len(conditions) > 1 else LOGIC
                count = self.dim(S.product(step.grid))
                test = " and ".join(self.dim.condition(each, binding) for each in conditions)
                grids[f"{count} if {test} else 0" if test else count] = [*step.grid, *conditions]
        return grids

    def _values(self, sym: Sym) -> Sequence[int]:
        """Those for which graphs are built in advance."""
        least = min(max(sym.lo, -(2**31)), sym.hi)
        return self.program.signature.values.get(sym) or range(least, max(min(sym.hi + 1, 2**31), least + 1))

    def _enqueue(self, steps: Sequence[Step], device: str) -> list[str]:
        lines = []
        for step in steps:
            if isinstance(step, P.Branch):
                lines += [*comment(step.origin), f"if {self.dim.condition(step.condition)}:"]
                lines += indented(self._enqueue(step.then, device) or ["pass"])
                rest = self._enqueue(step.otherwise, device)
                if len(step.otherwise) == 1 and rest[0].startswith("if "):
                    lines += [f"el{rest[0]}", *rest[1:]]
                elif rest:
                    lines += ["else:", *indented(rest)]
            else:
                lines += self._dispatch(step, device) if isinstance(step, P.Dispatch) else self._step(step)
        return lines

    def _dispatch(self, step: P.Dispatch, device: str) -> list[str]:
        def argument(role: str, place: int) -> str:
            if role == "violation":
                return f"{device}.violation"
            if role in ("dim", "capacity"):
                return self.dim(step.dims[place] if role == "dim" else step.buffers[place].capacity)
            return (self._base if role == "base" else self.names.offset)(step.buffers[place])

        launcher = self._at_load(step.name.replace("_kernel", ""), f"{device}.launcher({step.name})")
        arguments = [self._shape(step.grid), *(argument(*each) for each in step.arguments)]
        lines = [*comment(step.origin), f"{launcher}({', '.join(arguments)})"]
        if any(role == "violation" for role, _ in step.arguments):
            lines.append(f"{device}.check_accesses({step.name!r}, {[buffer.name for buffer in step.buffers]!a})")
        return lines

    def _native_run(self, run: P.NativeRun) -> list[str]:
        if (expression := f"{self._native()}.run({run.name!r})") not in self.loaded:
            self.loaded[expression] = run.name
        lines = [line for step in run.steps for line in comment(step.origin, step.name)]
        lines += [*(self._assignment(item) for item in P.needs(run) if item.kind == "bound"), f"{run.name}()"]
        return [*lines, f"{self._native()}.check_accesses({run.steps[0].name!r})"] if self.program.is_checked else lines

    def _native(self) -> str:
        return self._at_load("native", "code['cpu']")

    def _frame(self) -> str:
        self.has_frame = True
        self.imports.add("import ctypes")
        scratch = f"{self._native()}.scratch({self.program.thread_scratch_bytes})"
        memory = f"arena=arenas['cpu'], weights=weights['cpu'], scratch={scratch}"
        return self._at_load("frame", f"{self._native()}.make_frame(Frame, {memory})")

    def _assignment(self, item: Sym | Buffer) -> str:
        value = self.variable(item) if isinstance(item, Sym) else f"{self.variable(item)}.data_ptr()"
        return f"{self._frame()}.{self.names.field(item)} = {value}"

    def _base(self, buffer: Buffer) -> str:
        """The tensor that holds a buffer."""
        if buffer.is_argument:
            return self.variable(buffer)
        stem, table = ("blob", "weights") if buffer.kind == "weight" else ("arena", "arenas")
        return self._at_load(
            stem if len(self._devices) < 2 else f"{stem}_{buffer.device}", f"{table}[{buffer.device!r}]"
        )

    def _typed(self, view: View, function: str) -> str:
        """`storage.typed` or `storage.integers` of a view's buffer, made at load unless the buffer is the caller's."""
        self.imports |= {"import torch", "from nox.runtime import storage"}
        buffer, base = view.buffer, self._base(view.buffer)
        if buffer.is_argument:
            return base if function == "typed" else f"storage.{function}({base}, torch.{view.dtype})"
        data = f"{base}[{self.names.offset(buffer)}:][:{buffer.planned_bytes}]"
        return self._at_load(buffer.name, f"storage.{function}({data}, torch.{view.dtype})")

    def _view(self, view: View) -> str:
        """An expression for a torch view. One that never changes is made at load."""
        layout = f"{self.dim(view.offset)}, {self._shape(view.shape)}, {self._shape(view.strides)}"
        text = f"storage.strided({self._typed(view, 'typed')}, {layout})"
        is_fixed = not view.buffer.is_argument and not S.symbols(view.offset, *view.shape, *view.strides)
        return self._at_load(f"{view.buffer.name}_view", text) if is_fixed else text

    def _element(self, view: View) -> str:
        return f"{self._typed(view, 'integers')}[{self.dim(view.offset)}]"

    def _shape(self, dims: Sequence[Dim]) -> str:
        return _tuple(list(map(self.dim, dims)))

    def _state_shapes(self) -> str:
        return _tuple(list(map(self._shape, self._version.state_shapes)))


def _tuple(items: Sequence[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def _launches(steps: Sequence[Step]) -> int:
    """Those that are sure to run."""
    runs = (_enqueued(step.steps) for step in steps if isinstance(step, P.Run | P.NativeRun))
    committed = (_launches(step.steps) for step in steps if isinstance(step, P.Commit))
    return sum(map(P.is_launch, steps)) + sum(count for count in runs if isinstance(count, int)) + sum(committed)


def _enqueued(steps: Sequence[Step]) -> Dim:
    """The launches among the steps of a run."""
    branches = (step for step in steps if isinstance(step, P.Branch))
    chosen = (S.select(each.condition, _enqueued(each.then), _enqueued(each.otherwise)) for each in branches)
    return sum(map(P.is_launch, steps)) + S.total(chosen)


def _is_counted(steps: Sequence[Step]) -> bool:
    """Whether only a call can tell how many launches the steps make."""
    return any(
        isinstance(step, P.Branch | P.Repeat)
        or (isinstance(step, P.Commit) and _is_counted(step.steps))
        or (isinstance(step, P.Run) and not isinstance(_enqueued(step.steps), int))
        for step in steps
    )
