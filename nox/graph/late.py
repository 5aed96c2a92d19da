"""The only place where graph building reaches the layers above it.

A Tensor's methods are the op library's factories, and a Graph's methods include the manual memory API and an ONNX
check. All of those are built on `Tensor` and `Graph`, so each module is imported when it is first needed.
"""

from __future__ import annotations

import functools
import importlib
from typing import TYPE_CHECKING, Any

_MODULES = {"functional": "nox.functional", "layout": "nox.manual.layout", "onnx": "nox.onnx"}


@functools.cache
def add_tensor_methods() -> None:
    importlib.import_module("nox.functional.methods")


if TYPE_CHECKING:
    from nox import functional as functional
    from nox import onnx as onnx
    from nox.functional.methods import TensorMethods as TensorMethods
    from nox.manual import layout as layout
else:
    TensorMethods = object

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(name)
        return importlib.import_module(_MODULES[name])
