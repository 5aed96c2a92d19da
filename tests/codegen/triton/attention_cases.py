"""Attention with groups of heads in one tile, and with keys that several programs share."""

import math

import torch

import nox
from tests.codegen.triton.cases import BF16, F16, LONG, Case, at, attend, blind_rows, nan_to_zero, special
from tests.support import M, N

SHARED, GROUPED = "nm.is_last", "member = m %"
LOWEST = torch.finfo(torch.float32).min


def repeated(x, times):
    """As transformers repeats the heads of keys and values."""
    return x.unsqueeze(2).expand(-1, -1, times, -1, -1).flatten(1, 2)


def decoding(q, k, v, mask=None):
    """The cache has its tokens outermost, and the result its heads innermost."""
    k, v = (repeated(x.permute(1, 2, 0, 3), q.shape[1] // x.shape[2]) for x in (k, v))
    return attend(q, k, v, mask).transpose(1, 2).flatten(2)


def window(q, k, v, ahead=0):
    return attend(q, k, v, nox.full((N, M), True).tril(M - N + ahead).triu(M - N - 20), enable_gqa=True)


def alibi(q, k, v, slopes, gate):
    """The modifier and the epilogue both depend on the head and on the query."""
    distance = nox.arange(M) - nox.arange(N)[:, None]
    return attend(q, repeated(k, 3), repeated(v, 3), slopes[:, None, None] * distance.abs() / 16) * gate


def biased(bias, q, k, v):
    return nox.softmax(q @ k.transpose(1, 2) * 0.3 + bias) @ v


def lowest_rows(bias, *rest):
    """A row that is all the lowest float has equal weights. So has one whose other keys are -inf."""
    bias, *rest = special(bias, *rest)
    bias[5], bias[6, :-9], bias[7, 9:], bias[7, :9] = LOWEST, LOWEST, -math.inf, LOWEST
    return bias, *rest


def huge_scores(q, k, v):
    """They are exact, and a scale that is rounded with them would lose their differences."""
    q, k = q.round(), k.round()
    q[..., 0], k[..., 0] = 2**10, 2**10
    return q, k, v


ATTENTION = {
    "decoding attention": Case(
        decoding,
        [((N, 8, 1, 64), F16), *[((M, N, 2, 64), F16)] * 2, ((N, 1, 1, M), "bool")],
        at((1, 300), (2, 65), (1, 1), (7, 130)),
        SHARED,
        tolerance=4e-3,
    ),
    "decoding attention with one head of keys": Case(
        decoding, [(1, 19, 1, 24), (M, 1, 1, 24), (M, 1, 1, 40)], [{M: 203}, {M: 64}], SHARED
    ),
    "decoding attention of fixed length": Case(
        decoding, [((1, 4, 1, 128), BF16), *[((256, 1, 2, 128), BF16)] * 2], [{}], SHARED, tolerance=3e-2
    ),
    "grouped attention to a window": Case(
        window, [(1, 6, N, 16), *[(1, 2, M, 16)] * 2], at((3, 150), (70, 100), (1, 65), (9, 1)), GROUPED
    ),
    "shared attention that hides every key": Case(
        lambda *qkv: window(*qkv, ahead=-30), [(1, 2, N, 16), *[(1, 1, M, 16)] * 2], at((3, 150), (2, 9)), SHARED
    ),
    "grouped attention with a bias for each head": Case(
        alibi,
        [(1, 6, N, 16), (1, 2, M, 16), (1, 2, M, 16), (6,), (6, N, 16)],
        at((2, 99), (45, 70), (0, 70), (1, 0)),
        GROUPED,
    ),
    "shared attention with blind rows": Case(
        attend, [(2, N, 16), (2, M, 16), (2, M, 16), ((N, M), "bool")], at((5, 170), (3, 1)), SHARED, blind_rows
    ),
    "shared attention with huge masks": Case(
        biased, [(8, 170), (2, 8, 8), (2, 170, 8), (2, 170, 8)], [{}], SHARED, lowest_rows
    ),
    "shared attention that zeroes NaN": Case(
        lambda bias, *qkv: nan_to_zero(*qkv, bias),
        [(8, M), (2, 8, 8), (2, M, 8), (2, M, 8)],
        [{M: 170}, {M: 30}],
        SHARED,
        lowest_rows,
    ),
    "shared attention with huge scores": Case(
        attend, [(2, 3, 16), (2, 170, 16), (2, 170, 16)], [{}], SHARED, huge_scores
    ),
    "long shared attention": Case(
        biased,
        [(8, M), (4, 8, 32), (4, M, 32), (4, M, 32)],
        [{M: 1700}, {M: 15}],
        "nm.bank",
        lowest_rows,
        bounds={M: (1, LONG)},
    ),
}
