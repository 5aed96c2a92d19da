"""Finds TensorRT's Python package, of which there are two with one interface."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from typing import Any

from nox.errors import DeviceError

RTX, PLAIN = "tensorrt_rtx", "tensorrt"
MISSING = "backend='tensorrt' needs TensorRT; install nox's extra `tensorrt`, or `pip install tensorrt-rtx-cu12`"


def installed() -> str | None:
    return next(filter(_is_installed, (RTX, PLAIN)), None)


def load(name: str, version: str | None = None) -> Any:
    """The package, which must have `version` if one is given: an engine runs under no other."""
    trt = importlib.import_module(name) if _is_installed(name) else None
    if trt is None or version not in (None, trt.__version__):
        found = f"version {trt.__version__}" if trt else "none"
        raise DeviceError(
            f"this module's engines were built by {name} {version}, but {found} is installed; "
            "install that version, or compile the model again"
        )
    return trt


@functools.cache
def logger(trt: Any) -> Any:
    """TensorRT keeps the first one for the whole process. Its errors go to `messages`, for the next exception."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.messages: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                self.messages = [*self.messages[-2:], message]

    return Logger()


def complaints(trt: Any) -> str:
    """What TensorRT has logged last."""
    messages, logger(trt).messages = logger(trt).messages, []
    return " ".join(messages) or "it gave no reason"


def _is_installed(name: str) -> bool:
    return sys.modules[name] is not None if name in sys.modules else importlib.util.find_spec(name) is not None
