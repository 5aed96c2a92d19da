"""Finds the C compiler, and keeps whatever `CC` adds from changing the kernels' results or instruction sets."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import warnings
from collections.abc import Sequence
from functools import cache as remembered

from nox.codegen.c.processes import output_of
from nox.errors import CompileError

MISSING_COMPILER = (
    "found no C compiler; if CC is set, correct it; "
    "otherwise install gcc or clang (on Debian and Ubuntu: apt install build-essential), or name one in CC"
)

MACHINES = ("x86_64", "aarch64")

# gcc reports fast math through macros. clang lacks most of those, but marks the instructions of its IR.
_FAST_MACROS = r"__(FAST_MATH|FINITE_MATH_ONLY|ASSOCIATIVE_MATH|RECIPROCAL_MATH|NO_SIGNED_ZEROS)__ 1"
_FAST_MARKS = r'fdiv [a-z ]*\b(fast|reassoc|nnan|ninf|nsz|arcp|afn)\b|"denormal-fp-math[\w-]*"="p'
_QUOTIENT = "float quotient(float a, float b) { return a / b; }"

# The x86 extensions that a compiler uses in plain C. Each has an option of its macro's name.
_EXTENSIONS = r"#define __(S?SSE3|SSE4\w+|AVX\w*|FMA4?|F16C|XOP|BMI2?|LZCNT|POPCNT|MOVBE|TBM|GFNI|PRFCHW)__ 1"


def find_compiler() -> tuple[str, ...] | None:
    """The command in `CC`, or else the first usual compiler on the path."""
    try:
        named = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise CompileError(f"CC is {os.environ['CC']!r}, which is no command ({error}); correct it") from None
    commands = [named] if named else [["cc"], ["gcc"], ["clang"]]
    return next(((path, *command[1:]) for command in commands if (path := shutil.which(command[0]))), None)


@remembered
def probe(compiler: tuple[str, ...]) -> tuple[str, str]:
    """A text that identifies this compiler, and the best OpenMP flag with which it can link."""
    macros = _macros(compiler)
    if "__STDC__" not in macros:
        raise CompileError(f"{shlex.join(compiler)} is no C compiler; name gcc or clang in CC")
    identity, is_clang = output_of([*compiler, "--version"]) + macros, "__clang__" in macros
    code = output_of([*compiler, "-S", "-emit-llvm", "-x", "c", "-", "-o", "-"], _QUOTIENT) if is_clang else ""
    if re.search(_FAST_MACROS, macros) or re.search(_FAST_MARKS, code):
        raise CompileError(
            f"the C compiler {shlex.join(compiler)} uses fast math, which gives wrong results where a value is NaN, "
            "infinite or tiny; take -ffast-math, -Ofast, -funsafe-math-optimizations and their like out of CC"
        )
    if not is_clang:
        return identity, "-fopenmp"
    try:
        output_of([*compiler, "-fopenmp", "-shared", "-x", "c", "-", "-o", os.devnull], "int nothing;")
    except CompileError:
        warnings.warn(
            f"{compiler[0]} has no OpenMP library, so kernels will run on one thread; install libomp", stacklevel=2
        )
        return identity, "-fopenmp-simd"
    return identity, "-fopenmp"


@remembered
def machine_of(compiler: tuple[str, ...]) -> str | None:
    """Which of the machines that nox has vector kernels for this compiler builds for."""
    macros = _macros(compiler)
    return next((name for name in MACHINES if f"#define __{name}__ 1" in macros), None)


@remembered
def confined(compiler: tuple[str, ...], flags: tuple[str, ...]) -> list[str]:
    """The command with these flags, and with every extension turned off that they do not ask for.

    A later `-march` undoes an earlier one, but not an option such as `-mavx2`.
    """
    asked = {*flags, "-msse3"} if "-mssse3" in flags else flags

    def surplus(command: Sequence[str]) -> list[str]:
        found = (name.lower().replace("_", ".") for name in re.findall(_EXTENSIONS, _macros(command)))
        return sorted(name for name in found if f"-m{name}" not in asked)

    refusals = [f"-mno-{name}" for name in surplus([*compiler, *flags])]
    command = [*compiler, *flags, *refusals]
    if refusals and (left := surplus(command)):
        raise CompileError(
            f"the C compiler {shlex.join(compiler)} insists on the instruction sets {left}, which the architecture "
            "lacks; name a plain gcc or clang in CC"
        )
    return command


def _macros(command: Sequence[str]) -> str:
    return output_of([*command, "-dM", "-E", "-x", "c", "-"])
