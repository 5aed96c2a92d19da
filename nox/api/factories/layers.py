"""Matrix products, activations, normalisations and attention."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from nox import symbolic as S
from nox.api.factories.arithmetic import where
from nox.api.factories.creation import full
from nox.api.factories.support import as_dims, as_float, builder, emit, factory, promote, tensor
from nox.api.tensor import Tensor
from nox.dtypes import DataType
from nox.errors import ShapeError
from nox.ops import linear as primitives
from nox.ops import views

__all__ = [
    "batch_norm", "bmm", "elu", "gelu", "group_norm", "hardsigmoid", "hardswish", "hardtanh", "instance_norm",
    "layer_norm", "leaky_relu", "linear", "matmul", "mish", "mm", "normalize", "relu", "relu6", "rms_norm",
    "scaled_dot_product_attention", "sigmoid", "silu", "softplus",
]  # fmt: skip


def _in_float32(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A factory that computes on its first argument in at least float32, and rounds once."""

    @functools.wraps(function)
    def widened(input: Any, *args: Any, **kwargs: Any) -> Tensor:
        x = as_float(input)
        return function(x.cast(x.dtype.compute), *args, **kwargs).cast(x.dtype)

    return factory(widened)


@factory
def matmul(a: Any, b: Any) -> Tensor:
    """The matrix product, with torch's rules for vectors and for stacks."""
    x, y = promote(a, b)
    if not x.ndim or not y.ndim or x.dtype is DataType.BOOL:
        raise ShapeError(f"{builder().where}matmul takes numbers of rank 1 or more, not {x!r} and {y!r}")
    product = emit(primitives.matmul, x.unsqueeze(0) if x.ndim == 1 else x, y.unsqueeze(1) if y.ndim == 1 else y)
    *stack, rows, columns = product.dims
    return product.reshape([*stack, *[rows] * (x.ndim > 1), *[columns] * (y.ndim > 1)])


@factory
def linear(input: Tensor, weight: Any, bias: Any = None) -> Tensor:
    """`input @ weight.T + bias`."""
    x, w = promote(input, weight)
    return matmul(x, w.T) if bias is None else matmul(x, w.T) + bias


@factory
def relu(input: Any) -> Tensor:
    """`max(x, 0)`."""
    return tensor(input).maximum(0)


@factory
def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """Clamps."""
    return input.clamp(min_val, max_val)


@factory
def relu6(input: Tensor) -> Tensor:
    """Clamps between 0 and 6."""
    return input.clamp(0, 6)


@factory
def leaky_relu(input: Tensor, negative_slope: Any = 0.01) -> Tensor:
    """Scales the negative elements."""
    return where(input < 0, input * negative_slope, input)


@_in_float32
def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return 1 / (1 + (-input).exp())


