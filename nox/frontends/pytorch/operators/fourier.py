"""The three operators behind `torch.fft`, and `stft` and `istft`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from nox import functional as F
from nox import symbolic as S
from nox.errors import InputError
from nox.frontends.pytorch.operators.complex_values import Complex, complex_map
from nox.frontends.pytorch.operators.table import op_map, with_node
from nox.frontends.pytorch.stand_ins import check, define, stands_in_for
from nox.functional.fourier import fft, frames_of, inverse_real_fft, joined_frames
from nox.functional.pairs import times
from nox.functional.support import as_dim, builder
from nox.graph.tensor import Tensor
from nox.symbolic import Dim

_LEAST_ENVELOPE = 1e-11  # torch's


def _signal(x: Tensor | Complex) -> Tensor:
    pairs = x.pairs if isinstance(x, Complex) else x.unsqueeze(-1)
    return pairs.cast(pairs.dtype.compute)


def _scaled(x: Tensor, lengths: Sequence[Dim], normalization: int) -> Tensor:
    """torch numbers its ways: not at all, by the root of the number of points, and by that number."""
    points = F.full((), S.product(lengths), "float64", x.device)
    return x * (points.rsqrt() if normalization == 1 else 1 / points).cast(x.dtype) if normalization else x


def _along(x: Tensor, axes: Sequence[int], inverse: bool = False, onesided: bool = False) -> Tensor:
    for axis in axes:
        x = fft(x.movedim(axis, -2), x.dims[axis], inverse, onesided).movedim(-2, axis)
    return x


def _axes(signal: Tensor, dim: Sequence[int]) -> list[int]:
    return [axis % (signal.ndim - 1) for axis in dim]


def real_to_complex(x: Tensor, dim: Sequence[int], normalization: int = 0, onesided: bool = True) -> Complex:
    signal = _signal(x)
    *others, last = axes = _axes(signal, dim)
    spectrum = _along(_along(signal, [last], onesided=onesided), others)
    return Complex(_scaled(spectrum, [x.dims[axis] for axis in axes], normalization))


def complex_to_complex(x: Complex, dim: Sequence[int], normalization: int = 0, forward: bool = True) -> Complex:
    signal = _signal(x)
    axes = _axes(signal, dim)
    return Complex(_scaled(_along(signal, axes, not forward), [signal.dims[axis] for axis in axes], normalization))


def complex_to_real(x: Complex, dim: Sequence[int], normalization: int = 0, last_dim_size: Dim = 0) -> Tensor:
    spectrum = _signal(x)
    *others, last = _axes(spectrum, dim)
    signal = inverse_real_fft(_along(spectrum, others, True).movedim(last, -2), last_dim_size).movedim(-1, last)
    return _scaled(signal, [signal.dims[axis] for axis in (*others, last)], normalization)


def _window(window: Any, length: Dim | None, n: Dim, like: Tensor) -> Tensor:
    """In the middle of a frame of `n` points."""
    length = n if length is None else length
    weights = F.ones(length, 1, dtype=like.dtype, device=like.device) if window is None else _signal(window)
    fits = S.eq(weights.dims[0], length) * S.ge(length, 1) * S.le(length, n)
    builder().require(fits, "the window has ", weights.dims[0], " points, win_length is ", length, " and n_fft ", n)
    return weights.cast(like.dtype).pad((0, 0, (n - length) // 2, n - length - (n - length) // 2))


@with_node
def stft(
    node: fx.Node,
    x: Tensor | Complex,
    n_fft: Dim,
    hop_length: Dim | None = None,
    win_length: Dim | None = None,
    window: Any = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor | Complex:
    signal = _signal(x)
    if align_to_window and win_length is not None:
        signal = signal.pad((0, 0, *[(n_fft - win_length) // 2] * 2))
    frames = frames_of(signal, n_fft, n_fft // 4 if hop_length is None else hop_length)
    frames = times(frames, _window(window, win_length, n_fft, signal))
    spectra = fft(frames, n_fft, onesided=frames.dims[-1] == 1 if onesided is None else onesided)
    pairs = _scaled(spectra, [n_fft], int(normalized)).transpose(-2, -3)
    return Complex(pairs) if node.meta["val"].is_complex() else pairs


def istft(
    x: Complex,
    n_fft: Dim,
    hop_length: Dim | None = None,
    win_length: Dim | None = None,
    window: Any = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Dim | None = None,
    return_complex: bool = False,
) -> Tensor | Complex:
    spectra, hop = _signal(x).transpose(-2, -3), n_fft // 4 if hop_length is None else hop_length
    weights = _window(window, win_length, n_fft, spectra)
    frames = fft(spectra, n_fft, inverse=True) if return_complex else inverse_real_fft(spectra, n_fft).unsqueeze(-1)
    signal = joined_frames(times(frames, _scaled(weights, [n_fft], 1 if normalized else 2)), hop)
    envelope = joined_frames(times(weights, weights).expand(spectra.dims[-3], -1, -1), hop)
    start, total = n_fft // 2 if center else 0, signal.dims[-2]
    length = total - 2 * start if length is None else length
    signal, envelope = (each.slice_axis(-2, start, start + length) for each in (signal, envelope))
    size = envelope.abs() if envelope.dims[-1] == 1 else envelope.norm(2, -1, True)
    problem = "the windows of istft add up to 0 somewhere; use a shorter hop, another window or center=True"
    builder().require(as_dim((size >= _LEAST_ENVELOPE).all()), problem, error=InputError)
    signal = signal / envelope if envelope.dims[-1] == 1 else times(signal, envelope * [1, -1] / size.square())
    signal = signal.pad((0, 0, 0, length - signal.dims[-2]))
    return Complex(signal) if return_complex else signal.squeeze(-1)


def _empty_result(original: Any, *args: Any) -> torch.Tensor:
    """torch's own Python version of the operator checks the arguments, and takes symbolic sizes."""
    result = original(*args)
    return result.new_empty(result.shape)  # type: ignore[no-any-return]


