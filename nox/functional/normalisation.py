"""Normalisations."""

from __future__ import annotations

from typing import Any

from nox import symbolic as S
from nox.errors import ShapeError
from nox.functional.promotion import both_in_float32, in_float32, promote
from nox.functional.shaping import broadcast_tensors
from nox.functional.support import as_axis, as_count, as_dims, builder, emit
from nox.graph.tensor import Tensor
from nox.ops import views

__all__ = ["batch_norm", "cosine_similarity", "group_norm", "instance_norm", "layer_norm", "normalize", "rms_norm"]


@in_float32
def normalize(input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Tensor:
    """Divides by the p-norm along an axis."""
    return input / input.norm(p, dim, True).maximum(eps)


@both_in_float32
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
        raise ShapeError(f"{builder().where}batch_norm needs running_mean and running_var")
    mean, variance, weight, bias = per_channel(input, running_mean, running_var, weight, bias)
    scale = _affine((variance + eps).rsqrt(), weight, None)
    return input * scale + _affine(-mean, scale, bias)
