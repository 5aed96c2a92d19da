"""What `Tensor.size` gives. To nox that is a number of bytes and to torch a method, so it is both."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, Self

from nox.errors import ShapeError

if TYPE_CHECKING:
    from nox.api.tensor import Tensor


class _Method:
    _tensor: Tensor

    def __call__(self, dim: int | None = None) -> Any:
        try:
            return self._tensor.shape if dim is None else self._tensor.shape[operator.index(dim)]
        except (IndexError, TypeError):
            raise ShapeError(f"{self._tensor!r} has {self._tensor.ndim} axes, and {dim!r} is none of them") from None


class Size(_Method, int):
    def __new__(cls, size_bytes: int, tensor: Tensor) -> Self:
        size = super().__new__(cls, size_bytes)
        size._tensor = tensor
        return size

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


class UnknownSize(_Method):
    """Stands for None, which cannot be called, while a graph is open."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __bool__(self) -> bool:
        return False

    def __eq__(self, other: object) -> bool:
        return other is None or isinstance(other, UnknownSize)

    def __repr__(self) -> str:
        return "<unknown size>"
