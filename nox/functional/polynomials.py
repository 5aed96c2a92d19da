"""Polynomials, which stand in for smooth functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.polynomial import chebyshev

from nox.graph.tensor import Tensor


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """By Horner's rule. The constant term comes first."""
    *lower, highest = coefficients
    return functools.reduce(lambda total, c: total * x + c, reversed(lower), x.full_like(highest))


@functools.cache
def fitted(curve: Callable[[torch.Tensor], torch.Tensor], degree: int) -> list[float]:
    """The coefficients of the polynomial that meets `curve` at the Chebyshev points between -1 and 1."""

    def on_arrays(u: Any) -> Any:
        return curve(torch.from_numpy(u)).numpy()

    return list(map(float, chebyshev.cheb2poly(chebyshev.chebinterpolate(on_arrays, degree))))
