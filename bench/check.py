"""Compares a runtime's results with ONNX Runtime's. Nothing is timed that has not passed."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

TOLERANCE = 1e-4


class CheckError(Exception):
    """A runtime's results are wrong, or it broke a promise."""


def compare(results: Iterable[Any], expected: Sequence[np.ndarray], where: str, tolerance: float = TOLERANCE) -> float:
    """The largest relative L2 error of any output. Shapes, dtypes and integers must agree exactly."""
    found = [np.asarray(result) for result in results]
    if len(found) != len(expected):
        raise CheckError(f"{where}: found {len(found)} outputs, expected {len(expected)}")
    pairs = enumerate(zip(found, expected))
    return max(_compare_one(result, truth, f"{where}, output {i}", tolerance) for i, (result, truth) in pairs)


def _compare_one(found: np.ndarray, expected: np.ndarray, where: str, tolerance: float) -> float:
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        raise CheckError(f"{where}: found {found.dtype}{found.shape}, expected {expected.dtype}{expected.shape}")
    if np.array_equal(found, expected):
        return 0.0
    if expected.dtype.kind != "f":
        raise CheckError(f"{where}: {np.count_nonzero(found != expected)} of {expected.size} elements differ")
    exact = expected.astype(np.float64)
    with np.errstate(divide="ignore", invalid="ignore"):
        error = float(np.sqrt(np.square(found - exact).sum() / np.square(exact).sum()))
    if not error <= tolerance:  # Written so that NaN fails too.
        raise CheckError(f"{where}: the relative L2 error is {error:.2e}, expected at most {tolerance:.0e}")
    return error
