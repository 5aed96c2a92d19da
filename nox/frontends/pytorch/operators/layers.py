"""Matmuls, attention, normalisation, convolution, pooling, sampling on a grid and losses.

None stands for a result that only a backward pass reads.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from nox import functional as F
from nox.errors import UnsupportedError
from nox.frontends.pytorch.operators.table import aten, keep_whole, same_as_factory
from nox.graph.tensor import Tensor

same_as_factory("addmm bmm dot linear matmul mm mv")
same_as_factory(" ".join(f"{kind}_pool{n}d" for kind in ("max", "avg", "adaptive_avg") for n in (1, 2, 3)))
aten("_adaptive_avg_pool2d")(F.adaptive_avg_pool2d)
aten("_adaptive_avg_pool3d")(F.adaptive_avg_pool3d)
aten("max_pool2d_with_indices")(lambda *args: F.max_pool2d(*args, return_indices=True))  # type: ignore[call-overload]
aten("max_pool3d_with_indices")(lambda *args: F.max_pool3d(*args, return_indices=True))  # type: ignore[call-overload]
aten("adaptive_max_pool2d")(lambda x, size: (F.adaptive_max_pool2d(x, size), None))
aten("adaptive_max_pool3d")(lambda x, size: (F.adaptive_max_pool3d(x, size), None))
aten("einsum")(lambda equation, tensors, path=None: F.einsum(equation, tensors))


def refuse_training(layer: str) -> NoReturn:
    raise UnsupportedError(f"{layer} is in training mode, and nox compiles only inference; call model.eval() first")


@aten("native_dropout")
def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if p and train is not False:
        refuse_training("a dropout")
    return x, x.ones_like(dtype="bool")


@aten("scaled_dot_product_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    if dropout_p:
        refuse_training("the dropout of an attention")
    return F.scaled_dot_product_attention(query, key, value, attn_mask, is_causal=is_causal, **options)


# Under torch.compile, attention arrives as the kernel that torch would have picked for the device.
@aten("_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention")
def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float = 0.0, is_causal: bool = False, *_: Any, **options: Any
) -> list[Tensor | None]:
    grouped = query.dims[-3] != key.dims[-3]
    result = attention(query, key, value, dropout_p=dropout_p, is_causal=is_causal, enable_gqa=grouped, **options)
    return [result, *[None] * 8]


@aten("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def biased_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, with_logsumexp: bool, *args: Any, **options: Any
) -> list[Tensor | None]:
    return flash_attention(query, key, value, *args, attn_mask=bias, **options)


@aten("layer_norm")
def layer_norm(x: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Tensor:
    return x.layer_norm(shape, weight, bias, eps)


@aten("rms_norm")
def rms_norm(x: Tensor, shape: Any, weight: Any = None, eps: float | None = None) -> Tensor:
    return x.rms_norm(shape, weight, torch.finfo(x.dtype.compute.torch).eps if eps is None else eps)


aten("native_layer_norm")(lambda *args: (layer_norm(*args), None, None))


@aten("native_group_norm")
def group_norm(x: Tensor, weight: Any, bias: Any, n: Any, c: Any, area: Any, groups: int, eps: float) -> Any:
    return x.group_norm(groups, weight, bias, eps), None, None


@aten("_native_batch_norm_legit_no_training")
def batch_norm(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, momentum: float, eps: float) -> Any:
    return x.batch_norm(mean, variance, weight, bias, eps=eps), None, None


@aten("_native_batch_norm_legit.no_stats")
def batch_norm_by_batch(x: Tensor, weight: Any, bias: Any, training: bool, momentum: float, eps: float) -> Any:
    """Also instance norm, which torch writes as this over a batch of one."""
    wide, axes = x.cast(x.dtype.compute), [0, *range(2, x.ndim)]
    return batch_norm(x, weight, bias, wide.mean(axes), wide.var(axes, False), momentum, eps)


@aten("_native_batch_norm_legit_functional")
def batch_norm_in_training(*_: Any) -> NoReturn:
    refuse_training("a batch norm")


@aten("convolution")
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
) -> Tensor:
    if transposed:
        return F.conv_transpose(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return F.conv(x, weight, bias, stride, padding, dilation, groups)


aten("affine_grid_generator")(F.affine_grid)


@aten("grid_sampler_2d grid_sampler_3d")
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return x.grid_sample(grid, modes[mode], paddings[padding], align_corners)


keep_whole("multilabel_margin_loss", "default")  # torch's decomposition counts each unused label as class 0


@aten("multilabel_margin_loss")
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    """A sample's labels end at its first negative one."""
    scores, labels = (each if each.ndim else each.unsqueeze(0) for each in (x.cast(x.dtype.compute), target))
    is_used, count = (labels < 0).cumsum(-1) == 0, scores.dims[-1]
    own = F.gather(scores, -1, F.where(is_used, labels, 0), wrap=False).unsqueeze(-1)
    is_label = (is_used.unsqueeze(-1) & (labels.unsqueeze(-1) == F.arange(count, device=x.device))).any(-2, True)
    terms = F.where(is_used.unsqueeze(-1) & ~is_label, (1 - own + scores.unsqueeze(-2)).relu(), 0)
    losses = terms.sum((-2, -1)) / count
    return losses.mean() if reduction == 1 else losses.sum() if reduction == 2 else losses
