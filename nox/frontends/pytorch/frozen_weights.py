"""The weights that `options={"freeze": True}` makes constants of a `torch.compile` graph, until they change."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

_WATCHED: weakref.WeakSet[FrozenWeights] = weakref.WeakSet()


class FrozenWeights:
    """Positions among a graph's arguments. What has changed once is an input from then on."""

    def __init__(self, candidates: Collection[int]) -> None:
        self._candidates = set(candidates)
        self._held: dict[int, tuple[torch.Tensor, tuple[int, int]]] = {}  # kept, so that its address stays taken
        self._trained: set[int] = set()

    def __contains__(self, position: int) -> bool:
        return position in self._held

    def freeze(self, args: Sequence[Any], traced: Sequence[Any]) -> None:
        self._held = {i: (args[i], _stamp(args[i])) for i in self._candidates if _can_freeze(args[i], traced[i])}
        if self._held:
            _watch_optimisers()
            _WATCHED.add(self)

    def thaw_changed(self, args: Sequence[Any]) -> bool:
        """Says whether any had changed."""
        changed = {i for i, (_, stamp) in self._held.items() if i in self._trained or stamp != _stamp(args[i])}
        self._candidates -= changed
        return bool(changed)

    def note_step(self, addresses: Collection[int]) -> None:
        """A fused optimiser does not count its writes, and nor does batch norm those to its buffers while it trains."""
        stepped = {i for i, (weight, _) in self._held.items() if weight.data_ptr() in addresses}
        if stepped:
            self._trained |= stepped | {i for i, (x, _) in self._held.items() if not isinstance(x, torch.nn.Parameter)}


def note_training(weights: Iterable[torch.Tensor]) -> None:
    """Makes them inputs of every graph that froze them, however they are then written to."""
    if _WATCHED:
        addresses = {each.data_ptr() for each in weights if type(each.data) is torch.Tensor}
        for frozen in list(_WATCHED):
            frozen.note_step(addresses)


@functools.cache
def _watch_optimisers() -> None:
    def after_step(optimiser: torch.optim.Optimizer, *_: Any) -> None:
        note_training(each for group in optimiser.param_groups for each in group["params"] if each.grad is not None)

    register_optimizer_step_post_hook(torch.compiler.disable(after_step))  # type: ignore[no-untyped-call]


def _can_freeze(weight: Any, traced: Any) -> bool:
    """A tensor made in inference mode does not count its changes."""
    is_tensor = isinstance(weight, torch.Tensor)
    return is_tensor and not weight.is_inference() and all(isinstance(n, int) for n in traced.shape)


def _stamp(weight: torch.Tensor) -> tuple[int, int]:
    return weight.data_ptr(), -1 if weight.is_inference() else weight._version
