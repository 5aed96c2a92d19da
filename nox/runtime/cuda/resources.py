"""Frees what a dropped module held in the CUDA driver, once the GPU has finished with it."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from nox.runtime.cuda import driver

Release = Callable[[], object]


class Resources:
    """What one instance holds on one GPU. It is released, last first, when this object is gone and `done` has passed.

    A release must not refer to this object, or to anything that does.
    """

    def __init__(self, index: int) -> None:
        self.shared = shared(index)
        self.done = torch.cuda.Event()  # type: ignore[no-untyped-call]
        self._releases: dict[Release, None] = {}
        weakref.finalize(self, self.shared.retire, self.done, self._releases).atexit = False
        self.shared.sweep()

    def add(self, function: Callable[..., object], *arguments: Any) -> Release:
        self._releases[release := partial(function, *arguments)] = None
        return release

    def release_now(self, release: Release) -> None:
        del self._releases[release]
        release()

    def function(self, cubin: bytes, name: str, shared_bytes: int) -> Any:
        """A kernel in this GPU's context, which must be current. All instances that have the cubin share one copy."""
        shared = self.shared
        with shared.lock, driver.relaxed():
            if cubin not in shared.modules:
                (shared.modules[cubin],) = driver.call("cuModuleLoadData", cubin)
            shared.users[cubin] += 1
            self.add(shared.unload, cubin)
            return driver.function(shared.modules[cubin], name, shared_bytes)


class Shared:
    """What the instances on one GPU have in common."""

    def __init__(self, index: int) -> None:
        self.index, self.context = index, driver.context(index)
        self.lock = threading.Lock()  # held to load, to capture and to free
        self.modules: dict[bytes, Any] = {}
        self.users: Counter[bytes] = Counter()
        self.idle_streams: list[Any] = []  # capture streams that wait for their next instance
        self._retired: deque[tuple[torch.cuda.Event, dict[Release, None]]] = deque()
        self._process = os.getpid()

    def unload(self, cubin: bytes) -> None:
        self.users[cubin] -= 1
        if not self.users[cubin]:
            del self.users[cubin]
            driver.call("cuModuleUnload", self.modules.pop(cubin))

    def retire(self, done: torch.cuda.Event, releases: dict[Release, None]) -> None:
        self._retired.append((done, releases))
        self.sweep()

    def sweep(self) -> None:
        """The garbage collector may call this at any point of any thread, so it never waits and never raises.

        What is still in use, or would break a capture, is left for the next sweep. A forked child has no context.
        """
        if not self._retired or os.getpid() != self._process or not self.lock.acquire(blocking=False):
            return
        try:
            # After a kernel has crashed nothing can be freed, and the next call reports that.
            with contextlib.suppress(RuntimeError), driver.using(self.context), driver.relaxed():
                stream = driver.stream_handle(torch.cuda.current_stream(self.index).cuda_stream)
                if not driver.is_capturing(stream):
                    self._release_finished()
        finally:
            self.lock.release()

    def _release_finished(self) -> None:
        for _ in range(len(self._retired)):
            done, releases = self._retired.popleft()
            if done.query():  # type: ignore[no-untyped-call]
                for release in reversed(releases):
                    release()
            else:
                self._retired.append((done, releases))


@cache
def shared(index: int) -> Shared:
    return Shared(index)
