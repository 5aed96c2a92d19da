"""Writes an export: the units' sources, their weights, the build files and the two ways to try it."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import nox
from nox.codegen.export import spelling
from nox.codegen.export.unit import ALIGNMENT_BYTES, Unit
from nox.codegen.export.weights import MAGIC, WeightFile
from nox.codegen.render import render
from nox.errors import InputError
from nox.runtime.compiled import Compiled
from nox.symbolic.domain import Domain
from nox.utils.scratch import scratch_folder

WEIGHTS = "weights.bin"
_SYSTEM_NAMES = """alloca assert complex cpuid ctype endian errno fcntl features fenv float inttypes limits locale math
pthread sched setjmp signal stdarg stdbool stddef stdint stdio stdlib string strings threads time unistd wchar wctype
ctypes numpy threading"""
_MARK = re.compile(rb"Written by nox \S+ for the export (\w+)\.")


def export_module(compiled: Compiled, domain: Domain, folder: str | os.PathLike[str], name: str) -> Path:
    require_place(folder, name)
    unit = Unit(compiled, domain, name)
    weights = WeightFile([compiled.executable])
    values = {"name": name, "NAME": unit.macro, "unit": unit, "ports": unit.ports, "literal": spelling.literal}
    files = {
        **unit.files(weights),
        f"{name}_run.c": render("templates/export/run.c.j2", **values),
        f"{name}_npy.h": render("templates/export/npy.h.j2"),
        f"{name}.py": render("templates/export/module.py.j2", **values, alignment_bytes=ALIGNMENT_BYTES),
    }
    return write(folder, name, files | build_files(name, [unit], list(files)), weights)


def require_place(folder: Any, name: Any) -> None:
    """Checks what it can before the model is compiled, and writes nothing."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise InputError(f"an export is written to a folder, not to {folder!r:.60}")
    if not (isinstance(name, str) and re.fullmatch(r"(?!(?i:nox)(_|$))[A-Za-z][A-Za-z0-9_]{0,63}", name)):
        raise InputError(
            f"the name {name!r} cannot start C symbols; use up to 64 letters, digits and underscores, "
            "beginning with a letter and not with the word nox"
        )
    if name.lower() in _SYSTEM_NAMES.split():
        raise InputError(f"{name}.h or {name}.py would hide the system's file of that name; try '{name}_model'")
    target = Path(folder)
    with _blaming(target):
        nearest = next(each for each in (target, *target.absolute().parents) if os.path.lexists(each))
        if not nearest.is_dir():
            raise NotADirectoryError(f"{str(nearest)!r} is no folder")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise PermissionError(f"{str(nearest)!r} is not writable")
        if nearest == target:
            own = (name + end for end in (".h", ".c", ".py", "_run.c", "_npy.h"))
            _replaced(target, name, [*own, "Makefile", "CMakeLists.txt", WEIGHTS])


def build_files(name: str, units: Sequence[Unit], files: Sequence[str], more: Sequence[str] = ()) -> dict[str, str]:
    """`more` are the library's sources that belong to no unit."""
    values = {
        "name": name,
        "NAME": name.upper(),
        "sources": [*((each, None, False) for each in more), *(each for unit in units for each in unit.sources())],
        "headers": [each for each in files if each.endswith(".h")],
        "custom_ops": [function for unit in units for _, function in unit.host.custom_ops],
    }
    return {each: render(f"templates/export/{each}.j2", **values) for each in ("Makefile", "CMakeLists.txt")}


def write(folder: str | os.PathLike[str], name: str, files: Mapping[str, str], weights: WeightFile) -> Path:
    """Replaces an earlier export of this name. It overwrites no other file, and nothing unless all could be written."""
    target = Path(folder)
    contents = {path: [marked(path, name, text).encode()] for path, text in files.items()}
    contents[WEIGHTS] = weights.content()
    with _blaming(target):
        target.mkdir(parents=True, exist_ok=True)
        earlier = _replaced(target, name, contents)
        with scratch_folder(".nox-draft-", target) as draft:
            for path, parts in contents.items():
                with (draft / path).open("wb") as file:
                    file.writelines(parts)
            for path in contents:
                (draft / path).replace(target / path)
        for path in earlier - contents.keys():
            if re.fullmatch(rf"{name}_(\w+_)?(kernels|tiles)\w*\.[ch]", path):  # and not a copy that the user made
                (target / path).unlink()
    return target


def _replaced(target: Path, name: str, paths: Iterable[str]) -> set[str]:
    """The files of an earlier export of this name. Any other file at one of these paths is an error."""
    earlier = {each.name for each in target.iterdir() if export_of(each) == name}
    if earlier and _start_of(target / WEIGHTS).startswith(MAGIC):
        earlier.add(WEIGHTS)
    if taken := [path for path in paths if path not in earlier and os.path.lexists(target / path)]:
        raise InputError(
            f"exporting would overwrite {str(target / taken[0])!r}, which is no part of an earlier export "
            f"named {name}; choose another folder"
        )
    return earlier


@contextlib.contextmanager
def _blaming(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot export to {str(target)!r}: {error.strerror or error}; choose another place") from None


def marked(path: str, name: str, text: str) -> str:
    mark = f"Written by nox {nox.__version__} for the export {name}. Exporting again replaces this file."
    return f"/* {mark} */\n{text}" if path.endswith((".c", ".h")) else f"# {mark}\n{text}"


def export_of(path: Path) -> str | None:
    found = _MARK.search(_start_of(path))
    return found[1].decode() if found else None


def _start_of(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(160)
