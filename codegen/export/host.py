"""Prints a program's steps as C: what the generated Python module's `forward` does."""

from __future__ import annotations

from collections.abc import Sequence

from nox import symbolic as S
from nox.codegen.c.spelling import storage_type
from nox.codegen.export import overflow
from nox.codegen.export.ports import Ports, stored_order
from nox.codegen.export.spelling import block, failure, integers, plain, wrapped
from nox.codegen.host.c import CPrinter
from nox.codegen.host.names import comment
from nox.dtypes import DataType
from nox.runtime import program as P
from nox.runtime.external import External
from nox.runtime.program import Buffer, Program, Step, Version, View
from nox.symbolic import Dim, Shape, Sym
from nox.symbolic.printer import COMPARISON, SUM
from nox.utils.named import Namer

_STATUSES = {"DomainError": "DOMAIN", "ShapeError": "SHAPE"}


class Host:
    """All host integers and the addresses of the inputs and outputs lie in `frame`, which the runs read too."""

    def __init__(self, program: Program, ports: Ports, prefix: str) -> None:
        self._program, self._ports, self._prefix, self._macro = program, ports, prefix, prefix.upper()
        self.printer, namer = CPrinter(program), Namer()
        self.dim, self.names = self.printer.dim, self.printer.names
        self.names.namer.taken |= {each.constant for each in (*ports.inputs, *ports.outputs, *ports.state)}
        self._checked: set[Dim] = set()  # the values that are known to fit, at the step being printed
        self.custom_ops: list[tuple[External, str]] = [
            (each, f"{prefix}_{namer.identifier(f'op_{each.name}')}") for each in program.externals()
        ]

    def fields(self) -> list[str]:
        general, steps = self._program.versions[0], list(self._program.steps())
        counters = (step.counter for step in steps if isinstance(step, P.Repeat))
        bound = (sym for step in steps for sym in P.binds(step))
        symbols = dict.fromkeys(map(self.names.field, (*self._program.signature.values, *bound, *counters)))
        return [
            *(f"const void *{self.names.field(each)}" for each in general.inputs),
            *(f"void *{self.names.field(each)}" for each in general.outputs),
            *(f"int64_t {name}" for name in symbols),
        ]

    def forward(self, version: Version) -> list[str]:
        self._version, self._checked, self._may_fail = version, set(), True
        lines = self._block(version.steps)
        for port, buffer, shape in zip(self._ports.state, version.state, version.state_shapes):
            lines += wrapped(
                f"hold_state(self, {port.constant}, {self._ranked(stored_order(shape, buffer.growing_axis))});"
            )
        return lines

    def fault_check(self, version: Version) -> list[str]:
        """Returns the error for the earliest index that a kernel has found out of range."""
        lines = []
        for each in version.faults:
            lines.append(f"const int64_t *words = {self.printer.address(each.buffer)};")
            for place, (origin, extent, *own) in enumerate(each.sites):
                problem = plain(own[0]) if own else f"index {{}} is out of range for an axis of size {plain(extent)}"
                message, index = f"{plain(origin)}: {problem}" if origin else problem, f"noted_index(words[{place}])"
                lines += block(f"if (words[{place}])", failure(f"{self._macro}_ERROR_INPUT", message, [index]))
        return lines

    def function(self, stem: str, version: Version) -> str:
        return stem if version.gear is None else f"{stem}_at_{'_'.join(map(str, version.gear))}"

    def is_gear(self, version: Version) -> str:
        return " && ".join(
            f"{self.dim(sym)} == {n}" for sym, n in zip(self._program.signature.values, version.gear or ())
        )

    def _block(self, steps: Sequence[Step]) -> list[str]:
        lines, outer = [], self._checked
        for step in steps:
            rebound = {sym for each in P.walk([step]) for sym in P.binds(each)}
            risky = [each for each in _at_risk(step) if self._may_fail and each not in self._checked]
            lines += overflow.checks(risky, self.dim, f"{self._macro}_ERROR_INPUT")
            self._checked = {each for each in (*self._checked, *risky) if rebound.isdisjoint(S.symbols(each))}
            lines += self._step(step)
        self._checked = outer
        return lines

    def _step(self, step: Step) -> list[str]:
        match step:
            case P.Allocate(buffer, shape):
                port = self._ports.outputs[[each.name for each in self._version.outputs].index(buffer.name)]
                return wrapped(f"TRY(give_shape(self, outputs, {port.constant}, {self._ranked(shape)}));")
            case P.Bind(symbols, values):
                return self._bind(symbols, values)
            case P.Fetch(symbol, view):
                return self._fetch(symbol, view)
            case P.Require(condition, error, message, values):
                status = f"{self._macro}_ERROR_{_STATUSES.get(error, 'INPUT')}"
                failing = [*self._step(P.CheckFaults()), *failure(status, message, list(map(self.dim, values)))]
                return block(f"if (!({self.dim.condition(condition)}))", failing)
            case P.CheckFaults():
                return (
                    [f"TRY({self.function('check_indices', self._version)}(self, frame));"]
                    if self._version.faults
                    else []
                )
            case P.Branch(condition, then, otherwise, origin):
                lines = [
                    *comment(origin, marker="//"),
                    *block(f"if ({self.dim.condition(condition)})", self._block(then)),
                ]
                return [*lines[:-1], *block("} else", self._block(otherwise))] if otherwise else lines
            case P.Repeat(counter, iterations, condition, body, origin):
                name = self.dim(counter)
                tests = [] if iterations is None else [f"{name} < {self.dim(iterations, SUM)}"]
                tests += [] if condition == 1 else [self.dim.condition(condition, COMPARISON)]
                head = f"for ({name} = 0; {' && '.join(tests)}; {name}++)"
                return [*comment(origin, marker="//"), *block(head, self._block(body))]
            case P.Commit(steps):
                self._may_fail = False
                return ["// Nothing can fail from here on, so the state may change.", *self._block(steps)]
            case P.Call():
                return self._call(step)
            case P.Wait():  # a custom op has finished when its function returns
                return []
            case P.NativeRun(name, steps):
                nodes = [node for each in steps for node in each.origin]
                return [*comment(nodes, marker="//"), f"launch(self, frame, {name.upper()});"]
        raise AssertionError(f"{step} is not scheduled for the CPU")

    def _fetch(self, symbol: Sym, view: View) -> list[str]:
        lines = wrapped(f"{self.dim(symbol)} = (int64_t){self._elements(view)}[{self.dim(view.offset)}];")
        if view.dtype is DataType.UINT64:
            failing = failure(f"{self._macro}_ERROR_INPUT", "a uint64 that is a count or a position exceeds any int64")
            lines += block(f"if ({self.dim(symbol)} < 0)", failing)
        return lines

    def _bind(self, symbols: Sequence[Sym], values: Shape) -> list[str]:
        if all(S.symbols(value).isdisjoint(symbols[:place]) for place, value in enumerate(values)):
            return [line for sym, n in zip(symbols, values) for line in wrapped(f"{self.dim(sym)} = {self.dim(n)};")]
        following = wrapped(f"const int64_t next[] = {{{', '.join(map(self.dim, values))}}};")
        return block("", [*following, *(f"{self.dim(sym)} = next[{place}];" for place, sym in enumerate(symbols))])

    def _call(self, step: P.Call) -> list[str]:
        function = next(name for each, name in self.custom_ops if each == step.external)
        lines, arguments = [], []
        for role, views in (("operands", step.inputs), ("results", step.outputs)):
            items = [line for view in views for line in wrapped(f"{self._view(view)},")]
            lines += [f"const {self._prefix}_view {role}[] = {{", *(f"    {x}" for x in items), "};"] if views else []
            arguments.append(role if views else "NULL")
        failing = failure(f"{self._macro}_ERROR_CUSTOM_OP", f"{function} returned {{}}", ["code"])
        lines += [f"const int code = {function}({', '.join(arguments)}, self->user);", *block("if (code)", failing)]
        return [*comment(step.origin, marker="//"), *block("", lines)]

    def _view(self, view: View) -> str:
        shape, strides = (", ".join(map(self.dim, dims)) or "0" for dims in (view.shape, view.strides))
        start = (
            self._elements(view) if view.offset == 0 else f"{self._elements(view)} + {self.dim(view.offset, SUM + 1)}"
        )
        return f"{{{start}, {len(view.shape)}, {{{shape}}}, {{{strides}}}}}"

    def _elements(self, view: View) -> str:
        return f"(({storage_type(view.dtype)} *){self.printer.address(view.buffer)})"

    def _ranked(self, shape: Shape) -> str:
        return f"{len(shape)}, {integers(map(self.dim, shape))}"

    def addresses(self) -> list[str]:
        """The statements that put the inputs and outputs into the frame."""

        def taking(array: str, buffers: Sequence[Buffer]) -> list[str]:
            ports = getattr(self._ports, array)
            return [f"frame->{self.names.field(x)} = {array}[{port.constant}].data;" for x, port in zip(buffers, ports)]

        general = self._program.versions[0]
        return [*taking("inputs", general.inputs), *taking("outputs", general.outputs)]


def _at_risk(step: Step) -> list[Dim]:
    """What must be seen to fit before a step. For a commit, that is all of its formulas that are known by then."""
    if not isinstance(step, P.Commit | P.NativeRun):
        return overflow.at_risk(P.dims_of(step))
    steps = list(P.walk(step.steps))
    later = {sym for each in steps for sym in P.binds(each)}
    later |= {each.counter for each in steps if isinstance(each, P.Repeat)}
    values = overflow.at_risk(dim for each in steps for dim in P.dims_of(each))
    return [each for each in values if later.isdisjoint(S.symbols(each))]
