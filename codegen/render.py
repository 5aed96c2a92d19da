"""Renders the jinja templates. Decisions are made in Python; templates only print them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

import nox

_ROOT = Path(nox.__file__).parent


@cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FunctionLoader(read),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def render(path: str, **values: Any) -> str:
    """`path` starts with templates/ or kernels/, or is absolute."""
    return _environment().get_template(path).render(values)


def read(path: str) -> str:
    """A file that needs no rendering."""
    return (_ROOT / path).read_text()


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else line for text in lines for line in text.split("\n")]
