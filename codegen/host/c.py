"""Prints a program's native runs as the C entry points that the Python module calls."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from nox.codegen.host.names import Names, comment
from nox.codegen.render import render
from nox.runtime import program as P
from nox.runtime.program import Buffer, Program
from nox.symbolic import Sym
from nox.symbolic.printer import C_SYNTAX, Printer


class CPrinter:
    def __init__(self, program: Program) -> None:
        self.program, self.names = program, Names(program)
        self.dim = Printer(self._field, C_SYNTAX)

    def source(self, prototypes: Sequence[str]) -> str:
        """`prototypes` are those of the kernels."""
        program = self.program
        runs = [
            {"name": run.name, "lines": self._run(run), "cycles": self.dim(run.cycles)}
            for run in program.steps()
            if isinstance(run, P.NativeRun)
        ]
        return render(
            "templates/c/runs.c.j2",
            fields=[f"{'int64_t ' if isinstance(x, Sym) else 'char *'}{self.names.field(x)}" for x in program.frame()],
            offsets=self.names.offset_tables(),
            prototypes=prototypes,
            runs=runs,
            scratch_bytes=program.thread_scratch_bytes,
            debug=program.is_checked,
        )

    def dispatch(self, step: P.Dispatch, addresses: Sequence[str]) -> list[str]:
        """The statements that run a kernel on the buffers at these addresses."""
        arguments = [
            addresses[i] if role == "address" else self.dim(step.dims[i] if role == "dim" else step.buffers[i].capacity)
            for role, i in step.arguments
        ]
        unbroken = ", ".join(text.replace(" ", "\0") for text in ["team", *arguments])
        lines = textwrap.wrap(f"{step.name}({unbroken});", 116, subsequent_indent="    ", break_long_words=False)
        return [line.replace("\0", " ") for line in lines]

    def step(self, step: P.Dispatch) -> list[str]:
        return [*comment(step.origin, marker="//"), *self.dispatch(step, list(map(self.address, step.buffers)))]

    def _run(self, run: P.NativeRun) -> list[str]:
        lines = []
        for position, step in enumerate(run.steps):
            lines += [*self.step(step), f"nox_step(team, frame->clock, &since, {position});"]
        return lines

    def _field(self, item: Sym | Buffer) -> str:
        return f"frame->{self.names.field(item)}"

    def address(self, buffer: Buffer) -> str:
        if buffer.is_argument:
            return f"(void *){self._field(buffer)}"
        return f"{'WEIGHT' if buffer.kind == 'weight' else 'ARENA'}({self.names.offset(buffer)})"
