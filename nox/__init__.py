"""nox compiles a neural network once for a whole range of shapes, into a module that runs in one fixed arena.

Exports load on first use, so that running a compiled module does not import the compiler.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from nox.errors import (
    CompileError,
    DeviceError,
    DomainError,
    InputError,
    ModelError,
    NoxError,
    ShapeError,
    UnsupportedError,
)
from nox.utils.collector import collector_paused

__version__ = "0.2.0"

_EXPORTS = {
    "nox.dtypes": ["DataType"],
    "nox.symbolic.domain": ["Domain", "expr_min_max"],
    "nox.memory": ["BestFitAllocator"],
    "nox.runtime.sequences": ["pack_sequences"],
    "nox.graph.custom_op": ["Op"],
    "nox.functional.methods": ["Tensor"],
    "nox.graph.graph": ["Graph", "get_state", "set_state", "update_state"],
    "nox.graph.control": ["If", "Loop"],
    "nox.compiler.compile": ["compile", "compile_together", "execute_graph", "plan"],
    "nox.module.module": ["Module"],
    "nox.loading": ["load"],
    "nox.manual.manager": ["GlobalMemoryManager", "MemoryManager"],
    "nox.graph.visualize": ["GraphVisualizer", "visualize_graph"],
    "nox.quantisation": ["quantize"],
    "nox.onnx": ["ONNXLoader", "load_onnx"],
    "nox.frontends.pytorch": ["from_torch"],
    "nox.frontends.tensorflow": ["load_tensorflow"],
}
_PACKAGES = (
    "codegen", "frontends", "functional", "generation", "ir", "limits", "memory", "onnx", "ops", "passes", "runtime",
    "symbolic", "training", "utils",
)  # fmt: skip
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

if TYPE_CHECKING:
    from nox import onnx as onnx
    from nox import training as training
    from nox.compiler.compile import compile as compile
    from nox.compiler.compile import compile_together as compile_together
    from nox.compiler.compile import execute_graph as execute_graph
    from nox.compiler.compile import plan as plan
    from nox.dtypes import DataType as DataType
    from nox.frontends.pytorch import from_torch as from_torch
    from nox.frontends.tensorflow import load_tensorflow as load_tensorflow
    from nox.functional import *  # noqa: F403
    from nox.graph.control import If as If
    from nox.graph.control import Loop as Loop
    from nox.graph.custom_op import Op as Op
    from nox.graph.graph import Graph as Graph
    from nox.graph.graph import get_state as get_state
    from nox.graph.graph import set_state as set_state
    from nox.graph.graph import update_state as update_state
    from nox.graph.tensor import Tensor as Tensor
    from nox.graph.visualize import GraphVisualizer as GraphVisualizer
    from nox.graph.visualize import visualize_graph as visualize_graph
    from nox.loading import load as load
    from nox.manual.manager import GlobalMemoryManager as GlobalMemoryManager
    from nox.manual.manager import MemoryManager as MemoryManager
    from nox.memory import BestFitAllocator as BestFitAllocator
    from nox.module.module import Module as Module
    from nox.onnx import ONNXLoader as ONNXLoader
    from nox.onnx import load_onnx as load_onnx
    from nox.quantisation import quantize as quantize
    from nox.runtime.sequences import pack_sequences as pack_sequences
    from nox.symbolic.domain import Domain as Domain
    from nox.symbolic.domain import expr_min_max as expr_min_max

_ERRORS = [CompileError, DeviceError, DomainError, InputError, ModelError, NoxError, ShapeError, UnsupportedError]


def _factories() -> dict[str, Any]:
    members = vars(importlib.import_module("nox.functional"))
    return {name: member for name, member in members.items() if hasattr(member, "is_factory")}


def __getattr__(name: str) -> Any:
    if name == "__all__":  # without the factories that would hide Python's built-ins
        names = [*(error.__name__ for error in _ERRORS), *_HOMES, *_factories()]
        return [each for each in names if each not in vars(importlib.import_module("builtins"))]
    if name in _PACKAGES:
        return importlib.import_module(f"nox.{name}")
    if name in _HOMES:
        with collector_paused():
            found = getattr(importlib.import_module(_HOMES[name]), name)
    elif name.startswith("_") or (found := _factories().get(name)) is None:
        raise AttributeError(f"module 'nox' has no attribute {name!r}")
    globals()[name] = found
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_PACKAGES, *_factories()})
