"""Loads a module's C library, and holds the frame through which Python hands it addresses and dims."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch  # before any of our libraries, so that they share its OpenMP runtime and so its threads

from nox.errors import CompileError, InputError
from nox.runtime import storage

MAX_THREADS = 1024
_OVERSUBSCRIBED_THREADS = 16  # more threads than processors gain nothing, but a few do no harm
_in_forked_child = False


def require_threads(threads: Any) -> None:
    if threads is not None and (not isinstance(threads, int) or not 1 <= threads <= MAX_THREADS):
        raise InputError(f"threads is {threads!r}; give a positive int up to {MAX_THREADS}, or None for torch's number")


def usable_threads(wanted: int) -> int:
    """How many of them this machine starts. OpenMP ends the process if it cannot start a thread."""
    return min(wanted, max(os.cpu_count() or 1, _OVERSUBSCRIBED_THREADS))


@functools.cache
def cpu_features() -> frozenset[str]:
    """The machine's kind, and its instruction sets as Linux names them."""
    return frozenset([machine(), *cpu_field("flags", "Features").split()])


def cpu_field(*names: str) -> str:
    """What Linux says of the first processor under one of these names, or nothing."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(names)), "")


def machine() -> str:
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(platform.machine().lower(), platform.machine())


class Native:
    """The library of one instance. ctypes releases the GIL during each run."""

    def __init__(self, library: ctypes.CDLL, threads: int | None) -> None:
        self._library, self._threads = library, threads
        self._most_threads = usable_threads(threads or MAX_THREADS)
        self.frame: Any = None

    def scratch(self, thread_bytes: int) -> torch.Tensor:
        """Room for as many threads as a call may use. Only the parts of those that run ever take memory."""
        return storage.allocate(thread_bytes * self._most_threads, "cpu", "the threads' scratch", huge_pages=False)

    def make_frame(self, layout: type[ctypes.Structure], **addresses: torch.Tensor) -> Any:
        self.frame = layout(**{name: tensor.data_ptr() for name, tensor in addresses.items()})
        self._memory = addresses
        self._pointer = ctypes.c_void_p(ctypes.addressof(self.frame))
        return self.frame

    def run(self, name: str) -> Callable[[], None]:
        """One straight run of kernels, as a function without arguments."""
        function = self._library[name]
        function.restype = None
        return functools.partial(function, self._pointer)

    def check_accesses(self, kernel: str) -> None:
        """Raises if the run that has just ended, built for `debug`, left a buffer."""
        if self.frame.strayed:
            raise CompileError(
                f"the kernel {kernel} tried to reach element {self.frame.stray_offset} of a buffer, outside its "
                "planned storage; this is a fault in nox, so please report it with the model"
            )

    def threads(self) -> int:
        return 1 if _in_forked_child else min(self._threads or torch.get_num_threads(), self._most_threads)


def _after_fork() -> None:
    """OpenMP's threads do not survive a fork, and waiting for them would hang."""
    global _in_forked_child
    _in_forked_child = True


os.register_at_fork(after_in_child=_after_fork)
