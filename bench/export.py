"""Exports real models to C, builds them with make and with CMake, and sets them beside the Python module.

Both builds take `-Wall -Wextra -Werror` and OpenMP, and must give the module's results bit for bit. A call is timed at
the C API, with its outputs in place, and a generator through `model.py`.
A start is a whole run of `model_run`, with the weights in the page cache, beside
a Python process that imports only NumPy and ONNX Runtime.
"""

import argparse
import itertools
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

import nox
from bench import check, cli, timing
from bench.model import Feeds, label
from bench.real_inputs import SENTENCES
from bench.runtimes import Call, Job

STRICT = "-Wall -Wextra -Werror"
SCHEMES = {"resnet50": "static-int8"}
_STARTS, _TOKENS = 9, 64
_PEER = """
import sys, numpy as np, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(sys.argv[2])
onnxruntime.InferenceSession(sys.argv[1], options).run(None, dict(np.load(sys.argv[3])))
"""
# A child starts with its parent's peak memory, so a small process must stand between this one and what is measured.
_MEASURING = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss * 1024)
sys.exit(bool(status))
"""


def build(folder: Path) -> tuple[list[Path], float]:
    """The shared library of each build, and the seconds that make took."""
    start, jobs = time.perf_counter(), f"-j{os.cpu_count()}"
    _run("make", jobs, "-C", folder, f"CFLAGS={STRICT}", "OPENMP=1")
    seconds = time.perf_counter() - start
    _run("cmake", "-S", folder, "-B", folder / "cmake", f"-DCMAKE_C_FLAGS={STRICT}", "-DMODEL_OPENMP=ON")
    _run("cmake", "--build", folder / "cmake", jobs)
    return [folder / "libmodel.so", folder / "cmake" / "libmodel.so"], seconds


def _run(*command: object, threads: int | None = None) -> str:
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, env=environment)
    if done.returncode:
        raise check.CheckError(f"{command[0]} failed: {done.stderr[-2000:]}")
    return done.stdout


def bound(side: dict[str, Any], model: Any, feeds: Feeds) -> Call:
    """One call of the C function, as a C program makes it. `side` are the globals of `model.py`."""
    arrays = [side["_as_input"](name, feeds[name]) for name in side["INPUTS"]]
    inputs = (side["_Input"] * len(arrays))(*((x.ctypes.data, x.shape) for x in arrays))
    outputs = (side["_Output"] * len(side["OUTPUTS"]))()
    model._check(model._library.model_size_outputs(model._instance, inputs, outputs))
    for each in outputs:
        arrays.append(np.empty(each.bytes, np.uint8))
        each.data = arrays[-1].ctypes.data

    def call() -> Sequence[np.ndarray]:
        model._check(model._library.model_call(model._instance, inputs, outputs))
        return arrays

    return call


def starts(command: Sequence[object], threads: int) -> dict[str, float]:
    runs = [_run(sys.executable, "-S", "-c", _MEASURING, *command, threads=threads).split() for _ in range(_STARTS)]
    seconds, peak_bytes = (statistics.median(map(float, column)) for column in zip(*runs))
    return {"seconds": seconds, "peak_bytes": peak_bytes}


def measure(job: Job, options: argparse.Namespace, result: cli.Result) -> None:
    torch.set_num_threads(job.threads)
    points, graph = job.model.points(job.model.timed), job.graph()
    first = job.model.feeds(points[0])
    if scheme := SCHEMES.get(job.name):
        graph, result["model"] = nox.quantize(graph, scheme, [first]), f"{job.name}, {scheme}"
    module = nox.compile(graph, threads=job.threads)
    with tempfile.TemporaryDirectory() as scratch:
        folder = module.export_c(scratch)
        libraries, result["make_seconds"] = build(folder)
        side = runpy.run_path(str(folder / "model.py"))
        models = [side["Model"](library=each, threads=job.threads) for each in libraries]
        for feeds in map(job.model.feeds, [*points, *job.model.points(job.model.checked)]):
            expected = [tensor.numpy() for tensor in module.run(feeds).values()]
            for model in models:
                check.compare(model(**feeds).values(), expected, "the export", tolerance=0)
        result["calls"] = {}
        for point in points:
            feeds = job.model.feeds(point)
            tensors = {name: torch.from_numpy(value) for name, value in feeds.items()}
            calls = {"module": lambda tensors=tensors: module.run(tensors), "export": bound(side, models[0], feeds)}
            result["calls"][label(point)] = {k: v.median_ms for k, v in timing.alternate(calls, options.rounds).items()}

        files = [folder / f"{place}.npy" for place in range(len(first))]
        for file, name in zip(files, side["INPUTS"]):
            np.save(file, first[name])
        np.savez(folder / "inputs.npz", **first)
        engine = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*"))
        result["code_bytes"] = int(_run("size", libraries[0]).splitlines()[1].split()[0])
        result["start"] = {
            "export": starts([folder / "model_run", folder / "weights.bin", folder / "out", *files], job.threads)
            | {"disk_bytes": sum(x.stat().st_size for x in (folder / "model_run", folder / "weights.bin"))}
        }
        if not scheme:
            peer = [sys.executable, "-c", _PEER, job.path, job.threads, folder / "inputs.npz"]
            disk_bytes = engine.stat().st_size + job.path.stat().st_size
            result["start"]["onnxruntime"] = starts(peer, job.threads) | {"disk_bytes": disk_bytes}


def generating(options: argparse.Namespace, result: cli.Result) -> None:
    """Each call reads its whole prompt, since the two prompts that take turns begin differently."""
    import nox.generation
    from bench.generation.models import checkpoint

    torch.set_num_threads(options.threads)
    generator = nox.generation.compile(checkpoint("smollm2"), quantize="int4", threads=options.threads)
    prompts = [generator.tokenizer(text, return_tensors="np")["input_ids"] for text in SENTENCES[:2]]
    settings = {"max_new_tokens": _TOKENS, "min_new_tokens": _TOKENS, "do_sample": False}
    with tempfile.TemporaryDirectory() as scratch:
        folder = generator.export_c(scratch)
        libraries, result["make_seconds"] = build(folder)
        side = runpy.run_path(str(folder / "model.py"))
        models = [side["Model"](library=each, threads=options.threads) for each in libraries]
        for model, ids in itertools.product(models, prompts):
            check.compare(model(ids, **settings).values(), [generator.generate(ids, **settings).numpy()], "the export")
        calls = {
            "module": lambda: [generator.generate(ids, **settings) for ids in prompts],
            "export": lambda: [models[0](ids, **settings) for ids in prompts],
        }
        times = timing.alternate(calls, options.rounds)
        result["calls"] = {f"2 x {_TOKENS} tokens": {name: each.median_ms for name, each in times.items()}}


def main() -> int:
    parser = cli.parser("python -m bench.export", __doc__, with_peers=False)
    parser.set_defaults(models=["minilm", "resnet50", "silero"])
    parser.add_argument("--rounds", type=cli.at_least(1), default=7, help="default: %(default)s")
    parser.add_argument("--generator", action=argparse.BooleanOptionalAction, default=True, help="also SmolLM2")
    options = parser.parse_args()
    results = cli.measure_models(options, measure)
    if options.generator:
        results.append({"model": "smollm2, int4", "failures": {}})
        with cli.recording_failure(results[-1], "generating", options):
            generating(options, results[-1])
    calls = [
        {"model": result["model"], "shape": shape, **{f"{k} ms": f"{v:.3f}" for k, v in times.items()}}
        | {"ratio": f"{times['module'] / times['export']:.2f}"}
        for result in results
        for shape, times in result.get("calls", {}).items()
    ]
    cli.print_table("A call", calls)
    rows = [
        {
            "model": result["model"],
            "runtime": name,
            "first result ms": f"{facts['seconds'] * 1e3:.1f}",
            "peak MiB": cli.mebibytes(facts["peak_bytes"]),
            "disk MiB": cli.mebibytes(facts["disk_bytes"]),
            **({"code KiB": str(result["code_bytes"] // 1024)} if name == "export" else {}),
            **({"make s": f"{result['make_seconds']:.1f}"} if name == "export" else {}),
        }
        for result in results
        for name, facts in result.get("start", {}).items()
    ]
    cli.print_table("A process, at the first shape", rows)
    return cli.finish(options, results)


if __name__ == "__main__":
    sys.exit(main())
