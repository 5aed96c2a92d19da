"""An artifact's files: the manifest, the checksums, and replacing a folder in one step."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import json
import mmap
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import xxhash
from msgspec import Struct, ValidationError, convert

from nox import limits
from nox.errors import InputError, ModelError, NoxError, UnsupportedError
from nox.runtime.formats import FORMAT
from nox.runtime.stored import Count
from nox.utils.scratch import locked, scratch_folder

MANIFEST = "manifest.json"
_KIND = "nox artifact"
_AGAIN = "copy the artifact again, or compile it anew"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_READINGS = 50

Json = dict[str, Any]
T = TypeVar("T")


def checksum(data: Any) -> str:
    """XXH3 hashes about as fast as memory can be read. It finds damage; it is no signature."""
    return str(xxhash.xxh3_128_hexdigest(data))


def _seal(manifest: Mapping[str, Any]) -> str:
    """The checksum of the manifest's content, whatever its white space and line ends."""
    content = {key: part for key, part in manifest.items() if key != "checksum"}
    return checksum(json.dumps(content, separators=(",", ":")).encode())


class _File(Struct):
    bytes: Count
    xxh3_128: str


class _Envelope(Struct):
    format: Count
    files: dict[str, _File]


class Reader:
    """Reads an artifact. Nothing is handed out unchecked, except the sources when `allows_edits` is set."""

    def __init__(self, path: str | os.PathLike[str], allows_edits: bool = False) -> None:
        self.path, self.allows_edits = _as_path(path), allows_edits
        if not os.path.exists(self.path) and os.path.isdir(old := _set_aside(Path(os.path.realpath(self.path)))):
            self.path = old
        self.manifest = manifest = _read_manifest(self.path)
        if isinstance(manifest.get("format"), int) and manifest["format"] > FORMAT:
            raise UnsupportedError(
                f"{str(self.path)!r} has format {manifest['format']}, but this nox reads formats up to {FORMAT}; "
                "upgrade nox, or compile the model again with this one"
            )
        if manifest.get("checksum") != _seal(manifest):
            raise self._damage(MANIFEST, "does not match its checksum")
        with blaming_manifest():
            self._files = convert(manifest, _Envelope).files

    def within(self, folder: str, manifest: Json) -> Reader:
        """The reader of one module among several."""
        part, start = copy.copy(self), f"{folder}/"
        part.path, part.manifest = self.path / folder, {"format": self.manifest["format"], **manifest}
        part._files = {name.removeprefix(start): file for name, file in self._files.items() if name.startswith(start)}
        return part

    def text(self, name: str) -> str:
        """A source file, as any editor may have saved it."""
        data = self._read(name)
        if not self.allows_edits:
            self._check(name, data, f"if you edited it, load with rebuild=True; otherwise {_AGAIN}")
        try:
            text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise ModelError(f"line {line} of {str(self.path / name)!r} is not UTF-8; save the file as UTF-8") from None
        return text.replace("\r\n", "\n").replace("\r", "\n")

    def data(self, name: str) -> bytes:
        self._check(name, data := self._read(name))
        return data

    def mapped(self, name: str) -> mmap.mmap:
        """The file's pages, shared with every process that maps it. A write would change only this process's copy."""
        try:
            with (self.path / name).open("rb") as file:
                self._check_size(name, os.fstat(file.fileno()).st_size, _AGAIN)
                pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        except OSError as error:
            raise self._damage(name, f"cannot be read ({error.strerror})") from None
        self._check(name, pages)
        return pages

    def _read(self, name: str) -> bytes:
        try:
            return (self.path / name).read_bytes()
        except OSError as error:
            raise self._damage(name, f"cannot be read ({error.strerror})") from None

    def _check(self, name: str, data: bytes | mmap.mmap, way_out: str = _AGAIN) -> None:
        self._check_size(name, len(data), way_out)
        if checksum(data) != self._files[name].xxh3_128:
            raise self._damage(name, "does not match its checksum", way_out)

    def _check_size(self, name: str, size_bytes: int, way_out: str) -> None:
        if name not in self._files:
            raise self._damage(MANIFEST, f"does not list {name}")
        if size_bytes != (expected := self._files[name].bytes):
            raise self._damage(name, f"has {size_bytes} bytes, but was saved with {expected}", way_out)

    def _damage(self, name: str, problem: str, way_out: str = _AGAIN) -> ModelError:
        return ModelError(f"the artifact {str(self.path)!r} is damaged: {name} {problem}; {way_out}")


