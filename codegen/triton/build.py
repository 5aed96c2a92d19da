"""Builds printed kernels to cubins. It needs no GPU, uses worker processes, and keeps what it builds in the cache."""

from __future__ import annotations

import base64
import json
import os
import re
import subprocess
import sys
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import nox
from nox.codegen.render import read
from nox.codegen.triton.spec import IMPORTS, GpuSpec, PrintedKernel
from nox.errors import CompileError
from nox.runtime import cache
from nox.runtime.cuda.launch import Cubin
from nox.runtime.triton_device import ARITHMETIC
from nox.utils.scratch import scratch_folder

_MAX_WORKERS = 16
_KEPT_VARIABLES = ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH", "TRITON_LIBDEVICE_PATH")
"""Of Triton's environment variables, these say where tools are. The others would change the code behind our back."""
_DOT_FROM_REGISTERS = re.compile(r"wgmma\.mma_async\S*\s+\{[^}]*\},\s*\{")
_PARTIAL_WAIT = re.compile(r"wgmma\.wait_group\S*\s+[1-9]")


@dataclass(frozen=True)
class BuiltKernel:
    cubin: Cubin
    ptx: str = field(repr=False)
    registers: int
    spill_bytes: int
    is_new: bool  # it was not in the cache


def build_cubins(jobs: Sequence[tuple[PrintedKernel, GpuSpec]]) -> list[BuiltKernel]:
    """Builds each kernel for its GPU.

    The printers await every dot that could race. A source from an artifact may not, and then gives up its pipeline.
    The assembler may spill a few registers to fit one more program on a processor. It is then told to take them all.
    """
    built = _build(jobs)
    spilling = [i for i, each in enumerate(built) if each.spill_bytes and each.registers < _most_registers(jobs[i][0])]
    for i, roomy in zip(spilling, _build([jobs[i] for i in spilling], takes_all_registers=True)):
        built[i] = roomy if roomy.spill_bytes < built[i].spill_bytes else built[i]
    if racing := [i for i, each in enumerate(built) if _may_race(each.ptx)]:
        for i, safe in zip(racing, _build([(replace(jobs[i][0], num_stages=1), jobs[i][1]) for i in racing])):
            built[i] = safe
    return built


