"""Complex tensors, which nox holds as pairs of floats."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nox.graph.tensor import Tensor
from nox.symbolic import Shape

complex_map: dict[str, Callable[..., Any]] = {}
"""Like `op_map`, for the nodes that have a complex operand or result."""


@dataclass(frozen=True)
class Complex:
    pairs: Tensor  # the last axis holds the real and the imaginary part

    @property
    def dims(self) -> Shape:
        return self.pairs.dims[:-1]
