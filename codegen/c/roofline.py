"""Measures what this machine's cores can do at best, to compare kernels with."""

from __future__ import annotations

import ctypes
import time
from functools import cache as remembered

import torch

from nox.codegen.c import toolchain
from nox.codegen.render import read
from nox.runtime import cache, storage
from nox.runtime.profile import Limits

_STREAM_BYTES = 512 << 20


@remembered
def cpu_limits(threads: int) -> Limits:
    """The peak of float32 multiply-adds, and the rate of reads from memory: each the best of a few tries."""
    image, _ = toolchain.build_library([], read("kernels/c/roofline.h"), toolchain.architectures([])[0], contract=True)
    library = cache.load_library(image)
    data = storage.allocate(_STREAM_BYTES, "cpu", "measuring the bandwidth").view(torch.float32).fill_(0.5)

    def best_rate(name: str, amount: int) -> float:
        function = library[name]
        function.restype, function.argtypes = ctypes.c_int64, [ctypes.c_int, ctypes.c_int64, ctypes.c_void_p]
        rates = []
        for _ in range(5):
            start = time.perf_counter()
            rates.append(function(threads, amount, data.data_ptr()) / (time.perf_counter() - start))
        return float(max(rates))

    return Limits(best_rate("multiply_add", 2_000_000), best_rate("stream", len(data)))
