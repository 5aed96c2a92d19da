"""Quantises weights. Here they are `[channels, taps, K]`, and all the taps of a channel belong together."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from nox.utils.chunks import chunks

LEAST_SCALE = torch.finfo(torch.float32).tiny
_PAIR_LIMIT = 127.99  # two numbers whose sum is below 128 round to integers whose sum is at most 128
_CLIPPINGS = (1.0, 0.95, 0.9, 0.85, 0.8)


class Rounded(NamedTuple):
    quantised: torch.Tensor
    scale: torch.Tensor
    zero: torch.Tensor
    energies: torch.Tensor  # for each channel, the sums of the squares of the errors and of the weights


def in_chunks(method: Callable[[torch.Tensor], Rounded], weights: torch.Tensor) -> Rounded:
    """The results are allocated once. Kept piece by piece, they would lie between freed temporaries and pin them."""
    first = method(weights[:1].float())
    whole = Rounded(*(part.new_empty(len(weights), *part.shape[1:]) for part in first))
    for chunk, *places in chunks(weights, *whole):
        for place, part in zip(places, method(chunk.float().contiguous())):
            place.copy_(part)
    return whole


def to_int8(w: torch.Tensor, paired: bool) -> Rounded:
    """Symmetric int8, with a scale for each channel.

    With `paired`, values of one sign at 2j and 2j + 1 along K sum to at most 128 in magnitude. Their products with
    any two bytes then sum within int16, which lets AVX2 multiply 32 pairs in one instruction.
    """
    scale = w.abs().amax((1, 2), keepdim=True) / 127
    if paired:
        scale = scale.maximum(_pair_sums(w / _PAIR_LIMIT).amax((1, 2), keepdim=True))
    scale = scale.clamp(min=LEAST_SCALE)
    exact = w / scale
    quantised = nearest = exact.round()
    if w.shape[1] > 1:
        quantised = _balanced(exact, nearest).clamp(-127, 127)
        too_large = (_pair_sums(quantised) > 128).repeat_interleave(2, 2)[..., : w.shape[2]]
        quantised = nearest.where(too_large, quantised) if paired else quantised
    zero = torch.zeros_like(scale, dtype=torch.int8)
    return Rounded(quantised.to(torch.int8), scale, zero, _energies(exact, quantised, scale))


def to_uint8(w: torch.Tensor) -> Rounded:
    """The same about a zero point of 128, as the matmuls that decode weights take them, so packing copies nothing."""
    signed = to_int8(w, paired=False)
    quantised, zero = (each.view(torch.uint8) ^ 128 for each in (signed.quantised, signed.zero))
    return signed._replace(quantised=quantised, zero=zero)


def _pair_sums(x: torch.Tensor) -> torch.Tensor:
    even = F.pad(x, (0, x.shape[2] % 2))
    return (even[..., ::2] + even[..., 1::2]).abs()


def _balanced(exact: torch.Tensor, nearest: torch.Tensor) -> torch.Tensor:
    """Rounds the closest calls the other way, until the errors of each filter's taps sum to at most a half.

    Neighbouring pixels are much alike, so it is that sum which reaches the result.
    """
    errors = exact - nearest
    surplus = errors.sum(1, keepdim=True).round()
    ranks = (errors * surplus.sign()).argsort(dim=1, descending=True, stable=True).argsort(1)
    return nearest + surplus.sign() * (ranks < surplus.abs())


def to_int4(w: torch.Tensor, group_size: int) -> Rounded:
    """Values from 0 to 15, with a bfloat16 scale and a zero point for each group along K.

    Each group takes the clipping of its range that leaves the least squared error, and then the scale that best fits
    those values. Zero is represented exactly, so the zeros that fill a ragged last group change nothing.
    """
    k = w.shape[2]
    # With the members of a group outermost, every step works on long vectors of groups.
    groups = F.pad(w, (0, -k % group_size)).reshape(*w.shape[:2], -1, group_size).movedim(3, 0).contiguous()
    low, high = groups.amin(0).clamp(max=0), groups.amax(0).clamp(min=0)
    step = (high / 15 - low / 15).clamp(min=LEAST_SCALE)
    x, middle = groups / step, low / step + 7.5  # in steps of the whole range, so that no square overflows

    def attempt(ratio: float) -> torch.Tensor:
        """The energy of each group that this clipping explains with its best factor; that factor; the zero point."""
        zero = (7.5 - middle / ratio).round_().clamp_(0, 15)
        steps = (x * (1 / ratio)).round_().clamp_(-zero, 15 - zero)
        overlap = (steps * x).sum(0)
        factor = overlap / steps.square_().sum(0).clamp_(min=1)
        return torch.stack([factor * overlap, factor, zero])

    _, factor, zero = functools.reduce(lambda a, b: a.where(a[0] >= b[0], b), map(attempt, _CLIPPINGS))
    scale = (factor * step).clamp(min=LEAST_SCALE).bfloat16()
    exact = groups / scale.float()
    steps = exact.round().clamp_(-zero, 15 - zero)
    energies = _energies(exact.movedim(0, -1), steps.movedim(0, -1), scale[..., None])
    quantised = steps.add_(zero).to(torch.uint8).movedim(0, -1).flatten(2)[..., :k]
    return Rounded(quantised, scale, zero.to(torch.uint8), energies)


def _energies(exact: torch.Tensor, steps: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Those of the last axis are summed in steps of the scale, where no square can overflow."""
    sums = (each.square().sum(-1, keepdim=True) * scale.double().square() for each in (steps - exact, exact))
    return torch.stack([each.flatten(1).sum(1) for each in sums], 1)
