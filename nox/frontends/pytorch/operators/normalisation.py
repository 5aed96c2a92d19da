"""Normalisations. Their results after the first are statistics, which are built only if a graph uses them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from nox import functional as F
from nox.frontends.pytorch.operators.table import ModelRefused, aten, with_node
from nox.functional.normalisation import per_channel
from nox.graph.tensor import Tensor


def _uses_statistics(node: fx.Node) -> bool:
    return any(user.op == "output" or user.args[1] != 0 for user in node.users)


def _statistics(x: Tensor, axes: Sequence[int], eps: float, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The mean, and 1 over the standard deviation."""
    wide = x.cast(x.dtype.compute)
    return wide.mean(axes, keepdim), (wide.var(axes, False, keepdim) + eps).rsqrt()


@aten("layer_norm")
def layer_norm(x: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Tensor:
    return x.layer_norm(shape, weight, bias, eps)


@aten("native_layer_norm")
@with_node
def native_layer_norm(node: fx.Node, x: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    y = x.layer_norm(shape, weight, bias, eps)
    if not _uses_statistics(node):
        return y, None, None
    return y, *map(F.detach, _statistics(x, range(-len(shape), 0), eps, True))


@aten("rms_norm")
def rms_norm(x: Tensor, shape: Any, weight: Any = None, eps: float | None = None) -> Tensor:
    return x.rms_norm(shape, weight, _rms_eps(x, eps))


@aten("_fused_rms_norm")
def fused_rms_norm(x: Tensor, shape: Any, weight: Any, eps: float | None) -> tuple[Tensor, Tensor]:
    squares = x.cast(x.dtype.compute).square().mean(range(-len(shape), 0), True)
    return rms_norm(x, shape, weight, eps), (squares + _rms_eps(x, eps)).rsqrt()


def _rms_eps(x: Tensor, eps: float | None) -> float:
    return torch.finfo(x.dtype.compute.torch).eps if eps is None else eps


@aten("native_group_norm")
@with_node
def group_norm(
    node: fx.Node, x: Tensor, weight: Any, bias: Any, n: Any, c: Any, area: Any, groups: int, eps: float
) -> Any:
    y = x.group_norm(groups, weight, bias, eps)
    if not _uses_statistics(node):
        return y, None, None
    return y, *_statistics(x.reshape(n, groups, c // groups * area), [2], eps)


@aten("native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional")
@with_node
def batch_norm(
    node: fx.Node,
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Any]:
    """The result, the statistics that it used, and the next running statistics."""
    if not training:
        y = x.batch_norm(mean, variance, weight, bias, eps=eps)
        if not _uses_statistics(node):
            return [y, *[None] * 4]
        is_saved = node.meta["val"][1].device.type != "cpu"
        return [y, *((mean, (variance + eps).rsqrt()) if is_saved else [F.zeros(0)] * 2), mean, variance]
    wide, axes = x.cast(x.dtype.compute), [0, *range(2, x.ndim)]
    results = [
        _by_batch(wide, *_statistics(x, axes, eps, True), weight, bias).cast(x.dtype),
        *map(F.detach, _statistics(x, axes, eps)),
    ]
    if mean is None:
        return results
    if len(node.meta["val"]) == len(results):
        raise ModelRefused("torch's trace hides this write to running statistics; use nn.functional.batch_norm")
    return [*results, mean.lerp(wide.mean(axes), momentum), variance.lerp(wide.var(axes), momentum)]


def _by_batch(x: Tensor, mean: Tensor, scale: Tensor, weight: Any, bias: Any) -> Tensor:
    """The mean goes first, or the weight's gradient would lose digits. Fusion would store a shared `x - mean`."""
    weight, bias = per_channel(x, weight, bias)
    y = (mean - x) * -(scale if weight is None else scale * weight)
    return y if bias is None else y + bias


@aten("_native_batch_norm_legit_no_training")
@with_node
def batch_norm_in_inference(
    node: fx.Node, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: float
) -> Any:
    return batch_norm(node, x, weight, bias, mean, variance, False, *rest)


@aten("_native_batch_norm_legit.no_stats")
@with_node
def batch_norm_by_batch(node: fx.Node, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    """Also instance norm, which torch writes as this over a batch of one."""
    return batch_norm(node, x, weight, bias, None, None, *rest)
