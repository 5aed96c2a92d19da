"""The disk cache of built code and generated sources. Entries are named by a hash of all that they depend on.

It only saves time. An entry is checked before it is used, and nothing that has been loaded needs its file again.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import hashlib
import linecache
import os
import re
import shutil
import stat
import warnings
import weakref
from collections.abc import Mapping, MutableMapping
from functools import cache
from pathlib import Path

from nox.errors import CompileError, InputError
from nox.utils.scratch import scratch_folder, sweep
from nox.utils.shared_libraries import open_library

LIMIT_BYTES = 2 << 30  # unless NOX_CACHE_SIZE says otherwise
_SPARE_SHARE = 64  # trimming looks at every entry, so it leaves one part in so many free, and waits until that is used
_DIGEST_BYTES = 32
_ENTRY = re.compile(r"nox_([a-z]+_)?[0-9a-f]{32}(\.[a-z]+)?")
_PARTIAL = "nox_partial_"
_UNLINKED = (
    "not found|undefined symbol|cannot open shared object file|Error loading shared library"  # glibc's and musl's
)
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH

_libraries: MutableMapping[str, ctypes.CDLL] = weakref.WeakValueDictionary()
_stand_ins: dict[tuple[Path, int], Path] = {}
_spare_bytes: dict[tuple[Path, int], int] = {}  # by folder and limit


def key_of(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()[:32]


def folder() -> Path:
    """`NOX_CACHE_DIR`, or the user's cache folder; a temporary one, with a warning, if that cannot be used."""
    home = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "nox")
    wanted = Path(os.path.expanduser(os.environ.get("NOX_CACHE_DIR") or home))
    try:
        # A user may have no home folder, as in many containers.
        flaw = "the user has no home folder" if str(wanted).startswith("~") else _make_private(wanted)
    except OSError as error:
        flaw = error.strerror or str(error)
    return wanted.absolute() if flaw is None else _stand_in(wanted, flaw)


def limit_bytes() -> int:
    """`NOX_CACHE_SIZE`, in bytes or with a binary unit."""
    text = os.environ.get("NOX_CACHE_SIZE", "").strip()
    size = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) *(?:([KMGT])I?)?B?", text.upper())
    if text and not size:
        raise InputError(f"NOX_CACHE_SIZE is {text!r}; give a number of bytes, or a size such as 500M or 2G")
    return int(float(size[1]) * 1024 ** " KMGT".index(size[2] or " ")) if size else LIMIT_BYTES


def read(name: str) -> bytes | None:
    """The entry, unless it is absent or damaged."""
    stored = _read_file(name) or b""
    content = stored[:-_DIGEST_BYTES]
    return content if _digest(name, content) == stored[-_DIGEST_BYTES:] else None


def write(name: str, content: bytes) -> None:
    """Keeps an entry if there is room. Readers see all of it or none."""
    write_all({name: content})


def write_all(entries: Mapping[str, bytes]) -> None:
    _write_files({name: content + _digest(name, content) for name, content in entries.items()})


def source_file(name: str, source: str) -> str:
    """The path of a file with this text, for debuggers. Tracebacks and Triton find the text even if it goes."""
    if _read_file(name) != source.encode():
        _write_files({name: source.encode()})
    try:
        path = str(folder() / name)
    except OSError:
        path = name
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    return path


def load_library(image: bytes) -> ctypes.CDLL:
    """Loads it from a file that is deleted at once: a mapped file that is cut short would kill the process."""
    key, problems = key_of(image), []
    if (library := _libraries.get(key)) is not None:
        return library
    for in_cache in (True, False):  # either place may be full, or forbid execution
        try:
            with scratch_folder(_PARTIAL, folder()) if in_cache else scratch_folder("nox-build-") as scratch:
                (path := scratch / f"nox_{key}.so").write_bytes(image)
                _libraries[key] = library = open_library(path)
            return library
        except OSError as error:
            if error.errno is None and re.search(_UNLINKED, str(error)):
                raise CompileError(
                    f"this system lacks something that the kernels link to ({str(error).removeprefix(f'{path}: ')}); "
                    "install it, or load the artifact with rebuild=True"
                ) from None
            problems.append(error.strerror or str(error))
    raise CompileError(
        f"cannot load the kernels from the cache ({problems[0]}) or the temporary folder ({problems[1]}); "
        "set NOX_CACHE_DIR to a folder that has room and allows execution"
    )


