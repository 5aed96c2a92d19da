"""The table of targets. Loading an artifact reads it too, so it imports a target only when that is asked for."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, NamedTuple

from nox.errors import UnsupportedError

if TYPE_CHECKING:
    from nox.codegen.target import Target
    from nox.runtime.executable import Binary


class Row(NamedTuple):
    package: str  # which has `target.TARGET`, and `binary.BINARY` for what that builds, saves and loads
    default_on: str | None = None  # the kind of device on which `backend="auto"` picks it
    moves_to: str | None = None  # the device for a graph on the CPU, if the user names none


TARGETS = {
    "triton": Row("nox.codegen.triton", default_on="cuda"),
    "tensorrt": Row("nox.codegen.tensorrt", moves_to="cuda"),
    "c": Row("nox.codegen.c", default_on="cpu"),
}


def target_type(name: str) -> type[Target]:
    return importlib.import_module(f"{_row(name).package}.target").TARGET  # type: ignore[no-any-return]


def binary_type(name: str) -> type[Binary]:
    return importlib.import_module(f"{_row(name).package}.binary").BINARY  # type: ignore[no-any-return]


def implied_device(name: str) -> str | None:
    return None if name in ("auto", "reference") else _row(name).moves_to


def default_on(device: str) -> str:
    return next(name for name, row in TARGETS.items() if row.default_on == device.partition(":")[0])


def _row(name: str) -> Row:
    if not isinstance(name, str) or name not in TARGETS:
        raise UnsupportedError(f"unknown backend {name!r}; use one of {['auto', *TARGETS, 'reference']}")
    return TARGETS[name]