def reading(path: str | os.PathLike[str], allows_edits: bool, read: Callable[[Reader], T]) -> T:
    """What `read` makes of one whole artifact. It starts again if a save has replaced the folder under it."""
    for _ in range(_READINGS):
        edition = _edition(_as_path(path))
        try:
            result = read(Reader(path, allows_edits))
            if not allows_edits or _edition(Path(path)) == edition:  # sources that may be edited have no checksum
                return result
        except NoxError:
            if _edition(Path(path)) == edition:
                raise
    raise ModelError(f"{os.fspath(path)!r} was saved again each time that it was read; load it once the saves pause")


def _edition(path: Path) -> tuple[int, int] | None:
    try:
        facts = (path / MANIFEST).stat()
    except OSError:
        return None
    return facts.st_ino, facts.st_mtime_ns


@contextlib.contextmanager
def blaming_manifest() -> Iterator[None]:
    """For the readers of its records."""
    try:
        yield
    except NoxError:
        raise
    except Exception as error:
        if isinstance(error.__cause__, NoxError):  # msgspec wraps what a file's reader raised
            raise error.__cause__ from None
        problem = f"{error!s:.300}" if isinstance(error, ValueError | ValidationError) else repr(error)[:300]
        raise ModelError(f"the artifact's {MANIFEST} is damaged: {problem}; {_AGAIN}") from error


class Writer:
    """Fills a draft folder. The manifest is written last."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files: Json = {}
        self._folder = ""

    def within(self, folder: str) -> Writer:
        """The writer of one module among several."""
        part = copy.copy(self)
        part._folder = f"{folder}/"
        return part

    def add(self, name: str, *parts: Any) -> str:
        """Writes text or buffers, one behind the other, and returns the name."""
        buffers = [part.encode() if isinstance(part, str) else part for part in parts]
        digest = xxhash.xxh3_128()
        (path := self.path / self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            for buffer in buffers:
                file.write(buffer)
                digest.update(buffer)
            self._files[self._folder + name] = {"bytes": file.tell(), "xxh3_128": digest.hexdigest()}
            file.flush()
            os.fsync(file.fileno())
        return name

    def finish(self, content: Json) -> None:
        manifest = {"kind": _KIND, "format": FORMAT, **content, "files": dict(self._files)}
        self.add(MANIFEST, _pretty({**manifest, "checksum": _seal(manifest)}), "\n")


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Writer]:
    """Gives a draft beside `path`, which takes its place once it is whole. Files that nox did not write are kept."""
    with drafting(path) as (target, draft):
        yield Writer(draft)
        put_in_place(draft, target)


@contextlib.contextmanager
def drafting(path: str | os.PathLike[str]) -> Iterator[tuple[Path, Path]]:
    """The folder to replace, and an empty one beside it."""
    target = Path(os.path.realpath(_as_path(path)))
    try:
        if not target.exists() and _set_aside(target).exists():
            with contextlib.suppress(FileNotFoundError):  # another rank was first
                _set_aside(target).rename(target)
        with locked(target):
            _strangers_in(target)  # refuses before the work
        target.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(".nox-draft-", target.parent, mode=0o777) as draft:
            yield target, draft
    except OSError as error:
        raise InputError(f"cannot save to {str(target)!r}: {error.strerror or error}; choose another place") from None


def part_name(rank: int) -> str:
    return f"rank{rank}"


def parts_in(path: Path) -> list[Path]:
    """The folders of an artifact that is split, by rank."""
    found = (each for each in path.iterdir() if re.fullmatch("rank[0-9]+", each.name) and (each / MANIFEST).exists())
    return sorted(found, key=lambda each: (len(each.name), each.name))


def require_replaceable(path: str | os.PathLike[str]) -> None:
    """Refuses now what a save after long work would refuse."""
    _strangers_in(target := Path(os.path.realpath(_as_path(path))))
    parent = next(each for each in target.parents if each.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"cannot save to {str(target)!r}: {str(parent)!r} is no writable folder; choose another place")


def put_in_place(draft: Path, target: Path) -> None:
    with locked(target):  # or the files of another save would be taken for the user's
        for each, kept in strangers_for(draft, target).items():
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(each, kept, follow_symlinks=False)
        for folder, _, _ in os.walk(draft):
            _flush(folder)
        if target.exists():
            shutil.copymode(target, draft)
        try:
            draft.rename(target)
        except OSError:
            if not target.is_dir():
                raise
            _exchange(draft, target)
        _flush(target.parent)


def strangers_for(draft: Path, target: Path) -> dict[Path, Path]:
    """Where in the draft each of the user's files will be kept."""
    places = {each: draft / each.relative_to(target) for each in _strangers_in(target)}
    for each, kept in places.items():
        if os.path.lexists(kept):
            raise InputError(f"saving would overwrite {str(each)!r}, which nox did not write; move it away")
    return places


