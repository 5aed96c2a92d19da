"""Progress bars, shown only on a terminal and only once the work takes long enough to notice."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future, as_completed
from typing import Any

from tqdm import tqdm


def progress_bar(label: str, unit: str, total: int | None = None) -> Any:
    """A context whose `update()` counts one step. It leaves the terminal's line as it found it."""
    return tqdm(desc=f"nox: {label}", total=total, unit=f" {unit}", leave=False, disable=None, delay=0.5)


def wait_with_progress(futures: Sequence[Future[Any]], label: str) -> None:
    with progress_bar(label, "files", len(futures)) as bar:
        for _ in as_completed(futures):
            bar.update()
