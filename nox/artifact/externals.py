"""A custom op, or another external function, as the import path of its class and its attributes in plain JSON."""

from __future__ import annotations

import base64
import functools
import importlib
from typing import Any

import numpy as np
import torch

import nox
from nox.artifact.manifest import ObjectRecord
from nox.dtypes import DataType, as_torch
from nox.errors import ModelError, UnsupportedError
from nox.runtime import storage
from nox.runtime.external import CustomFunction, External
from nox.runtime.formats import moved

_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def write(external: External) -> ObjectRecord:
    item: Any = external.op if isinstance(external, CustomFunction) else external
    what, state = f"the custom op {external.name!r}", item.__getstate__() or {}
    attributes = {key: _write(part, f"the attribute {key!r} of {what}") for key, part in state.items()}
    return ObjectRecord(import_path(type(item), what), attributes)


def read(record: ObjectRecord) -> External:
    """As with pickle, `__init__` is not called, and `__setstate__` is if the class has one."""
    kind = imported(record.path)
    item, state = kind.__new__(kind), {key: _read(part) for key, part in record.attributes.items()}
    getattr(item, "__setstate__", vars(item).update)(state)
    return item if isinstance(item, External) else CustomFunction(item)


def _write(value: Any, what: str) -> Any:
    """None, a bool, an int or a str stands for itself, and anything else is `[kind, *content]`."""
    kind = type(value)
    if isinstance(value, str) and hasattr(value, "_sympy_"):  # a dim's name, from a tensor's shape
        return str(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind in _COLLECTIONS.values():
        return [kind.__name__, *(_write(item, what) for item in value)]
    if kind is dict:
        return ["dict", *(_write(item, what) for item in value.items())]
    if kind is float:
        return ["float", repr(value)]
    if kind is bytes:
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, DataType | torch.dtype):
        return ["dtype" if kind is DataType else "torch dtype", str(DataType.of(value))]
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        tensor = as_torch(value)
        data = tensor.cpu().resolve_neg().flatten().clone(memory_format=torch.contiguous_format)
        home = str(tensor.device) if isinstance(value, torch.Tensor) else "numpy"
        content = base64.b64encode(storage.typed(data, torch.uint8).numpy().tobytes()).decode()
        return ["array", home, str(DataType.of(tensor.dtype)), list(tensor.shape), content]
    if isinstance(value, nox.Tensor):
        return ["tensor", value.name, _write(value.written_shape, what), str(value.dtype), value.device]
    if kind.__module__.startswith("sympy."):
        from nox.artifact.formulas import write_formula

        return ["formula", write_formula(value)]
    if callable(value) and hasattr(value, "__qualname__"):
        return ["import", import_path(value, what)]
    raise UnsupportedError(
        f"{what} is a {kind.__name__}, but an artifact holds only numbers, text, arrays, dtypes, importable functions "
        "and collections of these; leave it out in __getstate__, and make it again in __setstate__"
    )


def _read(record: Any) -> Any:
    if not isinstance(record, list):
        return record
    kind, *content = record
    match kind:
        case "dict":
            return dict(map(_read, content))
        case "float":
            return float(content[0])
        case "bytes":
            return base64.b64decode(content[0])
        case "dtype":
            return DataType(content[0])
        case "torch dtype":
            return DataType(content[0]).torch
        case "array":
            home, dtype, shape, text = content
            data = torch.tensor(np.frombuffer(base64.b64decode(text), np.uint8))
            tensor = storage.typed(data, DataType(dtype).torch).view(shape)
            return tensor.numpy()[()] if home == "numpy" else tensor.to(home)
        case "tensor":
            name, shape, dtype, device = content
            described = nox.Tensor.pending()
            vars(described).update(name=name, _shape=_read(shape), _dtype=DataType(dtype), _device=device)
            return described
        case "formula":
            from nox.artifact.formulas import read_formula

            return read_formula(content[0])
        case "import":
            return imported(content[0])
    return _COLLECTIONS[kind](map(_read, content))


def import_path(item: Any, what: str) -> str:
    for name in (item.__qualname__, item.__name__):  # torch's functions give the name of a class that hides them
        try:
            if imported(path := f"{item.__module__}:{name}") is item:
                return path
        except ModelError:
            continue
    raise UnsupportedError(
        f"{what} is saved by import path, but {item.__qualname__} has none; define it at the top level of a module"
    )


def imported(path: str) -> Any:
    module, _, name = path.partition(":")
    try:
        return functools.reduce(getattr, name.split("."), importlib.import_module(moved(module)))
    except (ImportError, AttributeError) as error:
        raise ModelError(
            f"the artifact needs {name} from the module {module!r}, which cannot be imported ({error}); "
            "install that module, or put it on PYTHONPATH"
        ) from None
