"""What the runtime knows of a module that is one rank's part."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from msgspec import Struct

from nox.runtime.signature import Signature
from nox.runtime.stored import Count


class StateSplit(Struct, frozen=True):
    """As `nox.ops.splits.Split`, in plain integers."""

    axis: Count
    outer: Count
    count: Count
    inner: Count

    def whole_shape(self, part: Sequence[Any]) -> tuple[Any, ...]:
        return (*part[: self.axis], self.outer * self.count * self.inner, *part[self.axis + 1 :])

    def part(self, whole: torch.Tensor, rank: int, ranks: int) -> torch.Tensor:
        blocks = torch.unflatten(whole, self.axis, (self.outer, self.count, self.inner))
        return blocks[(slice(None),) * (self.axis + 1) + (slice(rank, None, ranks),)].flatten(self.axis, self.axis + 2)

    def padded(self, part: torch.Tensor, ranks: int) -> torch.Tensor:
        """A part with its axis as `[outer, the largest share, inner]`."""
        share = part.shape[self.axis] // (self.outer * self.inner)
        blocks = torch.unflatten(part, self.axis, (self.outer, share, self.inner))
        shape = list(blocks.shape)
        shape[self.axis + 1] = -(-self.count // ranks) - share
        return torch.cat([blocks, blocks.new_zeros(shape)], self.axis + 1)

    def joined(self, stacked: torch.Tensor) -> torch.Tensor:
        """The whole tensor, from the stack of all ranks' padded parts."""
        dealt = stacked.movedim(0, self.axis + 2).flatten(self.axis + 1, self.axis + 2)
        return dealt.narrow(self.axis + 1, 0, self.count).flatten(self.axis, self.axis + 2).contiguous()


class Sharding(Struct, frozen=True):
    rank: Count
    ranks: Count
    checksum: str  # of what all ranks must have in common
    state: dict[str, StateSplit]  # the states of which each rank holds a part

    def whole(self, signature: Signature) -> Signature:
        """A part's signature, as callers see it."""
        state = (
            replace(x, dims=self.state[x.name].whole_shape(x.dims)) if x.name in self.state else x
            for x in signature.state
        )
        return replace(signature, state=tuple(state))

    def parts(self, states: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """What this rank holds of these whole states."""
        own = {name: self.state[name].part(states[name], self.rank, self.ranks) for name in states.keys() & self.state}
        return {
            name: own[name].clone(memory_format=torch.contiguous_format) if name in own else x
            for name, x in states.items()
        }
