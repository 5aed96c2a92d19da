"""The names by which both printers call a program's integers, tensors and offsets, and the comments on its steps."""

from __future__ import annotations

import builtins
import textwrap
from collections.abc import Sequence

from nox.runtime import program as P
from nox.runtime.program import Buffer, Program
from nox.symbolic import Sym
from nox.utils.named import Namer, one_line

_RESERVED = """arenas weights code externals instantiate new_output launches change_state
torch itertools storage errors Faults Frame ctypes triton tl nm"""


class Names:
    """They are the model's own, as identifiers. Equal programs get equal names."""

    def __init__(self, program: Program) -> None:
        steps = list(program.steps())
        kernels = (step.name for step in steps if isinstance(step, P.Dispatch | P.NativeRun))
        self.namer = Namer([*_RESERVED.split(), *vars(builtins), *kernels])
        general = program.versions[0]
        counters = (step.counter for step in steps if isinstance(step, P.Repeat))
        bound = (sym for step in steps for sym in P.binds(step))
        items: list[Sym | Buffer] = [*general.inputs, *program.signature.values, *general.outputs, *bound, *counters]
        self._variables = {key: self.namer.identifier(key[1]) for key in dict.fromkeys(map(P.key, items))}
        self._offsets: dict[tuple[str, str, str, int], str] = {}
        self.used_offsets: dict[str, Buffer] = {}

    def variable(self, item: Sym | Buffer) -> str:
        """Of a host integer, an input or an output."""
        return self._variables[P.key(item)]

    def field(self, item: Sym | Buffer) -> str:
        """Of the same in the frame that Python hands to C."""
        return f"{'dim' if isinstance(item, Sym) else 'at'}_{self.variable(item)}"

    def offset(self, buffer: Buffer) -> str:
        """The constant for a buffer's place in its arena or its weights, in bytes."""
        key = buffer.name, buffer.kind, buffer.device, buffer.offset_bytes
        if key not in self._offsets:
            self._offsets[key] = name = self.namer.identifier(f"{buffer.name}_at".upper())
            self.used_offsets[name] = buffer
        return self._offsets[key]

    def offset_tables(self) -> list[tuple[str, list[tuple[str, int]]]]:
        """The constants that have been asked for, in the order of their places, under a title for each memory."""
        tables: dict[str, list[tuple[str, int]]] = {}
        for name, buffer in sorted(self.used_offsets.items(), key=lambda item: item[1].offset_bytes):
            title = f"Offsets in the {'weights' if buffer.kind == 'weight' else 'arena'} on {buffer.device}, in bytes."
            tables.setdefault(title, []).append((name, buffer.offset_bytes))
        return sorted(tables.items())


def comment(origin: Sequence[str], title: str = "", marker: str = "#") -> list[str]:
    """Names the model's nodes behind a step."""
    names = ", ".join(origin if len(origin) <= 4 else [*origin[:2], f"{len(origin) - 3} more", origin[-1]])
    text = one_line(": ".join(filter(None, (title, names))), 330)
    return [f"{marker} {line}" for line in textwrap.wrap(text, 100, subsequent_indent="    ")]
