"""Runs the C compiler's processes, and ends them if the build is given up."""

from __future__ import annotations

import contextlib
import errno
import os
import shlex
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path

from nox.errors import CompileError
from nox.runtime import cache

MAKE_ROOM = "make room in the temporary folder, or name another in TMPDIR"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class CompilerProcesses:
    """The compiler's processes for one library. Closing ends those that are left, so that Ctrl-C need not wait."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.pool = folder, ThreadPoolExecutor(cores())
        self._started: list[subprocess.Popen[str]] = []
        self._starting, self._is_closed = threading.Lock(), False

    def compile(self, command: Sequence[str], source: str, target: str) -> Path:
        self.call([*command, "-pipe", "-c", "-x", "c", "-", "-o", str(self.folder / target)], source)
        return self.folder / target

    def tiles(self, identity: str, command: Sequence[str], source: str) -> Path:
        """One unit of microkernels, which all modules share."""
        key = cache.key_of(identity, *command, source)
        name, target = f"nox_{key}.object", f"tiles_{key}.o"
        if (image := cache.read(name)) is not None:
            (self.folder / target).write_bytes(image)
        else:
            cache.write(name, self.compile(command, source, target).read_bytes())
        return self.folder / target

    def call(self, command: Sequence[str], source: str = "") -> None:
        with self._starting:
            if self._is_closed:
                raise CancelledError
            self._started.append(process := _start(command, os.environ | {"TMPDIR": str(self.folder)}))
        _finish(process, command, source)

    def close(self) -> None:
        with self._starting:
            self._is_closed = True
        for process in self._started:
            if process.returncode is None:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
        self.pool.shutdown(cancel_futures=True)


def _start(command: Sequence[str], environment: Mapping[str, str] | None = None) -> subprocess.Popen[str]:
    """In a group of its own, because a compiler is several processes."""
    pipe = subprocess.PIPE
    try:
        return subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, errors="replace", env=environment, process_group=0
        )
    except OSError as error:
        raise CompileError(f"cannot run the C compiler {command[0]} ({error.strerror}); name another in CC") from None


def _finish(process: subprocess.Popen[str], command: Sequence[str], source: str) -> str:
    output, complaints = process.communicate(source)
    if process.returncode:
        way_out = MAKE_ROOM if os.strerror(errno.ENOSPC) in complaints else ""
        raise CompileError(f"the C compiler failed: {shlex.join(command)}\n{complaints[:3000]}{way_out}")
    return output


def output_of(command: Sequence[str], source: str = "") -> str:
    return _finish(_start(command), command, source)
