"""Divides the taps of a transposed conv among the phases of its output: the positions modulo its stride."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from nox import symbolic as S
from nox.api.factories.support import emit
from nox.api.tensor import Tensor
from nox.ops import indexing, views
from nox.symbolic import Dim


class Phases(NamedTuple):
    """Neighbouring phases that one conv can serve."""

    count: int  # type: ignore[assignment]
    taps: Dim
    gap: int  # between the taps, counted in positions of one phase
    start: int  # the position that the first tap of the first input reaches


def by_phase(w: Tensor, axis: int, stride: int, gap: int) -> Iterator[tuple[Phases, Tensor]]:
    """Each run of phases, and the weight with that run's `(taps, count)` in place of one axis.

    No phase is filled up with zeros, which would turn an infinite input into NaN, unless the size is symbolic.
    """
    size = w.dims[axis]
    if not isinstance(size, int) or (gap == 1 and size % stride == 0):
        spaced = _extended(w.unsqueeze(axis + 1), axis + 1, gap).flatten(axis, axis + 1)
        taps = S.ceildiv((size - 1) * gap + 1, stride)
        yield Phases(stride, taps, 1, 0), _extended(spaced, axis, taps * stride).unflatten(axis, (taps, stride))
        return
    own = [[tap for tap in range(size) if tap * gap % stride == phase] for phase in range(stride)]
    runs = itertools.groupby(own, lambda each: (len(each), min(each, default=0) * gap // stride))
    for (taps, start), alike in runs:
        picks = torch.tensor(list(alike), dtype=torch.int64).T
        part = w.index_select(axis, picks.flatten()).unflatten(axis, tuple(picks.shape))
        yield Phases(picks.shape[1], taps, gap // math.gcd(gap, stride), start), part


def _extended(x: Tensor, axis: int, length: Dim) -> Tensor:
    none = (0,) * x.ndim
    return emit(indexing.pad, x, none, views.replaced(none, axis, length - x.dims[axis]))
