"""What a command hands back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

FAILED = 1  # the command did its work, and the answer is no
MISTAKE = 2  # it could not do its work
INTERRUPTED = 130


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
