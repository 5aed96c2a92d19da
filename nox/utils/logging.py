"""Logging through structlog. It is quiet until `NOX_LOG` names a level, and configures nothing global."""

from __future__ import annotations

import logging
import os
import sys
from functools import cache
from typing import Any

LEVELS = ("debug", "info", "warning", "error", "critical")


def get_logger(name: str = "nox") -> Any:
    """A structlog logger that writes to standard error, with time, level, call site and, on a terminal, colour."""
    return _Logger(name)


def is_enabled(level: str) -> bool:
    """Whether messages of this level are shown, for those that are costly to make."""
    return os.environ.get("NOX_LOG", "").lower() in LEVELS[: LEVELS.index(level) + 1]


class _Logger:
    """Reads `NOX_LOG` at each use, and so imports structlog only once something is to be logged or bound."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, method: str) -> Any:
        level = os.environ.get("NOX_LOG", "").lower()
        if method in LEVELS and not is_enabled(method):
            return _ignore
        return getattr(_configured(level, sys.stderr).bind(logger=self._name), method)


def _ignore(*_: Any, **__: Any) -> None:
    pass


@cache
def _configured(level: str, stream: Any) -> Any:
    import structlog
    from structlog.processors import CallsiteParameter

    def drop(*_: Any) -> Any:
        raise structlog.DropEvent

    processors: list[Any] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.CallsiteParameterAdder([CallsiteParameter.FILENAME, CallsiteParameter.LINENO]),
        structlog.dev.ConsoleRenderer(colors=stream.isatty()),
    ]
    return structlog.wrap_logger(
        structlog.PrintLogger(stream),
        processors if level in LEVELS else [drop],
        structlog.make_filtering_bound_logger(getattr(logging, level.upper()) if level in LEVELS else logging.CRITICAL),
    )
