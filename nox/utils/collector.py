"""Keeps Python's garbage collector from slowing a compilation, and malloc from hoarding what is free."""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_C_LIBRARY = ctypes.CDLL(None)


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


def free_leftovers() -> None:
    """Between the stages of a long compilation. A graph has cycles, so its weights go only with a collection."""
    gc.collect()
    return_free_memory()


def return_free_memory() -> None:
    """glibc keeps the holes that large temporaries leave in its heap, until it is asked to give them back."""
    if malloc_trim := getattr(_C_LIBRARY, "malloc_trim", None):
        malloc_trim(0)
