"""`linspace`, windows and frequencies of a symbolic length. torch's own operators take only a plain int for it."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from nox.frontends.pytorch.operators.creation import linspace
from nox.frontends.pytorch.operators.table import op_map
from nox.frontends.pytorch.stand_ins import define, stands_in_for

_linspace_like = define(
    "linspace_like(Tensor like, Tensor start, Tensor end) -> Tensor",
    lambda like, start, end: torch.linspace(start.item(), end.item(), len(like), dtype=like.dtype, device=like.device),
    lambda like, start, end: torch.empty_like(like),
)
op_map["nox.linspace_like"] = lambda like, start, end: linspace(
    start, end, like.dims[0], dtype=like.dtype, device=like.device
)


def _linspace(start: Any, end: Any, steps: Any, *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    is_complex = any(isinstance(x, complex) or (torch.is_tensor(x) and x.is_complex()) for x in (start, end))
    if not _is_symbolic(steps) or is_complex or (dtype is not None and dtype.is_complex):
        return NotImplemented
    like = torch.zeros(steps, dtype=dtype, device=device)
    ends = (x if torch.is_tensor(x) else like.new_full((), x, dtype=torch.float64) for x in (start, end))
    return _linspace_like(like, *ends)


def _logspace(start: Any, end: Any, steps: Any, base: float = 10.0, *, dtype: Any = None, **options: Any) -> Any:
    dtype = dtype or torch.get_default_dtype()
    powers = _linspace(start, end, steps, dtype=torch.float64, **options) if dtype.is_floating_point else NotImplemented
    return powers if powers is NotImplemented else torch.pow(base, powers).to(dtype)


def _is_symbolic(n: Any) -> bool:
    return isinstance(n, torch.SymInt)


def _count(n: Any, device: Any = None, **_: Any) -> torch.Tensor:
    return torch.arange(n, dtype=torch.float64, device=device)


def _window(weights: Any, window_length: Any, periodic: bool = True, *, dtype: Any = None, **options: Any) -> Any:
    if not _is_symbolic(window_length):
        return NotImplemented
    angle = _count(window_length, **options) * (2 * math.pi) / (window_length if periodic else window_length - 1)
    window = sum(weight * (k * angle).cos() for k, weight in enumerate(weights))
    return torch.where(torch.full_like(angle, window_length) == 1, 1, window).to(dtype or torch.get_default_dtype())


def _hamming_window(
    window_length: Any, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **options: Any
) -> Any:
    return _window((alpha, -beta), window_length, periodic, **options)


def _frequencies(is_onesided: bool, n: Any, d: Any = 1.0, *, dtype: Any = None, **options: Any) -> Any:
    if not _is_symbolic(n):
        return NotImplemented
    k = _count(n // 2 + 1 if is_onesided else n, **options)
    return ((k if is_onesided else torch.where(2 * k < n, k, k - n)) / n / d).to(dtype or torch.get_default_dtype())


stands_in_for(torch.linspace)(_linspace)
stands_in_for(torch.logspace)(_logspace)
stands_in_for(torch.hann_window)(functools.partial(_window, (0.5, -0.5)))
stands_in_for(torch.blackman_window)(functools.partial(_window, (0.42, -0.5, 0.08)))
stands_in_for(torch.hamming_window)(_hamming_window)
stands_in_for(torch.fft.fftfreq)(functools.partial(_frequencies, False))
stands_in_for(torch.fft.rfftfreq)(functools.partial(_frequencies, True))
