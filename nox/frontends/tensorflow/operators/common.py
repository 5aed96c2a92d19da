"""How an op is defined, and how it reads the operands that are really parameters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from nox import symbolic as S
from nox.errors import InputError, UnsupportedError
from nox.functional.support import as_dim, builder, value
from nox.graph import scope
from nox.graph.tensor import Tensor
from nox.ops.folding import constant_of
from nox.symbolic import Dim

F = TypeVar("F", bound=Callable[..., Any])

OPERATORS: dict[str, Callable[..., Any]] = {}
"""A function takes a `TFNode` and then its operands. It returns a tensor, or a tuple with an entry for each output."""


def operator(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def require_all(holds: Tensor, problem: str) -> None:
    """Fails as TensorFlow does: at import if that is certain, and otherwise in the call."""
    builder().require(scope.current().condition_of(holds.all()), problem, error=InputError)


def dims(x: Tensor) -> list[Dim]:
    """The elements of an integer tensor, which may be symbolic or read at run time. Only their count is fixed."""
    count, contents = builder().simplify(S.product(x.dims)), value(x).contents
    if not isinstance(count, int):
        raise UnsupportedError(f"a shape or a position has {count} entries; fix that count with shapes= or the domain")
    if count and contents is None:
        data = constant_of(value(x))
        return list(map(as_dim, x.reshape(count))) if data is None else data.flatten().tolist()
    return [builder().simplify(n) for n in contents or ()]


def ints(x: Tensor) -> list[int]:
    """The elements of a tensor that decides a rank or an axis."""
    found = dims(x)
    fixed = [n for n in found if isinstance(n, int)]
    if len(fixed) != len(found):
        raise UnsupportedError("an axis or a block size depends on the model's inputs; make it a constant in the model")
    return fixed


def pairs(x: Tensor) -> list[tuple[Dim, Dim]]:
    """The rows of an `[n, 2]` tensor, such as paddings."""
    flat = dims(x)
    return list(zip(flat[::2], flat[1::2], strict=True))
