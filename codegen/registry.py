"""A target's templates. Each file of its `templates` package adds its own, so no other file knows of them."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Sequence
from typing import Generic, TypeVar

from nox.errors import CompileError
from nox.ir.graph import Operation, Value
from nox.ops.builder import Builder
from nox.passes.rewrite import Match, Rule

T = TypeVar("T")


class Registry(Generic[T]):
    def __init__(self, package: str) -> None:
        self._package, self._is_loaded = package, False
        self._templates: dict[type, T] = {}
        self._rules: list[Rule] = []

    def add(self, template: T, *ops: type[Operation], rule: Rule | None = None) -> None:
        """Makes it the kernel of these operations. `rule` is asked about each node before the target's own rules."""
        self._templates.update(dict.fromkeys(ops, template))
        self._rules += filter(None, [rule])

    def of(self, op: Operation) -> T:
        self._load()
        if type(op) not in self._templates:
            raise CompileError(
                f"{self._package} has no template for {op.label}; add one, or compile with another backend"
            )
        return self._templates[type(op)]

    def lower(self, b: Builder, match: Match) -> Value | Sequence[Value] | None:
        self._load()
        return next(filter(None, (rule(b, match) for rule in self._rules)), None)

    def _load(self) -> None:
        if not self._is_loaded:
            for each in pkgutil.iter_modules(importlib.import_module(self._package).__path__):
                importlib.import_module(f"{self._package}.{each.name}")
            self._is_loaded = True
