"""The error function's complements and inverses, each with a small relative error even in its tails."""

from __future__ import annotations

import math

import torch

from nox.dtypes import DataType
from nox.functional.arithmetic import where
from nox.functional.gradients import detach, differentiated_as, stopped
from nox.functional.polynomials import fitted, polynomial
from nox.functional.promotion import in_float32
from nox.graph.tensor import Tensor

__all__ = ["erfc", "erfcx", "erfinv", "log_ndtr", "ndtri"]

_DEGREES = {DataType.FLOAT32: 10, DataType.FLOAT64: 24}
_NEWTON_STEPS = {DataType.FLOAT32: 2, DataType.FLOAT64: 3}  # each doubles the three digits of the first guess
_HALF_ROOT_PI = math.sqrt(math.pi) / 2


def _curve(u: torch.Tensor) -> torch.Tensor:
    """`erfcx(x) / t`, where `t = 2 / (2 + x)` and `u = 2 * t - 1`. It runs smoothly from 0.28 to 1."""
    t = (u + 1) / 2
    return torch.div(torch.special.erfcx(2 / t - 2), t)


def _scaled_tail(x: Tensor) -> Tensor:
    """`erfcx` of numbers that are not negative."""
    t = 2 / (2 + x)
    tail = t * polynomial(2 * t - 1, fitted(_curve, _DEGREES[x.dtype]))
    return differentiated_as(where(x == 0, 1, tail), tail)


def _mirrored(x: Tensor) -> Tensor:
    """`abs(x)` for a function that is smooth at 0, where the gradient of `abs` would be lost."""
    return differentiated_as(x.abs(), where(x < 0, -x, x))


def _exp_of_square(x: Tensor, sign: int) -> Tensor:
    """`exp(sign * x * x)`. The exponential would magnify the square's rounding, so its large part is kept exact."""
    x = x.abs().minimum(30)  # the result is 0 or infinite from here on
    head = (x * 64).floor() / 64
    return (head * head * sign).exp() * ((x - head) * (x + head) * sign).exp()


@in_float32
def erfc(input: Tensor) -> Tensor:
    """`1 - erf(x)`, with a small relative error even where it is tiny."""
    tail = _exp_of_square(input, -1) * _scaled_tail(input.abs())
    return differentiated_as(where(input < 0, 2 - tail, tail), -input.erf())


@in_float32
def erfcx(input: Tensor) -> Tensor:
    """`exp(x * x) * erfc(x)`."""
    tail = _scaled_tail(_mirrored(input))
    return where(input < 0, 2 * _exp_of_square(stopped(input, input >= 0), 1) - tail, tail)


@in_float32
def log_ndtr(input: Tensor) -> Tensor:
    """The logarithm of the probability that a standard normal number lies below `x`."""
    t = input * math.sqrt(0.5)
    scaled = _scaled_tail(_mirrored(t)) / 2
    return where(t < 0, scaled.log() - t * t, (-scaled * _exp_of_square(t, -1)).log1p())


@in_float32
def erfinv(input: Tensor) -> Tensor:
    """The inverse of `erf`."""
    return _as_inverse_of(input, _inverse(input.abs(), 1 - input.abs()).copysign(input))


@in_float32
def ndtri(input: Tensor) -> Tensor:
    """The number below which a standard normal one lies with probability `x`."""
    centred = 2 * input - 1
    return _as_inverse_of(centred, _inverse(centred.abs(), 2 * input.minimum(1 - input)).copysign(centred)) * math.sqrt(
        2
    )


def _as_inverse_of(erf: Tensor, solution: Tensor) -> Tensor:
    """The solution, with the first three derivatives of `erfinv` from its Taylor series, not from Newton's steps."""
    y = detach(solution)
    u = (erf - detach(erf)) * ((y * y).exp() * _HALF_ROOT_PI)
    return differentiated_as(solution, u * (1 + u * (y + u * ((1 + 4 * y * y) / 3))))


def _inverse(erf: Tensor, erfc: Tensor) -> Tensor:
    """The number with this `erf` and `erfc`. Newton's method solves for the smaller of them, which is the exact one."""
    near = erf * _HALF_ROOT_PI * polynomial(erf * erf, [1, math.pi / 12, 7 * math.pi**2 / 480])  # Taylor's series
    log_erfc = erfc.log()
    w = -log_erfc - erf.log1p()
    b = 2 / (math.pi * 0.147) - w / 2
    far = ((b * b + w / 0.147).sqrt() - b).sqrt()  # Winitzki's approximation
    for _ in range(_NEWTON_STEPS[erf.dtype]):
        near = near - (near.erf() - erf) * (near * near).exp() * _HALF_ROOT_PI
        scaled = _scaled_tail(far)
        far = far + (scaled.log() - far * far - log_erfc) * scaled * _HALF_ROOT_PI
    return where(erf < 0.5, near, where(erfc == 0, math.inf, far))
