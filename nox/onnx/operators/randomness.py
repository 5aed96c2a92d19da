"""The operators that draw random numbers. They keep to their distributions, but not to any other runtime's sequence."""

from __future__ import annotations

import nox
from nox.functional.creation import extents
from nox.functional.randomness import dropout_with_mask
from nox.functional.support import builder
from nox.graph.tensor import Tensor
from nox.onnx.operator import ONNXNode, operator
from nox.onnx.operators.common import element_type, known

_SPREADS = ("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
DRAWING_OPS = frozenset({*_SPREADS, "Bernoulli", "Multinomial", "Dropout"})
"""A model that has one of these inside a loop needs `nox.generator` called before it."""


@operator(*_SPREADS)
def random(node: ONNXNode, like: Tensor | None = None) -> Tensor:
    shape = node["shape"] if like is None else like.dims
    dtype = element_type(node["dtype"]) if like is None or node.get("dtype") else like.dtype
    if "Uniform" in node.op_type:
        draw, start, scale = nox.rand, node["low"], node["high"] - node["low"]
    else:
        draw, start, scale = nox.randn, node["mean"], node["scale"]
    return nox.cast(draw(shape, dtype=dtype, device=node.device, seed=node.get("seed")) * scale + start, dtype)


@operator("Bernoulli")
def bernoulli(node: ONNXNode, x: Tensor) -> Tensor:
    return nox.bernoulli(x, seed=node.get("seed")).cast(element_type(node["dtype"]) if node.get("dtype") else x.dtype)


@operator("Multinomial")
def multinomial(node: ONNXNode, logits: Tensor) -> Tensor:
    """Each sample is the number of classes whose cumulative weight a uniform draw has passed."""
    builder().require(int(logits.ndim == 2), f"the input is [batch, classes], not of rank {logits.ndim}")
    edges = logits.cast(logits.dtype.compute).softmax(1).cumsum(1).unsqueeze(1)
    shape = extents(logits.dims[0], node["sample_size"], 1)
    draws = nox.rand(shape, dtype=edges.dtype, device=logits.device, seed=node.get("seed")) * edges[..., -1:]
    return (edges[..., :-1] <= draws).sum(-1).cast(element_type(node["dtype"]))


@operator("Dropout")
def dropout(
    node: ONNXNode, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if training is None or ((flag := known(training)) is not None and not flag):
        return x, x.ones_like(bool if node.opset >= 10 else x.dtype)
    share = nox.where(training.reshape(()), 0.5 if ratio is None else ratio.reshape(()), 0)
    return dropout_with_mask(x, share, node.get("seed"))
