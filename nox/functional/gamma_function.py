"""The logarithm of the gamma function, and its derivative. Terms cancel near their zeros, so both use float64."""

from __future__ import annotations

import functools
import math

import torch

from nox.functional.arithmetic import add, mul, where
from nox.functional.gradients import stopped
from nox.functional.polynomials import fitted, polynomial
from nox.functional.promotion import in_float32
from nox.graph.tensor import Tensor

__all__ = ["digamma", "lgamma"]

_LARGE = 10  # from here on the asymptotic series are exact in float64
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}


def _curve(u: torch.Tensor) -> torch.Tensor:
    """`lgamma(2 + t) / t`, where `t = u / 2`."""
    x = 2 + u / 2
    return x.lgamma() / (x - 2)


@in_float32
def lgamma(input: Tensor) -> Tensor:
    """The logarithm of the magnitude of the gamma function."""
    x = input.cast("float64")
    is_reflected = x < -0.5
    y = where(is_reflected, -x, x)
    n = y.round()
    t = y - n
    # gamma(z + 1) = z * gamma(z) leads from 2 + t up or down to n + t. The degree is odd, so no node lies at 0.
    rising = functools.reduce(mul, (where(n > k, t + k, 1) for k in range(2, _LARGE)))
    shift = where(n == 0, -t.abs().log(), rising.log()) - where(n < 2, t.log1p(), 0)
    small = t * polynomial(2 * t, fitted(_curve, 17)) + shift
    far = stopped(y, y < _LARGE)
    series = polynomial(1 / (far * far), [b / (k * (k - 1)) for k, b in _BERNOULLI.items()]) / far
    large = (far - 0.5) * (far.log() - 1) + (math.log(2 * math.pi) - 1) / 2 + series
    direct = where(y < _LARGE, small, large)
    reflected = -stopped(y * (math.pi * t).sin().abs() / math.pi, ~is_reflected).log() - direct
    return where(x.isinf() | ((x < 0) & (t == 0)), math.inf, where(is_reflected, reflected, direct))


@in_float32
def digamma(input: Tensor) -> Tensor:
    """The derivative of `lgamma`."""
    x = input.cast("float64")
    y = where(x < 0, 1 - x, x)
    large = y + _LARGE
    series = polynomial(1 / (large * large), [0, *(b / k for k, b in _BERNOULLI.items())])
    direct = large.log() - 0.5 / large - series - functools.reduce(add, (1 / (y + k) for k in range(1, _LARGE)), 1 / y)
    t = stopped(x - x.round(), x >= 0)
    return where(x < 0, where(t == 0, math.nan, direct - math.pi / (math.pi * t).tan()), direct)
