"""Prints one kernel as a C function: by its template, as plain loops, or as a chain of others."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from nox import symbolic as S
from nox.codegen.c import spelling
from nox.codegen.c.bands import Chain, Part, chain_of
from nox.codegen.c.body import CBody
from nox.codegen.c.loops import print_loops
from nox.codegen.c.template import print_template
from nox.codegen.c.toolchain import Architecture
from nox.codegen.c.unroll import unrolled
from nox.codegen.c.unused import without_unused
from nox.codegen.render import indented, render
from nox.ir.kernel import Kernel, extent
from nox.runtime.program import Argument

_OWN_NAME = "__chain__"  # stands for the kernel's name until it has one


@dataclass
class Printed:
    lines: list[str]
    parameters: dict[str, Argument]  # the declaration of each that follows the team, and what it is given
    scratch_bytes: int
    parts: Sequence[Printed] = ()  # the functions that a chain calls
    name: str = ""  # given at its first launch
    ops: dict[str, None] = field(default_factory=dict)

    @property
    def prototype(self) -> str:
        return f"NOX_KERNEL void {self.name}({', '.join(['nox_team team', *self.parameters])})"

    @property
    def source(self) -> str:
        lines = []
        for place, part in enumerate(self.parts):
            parameters = ", ".join(["nox_team team", "nox_range band", *part.parameters])
            lines += [f"static NOX_ONCE void {_OWN_NAME}_part{place}({parameters}) {{", *indented(part.lines), "}\n"]
        return "\n".join([*lines, f"{self.prototype} {{", *indented(self.lines), "}\n"]).replace(_OWN_NAME, self.name)


def print_kernel(kernel: Kernel, architecture: Architecture, debug: bool, banded: Collection[int] = ()) -> Printed:
    """With slots that are `banded`, it is part of a chain, and computes only the rows in the range `band`."""
    if chain := chain_of(kernel):
        return _print_chain(CBody(kernel), chain, architecture)
    body = CBody(unrolled(kernel), debug, banded)
    if kernel.template:
        print_template(body, architecture)
    else:
        print_loops(body)
    return _finished(body)


def _print_chain(body: CBody, chain: Chain, architecture: Architecture) -> Printed:
    bands = {each.slot: f"band{place}" for place, each in enumerate(chain.passed)}
    parts = [
        print_kernel(part.kernel, architecture, False, [i for i, slot in enumerate(part.slots) if slot in bands])
        for part in chain.parts
    ]

    def call(place: int, part: Part) -> str:
        arguments = [
            bands.get(part.slots[i], body.slots[part.slots[i]]) if role == "address" else body.dim(part.dims[i])
            for role, i in parts[place].parameters.values()
        ]
        return f"{_OWN_NAME}_part{place}({', '.join(['team', 'led' if place else 'first', *arguments])});"

    types = [spelling.storage_type(slot.dtype) for slot in body.kernel.slots]
    last = chain.passed[-1]
    fitting = last.capacity // last.width // S.maximum(chain.rows_per_line, 1)
    text = render(
        "kernels/c/bands.c.j2",
        passed=[{**x._asdict(), "name": body.slots[x.slot], "type": types[x.slot]} for x in chain.passed],
        lines=body.dim(extent(chain.line)),
        rows_per_line=body.dim(chain.rows_per_line),
        elements=body.dim(chain.passed[0].numel),
        thread_elements=chain.thread_elements,
        most_lines=body.dim(fitting) if len(chain.passed) > 1 else "lines",
        reach=[body.dim(each) for each in chain.reach],
        calls=[call(place, part) for place, part in enumerate(chain.parts)],
    )
    body.line(*text.splitlines())
    body.scratch_bytes = max(part.scratch_bytes for part in parts)
    return _finished(body, parts)


def _finished(body: CBody, parts: Sequence[Printed] = ()) -> Printed:
    """The kernel, less the variables and the parameters that it never reads."""
    lines, names = without_unused("\n".join(body.scopes[0].lines))
    parameters = {f"{kind}{name}": argument for kind, name, argument in body.parameters() if name in names}
    return Printed(lines if "team" in names else ["(void)team;", *lines], parameters, body.scratch_bytes, parts)
