"""Attention under finite masks, which hide keys only from queries that have others to see."""

import torch

import nox
from tests.codegen.triton.cases import F16, I64, LONG, Case, at
from tests.support import M, N

LOWEST = torch.finfo(torch.float32).min
ZONES = "for zone in range"


def padded(q, k, v, padding):
    """The first row has no padding. The others have so much on the left that some queries, or all, see no key."""
    padding[:] = 1
    for row in range(1, len(padding)):
        padding[row, : padding.shape[1] * row // 2] = 0
    return q, k, v, padding


def seen(padding, window=None):
    behind = nox.arange(N)[:, None] + (M - N) - nox.arange(M)
    return (behind >= 0) & (True if window is None else behind < window) & (padding != 0)[:, None, None]


def finite(window=None):
    def attention(q, k, v, padding):
        k, v = (x.expand(-1, q.shape[1], -1, -1) for x in (k, v))
        scores = (q @ k.transpose(2, 3)).float() / 4 + nox.where(seen(padding, window), 0.0, LOWEST)
        return scores.softmax(-1).cast(v.dtype) @ v

    return attention


def unmasking(q, k, v, padding):
    mask = seen(padding, 30)
    return nox.scaled_dot_product_attention(q, k, v, mask | (~mask).all(-1, keepdim=True))


def biased(q, k, v, bias):
    scores = nox.where(nox.arange(M) <= nox.arange(N)[:, None] + (M - N), q @ k.transpose(2, 3), LOWEST)
    return (scores + bias[:, None, None]).softmax(-1) @ v


def undoing(q, k, v, bias):
    """One row is padded on the left. In another, the last key has a bias that takes the mask away."""
    bias[1, : bias.shape[1] // 2], bias[2, -1] = LOWEST, -LOWEST
    return q, k, v, bias


def specs(heads=1, dtype="float32"):
    return [((3, heads, N, 16), dtype), *[((3, 1, M, 16), dtype)] * 2, ((3, M), I64)]


MASKS = {
    "attention under a finite mask": Case(finite(), specs(), at((100, 100), (17, 70), (40, 3), (1, 1)), ZONES, padded),
    "attention to a finite window": Case(
        finite(20), specs(2, F16), at((90, 90), (3, 130), (40, 9)), "for zone in range(3)", padded, 4e-3
    ),
    "shared attention to a finite window": Case(
        finite(20), specs(2), at((1, 300), (3, 70), (2, 1)), "nm.share(zone_begin", padded
    ),
    "long attention under a finite mask": Case(
        finite(40), specs(), at((3, 700), (5, 5)), "nm.bank", padded, bounds={M: (1, LONG)}
    ),
    "attention under a finite mask and a bias": Case(
        biased, [*specs()[:3], (3, M)], at((70, 70), (5, 600), (1, 1)), "huge", undoing
    ),
    "attention that unmasks blind rows": Case(
        unmasking, specs(), at((70, 70), (2, 150), (1, 1)), "is_unmasked", padded
    ),
}
