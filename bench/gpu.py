"""`make gpu-check`: the tests that need a GPU, and then nox's speed beside torch eager and torch.compile.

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

The remaining time goes to nox, torch eager and torch.compile (max-autotune), one after the other, with cold caches and
TF32 off. The models have the dimensions of MiniLM-L6, ResNet-50 and distilgpt2 and random weights, in float16 and
float32. In `distilgpt2_int4` nox has 4-bit weights, its peers float16 ones, and the latency is that of one token. Each
result is checked before it is timed. The report has these under `speed`:

  ready_s                         compiling, nox's `warm_up` at its gear, and the first call
  latency_ms                      one awaited call at batch 1, for which nox has a gear and torch.compile static code
  stream_first_ms, stream_ms      per call, over 100 random shapes: the first pass, and the steady state
  peak_bytes                      the most that torch's allocator reserved, weights included
  gigabytes_per_s, share_of_copy  of four memory-bound kernels on 256 MiB, beside `copy_`
  nox_speed_over                  above 1 where nox is faster than that peer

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

from bench import gpu_jobs
from bench.gpu_jobs import CRASHED, CUT_OFF, HUNG, NOT_REACHED, RUNNING, Results

ROOT = Path(__file__).parents[1]
PACKAGES = ROOT / ".gpu-packages"  # from `make gpu-packages`
SHARES = {"nox": 0.5, "eager": 0.3, "compile": 1.0}  # of the time that is left when each is begun
TEST_SECONDS = 180  # after which a test counts as hung
FAILURES = ("failed", CRASHED, HUNG)
HIGHER_IS_BETTER = {"latency_ms": False, "stream_ms": False, "stream_first_ms": False, "gigabytes_per_s": True}
DRY_RUN_TESTS = "one_kernel or (scalar_ops and bool) or (schedules and pool) or (templates and scan) or models_on_a_gpu"
DRY_RUN_FILES = ("tests/codegen/test_triton_on_a_gpu.py", "tests/test_models_on_a_gpu.py")


def main(argv: Sequence[str] | None = None) -> int:
    sys.path.append(str(PACKAGES))  # last, so that it only fills the machine's gaps
    from bench.gpu_models import cases

    parser = argparse.ArgumentParser(
        prog="python -m bench.gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--report", type=Path, default=ROOT / "bench/results/gpu.json")
    parser.add_argument("--minutes", type=float, default=8.5, help="the time limit")
    parser.add_argument("--only", choices=["tests", "speed"])
    parser.add_argument("-k", help="picks tests, as in pytest")
    parser.add_argument("--processes", type=int, default=min(len(os.sched_getaffinity(0)), 16), help="for the tests")
    parser.add_argument("--cases", nargs="+", default=[], choices=[case.name for case in cases(tiny=True)])
    parser.add_argument("--dry-run", action="store_true", help="a few tests and tiny models, with no GPU")
    args = parser.parse_args(argv)
    if not args.dry_run and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; --dry-run exercises the harness without one")
    deadline = time.monotonic() + 60 * args.minutes
    gpu = "none: a dry run, whose figures mean nothing" if args.dry_run else torch.cuda.get_device_name()
    report = Report(args.report, gpu, wants_tests=args.only != "speed")
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "TRITON_INTERPRET": str(int(args.dry_run)),
    }
    try:
        with tempfile.TemporaryDirectory() as folder:
            if args.only != "speed":
                _test(args, environment, Path(folder), deadline, report)
            if args.only != "tests":
                _measure(args, environment, Path(folder), deadline, report)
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
    args: argparse.Namespace, environment: dict[str, str], folder: Path, deadline: float, report: "Report"
) -> None:
    """One process at a time, with cold caches, so that the times to get ready can be compared."""
    caches = {} if args.dry_run else {f"{x}_CACHE_DIR": f"{folder}/{x}" for x in ("NOX", "TRITON", "TORCHINDUCTOR")}
    for runtime, share in SHARES.items():
        now = time.monotonic()
        gpu_jobs.run(
            ["-m", "bench.gpu_measure", runtime, "cpu" if args.dry_run else "cuda", *args.cases],
            environment | caches,
            folder / runtime,
            processes=1,
            deadline=now + share * (deadline - now),
            job_seconds=60 * args.minutes,
            on_news=partial(report.update, runtime),
        )


class Report:
    """What is known so far. The file is replaced in one step, so it is whole whenever the run is killed."""

    def __init__(self, path: Path, gpu: str, wants_tests: bool) -> None:
        self.is_over = False
        self._path, self._wants_tests = path, wants_tests
        self._machine = {"gpu": gpu, "versions": {name: metadata.version(name) for name in ("torch", "triton")}}
        self._parts: dict[str, Results] = {part: {} for part in ("tests", *SHARES)}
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
        return self.is_over and (has_tested or not self._wants_tests) and not _failures(self._parts["nox"])

    def write(self) -> None:
        speed: dict[str, Results] = {}
        for runtime in SHARES:
            for case, figures in self._parts[runtime].items():
                speed.setdefault(case, {})[runtime] = figures
        for each in speed.values():
            peers = [peer for peer in each if peer != "nox"]
            each["nox_speed_over"] = {peer: _speed_ratios(each.get("nox", {}), each[peer]) for peer in peers}
        tests = self._parts["tests"]
        report = {
            **self._machine,
            "passed": self.has_passed(),
            "stages": self._stages(),
            "failures": dict(_failures(tests)),
            "speed": speed,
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
        for runtime in SHARES:
            if results := self._parts[runtime]:
                lines.append(_tally(f"speed of {runtime}", Counter(facts["status"] for facts in results.values())))
        return "\n".join([*lines, f"{'Passed' if self.has_passed() else 'NOT PASSED'}. The report is in {self._path}"])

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
    shared = (key for key in HIGHER_IS_BETTER if key in own and key in peer)
    return {key: own[key] / peer[key] if HIGHER_IS_BETTER[key] else peer[key] / own[key] for key in shared}


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers are stopped and the report ended
    sys.exit(main())
