"""Keeps the ranks of a generator on one path through the Python between its calls."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from nox.errors import DeviceError, InputError
from nox.runtime.ranks import Claim, Ranks

_OTHER_CALLS = "every rank must call generate with the same inputs and settings"
_OTHER_TOKENS = "the ranks chose different tokens, because their processors round differently; use one kind"


class Team:
    """The ranks that generate together. For one process, each method does nothing.

    Each exchange begins with an agreement, because only there can a rank learn that another has raised an error.
    """

    def __init__(self, ranks: Ranks | None) -> None:
        self._ranks = ranks

    @contextlib.contextmanager
    def generating(self, forget: Callable[[], None]) -> Iterator[None]:
        """An error on one rank is raised on all. They may have come differently far, so each calls `forget`."""
        if self._ranks is None:
            yield
            return
        with self._ranks.together():
            try:
                yield
                self._ranks.agree([_step("the end of generate")], is_last=True)
            except BaseException:
                forget()
                raise

    def require_same_request(self, **parts: Any) -> None:
        if self._ranks:
            claims = (Claim(f"{name} {_text(x)}", InputError, _OTHER_CALLS) for name, x in parts.items())
            self._ranks.agree([_step("a new request"), *claims])

    def require_same_tokens(self, tokens: torch.Tensor) -> None:
        if self._ranks:
            self._ranks.agree([_step("the end of a text"), Claim(_text(tokens), DeviceError, _OTHER_TOKENS)])

    def first(self, tensor: torch.Tensor) -> torch.Tensor:
        """Rank 0's tensor."""
        if self._ranks is None:
            return tensor
        self._ranks.agree([_step(f"a choice of {tensor.dtype}{list(tensor.shape)}")])
        return self._ranks.first(tensor)

    def any(self, is_so: bool) -> bool:
        if self._ranks is None:
            return is_so
        self._ranks.agree([_step("a vote")])
        return bool(self._ranks.gathered(torch.tensor([is_so])).any())


def _step(name: str) -> Claim:
    return Claim(name, InputError, _OTHER_CALLS)


def _text(x: Any) -> str:
    if isinstance(x, torch.Tensor):
        return f"{list(x.shape)} with the checksum {zlib.crc32(x.numpy().tobytes()):08x}"
    return repr(x)