def _empty_signal(x: Any, n: Any, hop: Any, win_length: Any, window: Any, center: bool, *rest: Any) -> torch.Tensor:
    _, onesided, length, return_complex = rest
    is_onesided = x.shape[-2] != n if onesided is None else onesided
    fits = x.is_complex() and x.ndim in (2, 3) and not (return_complex and is_onesided)
    check(fits, lambda: "istft takes a complex tensor of rank 2 or 3, and all frequencies for a complex result")
    check(x.shape[-2] == (n // 2 + 1 if is_onesided else n), lambda: "the frequencies do not fit n_fft")
    hop, win_length = n // 4 if hop is None else hop, n if win_length is None else win_length
    check((hop > 0) & (hop <= win_length), lambda: "istft needs 0 < hop_length <= win_length")
    length = hop * (x.shape[-1] - 1) + (n % 2 if center else n) if length is None else length
    return x.new_empty(*x.shape[:-2], length, dtype=x.dtype if return_complex else x.dtype.to_real())  # type: ignore[no-any-return]


_FRAMING = "Tensor input, SymInt n_fft, SymInt? hop_length, SymInt? win_length, Tensor? window"
_stft = define(
    f"stft({_FRAMING}, bool normalized, bool? onesided, bool? return_complex, bool? align_to_window) -> Tensor",
    lambda *args: torch.ops.aten.stft.default(*args).contiguous(),
    lambda *args: _empty_result(torch._refs.stft, *args[:5], False, "constant", *args[5:]),
)
_istft = define(
    f"istft({_FRAMING}, bool center, bool normalized, bool? onesided, SymInt? length, bool return_complex) -> Tensor",
    lambda *args: torch.ops.aten.istft.default(*args).contiguous(),
    _empty_signal,
)


@stands_in_for(torch.stft)
def _traced_stft(
    input: torch.Tensor,
    n_fft: Any,
    hop_length: Any = None,
    win_length: Any = None,
    window: Any = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    if center and align_to_window is not None:
        return NotImplemented  # torch says why
    if center:
        input = torch.nn.functional.pad(input.unsqueeze(-2), [n_fft // 2] * 2, pad_mode).squeeze(-2)
    return _stft(input, n_fft, hop_length, win_length, window, normalized, onesided, return_complex, align_to_window)


@stands_in_for(torch.istft)
def _traced_istft(
    input: torch.Tensor,
    n_fft: Any,
    hop_length: Any = None,
    win_length: Any = None,
    window: Any = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Any:
    return _istft(input, n_fft, hop_length, win_length, window, center, normalized, onesided, length, return_complex)


complex_map["aten._fft_r2c"] = complex_map["prims.fft_r2c"] = real_to_complex
complex_map["aten._fft_c2c"] = complex_map["prims.fft_c2c"] = complex_to_complex
complex_map["aten._fft_c2r"] = complex_map["prims.fft_c2r"] = complex_to_real
for _namespace in ("aten", "nox"):
    complex_map[f"{_namespace}.stft"] = op_map[f"{_namespace}.stft"] = stft
    complex_map[f"{_namespace}.istft"] = istft
