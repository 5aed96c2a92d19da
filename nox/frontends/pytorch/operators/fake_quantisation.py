"""Fake quantisation: floats that are rounded as quantised values would be, with torch's own order of operations."""

from __future__ import annotations

from typing import Any

import torch

from nox import functional as F
from nox import symbolic as S
from nox.errors import UnsupportedError
from nox.frontends.pytorch.operators.table import aten
from nox.functional.gradients import differentiated_as
from nox.graph.tensor import Tensor
from nox.ops.views import replaced

_LEAST_SCALE = 6.1e-5  # float16's least normal number, as torch's observer rounds it


def _traced_result(x: torch.Tensor, *options: Any) -> torch.Tensor:
    return torch.empty_like(x)


def _traced_with_mask(x: torch.Tensor, *options: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


# torch has no shape rules for these, so it could trace them only for fixed sizes.
for _name, _rule in {
    "aten::fake_quantize_per_tensor_affine_cachemask": _traced_with_mask,
    "aten::fake_quantize_per_channel_affine_cachemask": _traced_with_mask,
    "aten::_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": _traced_with_mask,
    "aten::_fake_quantize_learnable_per_tensor_affine": _traced_result,
    "aten::_fake_quantize_learnable_per_channel_affine": _traced_result,
}.items():
    if not torch._C._dispatch_has_kernel_for_dispatch_key(_name, "Meta"):
        torch.library.register_fake(_name, _rule)


@aten("fake_quantize_per_tensor_affine_cachemask")
def fake_quantise(x: Tensor, scale: Any, zero_point: Any, least: int, most: int) -> tuple[Tensor, Tensor]:
    """Also says which elements were not clamped. A NaN becomes the least value."""
    scale = F.cast(scale, "float32")
    quantised = (x.cast(x.dtype.compute) * (1 / scale)).round() + zero_point
    return _restored(x, quantised, scale, zero_point, least, most)


def _restored(
    x: Tensor, quantised: Tensor, scale: Tensor, zero_point: Any, least: int, most: int
) -> tuple[Tensor, Tensor]:
    """The gradient passes straight through to the elements of `x` that were not clamped."""
    result, mask = (
        (quantised.fmax(least).minimum(most) - zero_point) * scale,
        (quantised >= least) & (quantised <= most),
    )
    return differentiated_as(result, F.where(mask, x, 0)), mask


def _learnt(x: Tensor, result: Tensor, mask: Tensor, scale: Tensor, zero_point: Tensor, factor: float) -> Tensor:
    """The result, with the gradients of learned step size quantisation for the scale and the zero point."""
    passed = F.where(mask, x, 0)
    learnt = scale * F.detach((result - passed) / scale) - F.where(mask, 0, zero_point * F.detach(scale))
    return differentiated_as(result, passed + learnt * factor)


def _along(x: Tensor, axis: int, vector: Tensor) -> Tensor:
    return vector.reshape(replaced((1,) * x.ndim, axis % x.ndim, -1))


@aten("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def switched(x: Tensor, scale: Tensor, zero_point: Tensor, is_on: Tensor, *limits: int) -> tuple[Tensor, Tensor]:
    result, mask = fake_quantise(x, scale.reshape(()), zero_point.reshape(()).cast("int32"), *limits)
    is_off = is_on.reshape(()) == 0
    return F.where(is_off, x, result), mask | is_off


@aten("fake_quantize_per_channel_affine_cachemask")
def per_channel(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, *limits: int) -> tuple[Tensor, Tensor]:
    scale, zero_point = _along(x, axis, scale), _along(x, axis, zero_point)
    if not zero_point.dtype.is_float:
        return fake_quantise(x, scale, zero_point, *limits)
    return _restored(x, (x.cast(x.dtype.compute) * (1 / scale) + zero_point).round(), scale, zero_point, *limits)


@aten("_fake_quantize_learnable_per_tensor_affine")
def learnt_per_tensor(x: Tensor, scale: Tensor, zero_point: Tensor, least: int, most: int, factor: float = 1) -> Tensor:
    result, mask = fake_quantise(x, scale[0], zero_point[0].round().clamp(least, most), least, most)
    return _learnt(x, result, mask, scale[0], zero_point[0], factor)


@aten("_fake_quantize_learnable_per_channel_affine")
def learnt_per_channel(
    x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, least: int, most: int, factor: float = 1
) -> Tensor:
    result, mask = per_channel(x, scale, zero_point.round().clamp(least, most).cast("int32"), axis, least, most)
    return _learnt(x, result, mask, _along(x, axis, scale), _along(x, axis, zero_point), factor)


@aten("_fused_moving_avg_obs_fq_helper_functional")
def observed(
    x: Tensor,
    observes: Tensor,
    quantises: Tensor,
    low: Tensor,
    high: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    rate: float,
    least: int,
    most: int,
    axis: int,
    is_per_channel: bool = False,
    is_symmetric: bool = False,
) -> tuple[Tensor, ...]:
    """The result, its mask, and the observer's four new buffers. Eval mode does not switch an observer off."""
    observes, quantises = observes.reshape(()) != 0, quantises.reshape(()) != 0
    rows = x.movedim(axis, 0) if is_per_channel else x.unsqueeze(0)
    if S.product(low.dims) != rows.dims[0]:
        raise UnsupportedError("an observer would resize its buffers; run the model once before nox takes it")

    def averaged(old: Tensor, seen: Tensor) -> Tensor:
        seen = seen.cast(old.dtype).reshape(old.dims)
        return F.where(observes, F.where(old.isinf(), seen, old + (seen - old) * rate), old)

    others = range(1, rows.ndim)
    low, high = averaged(low, rows.amin(others)), averaged(high, rows.amax(others))
    chosen = zip(_parameters(low, high, least, most, is_symmetric), (scale, zero_point))
    scale, zero_point = (F.where(quantises, new.cast(old.dtype).reshape(old.dims), old) for new, old in chosen)
    if is_per_channel:
        result, mask = per_channel(x, scale, zero_point, axis, least, most)
    else:
        result, mask = fake_quantise(x, scale.reshape(()), zero_point.reshape(()), least, most)
    return F.where(quantises, result, x), mask | ~quantises, low, high, scale, zero_point


def _parameters(low: Tensor, high: Tensor, least: int, most: int, is_symmetric: bool) -> tuple[Tensor, Tensor]:
    """The scale and the zero point with which `least` to `most` span `low` to `high`, and 0."""
    steps = most - least
    is_centred = (low < 0) & (high > 0) & is_symmetric
    below, above = steps // 2 + 1, steps // 2
    step = (-low / below).maximum(high / above).cast("float64")
    low = F.where(is_centred, (step * -below).cast(low.dtype), low.minimum(0)).cast("float64")
    high = F.where(is_centred, (step * above).cast(high.dtype), high.maximum(0)).cast("float64")
    scale = ((high - low) / steps).cast("float32")
    scale = F.where((1 / scale).isinf(), 0.1, scale)
    # Either end gives the zero point but for rounding, which decides a tie. torch takes that with the smaller terms.
    from_low = abs(least) - low / scale < abs(most) + high / scale
    zero_point = F.where(is_centred, (least + most) / 2, F.where(from_low, least - low / scale, most - high / scale))
    return scale.maximum(_LEAST_SCALE), zero_point.clamp(least, most).round()
