"""Keeps Python's garbage collector from slowing a compilation."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """A compilation makes many small objects, which sets off full collections that each walk all of torch's.

    One collection of the young objects at the end frees the stages' leftovers, and the copies of weights in them.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.collect(0)
            gc.enable()
