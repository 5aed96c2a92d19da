"""The disk cache of built code and generated sources. Entries are named by a hash of all that they depend on."""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import os
import shutil
import tempfile
import warnings
from functools import cache
from pathlib import Path

LIMIT_BYTES = 2 << 30
_DIGEST_BYTES = 32


def key_of(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()[:32]


def folder() -> Path:
    """`NOX_CACHE_DIR`, or the user's cache folder; a temporary one, with a warning, if that cannot be used."""
    home = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "nox")
    named = os.path.expanduser(os.environ.get("NOX_CACHE_DIR") or home)
    if named.startswith("~"):  # a user with no home folder, as in many containers
        return _stand_in(Path(named))
    wanted = Path(named).absolute()
    try:
        wanted.mkdir(mode=0o700, parents=True, exist_ok=True)
        if wanted.stat().st_uid == os.getuid() and os.access(wanted, os.W_OK):
            return wanted
    except OSError:
        pass
    return _stand_in(wanted)


def read(name: str) -> bytes | None:
    """The entry, unless it is absent or damaged."""
    path = folder() / name
    try:
        stored = path.read_bytes()
        os.utime(path)
    except OSError:
        return None
    content = stored[:-_DIGEST_BYTES]
    return content if hashlib.sha256(content).digest() == stored[-_DIGEST_BYTES:] else None


def write(name: str, content: bytes) -> None:
    """Keeps an entry if there is room. Readers see all of it or none."""
    with contextlib.suppress(OSError):
        _write_atomically(folder() / name, content + hashlib.sha256(content).digest())


def as_file(name: str, content: bytes) -> Path:
    """A real file with exactly this content, for the dynamic loader and for tracebacks."""
    path = folder() / name
    with contextlib.suppress(OSError):
        if path.read_bytes() == content:
            os.utime(path)
            return path
    try:
        _write_atomically(path, content)
    except OSError:
        _write_atomically(path := _stand_in(path.parent) / name, content)
    return path


def trim() -> None:
    """Deletes the least recently used entries beyond `LIMIT_BYTES`. It leaves files that nox did not name."""
    with contextlib.suppress(OSError):
        entries = [(entry.stat(), entry.path) for entry in os.scandir(folder()) if entry.name.startswith("nox_")]
        total = 0
        for stat, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            total += stat.st_size
            if total > LIMIT_BYTES:
                os.unlink(path)


def _write_atomically(path: Path, content: bytes) -> None:
    handle, partial = tempfile.mkstemp(prefix="nox_partial_", dir=path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


@cache
def _stand_in(wanted: Path) -> Path:
    warnings.warn(
        f"nox cannot use {wanted} as its cache, so builds will not be kept; set NOX_CACHE_DIR to a folder of your own",
        stacklevel=2,
    )
    path, owner = tempfile.mkdtemp(prefix="nox-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # and not a forked child
            shutil.rmtree(path, ignore_errors=True)

    return Path(path)
