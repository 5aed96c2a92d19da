"""What ONNX Runtime's quantisers write into models, beyond the standard's quantised operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

import nox
from nox.dtypes import DataType
from nox.errors import ModelError, UnsupportedError
from nox.functional.support import as_axis
from nox.graph.tensor import Tensor
from nox.onnx.narrow import bits_of
from nox.onnx.operator import OPERATORS, ONNXNode
from nox.onnx.operators.common import choice, known, not_static
from nox.onnx.operators.microsoft import contributed, embed_layer_normalization
from nox.onnx.operators.microsoft_attention import SELF_ATTENTION, self_attention
from nox.onnx.operators.quantisation import dequantize_linear, lined_up, mat_mul_integer, quantize_linear, rounded
from nox.onnx.operators.recurrent import lstm
from nox.symbolic import Dim

_LINEAR = "axis block_size output_dtype precision saturate"
_POOLING = "auto_pad ceil_mode channels_last count_include_pad dilations kernel_shape pads strides"
_LSTM = "activation_alpha activation_beta activations clip direction hidden_size input_forget layout"

contributed("QuantizeLinear", attributes=_LINEAR)(quantize_linear)
contributed("DequantizeLinear", attributes=_LINEAR)(dequantize_linear)


def _standard(name: str, **defaults: object) -> Callable[..., Tensor]:
    """A standard operator on the node's attributes, for a tensor whose channels may be last."""

    def apply(node: ONNXNode, x: Tensor) -> Tensor:
        last = node.get("channels_last")
        plain = replace(node, op_type=name, opset=node.get("opset", 13), attributes={**defaults, **node.attributes})
        y: Tensor = OPERATORS["", name](plain, x.movedim(-1, 1) if last else x)
        return y.movedim(1, -1) if last else y

    return apply


_UNARY = {
    "QLinearAveragePool": _standard("AveragePool", count_include_pad=0),
    "QLinearGlobalAveragePool": _standard("GlobalAveragePool"),
    "QLinearLeakyRelu": _standard("LeakyRelu", alpha=0.01),
    "QLinearSigmoid": _standard("Sigmoid"),
    "QLinearSoftmax": _standard("Softmax", axis=-1),
}


