"""Matrix products, activations, normalisations and attention."""

from __future__ import annotations

import math
from typing import Any

from nox import symbolic as S
from nox.api.factories.arithmetic import where
from nox.api.factories.creation import full
from nox.api.factories.selection import as_indices
from nox.api.factories.shaping import broadcast_tensors
from nox.api.factories.support import (
    as_axis,
    as_count,
    as_dims,
    builder,
    emit,
    factory,
    in_float32,
    one_of,
    promote,
    tensor,
)
from nox.api.tensor import Tensor
from nox.dtypes import DataType
from nox.errors import ShapeError
from nox.ops import linear as primitives
from nox.ops import views

__all__ = [
    "addmm", "batch_norm", "bmm", "celu", "cosine_similarity", "cross_entropy", "dot", "elu", "gelu", "glu",
    "group_norm", "hardsigmoid", "hardswish", "hardtanh", "instance_norm", "l1_loss", "layer_norm", "leaky_relu",
    "linear", "logsigmoid", "matmul", "mish", "mm", "mse_loss", "mv", "nll_loss", "normalize", "outer", "prelu", "relu",
    "relu6", "rms_norm", "scaled_dot_product_attention", "selu", "sigmoid", "silu", "softplus", "softsign",
]  # fmt: skip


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
def addmm(input: Any, mat1: Any, mat2: Any, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta * input + alpha * (mat1 @ mat2)`. With `beta` 0, `input` is not read."""
    product = matmul(mat1, mat2) * alpha
    return product if beta == 0 else product + (promote(product, input)[1] * beta).expand(product.dims)


@factory
def outer(input: Tensor, vec2: Any) -> Tensor:
    """The product of each element of one vector with each of another."""
    a, b = promote(input, vec2)
    if (a.ndim, b.ndim) != (1, 1):
        raise ShapeError(f"{builder().where}outer takes two vectors, not {a!r} and {b!r}")
    return a.unsqueeze(1) * b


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


@in_float32
def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return 1 / (1 + (-input).exp())


@in_float32
def silu(input: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    return input / (1 + (-input).exp())


@in_float32
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """The Gaussian error linear unit, exact or with `approximate="tanh"`."""
    one_of("approximate", approximate, ("none", "tanh"))
    if approximate == "tanh":
        return 0.5 * input * (1 + (math.sqrt(2 / math.pi) * (input + 0.044715 * input**3)).tanh())
    return 0.5 * input * (1 + (input * math.sqrt(0.5)).erf())


@in_float32
def elu(input: Tensor, alpha: float = 1.0) -> Tensor:
    """`alpha * (exp(x) - 1)` for the negative elements."""
    return where(input < 0, alpha * input.expm1(), input)


@in_float32
def celu(input: Tensor, alpha: float = 1.0) -> Tensor:
    """`alpha * (exp(x / alpha) - 1)` for the negative elements."""
    return where(input < 0, alpha * (input / alpha).expm1(), input)


@in_float32
def selu(input: Tensor) -> Tensor:
    """The self-normalising `elu`."""
    return 1.0507009873554805 * elu(input, 1.6732632423543772)


@factory
def prelu(input: Tensor, weight: Any) -> Tensor:
    """`leaky_relu` with one slope, or one for each channel."""
    slopes = promote(input, weight)[1]
    return leaky_relu(input, slopes.reshape(()) if S.product(slopes.dims) == 1 else per_channel(input, slopes)[0])


@in_float32
def softsign(input: Tensor) -> Tensor:
    """`x / (1 + abs(x))`."""
    return input / (1 + input.abs())


@in_float32
def logsigmoid(input: Tensor) -> Tensor:
    """`log(sigmoid(x))`, without underflow."""
    return -softplus(-input)


@in_float32
def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half of an axis, gated by the sigmoid of the second."""
    signal, gate = input.split([input.dims[as_axis(dim, input.ndim)] // 2] * 2, dim)
    return signal * sigmoid(gate)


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


@in_float32
def normalize(input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Tensor:
    """Divides by the p-norm along an axis."""
    return input / input.norm(p, dim, True).maximum(eps)


@in_float32
def cosine_similarity(input: Tensor, other: Any, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between the vectors along an axis."""
    a, b = broadcast_tensors(*promote(input, other))
    return (normalize(a, 2, dim, eps) * normalize(b, 2, dim, eps)).sum(dim)


def _standardised(x: Tensor, axes: Any, eps: float) -> Tensor:
    deviation = x - x.mean(axes, True)
    return deviation * (deviation.square().mean(axes, True) + eps).rsqrt()


def _affine(x: Tensor, weight: Any, bias: Any) -> Tensor:
    scaled = x if weight is None else x * promote(x, weight)[1].expand(x.dims)
    return scaled if bias is None else scaled + promote(x, bias)[1].expand(x.dims)


def per_channel(x: Tensor, *vectors: Any) -> list[Any]:
    """Vectors with one element for each channel of `x`, shaped to broadcast against it. None stays."""
    problem = "expected one value for each channel"
    if x.ndim < 2:
        raise ShapeError(f"{builder().where}expected a batch axis and a channel axis, not {x!r}")
    fitted = (v if v is None else emit(views.conform, promote(x, v)[1], x.dims[1:2], problem) for v in vectors)
    return [v if v is None else v.reshape([*v.dims, *[1] * (x.ndim - 2)]) for v in fitted]


def _last_axes(x: Tensor, normalized_shape: Any) -> list[int]:
    shape = as_dims(normalized_shape)
    lead = max(x.ndim - len(shape), 0)
    emit(views.conform, x, x.dims[:lead] + shape, "the input does not end in normalized_shape")
    return list(range(lead, x.ndim))


@in_float32
def layer_norm(input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    """Gives the last axes mean 0 and variance 1, and then scales and shifts."""
    return _affine(_standardised(input, _last_axes(input, normalized_shape), eps), weight, bias)


@in_float32
def rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: float = 2.0**-23) -> Tensor:
    """Gives the last axes a mean square of 1, and then scales."""
    return _affine(input * (input.square().mean(_last_axes(input, normalized_shape), True) + eps).rsqrt(), weight, None)


@in_float32
def group_norm(input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    """Standardises each group of channels of each sample."""
    channels, count = input.dims[as_axis(1, input.ndim)], as_count("num_groups", num_groups)
    builder().require(S.eq(channels % count, 0), f"{count} groups do not divide ", channels, " channels")
    groups = input.unflatten(1, (count, channels // count))
    result = _standardised(groups, range(2, groups.ndim), eps).reshape(input.dims)
    return _affine(result, *per_channel(input, weight, bias))


@in_float32
def instance_norm(input: Tensor, *, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    """Standardises each channel of each sample."""
    return _affine(_standardised(input, range(2, input.ndim), eps), *per_channel(input, weight, bias))


@in_float32
def batch_norm(
    input: Tensor, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None, *, eps: float = 1e-5
) -> Tensor:
    """Normalises each channel by given statistics, as in inference."""
    if running_mean is None or running_var is None:
        raise ShapeError(f"{builder().where}batch_norm needs running_mean and running_var; nox does not train")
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
    if min(query.ndim, key.ndim, value.ndim) < 2 + enable_gqa:
        raise ShapeError(f"{builder().where}expected [..., heads, length, depth], not {query!r}, {key!r} and {value!r}")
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


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    one_of("reduction", reduction, ("none", "mean", "sum"))
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


@in_float32
def mse_loss(input: Tensor, target: Any, *, reduction: str = "mean") -> Tensor:
    """The squared differences."""
    return _reduced((input - target).square(), reduction)


@in_float32
def l1_loss(input: Tensor, target: Any, *, reduction: str = "mean") -> Tensor:
    """The absolute differences."""
    return _reduced((input - target).abs(), reduction)


@in_float32
def nll_loss(
    input: Tensor, target: Tensor, weight: Any = None, *, ignore_index: int | None = -100, reduction: str = "mean"
) -> Tensor:
    """Minus the element of `[N, C, ...]` that each class of `[N, ...]` names. The mean is weighted."""
    axis = as_axis(min(input.ndim - 1, 1), input.ndim)
    classes = emit(
        views.conform,
        as_indices(target).cast("int64"),
        input.dims[:axis] + input.dims[axis + 1 :],
        "the target does not fit",
    )
    ignored = classes.zeros_like(dtype=bool) if ignore_index is None else classes == ignore_index
    # A negative class must fail like any other that is out of range, and not count from the end.
    classes = where(ignored, 0, where(classes < 0, classes - input.dims[axis], classes))
    weights = (
        classes.ones_like(dtype=input.dtype) if weight is None else promote(input, weight)[1].index_select(0, classes)
    )
    losses = where(ignored, 0, -input.gather(axis, classes.unsqueeze(axis)).squeeze(axis) * weights)
    return losses.sum() / where(ignored, 0, weights).sum() if reduction == "mean" else _reduced(losses, reduction)


@in_float32
def cross_entropy(
    input: Tensor, target: Tensor, weight: Any = None, *, ignore_index: int | None = -100, reduction: str = "mean"
) -> Tensor:
    """`nll_loss` of the `log_softmax` over the classes."""
    logarithms = input.log_softmax(min(input.ndim - 1, 1))
    return nll_loss(logarithms, target, weight, ignore_index=ignore_index, reduction=reduction)


mm, bmm, mv, dot = matmul, matmul, matmul, matmul
