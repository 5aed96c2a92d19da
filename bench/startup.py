"""Times `nox.load` and the first call of a saved model, in fresh processes with an empty PATH and cache.

The clock starts when `nox.load` is looked up, so it covers the import of nox's runtime but not that of torch.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import nox
from bench.check import compare
from bench.model import label
from bench.models import MODELS

TARGET_SECONDS = 0.3

CHILD = """
import json, sys, time
import numpy as np, torch, nox

feeds = dict(np.load("inputs.npz"))
start, busy = time.perf_counter(), time.process_time()
module = nox.load("model.nox", threads=int(sys.argv[1]))
loaded = time.perf_counter()
results = module.run(feeds)
done, busy = time.perf_counter(), time.process_time() - busy
np.savez("results.npz", *(tensor.numpy() for tensor in results.values()))
heavy = [name for name in ("onnx", "jinja2", "sympy", "nox.ir") if name in sys.modules]
seconds = {"load": loaded - start, "first call": done - loaded, "total": done - start, "cpu": busy}
print(json.dumps({**seconds, "heavy": heavy}))
"""


def start_once(folder: Path, threads: int) -> dict:
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "PATH": "", "CC": "", "NOX_CACHE_DIR": cache}
        environment["PYTHONPATH"] = str(Path(nox.__file__).parents[1])
        command = [sys.executable, "-c", CHILD, str(threads)]
        return json.loads(
            subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, check=True).stdout
        )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.startup", description=__doc__)
    parser.add_argument("--model", default="minilm", choices=list(MODELS))
    parser.add_argument("--runs", type=int, default=5, help="fresh processes to time")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()
    model = MODELS[args.model]
    path, point = model.source.fetch(model, "torchscript"), model.points(model.timed)[0]
    feeds = model.feeds(point)
    expected = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feeds)

    with tempfile.TemporaryDirectory() as scratch:
        folder, runs = Path(scratch), []
        nox.compile(nox.load_onnx(path, domain=model.domain, **model.load_options)).save(folder / "model.nox")
        size_bytes = sum(each.stat().st_size for each in (folder / "model.nox").rglob("*") if each.is_file())
        np.savez(folder / "inputs.npz", **feeds)
        for _ in range(max(args.runs, 1)):
            runs.append(start_once(folder, args.threads))
            with np.load(folder / "results.npz") as results:
                compare(results.values(), expected, model.name)

    print(f"{model.name} at {label(point)}, threads={args.threads}; {size_bytes / 2**20:.1f} MiB in the page cache")
    for part in ("load", "first call", "total", "cpu"):
        seconds = [run[part] for run in runs]
        print(f"  {part:10}  median {statistics.median(seconds):.3f} s, from {min(seconds):.3f} to {max(seconds):.3f}")
    heavy = sorted({name for run in runs for name in run["heavy"]})
    is_met = statistics.median(run["total"] for run in runs) <= TARGET_SECONDS and not heavy
    verdict = f"the target of {TARGET_SECONDS} s is {'met' if is_met else 'missed'}"
    print(f"{verdict}; it imported {heavy}" if heavy else verdict)
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
