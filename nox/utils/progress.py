"""A progress bar for builds, shown only on a terminal and only once they take long enough to notice."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future, as_completed
from typing import Any

from tqdm import tqdm


def wait_with_progress(futures: Sequence[Future[Any]], label: str) -> None:
    """Returns when all are done, and leaves the terminal's line as it found it."""
    for _ in tqdm(as_completed(futures), f"nox: {label}", len(futures), leave=False, disable=None, delay=0.5):
        pass
