"""Fourier transforms, windows and the mel filter bank.

A short transform is a matmul. A long one is split into two shorter ones where its length has factors, and otherwise,
as when the length is symbolic, becomes a convolution of a fixed length that has.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import nox
from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import ModelError
from nox.functional.creation import extents
from nox.functional.support import as_axis, as_dim, builder, value
from nox.graph.tensor import Tensor
from nox.onnx.operator import ONNXNode, operator
from nox.onnx.operators.common import element_type, static_values
from nox.ops.elementwise import uniform
from nox.symbolic import Dim

_LONGEST_MATMUL = 512


class Complex(NamedTuple):
    real: Tensor
    imag: Tensor

    def times(self, other: Complex) -> Complex:
        return Complex(self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real)

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)


def _roots(powers: Tensor, n: Dim, dtype: DataType) -> Complex:
    """`exp(-2 pi i * powers / n)`. Whole turns are taken off as integers, so a large power loses no precision."""
    angle = powers.fmod(n).cast("float64") * (-2 * math.pi) / n
    return Complex(angle.cos().cast(dtype), angle.sin().cast(dtype))


def _fourier(x: Complex, count: Dim) -> Complex:
    """The first `count` frequencies along the last axis."""
    n = x.real.dims[-1]
    longest = builder().context.domain.min_max(n)[1]
    if longest <= _LONGEST_MATMUL or longest >= S.UNBOUNDED:  # planning reports a length that has no bound
        return _by_matmul(x, count)
    rows = next(k for k in range(math.isqrt(n), 0, -1) if n % k == 0) if isinstance(n, int) else 1
    spectrum = _by_factors(x, rows) if rows > 1 else _by_convolution(x, 1 << (2 * longest - 2).bit_length())
    return Complex(*(part.narrow(-1, 0, count) for part in spectrum))


def _by_matmul(x: Complex, count: Dim) -> Complex:
    n, device = x.real.dims[-1], x.real.device
    cos, sin = _roots(nox.arange(n, device=device).unsqueeze(1) * nox.arange(count, device=device), n, x.real.dtype)
    if uniform(value(x.imag)) == 0:
        return Complex(x.real @ cos, x.real @ sin)
    return Complex(x.real @ cos - x.imag @ sin, x.real @ sin + x.imag @ cos)


def _by_factors(x: Complex, rows: int) -> Complex:
    """Cooley and Tukey: with the signal as a matrix, transform its columns, turn each element, transform its rows."""
    *stack, n = x.real.dims
    columns, device = n // rows, x.real.device
    partial = _fourier(Complex(*(part.reshape(*stack, rows, columns).transpose(-1, -2) for part in x)), rows)
    powers = nox.arange(columns, device=device).unsqueeze(1) * nox.arange(rows, device=device)
    turned = partial.times(_roots(powers, n, x.real.dtype))
    spectrum = _fourier(Complex(*(part.transpose(-1, -2) for part in turned)), columns)
    return Complex(*(part.transpose(-1, -2).reshape(*stack, n) for part in spectrum))


def _by_convolution(x: Complex, size: int) -> Complex:
    """Bluestein: as `2jk = j^2 + k^2 - (k - j)^2`, the transform is a convolution with a chirp, of any long `size`."""
    n, i = x.real.dims[-1], nox.arange(size, device=x.real.device)
    chirp = _roots(i.minimum(size - i).square(), 2 * n, x.real.dtype)
    padded = Complex(*(part.pad((0, size - n)) for part in x))
    product = _fourier(padded.times(chirp), size).times(_fourier(chirp.conjugate(), size))
    return Complex(*(part / size for part in _fourier(product.conjugate(), size).conjugate().times(chirp)))


def _as_complex(node: ONNXNode, x: Tensor) -> Complex:
    """Splits the last axis, which holds a real part and maybe an imaginary one."""
    parts = builder().simplify(x.dims[-1]) if x.ndim >= 2 else 0
    if not isinstance(parts, int):
        builder().require(S.ge(parts, 1) * S.le(parts, 2), "the last axis must have 1 or 2 parts, not ", parts)
        x = x.pad((0, 2 - x.dims[-1]))
    elif parts not in (1, 2):
        raise ModelError(f"{node} needs a last axis of 1 or 2, but has {x!r}")
    real, *imag = x.cast(x.dtype.compute).unbind(-1)
    return Complex(real, imag[0] if imag else real.zeros_like())


def _with_length(x: Complex, n: Dim) -> Complex:
    """Cut, or filled up with zeros."""
    real, imag = (part.pad((0, n - part.dims[-1])) for part in x)
    return Complex(real, real.zeros_like() if uniform(value(x.imag)) == 0 else imag)


@operator("DFT")
def dft(node: ONNXNode, x: Tensor, length: Tensor | None = None, axis: Tensor | None = None) -> Tensor:
    along = as_axis((static_values(node, "axis", axis) or [-2])[0], x.ndim)
    builder().require(
        int(along < x.ndim - 1), "the last axis holds the parts of each number, and cannot be transformed"
    )
    signal, inverse, onesided = _as_complex(node, x.movedim(along, -2)), node["inverse"], node["onesided"]
    given = x.dims[along]
    (n,) = extents([(2 * given - 2 if inverse and onesided else given) if length is None else as_dim(length)])
    builder().require(S.ge(n, 1), "a transform has at least one point, not ", n)
    if not inverse:
        parts = list(_fourier(_with_length(signal, n), n // 2 + 1 if onesided else n))
    elif onesided:  # each frequency but the first and the middle one also stands for its mirror image
        k = nox.arange(n, device=x.device)
        copies = (2 * k <= n).cast(signal.real.dtype) + ((k > 0) & (2 * k < n))
        whole = Complex(*(part * copies for part in _with_length(signal, n)))
        parts = [_fourier(whole.conjugate(), n).real / n]
    else:
        parts = [part / n for part in _fourier(_with_length(signal, n).conjugate(), n).conjugate()]
    return nox.stack(parts, -1).movedim(-2, along).cast(x.dtype)


@operator("STFT")
def stft(node: ONNXNode, x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None) -> Tensor:
    x = x.unsqueeze(-1) if x.ndim == 2 else x  # torch exports a real signal without its last axis
    total, hop = x.dims[-2], as_dim(step)
    n = window.dims[0] if window is not None else total if length is None else as_dim(length)
    if window is not None and length is not None:
        builder().require(S.eq(n, as_dim(length)), "the window has ", n, " points, but a frame has ", as_dim(length))
    fits = S.ge(hop, 1) * S.ge(n, 1) * S.le(n, total)
    builder().require(fits, "cannot take frames of ", n, " points, ", hop, " apart, from a signal of ", total)
    n = S.clamp(n, 1, S.maximum(total, 1)) if window is None else n
    if isinstance(hop, int):
        frames = x.unfold(-2, n, hop).transpose(-1, -2)
    else:
        starts = nox.arange(S.maximum(total - n, 0) // S.maximum(hop, 1) + 1, device=x.device) * hop
        frames = x.index_select(-2, starts.unsqueeze(1) + nox.arange(n, device=x.device))
    weighted = frames if window is None else frames.cast(x.dtype.compute) * window.unsqueeze(1)
    return nox.stack(_fourier(_as_complex(node, weighted), n // 2 + 1 if node["onesided"] else n), -1).cast(x.dtype)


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
