"""Fourier transforms, windows and the mel filter bank."""

from __future__ import annotations

import math

import nox
from nox import symbolic as S
from nox.errors import ModelError
from nox.functional.creation import extents
from nox.functional.fourier import fft, frames_of, inverse_real_fft
from nox.functional.support import as_axis, as_dim, builder
from nox.graph.tensor import Tensor
from nox.onnx.operator import ONNXNode, operator
from nox.onnx.operators.common import element_type, static_values


def _signal(node: ONNXNode, x: Tensor) -> Tensor:
    """Checks the last axis, which holds a real part and maybe an imaginary one."""
    parts = builder().simplify(x.dims[-1]) if x.ndim >= 2 else 0
    if not isinstance(parts, int):
        builder().require(S.ge(parts, 1) * S.le(parts, 2), "the last axis must have 1 or 2 parts, not ", parts)
        return x.pad((0, 2 - x.dims[-1]))
    if parts not in (1, 2):
        raise ModelError(f"{node} needs a last axis of 1 or 2, but has {x!r}")
    return x.narrow(-1, 0, parts)


@operator("DFT")
def dft(node: ONNXNode, x: Tensor, length: Tensor | None = None, axis: Tensor | None = None) -> Tensor:
    along = as_axis((static_values(node, "axis", axis) or [-2])[0], x.ndim)
    builder().require(
        int(along < x.ndim - 1), "the last axis holds the parts of each number, and cannot be transformed"
    )
    signal, inverse, onesided = _signal(node, x.movedim(along, -2)), bool(node["inverse"]), bool(node["onesided"])
    given = x.dims[along]
    (n,) = extents([(2 * given - 2 if inverse and onesided else given) if length is None else as_dim(length)])
    result = inverse_real_fft(signal, n).unsqueeze(-1) if inverse and onesided else fft(signal, n, inverse, onesided)
    return (result / n if inverse else result).movedim(-2, along).cast(x.dtype)


@operator("STFT")
def stft(node: ONNXNode, x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None) -> Tensor:
    x = x.unsqueeze(-1) if x.ndim == 2 else x  # torch exports a real signal without its last axis
    n = window.dims[0] if window is not None else x.dims[-2] if length is None else as_dim(length)
    if window is not None and length is not None:
        builder().require(S.eq(n, as_dim(length)), "the window has ", n, " points, but a frame has ", as_dim(length))
    frames = frames_of(_signal(node, x), n, as_dim(step))
    weighted = frames if window is None else frames.cast(x.dtype.compute) * window.unsqueeze(1)
    return fft(weighted, frames.dims[-2], onesided=bool(node["onesided"])).cast(x.dtype)


@operator("HannWindow", "HammingWindow", "BlackmanWindow")
def cosine_window(node: ONNXNode, size: Tensor) -> Tensor:
    hamming = (node.get("alpha", 25 / 46), -node.get("beta", 21 / 46))
    weights = {"HannWindow": (0.5, -0.5), "HammingWindow": hamming, "BlackmanWindow": (0.42, -0.5, 0.08)}[node.op_type]
    (n,) = extents([as_dim(size)])
    angle = nox.arange(n, device=size.device).cast("float64") * (2 * math.pi) / (n if node["periodic"] else n - 1)
    terms = nox.stack([weight * (k * angle).cos() for k, weight in enumerate(weights)])
    return terms.sum(0).cast(element_type(node["output_datatype"]))


@operator("MelWeightMatrix")
def mel_weight_matrix(node: ONNXNode, bands: Tensor, length: Tensor, rate: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Triangles whose corners are whole frequency bins, evenly spaced on the mel scale, which is `log1p(f / 700)`."""
    count, n = extents([as_dim(bands), as_dim(length)])
    first, last = ((hertz.reshape(()).cast("float64") / 700).log1p() for hertz in (low, high))
    hertz = 700 * (first + (last - first) * nox.arange(count + 2, device=low.device) / (count + 2)).expm1()
    corners = (hertz * (n + 1) / rate.reshape(())).floor()
    left, peak, right = (corners.narrow(0, i, count) for i in range(3))
    bins = nox.arange(n // 2 + 1, device=low.device).unsqueeze(1)
    slopes = nox.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return nox.where(bins == peak, 1, slopes.relu()).cast(element_type(node["output_datatype"]))
