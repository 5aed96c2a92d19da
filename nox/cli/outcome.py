"""What a command hands back."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

FAILED = 1  # the command did its work, and the answer is no
MISTAKE = 2  # it could not do its work
INTERRUPTED = 130

_OPTIONS = {
    r"\bdomain\b": "--dim NAME=LOW:HIGH gives the domain",
    r"\bshapes=": "--shape INPUT=DIM,DIM gives shapes=",
    r"\bconstants=": "--constant INPUT=VALUE gives constants=",
    r"\boutputs=": "--keep VALUE gives outputs=",
    r"\bmax_data_dim\b": "--max-data-dim N gives max_data_dim",
    r"\brebuild=": "--rebuild gives rebuild=True",
    r"\barch=": "--arch gives arch=",
}
"""The library's messages name Python arguments as the way out."""


@dataclass(frozen=True)
class Outcome:
    facts: Mapping[str, Any]  # for --json
    lines: Sequence[str]  # for people
    ok: bool = True


def table(rows: Iterable[Sequence[Any]]) -> list[str]:
    """Indented lines with aligned columns."""
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return [f"  {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in cells]


def point_text(point: Mapping[str, int]) -> str:
    """As `--at` and `--gear` take it."""
    return ",".join(f"{name}={n}" for name, n in point.items()) or "the fixed shapes"


def with_hints(message: str) -> str:
    if "--" in message:  # it already speaks of options
        return message
    hints = (hint for pattern, hint in _OPTIONS.items() if re.search(pattern, message))
    return message + "".join(f"\n  (here, {hint})" for hint in hints)


def printable(text: str) -> str:
    """The text with its control characters escaped."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
