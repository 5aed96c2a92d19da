"""Fourier transforms. The last axis of a signal holds the real part of each number, and may hold an imaginary one.

A short transform is one matmul. A long one is split into two shorter ones where its length has factors, and otherwise,
as when the length is symbolic, becomes a convolution of a fixed length that has.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from nox import symbolic as S
from nox.dtypes import DataType
from nox.functional.arithmetic import where
from nox.functional.creation import arange
from nox.functional.joining import stack
from nox.functional.pairs import conjugate, parts_of, times
from nox.functional.support import builder
from nox.graph.tensor import Tensor
from nox.ir.data_sizes import has_natural_bound
from nox.symbolic import Dim

# Splitting saves multiplications, but costs passes over memory. These are multiply-adds for each point of a signal.
_DEAREST_MATMUL = 260  # so 256 real points, or 64 complex ones, are not split
_DEAREST_UNSPLIT = 2048  # for a length with no factors, whose convolution takes two transforms of twice the length


@dataclass(frozen=True)
class _Transform:
    """The points that the signal lacks are zeros. Only the first `count` results, and `parts` of each, are wanted."""

    points: Dim
    count: Dim
    sign: int = -1  # of the exponent
    parts: int = 2


def fft(x: Tensor, n: Dim, inverse: bool = False, onesided: bool = False) -> Tensor:
    """`[..., points, 1 or 2]`, cut or filled up with zeros to `n` points, as `[..., frequencies, 2]`. Not scaled."""
    builder().require(S.ge(n, 1), "a transform has at least one point, not ", n)
    count = n // 2 + 1 if onesided else n
    spectrum = _apply(_first(x, n), _Transform(n, count, 1 if inverse else -1))
    if x.dims[-1] == 2:
        return spectrum
    # Rounding must not give a sign to the parts that are exactly 0: `angle` would turn by a whole circle.
    is_real = (2 * arange(count, device=x.device)).fmod(n) == 0
    return where(is_real.unsqueeze(1) & (arange(2, device=x.device) == 1), 0, spectrum)


def inverse_real_fft(x: Tensor, n: Dim) -> Tensor:
    """The real signal `[..., n]` whose spectrum begins with `[..., frequencies, 1 or 2]`. Not scaled."""
    builder().require(S.ge(n, 1), "a transform has at least one point, not ", n)
    half = _first(x, n // 2 + 1)
    k = arange(half.dims[-2], device=x.device).unsqueeze(1)
    mirrored = where((2 * k).fmod(n) == 0, half.masked_fill(arange(x.dims[-1], device=x.device) == 1, 0), 2 * half)
    return _apply(mirrored, _Transform(n, n, 1, parts=1)).squeeze(-1)


def frames_of(x: Tensor, n: Dim, hop: Dim) -> Tensor:
    """`[..., points, parts]` as `[..., frames, n, parts]`."""
    total = x.dims[-2]
    fits = S.ge(hop, 1) * S.ge(n, 1) * S.le(n, total)
    builder().require(fits, "cannot take frames of ", n, " points, ", hop, " apart, from a signal of ", total)
    n = n if isinstance(n, int) or has_natural_bound(n) else S.clamp(n, 1, S.maximum(total, 1))
    if isinstance(hop, int):
        return x.unfold(-2, n, hop).transpose(-1, -2)
    starts = arange(S.maximum(total - n, 0) // S.maximum(hop, 1) + 1, device=x.device) * hop
    return x.index_select(-2, starts.unsqueeze(1) + arange(n, device=x.device))


def joined_frames(x: Tensor, hop: Dim) -> Tensor:
    """Adds up `[..., frames, n, parts]`, each frame `hop` points after the last, to `[..., points, parts]`."""
    frames, n = x.dims[-3:-1]
    hops = S.ceildiv(n, hop)  # in one frame
    pieces = x.pad((0, 0, 0, hops * hop - n, hops - 1, hops - 1)).unflatten(-2, (hops, hop)).flatten(-4, -3)
    piece = arange(hops, device=x.device)
    frame = arange(frames + hops - 1, device=x.device).unsqueeze(1) + (hops - 1) - piece
    joined = pieces.index_select(-3, frame * hops + piece).sum(-3).flatten(-3, -2)
    return joined.narrow(-2, 0, S.maximum(frames - 1, 0) * hop + n)


def _first(x: Tensor, count: Dim) -> Tensor:
    return x.cast(x.dtype.compute).narrow(-2, 0, S.minimum(x.dims[-2], count))


def _roots(powers: Tensor, n: Dim, sign: int, dtype: DataType) -> Tensor:
    """`exp(sign * 2 pi i * powers / n)`. Whole turns are taken off as integers, so a large power loses no precision."""
    k = arange(n, device=powers.device)
    angle = k.cast("float64") * (sign * 2 * math.pi) / n
    table = stack([angle.cos(), angle.sin()], -1)
    table = where((4 * k).fmod(n).unsqueeze(1) == 0, table.round(), table)  # exact at each quarter turn
    return table.cast(dtype).index_select(0, powers.fmod(n))


def _apply(x: Tensor, t: _Transform) -> Tensor:
    n, maximum = t.points, builder().context.domain.maximum
    given, count, longest = map(maximum, (x.dims[-2], t.count, n))
    cost = given * count * maximum(x.dims[-1]) * t.parts // max(longest, 1)
    rows = next(k for k in range(math.isqrt(n), 0, -1) if n % k == 0) if isinstance(n, int) else 1
    if (
        cost <= (_DEAREST_MATMUL if rows > 1 else _DEAREST_UNSPLIT) or longest >= S.UNBOUNDED
    ):  # planning reports the last
        return _by_matmul(x, t)
    return _by_factors(x, t, rows) if rows > 1 else _by_convolution(x, t, _smooth(given + count - 1), count)


def _smooth(least: int) -> int:
    """A length of at least this much whose factors are all small."""
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5, 9))


def _by_matmul(x: Tensor, t: _Transform) -> Tensor:
    powers = arange(x.dims[-2], device=x.device).unsqueeze(1) * arange(t.count, device=x.device)
    roots = _roots(powers, t.points, t.sign, x.dtype)
    matrix = stack([roots, conjugate(roots).flip(-1)], 1) if x.dims[-1] == 2 else roots.unsqueeze(1)
    matrix = matrix.narrow(-1, 0, t.parts).flatten(2).flatten(0, 1)
    return (x.flatten(-2) @ matrix).unflatten(-1, (t.count, t.parts))


def _by_factors(x: Tensor, t: _Transform, rows: int) -> Tensor:
    """Cooley and Tukey: with the signal as a matrix, transform its columns, turn each element, transform its rows."""
    given, columns = x.dims[-2], t.points // rows
    filled = S.ceildiv(builder().context.domain.maximum(given), columns)
    matrix = x.pad((0, 0, 0, filled * columns - given)).unflatten(-2, (filled, columns))
    partial = _apply(matrix.transpose(-2, -3), _Transform(rows, rows, t.sign))
    powers = arange(rows, device=x.device).unsqueeze(1) * arange(columns, device=x.device)
    turned = times(partial.transpose(-2, -3), _roots(powers, t.points, t.sign, x.dtype))
    spectrum = _apply(turned, _Transform(columns, S.ceildiv(t.count, rows), t.sign, t.parts))
    return spectrum.transpose(-2, -3).flatten(-3, -2).narrow(-2, 0, t.count)


def _by_convolution(x: Tensor, t: _Transform, size: int, most: int) -> Tensor:
    """Bluestein: as `2jk = j^2 + k^2 - (k - j)^2`, the transform is a convolution with a chirp, of any long `size`."""

    def chirp(i: Tensor, sign: int) -> Tensor:
        return _roots(i.square(), 2 * t.points, sign, x.dtype)

    i, whole = arange(size, device=x.device), _Transform(size, size)
    signal = times(x, chirp(arange(x.dims[-2], device=x.device), t.sign))
    product = times(_apply(signal, whole), _apply(chirp(where(i < most, i, size - i), -t.sign), whole))
    convolved = _apply(product, _Transform(size, most, 1)).narrow(-2, 0, t.count)
    result = times(convolved, chirp(arange(t.count, device=x.device), t.sign) / size)
    return result if t.parts == 2 else parts_of(result)[0].unsqueeze(-1)
