"""The complementary error function, which `1 - erf(x)` cannot give in its tail."""

from __future__ import annotations

import functools
from typing import Any

import torch
from numpy.polynomial import chebyshev

from nox.dtypes import DataType
from nox.functional.arithmetic import where
from nox.functional.promotion import in_float32
from nox.graph.tensor import Tensor

__all__ = ["erfc"]

_DEGREES = {DataType.FLOAT32: 10, DataType.FLOAT64: 24}


@in_float32
def erfc(input: Tensor) -> Tensor:
    """`1 - erf(x)`, with a small relative error even where it is tiny."""
    t = 2 / (2 + input.abs())
    u = 2 * t - 1
    curve = functools.reduce(lambda total, c: total * u + c, _coefficients(_DEGREES[input.dtype]), input.zeros_like())
    tail = (-input * input).exp() * t * curve
    return where(input < 0, 2 - tail, where(input == 0, 1, tail))


@functools.cache
def _coefficients(degree: int) -> list[float]:
    """Of the polynomial in `u` that is `exp(x * x) * erfc(x) / t`, a smooth curve from 0.28 to 1. Highest first."""

    def curve(u: Any) -> Any:
        t = torch.from_numpy((u + 1) / 2)
        return (torch.special.erfcx(2 / t - 2) / t).numpy()

    return list(map(float, chebyshev.cheb2poly(chebyshev.chebinterpolate(curve, degree))[::-1]))
