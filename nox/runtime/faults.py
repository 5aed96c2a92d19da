"""Reports the indices that kernels found out of range. Kernels never trap: they mask the access and note the index."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from nox.errors import InputError


class Faults:
    """The fault words of one device, with the op and the extent behind each, and for some a message."""

    def __init__(self, words: torch.Tensor, sites: Sequence[tuple[str, ...]]) -> None:
        self.words, self._sites = words.view(torch.int64), sites
        self._on_host = self.words.numpy().data if words.is_cpu else None

    def check(self) -> None:
        """Raises for the earliest fault, if there was one, and forgets them all."""
        words = self.words.tolist() if self._on_host is None else self._on_host
        if any(words):
            word, (origin, extent, *own) = next(pair for pair in zip(words, self._sites) if pair[0])
            self.words.zero_()
            index = word - 1 if word > 0 else word
            problem = own[0] if own else f"index {index} is out of range for an axis of size {extent}"
            raise InputError(f"{origin}: {problem}" if origin else problem)