@_in_float32
def silu(input: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    return input / (1 + (-input).exp())


@_in_float32
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """The Gaussian error linear unit, exact or with `approximate="tanh"`."""
    if approximate not in ("none", "tanh"):
        raise ShapeError(f"{builder().where}approximate is {approximate!r}; use 'none' or 'tanh'")
    if approximate == "tanh":
        return 0.5 * input * (1 + (math.sqrt(2 / math.pi) * (input + 0.044715 * input**3)).tanh())
    return 0.5 * input * (1 + (input * math.sqrt(0.5)).erf())


@_in_float32
def elu(input: Tensor, alpha: float = 1.0) -> Tensor:
    """`alpha * (exp(x) - 1)` for the negative elements."""
    return where(input < 0, alpha * input.expm1(), input)


@_in_float32
def softplus(input: Tensor, beta: float = 1.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, without overflow."""
    scaled = input * beta
    return (scaled.maximum(0) + (-scaled.abs()).exp().log1p()) / beta


@_in_float32
def mish(input: Tensor) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return input * softplus(input).tanh()


@_in_float32
def hardsigmoid(input: Tensor) -> Tensor:
    """`relu6(x + 3) / 6`."""
    return relu6(input + 3) / 6


@_in_float32
def hardswish(input: Tensor) -> Tensor:
    """`x * hardsigmoid(x)`."""
    return input * hardsigmoid(input)


@_in_float32
def normalize(input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Tensor:
    """Divides by the p-norm along an axis."""
    return input / input.norm(p, dim, True).maximum(eps)


def _standardised(x: Tensor, axes: Any, eps: float) -> Tensor:
    deviation = x - x.mean(axes, True)
    return deviation * (deviation.square().mean(axes, True) + eps).rsqrt()


def _affine(x: Tensor, weight: Any, bias: Any) -> Tensor:
    scaled = x if weight is None else x * weight
    return scaled if bias is None else scaled + bias


def per_channel(x: Tensor, *vectors: Any) -> list[Any]:
    """Vectors with one element for each channel of `x`, shaped to broadcast against it. None stays."""
    problem = "expected one value for each channel"
    fitted = (v if v is None else emit(views.conform, promote(x, v)[1], x.dims[1:2], problem) for v in vectors)
    return [v if v is None else v.reshape([*v.dims, *[1] * (x.ndim - 2)]) for v in fitted]


def _last_axes(x: Tensor, normalized_shape: Any) -> list[int]:
    shape = as_dims(normalized_shape)
    lead = max(x.ndim - len(shape), 0)
    emit(views.conform, x, x.dims[:lead] + shape, "the input does not end in normalized_shape")
    return list(range(lead, x.ndim))


@_in_float32
def layer_norm(input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    """Gives the last axes mean 0 and variance 1, and then scales and shifts."""
    return _affine(_standardised(input, _last_axes(input, normalized_shape), eps), weight, bias)


@_in_float32
def rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: float = 2.0**-23) -> Tensor:
    """Gives the last axes a mean square of 1, and then scales."""
    return _affine(input * (input.square().mean(_last_axes(input, normalized_shape), True) + eps).rsqrt(), weight, None)


@_in_float32
def group_norm(input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    """Standardises each group of channels of each sample."""
    groups = input.unflatten(1, (num_groups, input.dims[1] // num_groups))
    result = _standardised(groups, range(2, groups.ndim), eps).reshape(input.dims)
    return _affine(result, *per_channel(input, weight, bias))


@_in_float32
def instance_norm(input: Tensor, *, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    """Standardises each channel of each sample."""
    return _affine(_standardised(input, range(2, input.ndim), eps), *per_channel(input, weight, bias))


@_in_float32
def batch_norm(
    input: Tensor, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None, *, eps: float = 1e-5
) -> Tensor:
    """Normalises each channel by given statistics, as in inference."""
    mean, variance, weight, bias = per_channel(input, running_mean, running_var, weight, bias)
    scale = _affine((variance + eps).rsqrt(), weight, None)
    return input * scale + _affine(-mean, scale, bias)


@factory
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    *,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention over `[..., heads, length, depth]`. A bool mask says what may be seen; a float mask is added."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.dims[-3] // S.maximum(x.dims[-3], 1), -3) for x in (key, value))
    scale = full((), query.dims[-1], "float32", query.device).rsqrt().cast(query.dtype) if scale is None else scale
    scores = matmul(query, key.transpose(-1, -2)) * scale
    if is_causal:
        scores = where(full(scores.dims[-2:], True, device=query.device).tril(), scores, -math.inf)
    if attn_mask is not None:
        mask = tensor(attn_mask)
        scores = where(mask, scores, -math.inf) if mask.dtype is DataType.BOOL else scores + mask.cast(scores.dtype)
    weights = scores.softmax(-1)
    if attn_mask is not None:  # as in torch, a row that sees nothing gives zeros
        weights = where(scores.cast(scores.dtype.compute).amax(-1, True) == -math.inf, 0, weights)
    return matmul(weights, value)


mm, bmm = matmul, matmul
