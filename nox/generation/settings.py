"""Reads transformers' logits processors and stopping criteria as the inputs of the compiled sampler."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import generation as G

_WARPERS = {
    G.RepetitionPenaltyLogitsProcessor: "penalty",
    G.TemperatureLogitsWarper: "temperature",
    G.TopKLogitsWarper: "top_k",
    G.TopPLogitsWarper: "top_p",
    G.MinPLogitsWarper: "min_p",
}
"""In the order in which the sampler applies them, each with the attribute that holds its setting."""


@dataclass(frozen=True)
class _Ban:
    """Tokens that cannot come next while the sequence has a length in `lengths`."""

    tokens: torch.Tensor
    lengths: range


@dataclass
class Settings:
    """The defaults choose the best token, and never stop."""

    is_sampling: bool = False
    penalty: float = 1.0
    unpenalised: Any = 0  # how many tokens at the start of all sequences, or of each, such as its padding
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    bans: list[_Ban] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, processors: Sequence[Any], criteria: Sequence[Any], is_sampling: bool) -> Settings | None:
        """None if the compiled sampler cannot do what these do."""
        settings, pending = cls(is_sampling), list(_WARPERS)
        for each in processors:
            if (ban := _ban_of(each)) and G.TopKLogitsWarper in pending:
                settings.bans.append(ban)
            elif type(each) in pending and _is_plain(each):
                del pending[: pending.index(type(each)) + 1]
                setattr(settings, _WARPERS[type(each)], getattr(each, _WARPERS[type(each)]))
                if (ignored := getattr(each, "prompt_ignore_length", None)) is not None:
                    settings.unpenalised = ignored
            else:
                return None
        for each in criteria:
            if type(each) is G.EosTokenCriteria:
                settings.ends += each.eos_token_id.flatten().tolist()
            elif type(each) is not G.MaxLengthCriteria:
                return None
        return settings

    def steps_alike(self, length: int) -> int | None:
        """How many tokens after `length` have the same bans. None for all."""
        edges = (edge for ban in self.bans for edge in (ban.lengths.start, ban.lengths.stop))
        return min((edge - length for edge in edges if edge > length), default=None)

    def inputs(self, sequences: torch.Tensor, vocabulary: int) -> dict[str, Any]:
        """For a call that continues these sequences."""
        bias, is_end = torch.zeros(vocabulary), torch.zeros(vocabulary, dtype=torch.bool)
        for ban in self.bans:
            if sequences.shape[1] in ban.lengths:
                bias[_within(ban.tokens, vocabulary)] = -math.inf
        is_end[_within(self.ends, vocabulary)] = True
        seen = torch.zeros(len(sequences), vocabulary, dtype=torch.bool)
        if self.penalty != 1:
            for row, tokens, start in zip(
                seen, sequences, torch.as_tensor(self.unpenalised).expand(len(seen)).tolist()
            ):
                row[_within(tokens[start:], vocabulary)] = True
        ranked = min(self.top_k or vocabulary, vocabulary)
        candidates = -1 if not self.is_sampling else ranked if ranked < vocabulary or self.top_p < 1 else 0
        top_p = self.top_p if self.top_p < 1 else 2.0  # so that no rounding drops a token
        temperature = min(max(self.temperature, 1e-30), 1e30)  # 0 or infinity in float32 would make the weights NaN
        numbers = torch.tensor([self.penalty, temperature, top_p, self.min_p], dtype=torch.float32)
        return {"bias": bias, "is_end": is_end, "seen": seen, "settings": numbers, "candidates": candidates}


def _is_plain(processor: Any) -> bool:
    drops = getattr(processor, "filter_value", -math.inf) == -math.inf
    return drops and getattr(processor, "min_tokens_to_keep", 1) == 1


def _ban_of(processor: Any) -> _Ban | None:
    kind = type(processor)
    if kind is G.MinLengthLogitsProcessor:
        return _Ban(processor.eos_token_id, range(processor.min_length))
    if kind is G.MinNewTokensLengthLogitsProcessor:
        return _Ban(processor.eos_token_id, range(processor.prompt_length_to_skip + processor.min_new_tokens))
    if kind is G.SuppressTokensLogitsProcessor:
        return _Ban(processor.suppress_tokens, range(2**62))
    if kind is G.SuppressTokensAtBeginLogitsProcessor:
        return _Ban(processor.begin_suppress_tokens, range(processor.begin_index, processor.begin_index + 1))
    return None


def _within(tokens: Any, vocabulary: int) -> torch.Tensor:
    ids = torch.as_tensor(tokens, dtype=torch.int64, device="cpu").flatten()
    return ids[(ids >= 0) & (ids < vocabulary)]
