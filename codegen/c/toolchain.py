"""The CPU architectures, and building a shared library with the system's C compiler."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nox.codegen.c import microkernels
from nox.codegen.c.compiler import MACHINES, MISSING_COMPILER, confined, find_compiler, machine_of, probe
from nox.codegen.c.processes import MAKE_ROOM, CompilerProcesses, cores
from nox.codegen.c.processor import Processor, this_processor, usual_processor
from nox.codegen.render import read
from nox.dtypes import DataType
from nox.errors import CompileError, UnsupportedError
from nox.ops.linear import PAIR_SHARE, ROW_BLOCK
from nox.passes.attention import MAX_HEAD_DIM
from nox.runtime import cache
from nox.runtime.cpu.native import cpu_features, machine
from nox.utils.progress import wait_with_progress
from nox.utils.scratch import scratch_folder

TILE_ROWS = 6  # of the matmul's register tile; kernels/c/tiling.h spells out each height up to it
LONG_SUM = 8192  # terms of a matmul, or keys, beyond which partial sums are added up in double
PAIRED_LINES = 96  # of a panel, that Winograd's inner product takes at a time
KEY_BLOCK = 96  # that attention takes at a time; at least its widest block of queries
GRADIENT_KEYS = 48  # that the gradient of attention takes at a time
PATCH_CHANNELS, STRIP = 32, 7  # the channels and the pixels that a depthwise conv sums at a time
STACK_BYTES = 64 << 10  # the most that a thread needs for generated code
_FRAME_BYTES = STACK_BYTES * 3 // 4  # of one kernel; the rest is for its caller and for the microkernels
GRAIN_CYCLES = 16000  # the work below which another thread costs more than it saves
STEALING_CYCLES = 3 * GRAIN_CYCLES  # for each thread, from which those that finish early take over the others' tasks
_SMALL_PROCESSOR = usual_processor(4)


@dataclass(frozen=True)
class Architecture:
    name: str
    features: frozenset[str]
    flags: tuple[str, ...]
    lanes: int  # floats in a vector
    vectors: int  # in one row of a matmul tile: six rows of them, and one of weights, fill the registers
    activation_dtype: DataType = DataType.UINT8  # what its dot-product instruction multiplies by int8 weights
    processor: Processor = _SMALL_PROCESSOR  # that schedules are made for

    @property
    def decoded_floats(self) -> int:
        """How many quantised weights a matmul turns into floats at a time."""
        return 512 * self.lanes


def _x86(name: str, features: str, lanes: int, vectors: int) -> Architecture:
    flags = [f"-m{flag.replace('sse4_', 'sse4.')}" for flag in features.split()]
    # Masked and gathering loads only vectorise when tuned for a core that has fast ones.
    tuning = {16: ["-mtune=icelake-server", "-mprefer-vector-width=512"], 8: ["-mtune=skylake"], 4: []}[lanes]
    return Architecture(
        name, frozenset(["x86_64", *features.split()]), ("-march=x86-64", *flags, *tuning), lanes, vectors
    )


_V2 = "ssse3 sse4_1 sse4_2 popcnt"
_V3 = f"{_V2} avx avx2 fma f16c bmi2"
_BASELINES = {"x86_64": ("-march=x86-64",), "aarch64": ("-march=armv8-a",)}
ARCHITECTURES = (  # best first
    _x86("x86-64-v4", f"{_V3} avx512f avx512bw avx512cd avx512dq avx512vl", 16, 4),
    _x86("x86-64-v3", _V3, 8, 2),
    _x86("x86-64-v2", _V2, 4, 2),
    _x86("x86-64", "", 4, 2),
    Architecture("armv8-a", frozenset(["aarch64"]), ("-march=armv8-a",), 4, 4, DataType.INT8),
    Architecture("portable", frozenset([machine()]), _BASELINES.get(machine(), ()), 4, 2),
)

# No fast-math. Multiplies and adds fuse only where the source says so, so equal expressions give equal results.
_FLAGS = ("-std=gnu11", "-O3", "-fPIC", "-fwrapv", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off")
_REPORT_STACK = "-fstack-usage"
_CONTRACT = "-ffp-contract=fast"
_KERNEL_BYTES_PER_JOB = 8000


def architectures(names: Sequence[str]) -> list[Architecture]:
    """The architectures with these names, best first. With no names, the best one that this machine has."""
    known = [each.name for each in ARCHITECTURES]
    if unknown := [name for name in names if name not in (*known, "native")]:
        raise UnsupportedError(f"unknown arch {unknown[0]!r}; use one of {known}, or a CUDA one such as 'sm_90'")
    native = next(each for each in ARCHITECTURES if each.features <= cpu_features())
    chosen = [
        each for each in ARCHITECTURES if each.name in names or (each is native and (not names or "native" in names))
    ]
    # They share the kernels, which are printed for the first.
    processor = (this_processor if {*names} <= {"native"} else usual_processor)(chosen[0].lanes)
    return [replace(each, activation_dtype=chosen[0].activation_dtype, processor=processor) for each in chosen]


def prelude(architecture: Architecture) -> str:
    """The text in front of all generated C."""
    settings = {
        "LANES": architecture.lanes,
        "VECTORS": architecture.vectors,
        "TILE_ROWS": TILE_ROWS,
        "SIGNED_ACTIVATIONS": int(not architecture.activation_dtype.is_unsigned),
        "GRAIN": GRAIN_CYCLES,
        "STEALING_CYCLES": STEALING_CYCLES,
        "LONG_SUM": LONG_SUM,
        "PAIRED_LINES": PAIRED_LINES,
        "KEY_BLOCK": KEY_BLOCK,
        "GRADIENT_KEYS": GRADIENT_KEYS,
        "PATCH_CHANNELS": PATCH_CHANNELS,
        "STRIP": STRIP,
        "MOST_HEAD_DIM": MAX_HEAD_DIM,
        "DECODED_FLOATS": architecture.decoded_floats,
        "ROW_BLOCK": ROW_BLOCK,
        "PAIR_SHARE": f"{PAIR_SHARE}f",
    }
    sizes = "".join(f"#define NOX_{name} {number}\n" for name, number in settings.items())
    names = "nox team math wide_math tile inner_products staged outer winograd depthwise attention segments sort debug"
    return "\n".join([sizes, *(read(f"kernels/c/{name}.h") for name in names.split())])


def flags_for(architecture: Architecture) -> tuple[str, ...]:
    # gcc can pass a value through an MMX register and not clean up, after which the thread's next `fmod` gives NaN.
    no_mmx = ["-mno-mmx"] if "x86_64" in architecture.features else []
    return (*_FLAGS, _REPORT_STACK, *architecture.flags, *no_mmx)


def can_build(features: Sequence[str]) -> bool:
    """False for another kind of machine than this one and the compiler's. Such sources can be saved and exported."""
    foreign = {*features} & {*MACHINES} - {machine()}
    return not foreign or machine_of(_compiler()) in foreign