def _most_registers(kernel: PrintedKernel) -> int:
    """For each thread, of the 65536 that a program may have."""
    return min(65536 // (32 * kernel.num_warps), 255)


def _may_race(ptx: str) -> bool:
    """Whether a dot from registers is left in flight by a Triton that then overwrites them; see `nm.awaited`."""
    if not (_DOT_FROM_REGISTERS.search(ptx) and _PARTIAL_WAIT.search(ptx)):
        return False
    return tuple(map(int, metadata.version("triton").split(".")[:2])) < (3, 9)


def _build(jobs: Sequence[tuple[PrintedKernel, GpuSpec]], takes_all_registers: bool = False) -> list[BuiltKernel]:
    toolchain = toolchain_key()
    texts = [json.dumps(_describe(kernel, gpu, takes_all_registers)) for kernel, gpu in jobs]
    names = [f"nox_cubin_{cache.key_of(toolchain, text)}" for text in texts]
    results = {name: json.loads(zlib.decompress(kept)) for name in names if (kept := cache.read(name))}
    missing = {name: text for name, text in zip(names, texts) if name not in results}
    try:
        results |= _run_workers(missing)
    except (OSError, json.JSONDecodeError) as error:  # a worker that runs out of room leaves half an answer
        way_out = "make room there, or name another in TMPDIR"
        raise CompileError(f"cannot build the kernels in the temporary folder: {error}; {way_out}") from error
    if new := [name for name in missing if "error" not in results[name]]:
        cache.write_all({name: zlib.compress(json.dumps(results[name]).encode(), 1) for name in new})
    return [_built(kernel, gpu, results[name], name in missing) for (kernel, gpu), name in zip(jobs, names)]


def toolchain_key() -> str:
    """A cache key for everything that decides a cubin, apart from the kernel itself."""
    try:
        version = metadata.version("triton")
    except metadata.PackageNotFoundError:
        raise CompileError("building for CUDA needs the triton package, which exists for Linux; install it") from None
    tools = (os.environ.get(name, "") for name in _KEPT_VARIABLES)
    return cache.key_of(version, read("runtime/triton_math.py"), read("codegen/triton/worker.py"), *tools)


def entry_parameters(ptx: str) -> list[str]:
    """The PTX type of each parameter of the kernel, such as "u64"."""
    head = ptx[ptx.index(".entry") :].partition(")")[0]
    return re.findall(r"\.param \.(\w+)", head)


def _describe(kernel: PrintedKernel, gpu: GpuSpec, takes_all_registers: bool) -> dict[str, Any]:
    options = {"num_warps": kernel.num_warps, "num_stages": kernel.num_stages, **ARITHMETIC}
    if takes_all_registers:
        options["maxnreg"] = _most_registers(kernel)
    return {
        "name": kernel.name,
        "source": "\n".join([*IMPORTS, "", "", kernel.source]),
        "parameters": [(each.name, each.type, each.divisibility) for each in kernel.parameters],
        "capability": gpu.capability,
        "options": options,
    }


def _built(kernel: PrintedKernel, gpu: GpuSpec, result: Mapping[str, Any], is_new: bool) -> BuiltKernel:
    if "error" in result:
        raise CompileError(f"Triton could not build {kernel.name} for {gpu.name}:\n{result['error']}\n{kernel.source}")
    types = tuple(parameter.type for parameter in kernel.parameters)
    widths = [found[1:] for found in entry_parameters(result["ptx"])]
    hidden = len(widths) - len(types)
    if widths != [*("64" if kind[0] == "*" else kind[1:] for kind in types), *["64"] * hidden]:
        raise CompileError(
            f"Triton {metadata.version('triton')} gave {kernel.name} parameters of {widths} bits, but nox would pass "
            f"{list(types)} and then null pointers; install the Triton that came with your torch"
        )
    image = base64.b64decode(result["cubin"])
    cubin = Cubin(kernel.name, image, types, hidden, result["threads"], result["shared_bytes"])
    return BuiltKernel(cubin, result["ptx"], result["registers"], result["spill_bytes"], is_new)


def _run_workers(jobs: Mapping[str, str]) -> dict[str, Any]:
    """Plain subprocesses, unlike those of `multiprocessing`, neither fork torch nor import the user's script again."""
    if not jobs:
        return {}
    with scratch_folder("nox-build-") as folder:
        longest_first = sorted(jobs, key=lambda name: -len(jobs[name]))
        paths = {name: folder / f"{i:05}.job" for i, name in enumerate(longest_first)}
        for name, path in paths.items():
            path.write_text(jobs[name])
        environment = {k: v for k, v in os.environ.items() if not k.startswith("TRITON_") or k in _KEPT_VARIABLES}
        environment |= {"TRITON_CACHE_DIR": str(folder / "triton"), "TMPDIR": str(folder)}
        environment["PYTHONPATH"] = os.pathsep.join(
            [*map(os.path.abspath, sys.path), str(Path(nox.__file__).parents[1])]
        )
        command = [sys.executable, "-P", "-m", "nox.codegen.triton.worker", str(folder)]
        workers: list[subprocess.Popen[bytes]] = []
        with open(folder / "log", "wb") as log:
            try:
                for _ in range(min(len(os.sched_getaffinity(0)), _MAX_WORKERS, (len(jobs) + 1) // 2)):
                    workers.append(
                        subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
                    )
                statuses = [worker.wait() for worker in workers]
            finally:
                for worker in workers:
                    worker.kill()
                    worker.wait()
        crash = {"error": f"its workers ended with {statuses}: {(folder / 'log').read_text(errors='replace')[-2000:]}"}
        answers = {name: path.with_suffix(".result") for name, path in paths.items()}
        return {name: json.loads(path.read_text()) if path.exists() else crash for name, path in answers.items()}
