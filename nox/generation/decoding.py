"""Drives the decoder's module, and knows which tokens its cache holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from msgspec import Struct

from nox.errors import NoxError
from nox.generation.settings import Settings
from nox.module.module import Module

Memory = Mapping[str, torch.Tensor]
"""What the decoder reads of the encoder's work. It is empty for a model that has none."""


class Limits(Struct, frozen=True):
    """What a generator was compiled for."""

    context: int
    batch: int
    chunk: int
    source: int  # the most tokens of an encoder's input; 0 if it reads none
    is_padded: bool  # the module takes a mask and positions
    counts_padding: bool  # so padding between tokens cannot just be left out
    rotary_switch: int | None  # a longer sequence has other rotary frequencies
    restarts_at_switch: bool  # the model then computes its cache again


class ContextFull(Exception):
    """The cache has no room for the last token, so none can follow it."""


class Decoding:
    """Continues any sequences. The rows that the cache shares with them are kept."""

    def __init__(self, module: Module, limits: Limits) -> None:
        self._module, self._limits, self.context = module, limits, limits.context
        self.vocabulary: Any = next(x for x in module.compiled.executable.signature.inputs if x.name == "bias").dims[0]
        self.is_on_gpu = "cpu" not in module.compiled.executable.arena_bytes
        self._memory: Memory = {}
        # Never more than the cache holds, so that an interrupt at any point does no harm. Padding is -1.
        self._cached = torch.zeros(0, 0, dtype=torch.int64)

    def begin(self, length: int) -> None:
        """For a new prompt. Rows from before are no use to it if either has passed the rotary switch."""
        if (switch := self._limits.rotary_switch) and max(length, self._cached.shape[1]) > switch:
            self.forget()

    def forget(self) -> None:
        """The next call starts with an empty cache."""
        self._cached = self._cached[:, :0]

    def extend(
        self,
        sequences: torch.Tensor,
        mask: torch.Tensor,
        memory: Memory,
        settings: Settings,
        uniforms: torch.Tensor,
        is_finished: torch.Tensor,
        pad: int,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """At least one more token for each sequence and at most `len(uniforms)`, and the logits of the last."""
        limits, inputs = self._limits, settings.inputs(sequences, self.vocabulary)
        uniforms = uniforms[: settings.steps_alike(sequences.shape[1])]
        if not limits.is_padded and not mask.all():
            sequences, mask = sequences[:, mask[0]], mask[:, mask[0]]
        length = sequences.shape[1]
        if length > limits.context:
            raise ContextFull
        uniforms = uniforms[: limits.context - length + 1]
        if limits.restarts_at_switch and limits.rotary_switch and self._cached.shape[1] <= limits.rotary_switch:
            if length > limits.rotary_switch:
                self.forget()
            else:
                uniforms = uniforms[: limits.rotary_switch - length + 1]
        inputs |= {**memory, **self._positions(mask), "is_finished": is_finished, "pad": pad}
        marked = sequences.masked_fill(~mask, -1)
        start = self._keep_common(marked[:, :-1], memory)

        def call(stop: int, draws: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            """Appends the tokens before `stop` as a chunk, and starts the loop with the one at `stop`."""
            results = self._module(chunk=sequences[:, start:stop], token=sequences[:, stop], uniforms=draws, **inputs)
            self._module.check_indices()
            return results["tokens"].cpu(), results["logits"].cpu()

        while (left := length - 1 - start) > limits.chunk or left == 1:
            if left == 1 or limits.chunk == 1:  # one token is a step of the loop, whose choice is dropped
                call(start, uniforms[:1])
                start += 1
            else:
                call(start + limits.chunk, uniforms[:0])
                start += limits.chunk
            self._cached = marked[:, :start]
        tokens, logits = call(length - 1, uniforms)
        self._cached = torch.cat([marked, tokens[:, :-1]], 1)
        return tokens, logits

    def logits(self, sequences: torch.Tensor, mask: torch.Tensor, memory: Memory) -> torch.Tensor:
        """Those of the token that comes next."""
        rows = len(sequences)
        nothing = torch.zeros(1, rows, dtype=torch.float64)
        return self.extend(sequences, mask, memory, Settings(), nothing, torch.zeros(rows, dtype=torch.bool), 0)[1]

    def _keep_common(self, marked: torch.Tensor, memory: Memory) -> int:
        """Shortens the cache to the tokens that it shares with these, and says how many they are."""
        cached, self._cached = self._cached, marked[:, :0]
        is_same_source = memory.keys() == self._memory.keys() and all(memory[x] is self._memory[x] for x in memory)
        self._memory, common = memory, 0
        if len(cached) == len(marked) and is_same_source:
            most = min(cached.shape[1], marked.shape[1])
            common = int((cached[:, :most] == marked[:, :most]).all(0).cumprod(0).sum())
        try:
            if common:
                self._module.truncate_state(length=common)
        except NoxError:  # the user has reset the module's state
            common = 0
        if not common:
            self._module.reset_state()
        self._cached = marked[:, :common]
        return common

    def _positions(self, mask: torch.Tensor) -> dict[str, Any]:
        """A position counts the tokens before it that are not padding."""
        limits, inputs = self._limits, dict[str, Any]()
        if limits.is_padded:
            inputs["mask"] = whole = torch.nn.functional.pad(mask.long(), (0, limits.context - mask.shape[1]), value=1)
            inputs["positions"] = (whole.cumsum(1) - 1) * whole
        if limits.rotary_switch:
            inputs["horizon"] = int(mask.sum(1).max()) - 1
        return inputs
