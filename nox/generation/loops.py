"""The two ways to generate: in the compiled loop, or a step at a time through transformers' own processors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from nox.errors import InputError
from nox.generation.decoding import Decoding, Memory
from nox.generation.settings import Settings
from nox.generation.team import Team

_STREAMED_ON_GPU = 16  # tokens of a call after the first; the GPU is idle between calls


@dataclass
class Request:
    """One call of `generate`. Its sequences grow as the tokens come."""

    sequences: torch.Tensor
    mask: torch.Tensor
    memory: Memory
    max_length: int
    pad: int
    random: torch.Generator | None
    team: Team

    def add(self, tokens: torch.Tensor) -> None:
        self.sequences = torch.cat([self.sequences, tokens], 1)
        self.mask = torch.cat([self.mask, torch.ones_like(tokens, dtype=torch.bool)], 1)

    @property
    def room(self) -> int:
        return self.max_length - self.sequences.shape[1]


def compiled(decoding: Decoding, request: Request, settings: Settings, is_streamed: bool) -> Iterator[torch.Tensor]:
    """Yields the tokens of each call."""
    stride = 1 if request.team.any(is_streamed) else decoding.context
    rows, ends = len(request.sequences), torch.tensor(settings.ends, dtype=torch.int64)
    is_finished, uniforms = torch.zeros(rows, dtype=torch.bool), torch.zeros(0, rows, dtype=torch.float64)
    while request.room > 0 and not is_finished.all():
        if not len(uniforms):  # in blocks, so that a seed gives the same tokens with a streamer and without
            uniforms = uniforms.new_zeros(decoding.context, rows)
            if settings.is_sampling:
                uniforms = request.team.first(uniforms.uniform_(generator=request.random))
        draws = uniforms[: min(stride, request.room)]
        tokens, logits = decoding.extend(
            request.sequences, request.mask, request.memory, settings, draws, is_finished, request.pad
        )
        if settings.is_sampling and logits.isnan().any():
            raise InputError("the model's logits are NaN, so no token can be drawn; check its weights")
        uniforms, is_finished = uniforms[tokens.shape[1] :], is_finished | torch.isin(tokens, ends).any(1)
        request.add(tokens)
        yield tokens
        if decoding.is_on_gpu:
            stride = max(stride, _STREAMED_ON_GPU)


def stepwise(
    decoding: Decoding, request: Request, processors: Any, criteria: Any, is_sampling: bool, kept: dict[str, Any]
) -> Iterator[torch.Tensor]:
    """Yields each step's tokens. `kept` collects the "scores" and the "logits", if it has these keys.

    A processor may draw numbers and a criterion may read a clock, so on a mesh rank 0's decide.
    """
    first = request.team.first
    is_finished = torch.zeros(len(request.sequences), dtype=torch.bool)
    pads = any(hasattr(each, "eos_token_id") for each in criteria)
    while not is_finished.all():
        logits = decoding.logits(request.sequences, request.mask, request.memory)
        scores = processors(request.sequences, logits.clone())
        kept.update({key: (*kept[key], x) for key, x in (("scores", scores), ("logits", logits)) if key in kept})
        tokens = scores.softmax(-1).multinomial(1, generator=request.random) if is_sampling else scores.argmax(-1, True)
        request.add(tokens := first(tokens.masked_fill(is_finished[:, None], request.pad) if pads else tokens))
        is_finished = first(is_finished | criteria(request.sequences, kept.get("scores")))
        yield tokens
