"""All that exists because artifacts were saved: the names that their code uses, and what formats 1 and 2 need."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from msgspec import Struct

FORMAT = 3  # the one that this nox writes, and the newest that it reads

USED_BY_MODULES = {
    "nox.runtime.storage:typed": "data dtype",
    "nox.runtime.storage:strided": "base offset shape strides",
    "nox.runtime.storage:integers": "tensor dtype",
    "nox.runtime.storage:Transfers": "staging_bytes",
    "nox.runtime.storage:Transfers.__call__": "self source target",
    "nox.runtime.faults:Faults": "words sites",
    "nox.runtime.faults:Faults.check": "self",
    "nox.runtime.external:LibraryFunction": "library name device",
    "nox.runtime.external:DeviceCopy": "staging_bytes",
    "nox.runtime.external:Poison": "",
    "nox.runtime.torch_operator:TorchOperator": "name arguments open_axes",
    "nox.runtime.collectives:Exchange": "name op is_late",
    "nox.runtime.collectives:Agreement": "is_last",
    "nox.codegen.tensorrt.engines:EngineCall": "gpu number",
    # What a module reaches through `code`, so these may move.
    "nox.runtime.external:StartedCalls.popleft": "self",
    "nox.runtime.cpu.native:Native.make_frame": "self layout addresses",
    "nox.runtime.cpu.native:Native.scratch": "self thread_bytes",
    "nox.runtime.cpu.native:Native.run": "self name",
    "nox.runtime.cpu.native:Native.threads": "self",
    "nox.runtime.cpu.native:Native.check_accesses": "self kernel",
    "nox.runtime.triton_device:Device.using": "self arenas weights",
    "nox.runtime.triton_device:Device.launcher": "self kernel",
    "nox.runtime.triton_device:Device.run": "self steps dims tensors",
    "nox.runtime.triton_device:Device.replayed": "self programs values",
    "nox.runtime.triton_device:Device.make_current": "self",
    "nox.runtime.triton_device:Device.check_accesses": "self kernel buffers",
    "nox.runtime.triton_device:Device.violation.func": "self",
    "nox.runtime.libraries:conv": "x weight out padding stride dilation groups tf32",
    "nox.runtime.libraries:matmul": "x y out tf32",
}
"""Each name with the parameters that it must keep. `nox.errors` and `triton_math` are frozen in the same way."""


def upgraded(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """A manifest of any format, with the keys of the newest."""
    if manifest["format"] >= 3:
        return dict(manifest)
    return {**manifest, "name": "A compiled module", "externals": manifest.get("custom_ops"), "initial_state": []}


def moved(module: str) -> str:
    """Where the public names of one of nox's modules are now. A custom op's attribute may be saved as such a name."""
    return "nox" if module.startswith("nox.api.") or module == "nox.ops.base" else module


class Cost(Struct, frozen=True, eq=False):
    """One launch. The amounts are Python expressions over the generated module's variables."""

    name: str
    ops: tuple[str, ...]
    bytes: str
    operations: str


class Statement(Struct, frozen=True):
    lines: tuple[int, int]  # counted from that of `def instantiate`
    native: bool
    launches: tuple[Cost, ...]


class Sites(Struct, frozen=True):
    """Formats 1 and 2 hold no program, but the statements of the module that launch, so it is profiled by tracing."""

    host_code: str  # its checksum
    statements: tuple[Statement, ...]

    def trace(self, module: Any, call: Callable[[], object], start: Callable[..., Callable[[], None]]) -> None:
        """Around each statement, calls `start` with its launches and whether it is native, and then the result."""
        first = module.instantiate.__code__.co_firstlineno - 1
        sites = {first + line: each for each in self.statements for line in range(*each.lines)}
        running: list[tuple[Statement, Callable[[], None]]] = []

        def on_line(frame: FrameType | None, event: str, _: Any) -> Any:
            site = sites.get(frame.f_lineno) if frame and event == "line" else None
            if running and (running[0][0] is not site or site.lines[1] - site.lines[0] == 1):
                running.pop()[1]()
            if site and not running:
                dims: dict[str, Any] = {}
                while frame:
                    if frame.f_code.co_filename == module.__file__:
                        dims |= {name: n for name, n in frame.f_locals.items() if isinstance(n, int)}
                    frame = frame.f_back
                work = [(x, x.name, x.ops, eval(x.bytes, dims), eval(x.operations, dims)) for x in site.launches]
                running.append((site, start(work, site.native)))
            return on_line

        outer = sys.gettrace()
        sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename == module.__file__ else None)
        try:
            call()
        finally:
            sys.settrace(outer)
