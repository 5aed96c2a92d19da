"""Folders for work in progress. A process that is killed leaves its own behind, and the next one removes them."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def scratch_folder(prefix: str, parent: Path | None = None, mode: int = 0o700, sweeps: bool = True) -> Iterator[Path]:
    """A new folder in `parent`, or in the temporary folder, which goes when the block ends.

    It is locked while in use. The system drops a lock with its process, so one that is not locked is debris.
    """
    parent, owner = parent or Path(tempfile.gettempdir()), os.getpid()
    if sweeps:
        sweep(parent, prefix)
    handle = None
    path = parent / f"{prefix}{uuid.uuid4().hex[:12]}"
    try:
        while handle is None:  # a sweep may take the folder before it is locked
            path.mkdir(mode, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                handle = _claim(path)
        yield path
    finally:
        if os.getpid() == owner:  # and not a forked child
            shutil.rmtree(path, ignore_errors=True)
        _release(handle, owner)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Waits until no other thread or process is in such a block for this folder, if there is one to lock."""
    handle, owner = None, os.getpid()
    try:
        with contextlib.suppress(OSError):
            while handle is None:
                handle = _claim(path)
        yield
    finally:
        _release(handle, owner)


def _claim(path: Path) -> int | None:
    """None if the folder was removed or replaced while this waited for its lock."""
    handle = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    with contextlib.suppress(OSError):  # on a file system without locks nothing is swept either
        fcntl.flock(handle, fcntl.LOCK_EX)
    with contextlib.suppress(FileNotFoundError):
        if os.path.samestat(os.fstat(handle), path.lstat()):
            return handle
    os.close(handle)
    return None


def _release(handle: int | None, owner: int) -> None:
    if handle is not None:
        if os.getpid() == owner:
            with contextlib.suppress(OSError):
                fcntl.flock(handle, fcntl.LOCK_UN)  # closing is not enough, since a forked child may have a copy
        os.close(handle)


def sweep(parent: Path, prefix: str) -> None:
    """Removes the debris. It lists all of `parent`."""
    try:
        names = [name for name in os.listdir(parent) if name.startswith(prefix)]
    except OSError:
        return
    for name in names:
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            handle = os.open(parent / name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, handle)
            if re.fullmatch("[0-9a-f]{12}", name.removeprefix(prefix)) and os.fstat(handle).st_uid == os.geteuid():
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(parent / name)
