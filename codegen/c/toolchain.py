"""The CPU architectures, and building a shared library with the system's C compiler."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache as remembered

from nox.codegen.c.jobs import MAKE_ROOM, Jobs, cores, output_of
from nox.codegen.render import read
from nox.dtypes import DataType
from nox.errors import CompileError, UnsupportedError
from nox.runtime import cache
from nox.runtime.native import cpu_features, machine
from nox.utils.progress import wait_with_progress
from nox.utils.scratch import scratch_folder

TILE_ROWS = 6  # of the matmul's register tile; kernels/c/tile_body.h spells out each height up to it
GRAIN_CYCLES = 16000  # the work below which another thread costs more than it saves

MISSING_COMPILER = (
    "found no C compiler; if CC is set, correct it; "
    "otherwise install gcc or clang (on Debian and Ubuntu: apt install build-essential), or name one in CC"
)


@dataclass(frozen=True)
class Architecture:
    name: str
    features: frozenset[str]
    flags: tuple[str, ...]
    lanes: int  # floats in a vector
    vectors: int  # in one row of a matmul tile: six rows of them, and one of weights, fill the registers
    codes: DataType = DataType.UINT8  # what its dot-product instruction multiplies by int8 weights


def _x86(name: str, features: str, lanes: int, vectors: int) -> Architecture:
    flags = [f"-m{flag.replace('sse4_', 'sse4.')}" for flag in features.split()]
    # Masked and gathering loads only vectorise when tuned for a core that has fast ones.
    tuning = {16: ["-mtune=icelake-server", "-mprefer-vector-width=512"], 8: ["-mtune=skylake"], 4: []}[lanes]
    return Architecture(
        name, frozenset(["x86_64", *features.split()]), ("-march=x86-64", *flags, *tuning), lanes, vectors
    )


_V2 = "ssse3 sse4_1 sse4_2 popcnt"
_V3 = f"{_V2} avx avx2 fma f16c bmi2"
ARCHITECTURES = (  # best first
    _x86("x86-64-v4", f"{_V3} avx512f avx512bw avx512cd avx512dq avx512vl", 16, 4),
    _x86("x86-64-v3", _V3, 8, 2),
    _x86("x86-64-v2", _V2, 4, 2),
    _x86("x86-64", "", 4, 2),
    Architecture("armv8-a", frozenset(["aarch64"]), ("-march=armv8-a",), 4, 4, DataType.INT8),
    Architecture("portable", frozenset([machine()]), (), 4, 2),
)

# No fast-math. Multiplies and adds fuse only where the source says so, so equal expressions give equal results.
_FLAGS = ("-std=gnu11", "-O3", "-fPIC", "-fwrapv", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off")
_CONTRACT = "-ffp-contract=fast"
_KERNEL_BYTES_PER_JOB = 8000


def architectures(names: Sequence[str]) -> list[Architecture]:
    """Those with these names, best first; with no names, the best that this machine has."""
    known = [each.name for each in ARCHITECTURES]
    if unknown := [name for name in names if name not in (*known, "native")]:
        raise UnsupportedError(f"unknown arch {unknown[0]!r}; use one of {known}, or a CUDA one such as 'sm_90'")
    native = next(each for each in ARCHITECTURES if each.features <= cpu_features())
    return [
        each for each in ARCHITECTURES if each.name in names or (each is native and (not names or "native" in names))
    ]


def find_compiler() -> tuple[str, ...] | None:
    """The command in `CC`, or else the first usual compiler on the path."""
    try:
        named = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise CompileError(f"CC is {os.environ['CC']!r}, which is no command ({error}); correct it") from None
    commands = [named] if named else [["cc"], ["gcc"], ["clang"]]
    return next(((path, *command[1:]) for command in commands if (path := shutil.which(command[0]))), None)


def prelude(architecture: Architecture) -> str:
    """The text in front of all generated C."""
    settings = {
        "LANES": architecture.lanes,
        "VECTORS": architecture.vectors,
        "TILE_ROWS": TILE_ROWS,
        "SIGNED_CODES": int(not architecture.codes.is_unsigned),
        "GRAIN": GRAIN_CYCLES,
    }
    sizes = "".join(f"#define NOX_{name} {number}\n" for name, number in settings.items())
    names = ("nox", "math", "tile", "attention", "segments", "sort", "debug")
    return "\n".join([sizes, *(read(f"kernels/c/{name}.h") for name in names)])


def tiles_for(kernels: Iterable[str]) -> str:
    """The source of the microkernels, if any of these kernels calls one."""
    text = "".join(kernels)
    names = ["coded", "tile", "winograd", "attention", *["integer"] * ("nox_multiply_integers" in text)]
    return "\n".join(read(f"kernels/c/{name}_body.h") for name in names) * ("nox_multiply" in text)


def flags_for(architecture: Architecture) -> tuple[str, ...]:
    # gcc can pass a value through an MMX register and not clean up, after which the thread's next `fmod` gives NaN.
    return (*_FLAGS, *architecture.flags, *["-mno-mmx"] * ("x86_64" in architecture.features))


def build_library(
    kernels: Sequence[str], runs: str, architecture: Architecture, contract: bool = False
) -> tuple[bytes, bool]:
    """The shared library, and whether it had to be built. `contract` lets the compiler fuse multiplies and adds."""
    flags = [*flags_for(architecture), *[_CONTRACT] * contract]
    return build_sources(prelude(architecture), kernels, runs, tiles_for(kernels), flags)


def build_sources(head: str, kernels: Sequence[str], runs: str, tiles: str, flags: Sequence[str]) -> tuple[bytes, bool]:
    """`build_library` from these texts alone, which may be those of an artifact that an older release saved."""
    compiler = find_compiler()
    if compiler is None:
        raise CompileError(MISSING_COMPILER)
    identity, openmp = _probe(compiler)
    command = [*compiler, *flags, openmp]
    if any(word.endswith("=native") for word in command):  # nox's own flags spell out the CPU, but CC may not
        identity += " ".join(sorted(cpu_features()))
    name = f"nox_{cache.key_of(identity, *command, head, tiles, runs, *kernels)}.library"
    if (image := cache.read(name)) is not None:
        return image, False

    jobs = max(1, min(3 * cores(), sum(map(len, kernels)) // _KERNEL_BYTES_PER_JOB))
    by_size = sorted(kernels, key=len)
    units = ["\n".join([head, *by_size[job::jobs], *[runs] * (job == 0)]) for job in range(jobs)]
    try:
        with scratch_folder("nox-build-") as folder, contextlib.closing(Jobs(folder)) as build:
            objects = [build.pool.submit(build.compile, command, unit, f"unit{i}.o") for i, unit in enumerate(units)]
            if tiles:
                objects.append(build.pool.submit(build.tiles, identity, [*command, _CONTRACT], f"{head}\n{tiles}"))
            wait_with_progress(objects, f"building {len(kernels)} kernels")
            paths, target = [str(each.result()) for each in objects], folder / "module.so"
            build.pool.submit(build.call, [*compiler, "-shared", openmp, *paths, "-lm", "-o", str(target)]).result()
            image = target.read_bytes()
    except OSError as error:
        raise CompileError(f"cannot build the kernels in the temporary folder: {error}; {MAKE_ROOM}") from error
    cache.write(name, image)
    return image, True


@remembered
def _probe(compiler: tuple[str, ...]) -> tuple[str, str]:
    """What tells this compiler from others, and the flag for as much of OpenMP as it can link."""
    identity = output_of([*compiler, "--version"]) + output_of([*compiler, "-dumpmachine"])
    macros = output_of([*compiler, "-dM", "-E", "-x", "c", "-"])
    if "__STDC__" not in macros:
        raise CompileError(f"{shlex.join(compiler)} is no C compiler; name gcc or clang in CC")
    if re.search(r"__(FAST_MATH|FINITE_MATH_ONLY|ASSOCIATIVE_MATH|RECIPROCAL_MATH|NO_SIGNED_ZEROS)__ 1", macros):
        raise CompileError(
            f"the C compiler {shlex.join(compiler)} uses fast math, which gives wrong results where a value is NaN, "
            "infinite or tiny; take -ffast-math, -Ofast and their like out of CC"
        )
    if "clang" not in identity:
        return identity, "-fopenmp"
    try:
        output_of([*compiler, "-fopenmp", "-shared", "-x", "c", "-", "-o", os.devnull], "int nothing;")
    except CompileError:
        warnings.warn(
            f"{compiler[0]} has no OpenMP library, so kernels will run on one thread; install libomp", stacklevel=2
        )
        return identity, "-fopenmp-simd"
    return identity, "-fopenmp"
