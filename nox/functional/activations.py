"""Activations."""

from __future__ import annotations

from typing import Any

from nox import symbolic as S
from nox.functional.arithmetic import clamped, scalar_op, where
from nox.functional.normalisation import per_channel
from nox.functional.promotion import in_float32, promote
from nox.functional.support import as_axis, factory, one_of
from nox.graph.tensor import Tensor

__all__ = [
    "celu", "elu", "gelu", "glu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "logsigmoid", "mish", "prelu",
    "relu", "relu6", "selu", "sigmoid", "silu", "softplus", "softsign",
]  # fmt: skip


@factory
def relu(input: Any) -> Tensor:
    """`max(x, 0)`."""
    return clamped(input, 0, None, passes_at_bounds=False)


@factory
def hardtanh(input: Tensor, min_val: float = -1, max_val: float = 1) -> Tensor:
    """Clamps."""
    return clamped(input, min_val, max_val, passes_at_bounds=False)


@factory
def relu6(input: Tensor) -> Tensor:
    """Clamps between 0 and 6."""
    return hardtanh(input, 0, 6)


@factory
def leaky_relu(input: Tensor, negative_slope: Any = 0.01) -> Tensor:
    """Scales the negative elements."""
    return where(input <= 0, input * negative_slope, input)


@factory
def prelu(input: Tensor, weight: Any) -> Tensor:
    """`leaky_relu` with one slope, or one for each channel."""
    slopes = promote(input, weight)[1]
    return leaky_relu(input, slopes.reshape(()) if S.product(slopes.dims) == 1 else per_channel(input, slopes)[0])


@in_float32
def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return scalar_op("sigmoid", input)


@in_float32
def logsigmoid(input: Tensor) -> Tensor:
    """`log(sigmoid(x))`, without underflow."""
    return 0 - softplus(-input)


@in_float32
def silu(input: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    return scalar_op("silu", input)


@in_float32
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """The Gaussian error linear unit, exact or with `approximate="tanh"`."""
    one_of("approximate", approximate, ("none", "tanh"))
    return scalar_op("gelu_tanh" if approximate == "tanh" else "gelu", input)


@in_float32
def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half of an axis, gated by the sigmoid of the second."""
    signal, gate = input.split([input.dims[as_axis(dim, input.ndim)] // 2] * 2, dim)
    return signal * sigmoid(gate)


def _negative_part(x: Tensor) -> Tensor:
    """An exponential that overflows on the side that is not taken would still make the gradient NaN."""
    return where(x <= 0, x, 0)


@in_float32
def elu(input: Tensor, alpha: float = 1.0) -> Tensor:
    """`alpha * (exp(x) - 1)` for the negative elements."""
    return where(input <= 0, alpha * _negative_part(input).expm1(), input)


@in_float32
def celu(input: Tensor, alpha: float = 1.0) -> Tensor:
    """`alpha * (exp(x / alpha) - 1)` for the negative elements."""
    return where(input <= 0, alpha * (_negative_part(input) / alpha).expm1(), input)


@in_float32
def selu(input: Tensor) -> Tensor:
    """The self-normalising `elu`."""
    return 1.0507009873554805 * elu(input, 1.6732632423543772)


@in_float32
def softsign(input: Tensor) -> Tensor:
    """`x / (1 + abs(x))`."""
    return input / (1 + input.abs())


@in_float32
def softplus(input: Tensor, beta: float = 1.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, without overflow."""
    scaled = input * beta
    return (scaled.maximum(0) + (-scaled.abs()).exp().log1p()) / beta


@in_float32
def mish(input: Tensor) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return input * softplus(input).tanh()


@in_float32
def hardsigmoid(input: Tensor) -> Tensor:
    """`relu6(x + 3) / 6`."""
    return relu6(input + 3) / 6


@in_float32
def hardswish(input: Tensor) -> Tensor:
    """`x * hardsigmoid(x)`."""
    return input * hardsigmoid(input)