def build_library(
    kernels: Sequence[str], runs: str, architecture: Architecture, contract: bool = False
) -> tuple[bytes, bool]:
    """The shared library, and whether it had to be built. `contract` lets the compiler fuse multiplies and adds."""
    flags = (*flags_for(architecture), _CONTRACT) if contract else flags_for(architecture)
    return build_sources(prelude(architecture), kernels, runs, microkernels.units(kernels), flags)


def build_sources(
    head: str, kernels: Sequence[str], runs: str, tiles: Sequence[str], flags: Sequence[str]
) -> tuple[bytes, bool]:
    """`build_library` from these texts alone, which may be those of an artifact that an older release saved."""
    compiler = _compiler()
    identity, openmp = probe(compiler)
    name = f"nox_{cache.key_of(identity, *compiler, *flags, openmp, head, *tiles, runs, *kernels)}.library"
    if (image := cache.read(name)) is not None:
        return image, False

    command = [*confined(compiler, tuple(flags)), openmp]
    jobs = max(1, min(3 * cores(), sum(map(len, kernels)) // _KERNEL_BYTES_PER_JOB))
    by_size = sorted(kernels, key=len)
    units = ["\n".join([head, *by_size[job::jobs]]) for job in range(jobs)]
    units[0] += f"\n{runs}"
    try:
        with scratch_folder("nox-build-") as folder, contextlib.closing(CompilerProcesses(folder)) as build:
            # The long microkernels take longest, so they start first and the kernels fill the other cores.
            shared = [f"{head}\n{unit}" for unit in sorted(tiles, key=len, reverse=True)]
            objects = [build.pool.submit(build.tiles, identity, [*command, _CONTRACT], unit) for unit in shared]
            objects += [build.pool.submit(build.compile, command, unit, f"unit{i}.o") for i, unit in enumerate(units)]
            wait_with_progress(objects, f"building {len(kernels)} kernels")
            paths, target = [str(each.result()) for each in objects], folder / "module.so"
            _require_small_frames(folder)
            build.pool.submit(build.call, [*compiler, "-shared", openmp, *paths, "-lm", "-o", str(target)]).result()
            image = target.read_bytes()
    except OSError as error:
        raise CompileError(f"cannot build the kernels in the temporary folder: {error}; {MAKE_ROOM}") from error
    cache.write(name, image)
    return image, True


def _compiler() -> tuple[str, ...]:
    if (compiler := find_compiler()) is None:
        raise CompileError(MISSING_COMPILER)
    return compiler


def _require_small_frames(folder: Path) -> None:
    """Reads the compiler's reports of each function's stack, which it makes if the flags ask for them."""
    for line in (line for report in folder.glob("*.su") for line in report.read_text().splitlines()):
        place, size_bytes, _ = line.rsplit("\t", 2)
        if int(size_bytes) > _FRAME_BYTES:
            raise CompileError(
                f"{place.rpartition(':')[2]} needs {size_bytes} bytes of stack, but a kernel may have {_FRAME_BYTES}; "
                "unless you edited it, this is a fault in nox, so please report it with the model"
            )
