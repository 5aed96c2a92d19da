"""Divides the taps of a transposed conv among the phases of its output: the positions modulo its stride."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from nox import symbolic as S
from nox.functional.support import emit
from nox.graph.tensor import Tensor
from nox.ops import indexing, views
from nox.symbolic import Dim


class Phases(NamedTuple):
    """Neighbouring phases that one conv can serve."""

    count: int  # type: ignore[assignment]
    taps: Dim
    gap: int  # between the taps, counted in positions of one phase
    start: Dim  # the position that the first tap of the first input reaches
    has_taps: Dim  # if not, these phases are zero, whatever `taps` is


def by_phase(w: Tensor, axis: int, stride: int, gap: int) -> Iterator[tuple[Phases, Tensor]]:
    """Each run of phases, and the weight with that run's `(taps, count)` in place of one axis.

    No phase is filled up with zeros, which would turn an infinite input into NaN.
    """
    size, period = w.dims[axis], stride // math.gcd(gap, stride)
    if gap == 1 and size % stride == 0:
        yield Phases(stride, size // stride, 1, 0, 1), w.unflatten(axis, (size // stride, stride))
        return
    if not isinstance(size, int):  # which phases are alike is not known, so each is a run
        for phase in range(stride):
            first = next((tap for tap in range(period) if tap * gap % stride == phase), size)
            part, start = w.slice_axis(axis, first, None, period), S.minimum(first, size - 1) * gap // stride
            taps = S.maximum(part.dims[axis], 1)
            run = Phases(1, taps, gap * period // stride, start, S.ge(part.dims[axis], 1))
            yield run, _extended(part, axis, taps).unsqueeze(axis + 1)
        return
    own = [[tap for tap in range(size) if tap * gap % stride == phase] for phase in range(stride)]
    runs = itertools.groupby(own, lambda each: (len(each), min(each, default=0) * gap // stride))
    for (taps, start), alike in runs:
        picks = torch.tensor(list(alike), dtype=torch.int64).T
        part = w.index_select(axis, picks.flatten()).unflatten(axis, tuple(picks.shape))
        yield Phases(picks.shape[1], taps, gap * period // stride, start, int(taps > 0)), part


def _extended(x: Tensor, axis: int, length: Dim) -> Tensor:
    none = (0,) * x.ndim
    return emit(indexing.pad, x, none, views.replaced(none, axis, length - x.dims[axis]))
