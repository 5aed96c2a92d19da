"""The tables with which a matmul by constant floats uses Winograd's inner product (kernels/c/inner_products.h).

The method adds elements of a row to weights, so both are first scaled to one size by powers of two. Its rounding error
then follows the norm of the row times that of the column, where the direct sum's follows that of their products. Two
tests keep these close. Here, a column may have only a few weights that are far below their line's and column's size.
In the kernel, a row's norm must be spread over more elements than that. All else is summed directly.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from nox.ops.primitive import Array

_PAIR_GROUP = 6
_LANES = 16  # in which the kernel tests a row
_UNPAIRED, _PAIRED, _PAIRED_SCALED = range(3)  # as `nox_panel_kind`
_MOST_GAPS = 7  # in a column; a row must have its weight in at least eight elements
_MOST_OCTAVES = 2  # by which a column that is not scaled may differ from the common size
_SIZES = 2.0**-40, 2.0**30  # of a column, so that no square and no scale leaves float32's range
_LEAST_PAIRED_SHARE = 0.5  # of the panels, or preparing the rows would not pay
_ELEMENTS_AT_ONCE = 2**17


class Tables(NamedTuple):
    columns: torch.Tensor  # [panels, 3, width, 1]
    sizes: torch.Tensor  # [1, 1, 16 + K in whole vectors, 1]


def tables(weights: torch.Tensor, width: int) -> Tables | None:
    """For weights `[K, N]` in panels of `width` columns, if enough of those suit the method."""
    k_size, count = weights.shape
    with np.errstate(all="ignore"):
        norms, products, shares, gaps = _statistics(weights)
        is_usual = (_SIZES[0] < norms) & (norms < _SIZES[1])
        if not is_usual.any():
            return None
        common = 2.0 ** np.round(np.log2(np.median(norms[is_usual])))
        octaves = np.where(is_usual, np.log2(norms / common), 0)

    def by_panel(values: Array, fill: float) -> Array:
        return np.pad(values, (0, -count % width), constant_values=fill).reshape(-1, width)

    is_empty = gaps < 0
    is_paired = np.asarray(by_panel((is_usual & (gaps <= _MOST_GAPS)) | is_empty, True).all(1))
    is_paired[-1] &= -count % width < width / 4  # the tile is as wide as the panel
    if is_paired.mean() < _LEAST_PAIRED_SHARE:
        return None
    is_scaled = np.abs(by_panel(octaves, 0)).max(1) > _MOST_OCTAVES
    scales = np.where(is_scaled[:, None], 2.0 ** np.round(by_panel(octaves, 0)), 1)
    own_sums = by_panel(np.where(is_usual, products, 0), 0) / scales**2
    kinds = np.zeros_like(scales)
    kinds[:, 0] = np.where(is_paired, np.where(is_scaled, _PAIRED_SCALED, _PAIRED), _UNPAIRED)
    columns = np.stack([own_sums, scales * ~by_panel(is_empty, True), kinds], 1)
    sizes = np.concatenate([np.full(_LANES, common), np.minimum(shares, 1), np.zeros(-k_size % _LANES)])
    return Tables(torch.from_numpy(columns[..., None]).float(), torch.from_numpy(sizes).float().view(1, 1, -1, 1))


def _statistics(weights: torch.Tensor) -> tuple[Array, Array, Array, Array]:
    """Each column's root mean square and its sum over its own pairs; each line's mean square, as a share of its
    columns'; and how many weights of each column are far below both, or -1 if all are 0.
    """
    k_size = len(weights)
    parts = torch.split(weights, max(_ELEMENTS_AT_ONCE // k_size, 64), 1)
    signs = np.resize(np.array([1, -1], np.float32), k_size // _PAIR_GROUP * 2)
    means, products, shares = [], [], np.zeros(k_size, np.float32)
    for part in parts:
        block = part.float().numpy()
        thirds = block[: len(signs) * 3].reshape(-1, 3, block.shape[1])
        products.append(np.einsum("k,kn->n", signs, thirds[:, 0] * thirds[:, 1]))
        squares = block * block
        means.append(mean := squares.mean(0))
        usual = np.flatnonzero((_SIZES[0] ** 2 < mean) & (mean < _SIZES[1] ** 2))
        shares += np.einsum("kn,n->k", squares if len(usual) == len(mean) else squares[:, usual], 1 / mean[usual])
    shares /= weights.shape[1]
    limits, gaps = np.sqrt(np.minimum(shares, 1))[:, None] / (4 * k_size), []
    for part, mean in zip(parts, means):
        block = part.float().numpy()
        found = (np.abs(block) < limits * np.sqrt(mean)).sum(0, dtype=np.int16)
        found[mean == 0] = np.where(block[:, mean == 0].any(0), 0, -1)
        gaps.append(found)
    return np.sqrt(np.concatenate(means)), np.concatenate(products), shares, np.concatenate(gaps)
