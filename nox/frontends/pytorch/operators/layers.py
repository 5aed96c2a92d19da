"""Matmuls, convolution, sampling on a grid and losses."""

from __future__ import annotations

from typing import Any

from nox import functional as F
from nox.frontends.pytorch.operators.table import aten, same_as_factory
from nox.graph.tensor import Tensor

same_as_factory("bmm dot linear matmul mm mv")
aten("einsum")(lambda equation, tensors, path=None: F.einsum(equation, tensors))
aten("_int_mm")(lambda a, b: a.cast("int32") @ b.cast("int32"))


@aten("addmm")
def addmm(x: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    """torch converts `alpha` and `beta` to the operands' type."""
    if not a.dtype.is_float:
        factors = {name: int(n) if isinstance(n, float) else n for name, n in factors.items()}
    return F.addmm(x, a, b, **factors)


@aten("addbmm")
def addbmm(x: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    return addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)


@aten("_trilinear")
def trilinear(a: Tensor, b: Tensor, c: Tensor, *axes: Any) -> Tensor:
    """Behind `nn.Bilinear`. `axes` lists the axes that each operand lacks, and then those that are summed."""
    rank = a.ndim + len(axes[0])
    names = ("".join(chr(ord("a") + i) for i in range(rank) if not {i, i - rank} & {*each}) for each in axes[:4])
    return F.einsum("{},{},{}->{}".format(*names), a, b, c)


@aten("conv_tbc")
def conv_over_time(x: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Tensor:
    return F.conv(x.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=pad).permute(2, 0, 1)


@aten("convolution _convolution")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
    *cudnn_settings: bool,
) -> Tensor:
    if transposed:
        return F.conv_transpose(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return F.conv(x, weight, bias, stride, padding, dilation, groups)


aten("affine_grid_generator")(F.affine_grid)


@aten("grid_sampler_2d grid_sampler_3d")
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return x.grid_sample(grid, modes[mode], paddings[padding], align_corners)


_REDUCTIONS = ("none", "mean", "sum")


@aten("cross_entropy_loss")
def cross_entropy(
    x: Tensor, target: Tensor, weight: Any = None, reduction: int = 1, ignore_index: Any = -100, smoothing: float = 0
) -> Tensor:
    options: dict[str, Any] = {"ignore_index": ignore_index, "reduction": _REDUCTIONS[reduction]}
    return F.cross_entropy(x, _labels(x, target), weight, label_smoothing=smoothing, **options)


@aten("nll_loss_nd")
def nll_loss(x: Tensor, target: Tensor, weight: Any = None, reduction: int = 1, ignore_index: Any = -100) -> Tensor:
    return F.nll_loss(x, _labels(x, target), weight, ignore_index=ignore_index, reduction=_REDUCTIONS[reduction])


def _labels(x: Tensor, target: Tensor) -> Tensor:
    """One sample may have a vector of one class."""
    return target.reshape(()) if x.ndim == 1 and not target.dtype.is_float else target
