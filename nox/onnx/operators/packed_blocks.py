"""DequantizePacked: the common block formats of GGUF files. Each decoder maps the bytes `[blocks, size]` to float32."""

from __future__ import annotations

import math
from collections.abc import Callable

import nox
from nox.errors import ModelError, UnsupportedError
from nox.functional.support import emit
from nox.graph.tensor import Tensor
from nox.onnx.operator import ONNXNode, operator
from nox.onnx.operators.common import element_type
from nox.ops import views

_NONLINEAR_LEVELS = [-127.0, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
_DOUBLED_FLOAT4 = [sign * size for sign in (1.0, -1.0) for size in (0, 1, 2, 3, 4, 6, 8, 12)]


def _half(blocks: Tensor, at: int) -> Tensor:
    low, high = blocks[:, at : at + 2].cast("uint16").chunk(2, 1)
    return (low | (high << 8)).bitcast("float16").cast("float32")


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Numbers of `bits` bits. Each `run` of bytes gives the lowest field of all its bytes, then the next, and so on."""
    runs = data.cast("int32").unflatten(1, (data.dims[1] // run, 1, run))
    shifts = nox.arange(0, 8, bits, dtype="int32", device=data.device).unsqueeze(1)
    return ((runs >> shifts) & ((1 << bits) - 1)).flatten(1)


def _nibbles(blocks: Tensor) -> Tensor:
    return _fields(blocks[:, -16:], 4, 16)


def _five_bits(blocks: Tensor) -> Tensor:
    return _nibbles(blocks) | (_fields(blocks[:, -20:-16], 1, 1) << 4)


def _levels(blocks: Tensor, table: list[float]) -> Tensor:
    return nox.constant(table, device=blocks.device)[_nibbles(blocks)]


def _with_minima(blocks: Tensor, quantised: Tensor) -> Tensor:
    """Eight groups of 32. Their scales and minima have 6 bits each; those of the last four are kept in two pieces."""
    scales, minima, rest = blocks[:, 4:16].chunk(3, 1)
    scales = nox.cat([scales & 63, (rest & 15) | (scales >> 6 << 4)], 1) * _half(blocks, 0)
    minima = nox.cat([minima & 63, (rest >> 4) | (minima >> 6 << 4)], 1) * _half(blocks, 2)
    return quantised.unflatten(1, (8, 32)) * scales.unsqueeze(2) - minima.unsqueeze(2)


def _two_bits(blocks: Tensor) -> Tensor:
    scales, minima = (blocks[:, :16] & 15) * _half(blocks, 80), (blocks[:, :16] >> 4) * _half(blocks, 82)
    return _fields(blocks[:, 16:80], 2, 32).unflatten(1, (16, 16)) * scales.unsqueeze(2) - minima.unsqueeze(2)


def _six_bits(blocks: Tensor) -> Tensor:
    quantised = (_fields(blocks[:, :128], 4, 64) | (_fields(blocks[:, 128:192], 2, 32) << 4)) - 32
    return quantised.unflatten(1, (16, 16)) * (blocks[:, 192:208].bitcast("int8") * _half(blocks, 208)).unsqueeze(2)


def _shared_exponent(blocks: Tensor) -> Tensor:
    powers = nox.constant([2.0 ** (exponent - 128) for exponent in range(256)], device=blocks.device)
    return _levels(blocks, _DOUBLED_FLOAT4) * powers[blocks[:, :1]]


# The elements and the bytes of a block, and its decoder.
_FORMATS: dict[str, tuple[int, int, Callable[[Tensor], Tensor]]] = {
    "gguf:q4_0": (32, 18, lambda b: (_nibbles(b) - 8) * _half(b, 0)),
    "gguf:q4_1": (32, 20, lambda b: _nibbles(b) * _half(b, 0) + _half(b, 2)),
    "gguf:q5_0": (32, 22, lambda b: (_five_bits(b) - 16) * _half(b, 0)),
    "gguf:q5_1": (32, 24, lambda b: _five_bits(b) * _half(b, 0) + _half(b, 2)),
    "gguf:q8_0": (32, 34, lambda b: b[:, 2:].bitcast("int8") * _half(b, 0)),
    "gguf:q8_1": (32, 36, lambda b: b[:, 4:].bitcast("int8") * _half(b, 0)),
    "gguf:q2_k": (256, 84, _two_bits),
    "gguf:q4_k": (256, 144, lambda b: _with_minima(b, _fields(b[:, 16:], 4, 32))),
    "gguf:q5_k": (256, 176, lambda b: _with_minima(b, _fields(b[:, 48:], 4, 32) | (_fields(b[:, 16:48], 1, 32) << 4))),
    "gguf:q6_k": (256, 210, _six_bits),
    "gguf:iq4_nl": (32, 18, lambda b: _levels(b, _NONLINEAR_LEVELS) * _half(b, 0)),
    "gguf:mxfp4": (32, 17, _shared_exponent),
}


@operator("DequantizePacked")
def dequantize_packed(node: ONNXNode, x: Tensor) -> Tensor:
    if node["format"] not in _FORMATS:
        raise UnsupportedError(f"{node.name}: the format {node['format']!r} is not supported; nox has {list(_FORMATS)}")
    (elements, size, decode), shape = _FORMATS[node["format"]], node["shape"]
    if not shape or shape[-1] % elements:
        raise ModelError(f"{node.name}: the shape {shape} must end in a multiple of the {elements} elements of a block")
    count = math.prod(shape) // elements
    blocks = emit(views.conform, x, (count * size,), "the bytes do not fit the shape").reshape(count, size)
    return decode(blocks).reshape(shape).cast(element_type(node["output_dtype"]))
