"""`make gpu-check`: the tests that need a GPU, then nox's speed beside torch's, and then in decoding and training.

It needs no network and keeps to a time limit. The report is written as it goes, and each failure is printed at once.

The tests run in a process for each core, up to 16, in these stages:

  one kernel           an addition
  scalar ops           every op and conversion in every type, at edge values: exact, or 8 ulps if transcendental
  schedules, templates, quantised templates
                       every case that otherwise runs in the interpreter
  cuDNN and cuBLAS     convs and matmuls in each layout
  models               MiniLM-L6 and ResNet-50 with random weights, float32 and float16: launched, replayed, warmed up
  generators           a tiny Llama and a tiny T5 give the tokens of transformers, where that package is present
  graphs and streams   moving addresses, threads, failed captures and dropped modules
  other variants       the cases again, with 64-bit indices and with two of tuning's candidates
  the rest             all other tests that run on each back end

A test that crashes, takes more than 3 minutes or leaves the GPU unusable fails, and a new process goes on with the
next. In the report, `stages` has the counts, `failures` the errors, and `tests` all others, including those that were
running or not reached. The run passes if every test was reached, none failed, and no measurement of nox failed.

The remaining time is shared among speed, decoding and training, and within each among the runtimes, which run in turn
with cold caches and TF32 off. A case that takes most of its runtime's time is cut off, and the next goes on. To
reach every case, give a part a run of its own with --only, and if need be with --runtimes or --cases.

Speed compares nox with torch's `eager`, `dynamic` (torch.compile with dynamic=True) and `compile` (max-autotune). The
models have the dimensions of MiniLM-L6, ResNet-50, distilgpt2 and BERT-base and random weights, in float16 and float32.
In `distilgpt2_int4` nox has 4-bit weights, its peers float16 ones, and the latency is that of one token. Each result is
checked before it is timed. The report has these under `speed`:

  ready_s                         compiling, nox's `warm_up`, and the first call
  latency_ms                      one awaited call at batch 1, for which nox has a gear and torch.compile static code
  stream_first_ms, stream_ms      per call, over 100 random shapes: the first pass, and the steady state
  fresh_ms, fresh_worst_ms        per call of an encoder, over 700 shapes that never repeat: the median and the slowest
                                  of 7 rounds. `dynamic` takes only this stream, and `compile` all but this
  peak_bytes                      the most that torch's allocator reserved, weights included
  gigabytes_per_s, share_of_copy  of four memory-bound kernels on 256 MiB, beside `copy_`
  nox_speed_over                  above 1 where nox is faster than that peer

Decoding samples with top-k 50 and top-p 0.9 from a model with the dimensions of Llama-3.2-1B and random weights, with
128 and 4,096 tokens in the cache. nox has float16 weights in `llama`, and 4-bit ones in `llama_int4`. Its peers are
transformers in float16 with a static cache, each step one compiled CUDA graph: `compile` with torch's attention, and
`compile_math` with Inductor's. The logits are first checked against transformers in float32. Under `decoding`:

  tokens_per_s                    without the prompt and the fixed cost of a call
  token_bytes                     the weights and the cache that a token must read
  share_of_bandwidth              those bytes a second, over `copy_gigabytes_per_s`: what `copy_` reads and writes
  ready_s                         compiling and the first tokens. nox compiles once for both lengths

Training takes whole steps of MiniLM-L6, ResNet-18 and an LSTM tagger, with random weights, in float32, at the four
shapes that `bench.training` gives each. The peers are `eager` and `dynamic`, both with a fused optimiser. A runtime is
timed only if its first losses, with dropout off, are those of eager torch. Dropout is then on. Under `training`:

  loss_error                      the largest difference from eager torch's loss
  ready_s                         compiling, nox's `warm_up`, and one step at each shape
  step_ms                         one step, as the mean over the shapes. The loss is read after each
  peak_bytes                      the most that torch's allocator reserved, with the parameters and the moments

A dry run needs no GPU, and its figures mean nothing. It takes a few tests through the stand-in driver, or those that
`-k` picks from the kernels' and the models' tests.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from bench import gpu_decoding, gpu_jobs, gpu_packages, gpu_training
from bench.gpu_jobs import CRASHED, CUT_OFF, HUNG, NOT_REACHED, RUNNING, Results

ROOT = Path(__file__).parents[1]
WORKERS = {"speed": "bench.gpu_measure", "decoding": "bench.gpu_decoding", "training": "bench.gpu_training"}
WEIGHTS = {  # by which the runtimes share the time. What one leaves goes to those after it
    "speed": {"nox": 4, "eager": 1, "dynamic": 2, "compile": 3},
    "decoding": {"nox": 5, "compile": 4, "compile_math": 2},
    "training": {"nox": 5, "eager": 1, "dynamic": 4},
}
CASE_SHARE = 0.7  # of its runtime's time, after which a case is cut off
LEAST_SECONDS = 120  # for a runtime and for a case, so that a short run ends some cases and does not just begin all
TEST_SECONDS = 180  # after which a test counts as hung
FAILURES = ("failed", CRASHED, HUNG)
TIMES = ("latency_ms", "stream_ms", "stream_first_ms", "fresh_ms", "step_ms")
RATES = ("gigabytes_per_s", "tokens_per_s")
DRY_RUN_TESTS = "one_kernel or (scalar_ops and bool) or (schedules and pool) or (templates and scan) or models_on_a_gpu"
DRY_RUN_FILES = ("tests/codegen/test_triton_on_a_gpu.py", "tests/test_models_on_a_gpu.py")


def main(argv: Sequence[str] | None = None) -> int:
    with tempfile.TemporaryDirectory() as folder:
        start = time.monotonic()
        gpu_packages.supply(Path(folder, "packages"))
        return _check(argv, Path(folder), start)


def _check(argv: Sequence[str] | None, folder: Path, start: float) -> int:
    from bench.gpu_models import cases

    names = {
        "speed": [case.name for case in cases(tiny=True)],
        "decoding": list(gpu_decoding.SCHEMES),
        "training": list(gpu_training.cases(tiny=True)),
    }
    runtimes = list(dict.fromkeys(runtime for weights in WEIGHTS.values() for runtime in weights))
    parser = argparse.ArgumentParser(
        prog="python -m bench.gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--report", type=Path, default=ROOT / "bench/results/gpu.json", help="the JSON file to write")
    parser.add_argument("--minutes", type=float, default=8.5, help="the time limit")
    parser.add_argument("--only", choices=["tests", *WORKERS])
    parser.add_argument("-k", help="picks tests, as in pytest")
    parser.add_argument("--processes", type=int, default=min(len(os.sched_getaffinity(0)), 16), help="for the tests")
    parser.add_argument("--cases", nargs="+", default=[], choices=[x for each in names.values() for x in each])
    parser.add_argument("--runtimes", nargs="+", default=runtimes, choices=runtimes)
    parser.add_argument("--dry-run", action="store_true", help="a few tests and tiny models, with no GPU")
    args = parser.parse_args(argv)
    if not args.dry_run and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; --dry-run exercises the harness without one")
    deadline = start + 60 * args.minutes
    gpu = "none: a dry run, whose figures mean nothing" if args.dry_run else torch.cuda.get_device_name()
    report = Report(args.report, gpu, wants_tests=args.only in (None, "tests"))
    runs = [
        (part, runtime)
        for part, weights in WEIGHTS.items()
        for runtime in weights
        if args.only in (None, part) and runtime in args.runtimes and {*names[part]} & {*(args.cases or names[part])}
    ]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "TRITON_INTERPRET": str(int(args.dry_run)),
    }
    try:
        if args.only in (None, "tests"):
            _test(args, environment, folder, deadline, report)
        _measure(args, runs, environment, folder, deadline, report)
        report.is_over = True
    finally:
        report.write()
        print(report.summary(), flush=True)
    return 0 if report.has_passed() else 1


def _test(
    args: argparse.Namespace, environment: dict[str, str], folder: Path, deadline: float, report: "Report"
) -> None:
    command = ["-m", "pytest", "-p", "bench.gpu_pytest", "-p", "no:cacheprovider", "-m", "gpu", "-qs", "--tb=short"]
    command += ["--stand-in", *DRY_RUN_FILES, "-k", args.k or DRY_RUN_TESTS] if args.dry_run else ["-k", args.k or ""]
    # The workers share the cores, and the plugins that a machine happens to have only cost time.
    environment = {**environment, "OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    gpu_jobs.run(
        command,
        environment,
        folder / "tests",
        processes=args.processes,
        deadline=deadline,
        job_seconds=TEST_SECONDS,
        on_news=partial(report.update, "tests"),
    )


def _measure(
    args: argparse.Namespace,
    runs: Sequence[tuple[str, str]],
    environment: dict[str, str],
    folder: Path,
    deadline: float,
    report: "Report",
) -> None:
    """One process at a time, with cold caches, so that the times to get ready can be compared."""
    caches = {} if args.dry_run else {f"{x}_CACHE_DIR": f"{folder}/{x}" for x in ("NOX", "TRITON", "TORCHINDUCTOR")}
    weights = [WEIGHTS[part][runtime] for part, runtime in runs]
    for place, (part, runtime) in enumerate(runs):
        now = time.monotonic()
        seconds = max((deadline - now) * weights[place] / sum(weights[place:]), LEAST_SECONDS)
        gpu_jobs.run(
            ["-m", WORKERS[part], runtime, "cpu" if args.dry_run else "cuda", *args.cases],
            environment | caches,
            folder / f"{part}_{runtime}",
            processes=1,
            deadline=min(now + seconds, deadline),
            job_seconds=max(CASE_SHARE * seconds, LEAST_SECONDS),
            on_news=partial(report.update, f"{part} of {runtime}"),
            overdue=CUT_OFF,
        )


class Report:
    """What is known so far. The file is replaced in one step, so it is whole whenever the run is killed."""

    def __init__(self, path: Path, gpu: str, wants_tests: bool) -> None:
        self.is_over = False
        self._path, self._wants_tests = path, wants_tests
        self._machine = {"gpu": gpu, "versions": {name: metadata.version(name) for name in ("torch", "triton")}}
        self._parts: dict[str, Results] = {"tests": {}}  # then such as "speed of nox"
        self._printed: set[str] = set()
        path.parent.mkdir(parents=True, exist_ok=True)
        self.write()

    def update(self, part: str, results: Results) -> None:
        self._parts[part] = results
        self.write()
        lines = [_headline(part, *failure) for failure in _failures(results)]
        for stage, counts in self._stages().items():
            if not counts.keys() & {NOT_REACHED, RUNNING}:
                lines.append(_tally(stage, counts))
        for line in lines:
            if line not in self._printed:
                self._printed.add(line)
                print(line, flush=True)

    def has_passed(self) -> bool:
        """Every test must have run, and nox must have failed no measurement that there was time for."""
        tests = {facts["status"] for facts in self._parts["tests"].values()}
        has_tested = "ok" in tests and tests <= {"ok", "skipped"}
        has_failed = any(_failures(self._parts.get(f"{part} of nox", {})) for part in WORKERS)
        return self.is_over and (has_tested or not self._wants_tests) and not has_failed

    def write(self) -> None:
        tests = self._parts["tests"]
        report = {
            **self._machine,
            "passed": self.has_passed(),
            "stages": self._stages(),
            "failures": dict(_failures(tests)),
            **{part: self._by_case(part) for part in WORKERS},
            "tests": {test: facts for test, facts in tests.items() if facts["status"] not in FAILURES},
        }
        draft = self._path.with_name(f"{self._path.name}.draft")
        draft.write_text(json.dumps(report, indent=2))
        draft.replace(self._path)

    def summary(self) -> str:
        """It repeats the most basic failures, which later ones may have pushed out of sight."""
        lines = ["", *(_headline("tests", *failure) for failure in _failures(self._parts["tests"])[:10])]
        lines += [_tally(stage, counts) for stage, counts in self._stages().items()]
        lines += [f"cut off: {test}" for test, facts in self._parts["tests"].items() if facts["status"] == CUT_OFF]
        for name, results in self._parts.items():
            if name != "tests":
                counts = Counter(facts["status"] for facts in results.values())
                lines.append(_tally(name, counts) if counts else f"{name}: no time was left")
                lines += [_headline(name, *failure) for failure in _failures(results)[:1]]
        return "\n".join([*lines, f"{'Passed' if self.has_passed() else 'NOT PASSED'}. The report is in {self._path}"])

    def _by_case(self, part: str) -> dict[str, Results]:
        cases: dict[str, Results] = {}
        for runtime in WEIGHTS[part]:
            for case, figures in self._parts.get(f"{part} of {runtime}", {}).items():
                cases.setdefault(case, {})[runtime] = figures
        for each in cases.values():
            peers = [peer for peer in each if peer != "nox"]
            each["nox_speed_over"] = {peer: _speed_ratios(each.get("nox", {}), each[peer]) for peer in peers}
        return cases

    def _stages(self) -> dict[str, Counter[str]]:
        from bench.gpu_pytest import STAGES, stage_of

        stages: dict[str, Counter[str]] = {stage: Counter() for stage in STAGES}
        for test, facts in self._parts["tests"].items():
            stages[stage_of(test)][facts["status"]] += 1
        return {stage: counts for stage, counts in stages.items() if counts}


def _failures(results: Results) -> list[tuple[str, dict[str, Any]]]:
    return [(job, facts) for job, facts in results.items() if facts["status"] in FAILURES]


def _headline(part: str, job: str, facts: dict[str, Any]) -> str:
    """With the lines that pytest or a crash marks as the error, or else the last ones."""
    lines = facts["output"].strip().splitlines()
    marked = [line.removeprefix("E ").strip() for line in lines if line.startswith(("E ", "Fatal "))]
    return f"{facts['status'].upper()} {part}: {job}\n  {' '.join(marked or lines[-2:])[:300]}"


def _tally(name: str, counts: Counter[str]) -> str:
    return f"{name}: {', '.join(f'{count} {status}' for status, count in counts.items())}"


def _speed_ratios(own: dict[str, Any], peer: dict[str, Any]) -> dict[str, float]:
    """Above 1 where nox is faster."""
    shared = (key for key in (*TIMES, *RATES) if key in own and key in peer)
    return {key: own[key] / peer[key] if key in RATES else peer[key] / own[key] for key in shared}


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers are stopped and the report ended
    sys.exit(main())
