"""The fused activations, matmuls and normalisations that ONNX Runtime's optimiser writes into models.

The standard has no schemas for these, so each function holds its own defaults.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import nox
from nox.errors import UnsupportedError
from nox.functional.support import as_axis
from nox.graph.tensor import Tensor
from nox.onnx.operator import OPERATORS, F, ONNXNode, operator
from nox.onnx.operators.linear import conv, gemm
from nox.onnx.operators.recurrent import ACTIVATIONS

_DOMAIN = "com.microsoft"

_FUSED_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    **ACTIVATIONS,
    "clip": (lambda x, low, high: x.clamp(low, high), (-math.inf, math.inf)),
    "hardswish": (lambda x: x.hardswish(), ()),
    "selu": (lambda x, alpha, gamma: x.elu(alpha) * gamma, (1.6732632, 1.0507010)),
}


def contributed(*names: str, attributes: str = "") -> Callable[[F], F]:
    """Registers a function for operators that have these attributes.

    ONNX Runtime adds attributes without a new version of its domain, so any other one is refused: it may change the
    result. The function honours or refuses each listed one, unless it only tunes ONNX Runtime's kernel.
    """
    known = attributes.split()

    def register(function: F) -> F:
        @functools.wraps(function)
        def checked(node: ONNXNode, *inputs: Tensor | None) -> Any:
            if unknown := [name for name in node.attributes if name not in known and not name.startswith("_")]:
                raise UnsupportedError(
                    f"{node} has the attributes {unknown}, but nox knows only {known}; "
                    "use the model as it was before ONNX Runtime optimised it"
                )
            return function(node, *inputs)

        OPERATORS.update({(_DOMAIN, name): checked for name in names})
        return function

    return register


def rows_of(table: Tensor, indices: Tensor) -> Tensor:
    """In this domain a negative index is out of range, and does not count from the end."""
    return table.index_select(0, indices, wrap=False)


@contributed("Gelu", "BiasGelu", "FastGelu")
def gelu(node: ONNXNode, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return nox.gelu(x if bias is None else x + bias, "tanh" if node.op_type == "FastGelu" else "none")


@contributed("QuickGelu", attributes="alpha")
def quick_gelu(node: ONNXNode, x: Tensor) -> Tensor:
    return x * nox.sigmoid(x * node.get("alpha", 1.702))


def _activated(node: ONNXNode, x: Tensor, settings: Sequence[Any]) -> Tensor:
    name = node.get("activation", "")
    if not name:
        return x
    if name.lower() not in _FUSED_ACTIVATIONS:
        raise UnsupportedError(
            f"{node} has the activation {name!r}, which nox does not have; "
            "use the model as it was before ONNX Runtime optimised it"
        )
    function, defaults = _FUSED_ACTIVATIONS[name.lower()]
    return function(x, *settings[: len(defaults)], *defaults[len(settings) :])


def _with_defaults(node: ONNXNode, **defaults: Any) -> ONNXNode:
    return replace(node, attributes=defaults | node.attributes)


@contributed("FusedMatMul", "TransposeMatMul", attributes="alpha transA transB transBatchA transBatchB")
def fused_mat_mul(node: ONNXNode, a: Tensor, b: Tensor) -> Tensor:
    def arranged(x: Tensor, which: str) -> Tensor:
        x = x.movedim(0, -2) if node.get(f"transBatch{which}") else x
        return x.transpose(-1, -2) if node.get(f"trans{which}") and x.ndim > 1 else x

    return nox.mul(arranged(a, "A") @ arranged(b, "B"), node.get("alpha", 1.0))


@contributed(
    "FusedGemm", attributes="activation activation_alpha activation_beta activation_gamma alpha beta transA transB"
)
def fused_gemm(node: ONNXNode, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    y = gemm(_with_defaults(node, transA=0, transB=0, alpha=1.0, beta=1.0), a, b, c)
    settings = (node.get(f"activation_{key}") for key in ("alpha", "beta", "gamma"))
    return _activated(node, y, [setting for setting in settings if setting is not None])


@contributed("FusedConv", attributes="activation activation_params auto_pad dilations group kernel_shape pads strides")
def fused_conv(
    node: ONNXNode, x: Tensor, w: Tensor, bias: Tensor | None = None, addend: Tensor | None = None
) -> Tensor:
    y = conv(_with_defaults(node, group=1), x, w, bias)
    return _activated(node, y if addend is None else y + addend, node.get("activation_params", ()))


def _normalised(
    x: Tensor, axis: int, epsilon: float, centre: bool, scale: Tensor, shift: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Layer normalisation of the axes from `axis` on, or without `centre` its RMS form; the mean; 1 / the deviation."""
    wide, axes = x.cast(x.dtype.compute), range(as_axis(axis, x.ndim), x.ndim)
    mean = wide.mean(axes, True) if centre else wide.mean(axes, True).zeros_like()
    inverse = ((wide - mean).square().mean(axes, True) + epsilon).rsqrt()
    y = (wide - mean) * inverse * scale
    return (y if shift is None else y + shift).cast(scale.dtype), mean, inverse


@operator("SimplifiedLayerNormalization")  # ONNX Runtime puts this one into the standard's own domain
@contributed("SimplifiedLayerNormalization", attributes="axis epsilon stash_type")
def simplified_layer_normalization(node: ONNXNode, x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    y, _, inverse = _normalised(x, node.get("axis", -1), node.get("epsilon", 1e-5), False, scale)
    return y, inverse


@contributed("SkipLayerNormalization", attributes="epsilon")
def skip_layer_normalization(
    node: ONNXNode, x: Tensor, skip: Tensor, scale: Tensor, shift: Tensor | None = None, bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    total = (x if bias is None else x + bias) + skip
    centre = node.op_type == "SkipLayerNormalization"
    return *_normalised(total, -1, node.get("epsilon", 1e-12), centre, scale, shift), total


@contributed("SkipSimplifiedLayerNormalization", attributes="epsilon")
def skip_simplified_layer_normalization(
    node: ONNXNode, x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    return skip_layer_normalization(node, x, skip, scale, None, bias)


@contributed("EmbedLayerNormalization", attributes="epsilon mask_index_type")
def embed_layer_normalization(
    node: ONNXNode,
    tokens: Tensor,
    segments: Tensor | None,
    word_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The second result is the number of tokens in each sample, which Attention takes as its mask."""
    batch, length = tokens.dims
    places = position_table.narrow(0, 0, length) if positions is None else rows_of(position_table, positions)
    total = rows_of(word_table, tokens) + places
    if segments is not None and segment_table is not None:
        total = total + rows_of(segment_table, segments)
    lengths = (
        nox.zeros(batch, dtype="int32", device=tokens.device) if mask is None else (mask == 1).sum(1, dtype="int32")
    )
    return _normalised(total, -1, node.get("epsilon", 1e-12), True, scale, shift)[0], lengths, total
