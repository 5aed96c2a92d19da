"""A list whose items can also be found by name, and a source of unique names."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterable
from typing import Any, TypeVar

from nox.errors import UnknownNameError

T = TypeVar("T")
_LONGEST_IDENTIFIER = 56


class Named(list[T]):
    """A list of things that have a `name`. It also answers `items["name"]`, `keys()`, `values()` and `items()`."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self:
            raise UnknownNameError(f"nothing is named {key!r}; there are {one_line(str(self.keys()), 400)}")
        return dict(self.items())[key] if isinstance(key, str) else super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        return key in self.keys() if isinstance(key, str) else any(item is key for item in self)

    def keys(self) -> list[str]:
        return [item.name for item in self]  # type: ignore[attr-defined]

    def values(self) -> list[T]:
        return list(self)

    def items(self) -> list[tuple[str, T]]:
        return list(zip(self.keys(), self))


class Namer:
    """Hands out names, each at most once."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.taken = set(reserved)
        self._serials: dict[str, int] = {}

    def unique(self, stem: str) -> str:
        """`stem`, with a number behind it if it is taken."""
        name = stem
        while name in self.taken:
            self._serials[stem] = self._serials.get(stem, 0) + 1
            name = f"{stem}_{self._serials[stem]}"
        self.taken.add(name)
        return name

    def identifier(self, text: str) -> str:
        """A unique identifier, valid in Python and C, that recalls any text."""
        stem = "_".join(re.findall("[A-Za-z0-9]+", text)) or "unnamed"
        if len(stem) > _LONGEST_IDENTIFIER:  # the end tells most, and starts at a whole word where there is one
            stem = stem[-_LONGEST_IDENTIFIER - 1 :].split("_", 1)[-1]
        return self.unique(f"n{stem}" if stem[0].isdigit() else f"{stem}_" if keyword.iskeyword(stem) else stem)


def one_line(text: str, width: int = 100) -> str:
    """Any text, made harmless for a comment in Python or C."""
    plain = re.sub(r"[^ -~]|[\\?]", "_", text)
    return plain if len(plain) <= width else f"{plain[: width - 3]}..."


def counted(count: int, noun: str) -> str:
    """The count and the noun, in the plural unless the count is 1."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
