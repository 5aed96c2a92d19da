"""Compiles a `transformers` model into a generator of tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nox.errors import UnsupportedError

try:
    from nox.generation.generator import Generator, load
except ModuleNotFoundError as error:
    if error.name != "transformers":
        raise
    raise UnsupportedError('generation needs transformers; install it with pip install ".[generation]"') from None

if TYPE_CHECKING:
    from nox.generation.compiling import compile

__all__ = ["Generator", "compile", "load"]


def __getattr__(name: str) -> Any:
    if name != "compile":
        raise AttributeError(f"module 'nox.generation' has no attribute {name!r}")
    from nox.generation import compiling  # loading a generator needs no compiler

    return compiling.compile
