"""Times a language model from its name, and from a saved generator, to its first token. Linux only."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import nox
from bench.check import CheckError
from bench.cli import Result, mebibytes
from bench.generation import models
from bench.sources import hub_folder

MODELS = ("smollm2",)
TITLE = (
    "Seconds to the first token in {startup_scheme}, after `import nox.generation`, in fresh processes with an empty "
    "kernel cache and the files downloaded (peak: resident memory above the imports, without the C compiler's)"
)
_MOST_LOADS = 3

_CHILD = """
import json, sys, time
import nox.generation

def status_bytes(field):
    return int(open("/proc/self/status").read().partition(field + ":")[2].split()[0]) * 1024

name, scheme, folder, threads = json.loads(sys.argv[1])
before, start = status_bytes("VmRSS"), time.perf_counter()
if name:
    generator = nox.generation.compile(name, quantize=None if scheme == "float32" else scheme, threads=threads)
else:
    generator = nox.generation.load(folder, threads=threads)
made = time.perf_counter()
prompt = generator.tokenizer("The capital of France is", return_tensors="pt")
coded = time.perf_counter()
token = int(generator.generate(prompt.input_ids, prompt.attention_mask, max_new_tokens=1, do_sample=False)[0, -1])
done = time.perf_counter()
seconds = {"generator": made - start, "tokenizer": coded - made, "generate": done - coded, "total": done - start}
print(json.dumps({"seconds": seconds, "token": token, "peak_bytes": status_bytes("VmHWM") - before}))
if name:
    generator.save(folder)
"""


def measure(model: str, generators: models.Generators, options: argparse.Namespace, result: Result) -> list[dict]:
    size_bytes = sum(file.stat().st_size for file in models.checkpoint(model).glob("*.safetensors"))
    job = options.startup_scheme, str(generators.path(model, options.startup_scheme)), options.threads
    runs = {
        "its name": [_start(models.REPOSITORIES[model], *job)],
        "a saved generator": [_start(None, *job) for _ in range(min(options.rounds, _MOST_LOADS))],
    }
    result |= {"runs": runs, "checkpoint_bytes": size_bytes}
    if len({run["token"] for each in runs.values() for run in each}) > 1:
        raise CheckError("the saved generator gives another first token")
    rows = []
    for origin, each in runs.items():
        seconds = {step: statistics.median(run["seconds"][step] for run in each) for step in each[0]["seconds"]}
        peak_bytes = max(run["peak_bytes"] for run in each)
        rows.append(
            {"model": model, "from": origin}
            | {step: f"{value:.2f}" for step, value in seconds.items()}
            | {"peak MiB": mebibytes(peak_bytes)}
            | {f"over the checkpoint's {mebibytes(size_bytes)}": f"{peak_bytes / size_bytes:.2f}"}
        )
    return rows


def _start(*job: object) -> Result:
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "NOX_CACHE_DIR": cache, "HF_HUB_CACHE": str(hub_folder())}
        environment["PYTHONPATH"] = str(Path(nox.__file__).parents[1])
        child = subprocess.run([sys.executable, "-c", _CHILD, json.dumps(job)], env=environment, stdout=subprocess.PIPE)
    if child.returncode:
        raise CheckError(f"the fresh process ended with status {child.returncode}")
    return json.loads(child.stdout.splitlines()[-1])
