"""Normalisations. Each computes in at least float32 and rounds once."""

from __future__ import annotations

import nox
from nox import symbolic as S
from nox.functional.support import as_axis, value
from nox.graph.tensor import Tensor
from nox.onnx.operator import ONNXNode, operator
from nox.onnx.operators.common import choice, element_type
from nox.ops.views import Reshape


@operator("BatchNormalization")
def batch_normalization(
    node: ONNXNode, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor
) -> tuple[Tensor, ...] | Tensor:
    """Before opset 14, asking for the statistics is what selects training."""
    wide = x.cast(x.dtype.compute)
    if not node.get("spatial", 1):  # each position of each channel has statistics of its own
        wide = wide.reshape(x.dims[0], S.product(x.dims[1:]))
    used = mean.flatten(), variance.flatten()
    training = node["training_mode"] if node.opset >= 14 else any(node.wanted[1:])
    if training:
        others = [axis for axis in range(wide.ndim) if axis != 1]
        used = wide.mean(others), wide.var(others, unbiased=False)
    y = wide.batch_norm(*used, scale.flatten(), bias.flatten(), eps=node["epsilon"]).reshape(x.dims).cast(x.dtype)
    if not training:
        return y
    seen = [new.reshape(mean.dims) for new in used]
    running = [old * node["momentum"] + new * (1 - node["momentum"]) for old, new in zip((mean, variance), seen)]
    return (y, *(each.cast(mean.dtype) for each in (*running, *seen)))[: len(node.wanted)]


@operator("InstanceNormalization")
def instance_normalization(node: ONNXNode, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """torch exports a group norm as this, on a reshape that would put a channels-last tensor into another order."""
    whole = Tensor.of(value(x).behind(Reshape))
    if x.ndim == 3 and whole.ndim > 2 and whole.dims != x.dims and whole.dims[0] == x.dims[0]:
        match x.dims[1], whole.dims[1]:
            case int(groups), int(channels) if 0 < groups <= channels and channels % groups == 0:
                scale, bias = (vector.repeat_interleave(channels // groups) for vector in (scale, bias))
                return whole.group_norm(groups, scale, bias, node["epsilon"]).reshape(x.dims)
    return x.instance_norm(weight=scale, bias=bias, eps=node["epsilon"])


@operator("GroupNormalization")
def group_normalization(node: ONNXNode, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    groups = node["num_groups"]
    if node.opset < 21 and groups > 0:  # one scale and one bias for each group, not for each channel
        scale, bias = (each.repeat_interleave(x.dims[as_axis(1, x.ndim)] // groups) for each in (scale, bias))
    return x.group_norm(groups, scale, bias, node["epsilon"])


@operator("LayerNormalization")
def layer_normalization(node: ONNXNode, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> tuple[Tensor, ...]:
    first = x.ndim if node["axis"] == x.ndim else as_axis(node["axis"], x.ndim)
    y = x.layer_norm(x.dims[first:], scale, bias, node["epsilon"])
    if len(node.wanted) == 1:
        return (y,)
    wide, axes, stash = x.cast(x.dtype.compute), range(first, x.ndim), element_type(node["stash_type"])
    inverse_deviation = (wide.var(axes, unbiased=False, keepdim=True) + node["epsilon"]).rsqrt()
    return (y, wide.mean(axes, True).cast(stash), inverse_deviation.cast(stash))[: len(node.wanted)]


@operator("RMSNormalization")
def rms_normalization(node: ONNXNode, x: Tensor, scale: Tensor) -> Tensor:
    wide = x.cast(x.dtype.compute)
    return wide.rms_norm(x.dims[as_axis(node["axis"], x.ndim) :], scale, node["epsilon"]).cast(scale.dtype)


@operator("MeanVarianceNormalization")
def mean_variance_normalization(node: ONNXNode, x: Tensor) -> Tensor:
    wide, axes = x.cast(x.dtype.compute), node["axes"] or None
    deviation = wide.std(axes, unbiased=False, keepdim=True)
    return ((wide - wide.mean(axes, True)) / (deviation + float(node.get("epsilon", 1e-9)))).cast(x.dtype)


@operator("LpNormalization")
def lp_normalization(node: ONNXNode, x: Tensor) -> Tensor:
    wide = x.cast(x.dtype.compute)
    norm = wide.norm(choice(node, "p", (1, 2)), node["axis"], True)
    return nox.where(norm == 0, 0, wide / norm).cast(x.dtype)


@operator("LRN")
def local_response_normalization(node: ONNXNode, x: Tensor) -> Tensor:
    wide, size = x.cast(x.dtype.compute), node["size"]
    squares = wide.square().pad([0, 0] * (x.ndim - 2) + [(size - 1) // 2, size // 2]).unfold(1, size, 1).sum(-1)
    return nox.div(wide, (node["bias"] + node["alpha"] / size * squares) ** node["beta"]).cast(x.dtype)