def trim() -> None:
    """Deletes the least recently used entries, until a little room is left. It leaves files that nox did not name."""
    limit, entries = limit_bytes(), []
    with contextlib.suppress(OSError):
        sweep(home := folder(), _PARTIAL)
        for entry in os.scandir(home):
            if _ENTRY.fullmatch(entry.name):
                with contextlib.suppress(OSError):  # other processes delete entries too
                    entries.append((entry.stat(follow_symlinks=False), entry.path))
        _spare_bytes[home, limit] = limit // _SPARE_SHARE
    room = limit - limit // _SPARE_SHARE
    for facts, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        room -= facts.st_size
        if room < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)


def _digest(name: str, content: bytes) -> bytes:
    """It covers the name too, so a sound entry in another's place counts as damaged."""
    return key_of(name, content).encode()


def _is_private(facts: os.stat_result) -> bool:
    return facts.st_uid == os.geteuid() and not facts.st_mode & _OTHERS_WRITE


def _make_private(path: Path) -> str | None:
    """Makes the folder, or closes it to others. Returns why it cannot hold code that this user runs, if it cannot."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    facts = path.stat()
    if facts.st_uid != os.geteuid() or path.lstat().st_uid not in (0, os.geteuid()):
        return "it belongs to another user"
    if not _is_private(facts):
        is_only_ours = all(_ENTRY.fullmatch(name) or name.startswith(_PARTIAL) for name in os.listdir(path))
        if facts.st_mode & stat.S_ISVTX or not is_only_ours:
            return "others can write to it"
        path.chmod(0o700)
    return None if os.access(path, os.W_OK | os.X_OK) else "it is read-only"


def _read_file(name: str) -> bytes | None:
    """A plain file that only this user can have written. Reading it counts as a use."""
    try:
        flags = os.O_NOFOLLOW | os.O_NONBLOCK
        with open(folder() / name, "rb", opener=lambda path, mode: os.open(path, mode | flags)) as file:
            facts = os.fstat(file.fileno())
            if not stat.S_ISREG(facts.st_mode) or not _is_private(facts):
                return None
            with contextlib.suppress(OSError):
                os.utime(file.fileno())
            return file.read()
    except OSError:
        return None


def _write_files(files: Mapping[str, bytes]) -> None:
    room = limit_bytes()
    try:
        with scratch_folder(_PARTIAL, home := folder(), sweeps=False) as scratch:  # trimming sweeps
            for name in (name for name in files if len(files[name]) <= room):
                (scratch / name).touch(0o600)
                (scratch / name).write_bytes(files[name])
                if (home / name).is_dir():
                    shutil.rmtree(home / name, ignore_errors=True)  # which does not follow a link
                os.replace(scratch / name, home / name)
        _spare_bytes[home, room] = _spare_bytes.get((home, room), 0) - sum(map(len, files.values()))
        if _spare_bytes[home, room] > 0:
            return
    except OSError as error:
        _warn(f"nox cannot write to its cache ({error.strerror}), so builds will not be kept; make room, or set")
    trim()


def _stand_in(wanted: Path, flaw: str) -> Path:
    _warn(f"nox cannot use {wanted} as its cache ({flaw}), so builds will not be kept; set")
    key = wanted, os.getpid()  # a forked child may outlive its parent's
    if key not in _stand_ins or not _stand_ins[key].is_dir():
        atexit.register((stack := contextlib.ExitStack()).close)
        _stand_ins[key] = stack.enter_context(scratch_folder("nox-cache-"))
    return _stand_ins[key]


@cache
def _warn(problem: str) -> None:
    warnings.warn(f"{problem} NOX_CACHE_DIR to another folder of your own", stacklevel=2)
