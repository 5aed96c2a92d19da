"""What a program calls besides its own kernels: libraries, copies between devices, and custom ops."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

from nox.runtime import storage
from nox.runtime.custom import can_start, run_custom, start_custom


class External:
    """The function behind a `Call`. An artifact holds its class's import path and its attributes."""

    name: str  # in the profile and in `module.library_calls`
    library = ""  # for the reader of the generated module
    remark = ""  # what that reader is told at each call, if not the library
    device: str | None = None  # set if it only enqueues work there, so that it can lie among that device's launches
    has_effect = False  # it then runs where it stands, and only if no earlier kernel has noted a fault
    can_start = False  # its function then returns at once, with something whose `wait()` completes the work
    is_collective = False  # every rank makes the call, in one order, even after a fault
    is_late = False  # a collective that may lie in the commit
    allocates_results = False  # outside the arena, before it copies them into the outputs
    is_listed = True  # in `module.library_calls`
    is_launch = True  # it counts in `module.stats` and in the profile

    def __repr__(self) -> str:
        """It has no address in it, because ranks compare their functions as text."""
        return self.name

    def load(self, code: Mapping[str, Any]) -> Callable[..., Any]:
        """Gives one instance its `function(inputs, outputs, **options)`, which fills the outputs."""
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)


class StartedCalls(deque[Any]):
    """The calls that are under way, oldest first. One stays here if Ctrl-C ends the wait for it."""

    def popleft(self) -> SimpleNamespace:
        return SimpleNamespace(wait=self.wait_for_oldest)

    def wait_for_oldest(self) -> None:
        try:
            self[0].wait()
        except Exception:
            del self[0]
            raise
        del self[0]


class LibraryFunction(External):
    """A function of `nox.runtime.libraries`, by way of the device that orders its work."""

    def __init__(self, library: str, name: str, device: str) -> None:
        self.library, self.name, self.device = library, name, device

    def load(self, code: Mapping[str, Any]) -> Callable[..., Any]:
        function = getattr(code[str(self.device)], self.name)
        return lambda inputs, outputs, **options: function(*inputs, *outputs, **options)


class DeviceCopy(External):
    name, is_listed = "copy_to", False

    def __init__(self, staging_bytes: int) -> None:
        self.staging_bytes = staging_bytes

    def load(self, code: Mapping[str, Any]) -> Callable[..., Any]:
        transfer = storage.Transfers(self.staging_bytes)
        return lambda inputs, outputs: transfer(*inputs, *outputs)


class Poison(External):
    """Fills bytes with ones, which read as NaN or -1."""

    name, is_listed, is_launch = "poison", False, False

    def load(self, code: Mapping[str, Any]) -> Callable[..., Any]:
        return lambda inputs, outputs: outputs[0].fill_(255)


class CustomFunction(External):
    """Runs a user's op, which is what an artifact holds in its place."""

    has_effect = True

    def __init__(self, op: Any) -> None:
        self.op, self.name = op, op.name or op.type
        self.can_start = can_start(op)  # a loaded module keeps what it was compiled with

    def load(self, code: Mapping[str, Any]) -> Callable[..., Any]:
        return partial(start_custom if self.can_start else run_custom, self.op)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CustomFunction) and other.op is self.op
