"""Divides the taps of a transposed conv among the phases of its output: the positions modulo its stride."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from nox.functional.creation import arange
from nox.graph.tensor import Tensor
from nox.ops.primitive import ints
from nox.symbolic import Dim, Shape


class Phases(NamedTuple):
    """Neighbouring phases that one conv can serve."""

    count: int  # type: ignore[assignment]
    taps: Dim
    gap: int  # between the taps, counted in positions of one phase
    start: Dim  # the position that the first tap of the first input reaches


def by_phase(w: Tensor, axis: int, stride: int, gap: int) -> Iterator[tuple[Phases, Tensor]]:
    """Each run of phases, and the weight with that run's `(taps, count)` in place of one axis.

    No phase is filled up with zeros, which would turn an infinite input into NaN.
    """
    (size,), period = ints([w.dims[axis]]), stride // math.gcd(gap, stride)
    if gap == 1 and size % stride == 0:
        yield Phases(stride, size // stride, 1, 0), w.unflatten(axis, (size // stride, stride))
        return
    own = [[tap for tap in range(size) if tap * gap % stride == phase] for phase in range(stride)]
    runs = itertools.groupby(own, lambda each: (len(each), min(each, default=0) * gap // stride))
    for (taps, start), alike in runs:
        picks = torch.tensor(list(alike), dtype=torch.int64).T
        part = w.index_select(axis, picks.flatten()).unflatten(axis, tuple(picks.shape))
        yield Phases(picks.shape[1], taps, gap * period // stride, start), part


def overlap_add(terms: Tensor, lengths: Shape, strides: Sequence[int], gaps: Sequence[int], before: Shape) -> Tensor:
    """Adds up `[N, C, *taps, *spatial]` to `[N, C, *lengths]`: each term goes to `i * stride + tap * gap - before`."""
    rank, y = len(lengths), terms.cast(terms.dtype.compute)
    for i in range(rank):
        y = y.movedim([2, 2 + rank - i], [-2, -1])
        taps = arange(y.dims[-2], device=y.device).unsqueeze(1)
        place = arange(lengths[i], device=y.device) + before[i] - taps * gaps[i]
        is_met = (place % strides[i] == 0) & (place >= 0) & (place < y.dims[-1] * strides[i])
        sources = (place // strides[i]).masked_fill(~is_met, 0)
        y = y[..., taps, sources].masked_fill(~is_met, 0).sum(-2)
    return y.cast(terms.dtype)
