"""Chooses the range in which to quantise an activation, from the values that it took."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from nox.quantisation.rounding import LEAST_SCALE
from nox.utils.chunks import chunks

_BINS = 1 << 16
_CLIPPINGS = torch.logspace(0, -6, 97, base=2, dtype=torch.float64)


@dataclass(frozen=True)
class ActivationRange:
    """Of a tensor that is quantised to uint8."""

    scale: float
    zero: int
    error: float  # relative, on the calibration data


class Histogram:
    """A bin is the upper half of a float32. So it is under 1% wide, and no first pass has to find the range."""

    def __init__(self) -> None:
        self.low, self.high = math.inf, -math.inf
        self._bins = self._counts = torch.zeros(0, dtype=torch.int64)  # those that are not empty, which are few

    def add(self, x: torch.Tensor) -> None:
        """Takes finite values. Zeros are not binned, since zero is represented exactly."""
        if x.numel():
            self.low, self.high = min(self.low, float(x.amin())), max(self.high, float(x.amax()))
            counts = torch.zeros(_BINS, dtype=torch.int64).index_put_((self._bins,), self._counts)
            for (chunk,) in chunks(x.flatten()):
                counts += torch.bincount(chunk.float().view(torch.int32) >> 16 & _BINS - 1, minlength=_BINS)
            counts[:: _BINS // 2] = 0
            self._bins = counts.nonzero().flatten()
            self._counts = counts[self._bins]

    @property
    def is_flat(self) -> bool:
        """Whether the values are all alike, or so near 0 that no scale tells them apart."""
        return self.low >= self.high or max(-self.low, self.high) < 255 * LEAST_SCALE

    def best_range(self) -> ActivationRange:
        """The one with the least squared error. A narrower range clips more values, and rounds the others less."""
        bins, counts = self._bins, self._counts.double()
        if not len(bins):
            return ActivationRange(1 / 255, 0, 0.0)
        values = (
            (bins << 16 | 1 << 15)
            .to(torch.int32)
            .view(torch.float32)
            .double()
            .clamp(min(self.low, 0), max(self.high, 0))
        )
        lows, highs = min(self.low, 0) * _CLIPPINGS, max(self.high, 0) * _CLIPPINGS
        below = (lows[:, None] - values).clamp(min=0).square() @ counts
        above = (values - highs[:, None]).clamp(min=0).square() @ counts
        steps = (highs - lows[:, None]) / 255
        errors = below[:, None] + above + counts.sum() * steps.square() / 12
        i, j = divmod(int(errors.argmin()), len(highs))
        scale = max(float(steps[i, j]), LEAST_SCALE)
        return ActivationRange(
            scale, round(-float(lows[i]) / scale), math.sqrt(errors[i, j] / (values.square() @ counts))
        )
