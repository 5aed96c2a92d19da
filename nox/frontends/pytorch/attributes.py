"""Records the Python values that a model can reach, to tell which of them a call changes and to put them back."""

from __future__ import annotations

import contextlib
import dis
import functools
import sys
import types
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

ABSENT = object()
_SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic, torch.dtype, torch.device)
_MEMBERS = ("_modules", "_buffers", "_parameters")  # dicts whose entries read as attributes of their module


@dataclass(frozen=True)
class Variable:
    """An entry of a dict or a list, or an attribute that no dict of its owner holds."""

    name: str = field(compare=False)
    owner: Any = field(compare=False)
    key: Any
    owner_id: int

    def set(self, value: Any) -> None:
        is_entry = isinstance(self.owner, dict | list | deque)
        if value is not ABSENT:
            (type(self.owner).__setitem__ if is_entry else setattr)(self.owner, self.key, value)
        else:
            (type(self.owner).__delitem__ if is_entry else delattr)(self.owner, self.key)


class Snapshot:
    """Attributes and containers at any depth, and the globals, closures and class attributes of the user's own code."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self.values: dict[Variable, Any] = {}
        self._contents: dict[int, tuple[Any, Any]] = {}  # each container that is not a dict, and a copy of it
        pending: deque[tuple[str, Any]] = deque([("self", model)])
        seen: dict[int, Any] = {}
        while pending:
            name, holder = pending.popleft()
            if isinstance(holder, _SCALARS) or id(holder) in seen:
                continue
            seen[id(holder)] = holder
            if isinstance(holder, list | deque | set):
                self._contents[id(holder)] = holder, list(holder)
            elif isinstance(holder, np.ndarray) and holder.flags.writeable and not isinstance(holder, np.memmap):
                self._contents[id(holder)] = holder, holder.copy()
            for label, owner, key, value in _parts(name, holder):
                if owner is not None:
                    self.values[Variable(label, owner, key, id(owner))] = value
                pending.append((label, value))

    def changed_since(self, earlier: Snapshot) -> set[Variable]:
        """The variables that hold another value, or a container that has another length or other numbers."""

        def differs(old: Any, new: Any) -> bool:
            if isinstance(old, tuple) and isinstance(new, tuple):
                return len(old) != len(new) or any(map(differs, old, new))
            if old is not new:
                return not (isinstance(old, _SCALARS) and type(old) is type(new) and old == new)
            return id(old) in self._contents and not _alike(
                old, earlier._contents[id(old)][1], self._contents[id(old)][1]
            )

        either = self.values.keys() | earlier.values.keys()
        return {each for each in either if differs(earlier.values.get(each, ABSENT), self.values.get(each, ABSENT))}

    def restore(self) -> None:
        for holder, copy in self._contents.values():
            if isinstance(holder, np.ndarray):
                if not _alike(holder, holder, copy):
                    holder[...] = copy
            elif list(map(id, holder)) != list(map(id, copy)):
                holder.clear()
                (holder.update if isinstance(holder, set) else holder.extend)(copy)
        for variable, value in self.values.items():
            if _read(variable.owner, variable.key) is not value:
                variable.set(value)
        for variable in Snapshot(self._model).values.keys() - self.values.keys():
            variable.set(ABSENT)


@contextlib.contextmanager
def left_unchanged(model: torch.nn.Module) -> Iterator[Snapshot]:
    before = Snapshot(model)
    try:
        yield before
    finally:
        before.restore()


def _alike(holder: Any, old: Any, new: Any) -> bool:
    """The entries of a list are variables of their own, so here only its length counts."""
    if isinstance(holder, np.ndarray):
        return bool(old.tobytes() == new.tobytes())
    return {*map(id, old)} == {*map(id, new)} if isinstance(holder, set) else len(old) == len(new)


def _read(owner: Any, key: Any) -> Any:
    if isinstance(owner, dict):
        return dict.get(owner, key, ABSENT)
    if isinstance(owner, list | deque):
        return owner[key]
    if isinstance(owner, type):
        return vars(owner).get(key, ABSENT)
    try:
        return object.__getattribute__(owner, key)
    except (AttributeError, ValueError):  # an empty slot or cell
        return ABSENT


def _parts(name: str, holder: Any) -> Iterator[tuple[str, Any, Any, Any]]:
    """The name, owner, key and value of all that `holder` refers to. What cannot be assigned has no owner."""

    def variables(owner: Any, labels: dict[Any, str]) -> Iterator[tuple[str, Any, Any, Any]]:
        found = ((label, owner, key, _read(owner, key)) for key, label in labels.items())
        return (each for each in found if each[-1] is not ABSENT)

    def fixed(*values: Any) -> Iterator[tuple[str, Any, Any, Any]]:
        return ((name, None, None, value) for value in values)

    kind = type(holder)
    if isinstance(holder, dict):
        stem, _, last = name.rpartition(".")
        yield from variables(
            holder, {k: f"{stem}.{k}" if last in _MEMBERS else f"{name}[{k!r}]" for k in dict.keys(holder)}
        )
    elif isinstance(holder, list | deque):
        yield from variables(holder, {i: f"{name}[{i}]" for i in range(len(holder))})
    elif isinstance(holder, tuple):
        yield from ((f"{name}[{i}]", None, None, value) for i, value in enumerate(holder))
    elif isinstance(holder, types.MethodType):
        yield from fixed(holder.__self__, holder.__func__)
    elif isinstance(holder, functools.partial):
        yield from fixed(holder.func, holder.args, holder.keywords)
    elif isinstance(holder, types.FunctionType):
        for label, cell in zip(holder.__code__.co_freevars, holder.__closure__ or ()):
            if _is_users(holder.__module__):
                yield from variables(cell, {"cell_contents": label})
        if _is_users(holder.__globals__.get("__name__")):
            yield from variables(holder.__globals__, {key: key for key in _globals_of(holder.__code__)})
            yield from fixed(holder.__defaults__)
    elif isinstance(holder, type):
        if _is_users(holder.__module__):
            own = [key for key in vars(holder) if key == "__call__" or not key.startswith("__")]
            yield from variables(holder, {key: f"{holder.__name__}.{key}" for key in own})
            yield from fixed(*holder.__bases__)
    elif isinstance(holder, torch.nn.Module | types.SimpleNamespace) or not _is_infrastructure(holder):
        attributes = getattr(holder, "__dict__", {})
        yield from variables(attributes, {key: f"{name}.{key}" for key in attributes})
        yield from variables(holder, {key: f"{name}.{key}" for key in getattr(kind, "__slots__", ())})
        yield from fixed(kind)


def _is_infrastructure(holder: Any) -> bool:
    """Such objects as loggers and locks are not the model's to put back."""
    package = type(holder).__module__.partition(".")[0]
    return (
        package in sys.stdlib_module_names
        or package in ("torch", "numpy")
        or isinstance(holder, torch.Tensor | types.ModuleType)
    )


def _is_users(module: str | None) -> bool:
    """Whether a module is not an installed one, whose globals are the caches and registries of a whole library."""
    path = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    package = (module or "").partition(".")[0]
    return package not in sys.stdlib_module_names and package not in ("nox", "torch") and "-packages" not in path


def _globals_of(code: types.CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"))
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _globals_of(inner)