def _real(quantised: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return nox.dequantize_linear(quantised, scale.reshape(()), None if zero is None else zero.reshape(()))


def _quantise(x: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    return nox.quantize_linear(x, scale.reshape(()), None if zero is None else zero.reshape(()), dtype=like.dtype)


@contributed(*_UNARY, attributes=f"alpha axis opset {_POOLING}")
def q_linear_unary(
    node: ONNXNode, x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None = None
) -> Tensor:
    return _quantise(_UNARY[node.op_type](node, _real(x, x_scale, x_zero)), scale, zero, x)


@contributed("QLinearAdd", "QLinearMul")
def q_linear_binary(
    node: ONNXNode,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
) -> Tensor:
    combine = nox.add if node.op_type == "QLinearAdd" else nox.mul
    return _quantise(combine(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero)), scale, zero, a)


def _triples(node: ONNXNode, inputs: tuple[Tensor, ...]) -> list[Tensor]:
    if not inputs or len(inputs) % 3:
        raise ModelError(
            f"the {node.op_type} node {node.name!r} needs values, a scale and a zero point for each operand"
        )
    return [_real(*inputs[i : i + 3]) for i in range(0, len(inputs), 3)]


@contributed("QLinearConcat", attributes="axis")
def q_linear_concat(node: ONNXNode, scale: Tensor, zero: Tensor, *parts: Tensor) -> Tensor:
    return nox.cat([_quantise(part, scale, zero, zero) for part in _triples(node, parts)], node["axis"])


@contributed("QLinearWhere")
def q_linear_where(node: ONNXNode, condition: Tensor, *rest: Tensor) -> Tensor:
    return _quantise(nox.where(condition, *_triples(node, rest[:-2])), rest[-2], rest[-1], rest[0])


@contributed("QGemm", attributes="alpha transA transB")
def q_gemm(
    node: ONNXNode,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
) -> Tensor:
    sums = mat_mul_integer(node, a.T if node.get("transA") else a, b.T if node.get("transB") else b, a_zero, b_zero)
    sums = sums if bias is None else sums + bias
    factor = nox.mul(node.get("alpha", 1.0) * a_scale.reshape(()), lined_up(b_scale, sums, -1))
    if scale is None:
        return sums * factor
    return rounded(sums * (factor / scale.reshape(())), nox.zeros((), dtype=a.dtype) if zero is None else zero)


@contributed("MatMulIntegerToFloat")
def mat_mul_integer_to_float(
    node: ONNXNode,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    sums = mat_mul_integer(node, a, b, a_zero, b_zero)
    # The two scales may have come in either order, so a vector always lies along the columns.
    y = sums * (lined_up(a_scale, sums, -1).float() * lined_up(b_scale, sums, -1))
    return (y if bias is None else y + bias).cast(a_scale.dtype)


@contributed("DynamicQuantizeMatMul")
def dynamic_quantize_mat_mul(
    node: ONNXNode, a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    quantised, scale, zero = nox.dynamic_quantize_linear(a)
    return mat_mul_integer_to_float(node, quantised, b, scale, b_scale, zero, b_zero, bias)


@contributed("QAttention", attributes=SELF_ATTENTION)
def q_attention(
    node: ONNXNode,
    x: Tensor,
    w: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    past: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    projected = mat_mul_integer_to_float(node, x, w, x_scale, w_scale, x_zero, w_zero, bias)
    return self_attention(node, projected, mask, past)


@contributed("QEmbedLayerNormalization", attributes="epsilon mask_index_type")
def q_embed_layer_normalization(
    node: ONNXNode, tokens: Tensor, segments: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    """`rest` is three tables, a scale and a shift, all quantised; then the mask, their scales and their zero points."""
    if len(rest) != 16:
        raise ModelError(f"the {node.op_type} node {node.name!r} has {len(rest) + 2} inputs, but needs 18")
    real: list[Any] = [None if parts[0] is None else _real(*parts) for parts in zip(rest[:5], rest[6:11], rest[11:])]
    return embed_layer_normalization(node, tokens, segments, *real, *rest[5:6])[:2]


@contributed("DynamicQuantizeLSTM", attributes=_LSTM)
def dynamic_quantize_lstm(node: ONNXNode, x: Tensor, w: Tensor, r: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    """`rest` is LSTM's five other inputs, and the scale and the zero point of each weight. Activations stay floats."""
    if len(rest) != 9:
        raise ModelError(f"the {node.op_type} node {node.name!r} has {len(rest) + 3} inputs, but needs 12")

    def weights(quantised: Tensor, *parameters: Tensor) -> Tensor:
        scale, zero = (each.reshape(quantised.dims[0], 1, -1) for each in parameters)
        return nox.dequantize_linear(quantised, scale, zero).transpose(1, 2)

    plain = replace(node, attributes={"direction": "forward", **node.attributes})
    return lstm(plain, x, weights(w, *rest[5:7]), weights(r, *rest[7:]), *rest[:5])


def _unpacked(data: Tensor, bits: int, length: Dim | None = None) -> Tensor:
    """The first `length` values along the last axis, each byte of which holds several, from its lowest bits up."""
    quantised = nox.stack([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1).flatten(-2)
    return quantised if length is None else quantised.narrow(-1, 0, length)


@contributed("MatMulNBits", attributes="K N accuracy_level bits block_size weight_prepacked")
def mat_mul_n_bits(
    node: ONNXNode,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    k, columns, block, bits = node["K"], node["N"], node["block_size"], choice(node, "bits", (2, 4, 8), 4)
    if node.get("weight_prepacked"):
        raise UnsupportedError(f"the MatMulNBits node {node.name!r} is laid out for a GPU kernel; export it unpacked")
    count, middle = math.ceil(k / block), 1 << bits - 1
    quantised = _unpacked(b.reshape(columns, count * block * bits // 8), bits, k)
    scales = scales.reshape(columns, count)
    if groups is not None:
        order = _grouping(node, groups, k, block)
        a, quantised = a.index_select(-1, order), quantised.index_select(1, order)
    is_packed = zeros is not None and zeros.dtype is DataType.UINT8
    zero = _unpacked(zeros.reshape(columns, -1), bits, count) if zeros is not None and is_packed else middle
    y = a @ nox.dequantize_linear(quantised, scales, zero, 1, block, a.dtype).T
    if zeros is not None and not is_packed:  # a zero point between two integers shifts its block by a constant
        totals = nox.pad(a.float(), (0, count * block - k)).unflatten(-1, (count, block)).sum(-1)
        y = (y + totals @ ((middle - zeros.reshape(columns, count).float()) * scales).T).cast(a.dtype)
    return y if bias is None else y + bias


def _grouping(node: ONNXNode, groups: Tensor, k: int, block: int) -> torch.Tensor:
    """The order along K in which each block's members are neighbours."""
    if (given := known(groups)) is None:
        raise not_static(node, "g_idx")
    found, order = given.flatten()[:k].long().sort(stable=True)
    if not torch.equal(found, torch.arange(k) // block):
        raise UnsupportedError(
            f"the MatMulNBits node {node.name!r} has a g_idx whose groups do not all have {block} members; "
            "quantise the model again without reordering, or with nox.quantize"
        )
    return order


@contributed("GatherBlockQuantized", attributes="bits block_size gather_axis quantize_axis")
def gather_block_quantized(
    node: ONNXNode, data: Tensor, indices: Tensor, scales: Tensor, zeros: Tensor | None = None
) -> Tensor:
    axis, block = as_axis(node.get("quantize_axis", 1), data.ndim), node.get("block_size", 128)
    zero: Tensor | int | None = zeros
    if bits_of(data) is None:  # bytes, which hold several values each
        bits = choice(node, "bits", (2, 4, 8), 4)
        data = _unpacked(data, bits)
        zero = 1 << bits - 1 if zeros is None else _unpacked(zeros, bits, scales.dims[-1])
    return nox.dequantize_linear(data, scales, zero, axis, block).index_select(node.get("gather_axis", 0), indices)