def _strangers_in(target: Path) -> list[Path]:
    """The files in an old artifact that are not part of it. Anything else that is in the way is an error."""
    if Path.cwd().is_relative_to(target):
        raise InputError(f"saving replaces the folder {str(target)!r}, but it holds the current one; name a new folder")
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return []
    try:
        manifest = _read_manifest(target)
        own = {MANIFEST, *manifest["files"]}
        for part in parts_in(target) if "ranks" in manifest else ():
            own |= {f"{part.name}/{name}" for name in (MANIFEST, *_read_manifest(part)["files"])}
    except (ModelError, KeyError, TypeError):
        raise InputError(f"{str(target)!r} exists and is no nox artifact; choose another path, or remove it") from None
    files = (each for each in target.rglob("*") if each.is_symlink() or not each.is_dir())
    return [each for each in files if each.relative_to(target).as_posix() not in own]


def _exchange(draft: Path, target: Path) -> None:
    """Swaps two folders: in one step where the system can, and otherwise so that the old one is never lost."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    if swap and swap(_AT_FDCWD, bytes(draft), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE) == 0:
        return
    shutil.rmtree(old := _set_aside(target), ignore_errors=True)
    try:
        target.rename(old)
        draft.rename(target)
    finally:
        if old.exists():
            old.rename(draft if target.exists() else target)


def _set_aside(target: Path) -> Path:
    """Where the old artifact lies between two renames, and so after a save that was killed there."""
    return target.parent / f".nox-old-{checksum(os.fsencode(target.name))[:12]}"


def _flush(folder: str | Path) -> None:
    with contextlib.suppress(OSError):  # not every file system can sync a folder
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def _as_path(path: Any) -> Path:
    if (
        not isinstance(path, str | os.PathLike)
        or not isinstance(text := os.fspath(path), str)
        or not text
        or "\0" in text
    ):
        raise InputError(f"an artifact is named by the path of its folder, not by {path!r:.60}")
    return Path(path)


def _read_manifest(path: Path) -> Json:
    where = repr(str(path))
    if not os.path.isdir(path):
        found = "is a file" if os.path.exists(path) else "does not exist"
        raise ModelError(f"{where} {found}; an artifact is the folder that module.save or `noxc compile` writes")
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
    except OSError as error:
        raise ModelError(f"{where} is no nox artifact: its {MANIFEST} cannot be read ({error.strerror})") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"the artifact {where} is damaged: {MANIFEST} is not JSON ({error}); {_AGAIN}") from None
    if not isinstance(manifest, dict) or manifest.get("kind") != _KIND:
        raise ModelError(f"{where} is no nox artifact, or a damaged one: its {MANIFEST} is not of the kind {_KIND!r}")
    if _is_too_deep(manifest):
        raise ModelError(f"the artifact {where} is damaged: {MANIFEST} nests too deeply; {_AGAIN}")
    return manifest


def _is_too_deep(manifest: Any) -> bool:
    """Whether reading it could exhaust Python's stack. A call in a term of a sum takes three levels."""
    level = [manifest]
    for _ in range(3 * limits.MAX_FORMULA_DEPTH):
        nests = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [part for nest in nests for part in nest]
    return bool(level)


def _pretty(value: Any, indent: str = "") -> str:
    """JSON in which whatever is short stays on one line."""
    line, inner = json.dumps(value), f"{indent}  "
    if len(line) <= 200 or not isinstance(value, dict | list | tuple):
        return line
    if isinstance(value, dict):
        items, ends = [f"{json.dumps(key)}: {_pretty(part, inner)}" for key, part in value.items()], "{}"
    else:
        items, ends = [_pretty(part, inner) for part in value], "[]"
    return f"{ends[0]}\n{inner}" + f",\n{inner}".join(items) + f"\n{indent}{ends[1]}"
