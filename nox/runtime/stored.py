"""The types that let msgspec write a record into an artifact: dims, and the contents of files."""

from __future__ import annotations

from abc import ABC
from typing import TYPE_CHECKING, Annotated, Generic, TypeVar

from msgspec import Meta

from nox import symbolic as S

if TYPE_CHECKING:
    from nox.symbolic import Dim as Dim
else:

    class Dim(ABC):  # noqa: B024
        """`int | Expr`, which msgspec takes only as one type."""

    Dim.register(int)
    Dim.register(S.Expr)

Shape = tuple[Dim, ...]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
DeviceName = Annotated[str, Meta(pattern=r"\A(cpu|cuda(:[0-9]{1,3})?)\Z")]
Path = Annotated[str, Meta(pattern=r"(?a)\A([\w-]+/)*\w[\w.-]*\Z")]
T = TypeVar("T", str, bytes)


class File(Generic[T]):
    """A file of the artifact. A record holds only its path."""

    path: str
    content: T

    def __init__(self, path: str, content: T) -> None:
        self.path, self.content = path, content

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)


class Source(File[str]):
    """Text that a user may edit."""


class Built(File[bytes]):
    """What a compiler made of the sources. It is left empty when an artifact is read to be built again."""


class Kept(File[bytes]):
    """What a compiler made of something that the artifact does not hold. It is never built again."""


def folder_of(device: str) -> str:
    return device.replace(":", "")
