"""Shared libraries that are unmapped once nothing refers to them, which ctypes alone never does."""

from __future__ import annotations

import ctypes
import os
import weakref
from pathlib import Path


class _Place(ctypes.Structure):
    """`Dl_info`."""

    _fields_ = (
        ("file", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("symbol", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


def open_library(path: Path) -> ctypes.CDLL:
    """The library stays mapped for as long as the result, or a function that was taken from it, is alive."""
    library, loader = ctypes.CDLL(str(path)), ctypes.CDLL(None)
    try:
        openmp = library["omp_get_thread_num"]
    except AttributeError:
        pass
    else:  # OpenMP's idle threads run its code, so it must outlive the library that brought it
        loader.dladdr(openmp, ctypes.byref(place := _Place()))
        ctypes.CDLL(os.fsdecode(place.file), os.RTLD_NOLOAD | os.RTLD_NODELETE)
    weakref.finalize(library, loader.dlclose, ctypes.c_void_p(library._handle)).atexit = False
    return library
