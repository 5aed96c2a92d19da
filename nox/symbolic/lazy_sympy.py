"""sympy, imported at first use: that takes longer than a small compilation, and dims given by name never need it."""

from __future__ import annotations

import importlib
import sys
from typing import Any


class _Lazy:
    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("sympy"), name)


sympy: Any = _Lazy()


def is_sympy(value: Any) -> bool:
    return "sympy" in sys.modules and isinstance(value, sympy.Basic)
