"""A progress bar for builds, shown only on a terminal and only once they take long enough to notice."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import Any

_DELAY_SECONDS = 0.5
_WIDTH = 30


def wait_with_progress(futures: Sequence[Future[Any]], label: str) -> None:
    """Returns when all are done, and leaves the terminal's line as it found it."""
    start, is_shown = time.monotonic(), False
    try:
        while pending := wait(futures, _DELAY_SECONDS).not_done:
            if sys.stderr is not None and sys.stderr.isatty():
                filled, is_shown = _WIDTH * (len(futures) - len(pending)) // len(futures), True
                bar = f"[{'#' * filled:<{_WIDTH}}] {time.monotonic() - start:.0f} s"
                print(f"\rnox: {label} {bar}", end="", file=sys.stderr, flush=True)
    finally:
        if is_shown:
            print("\r\033[K", end="", file=sys.stderr, flush=True)
