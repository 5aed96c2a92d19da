"""`make gpu-check`: the tests that need a card, and nox beside torch eager and torch.compile, in one JSON report.

It needs no network and keeps to a time limit: what was not reached is reported as such.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from importlib import metadata, util
from pathlib import Path
from typing import Any

import torch

from bench.gpu_measure import RUNTIMES, measure
from bench.gpu_models import Case, cases

ROOT = Path(__file__).parents[1]
SHARES = {"tests": 0.35, "nox": 0.5, "eager": 0.3, "compile": 1.0}  # of the time that is left when each begins
GRACE_SECONDS = 5
HIGHER_IS_BETTER = {"latency_ms": False, "stream_ms": False, "stream_first_ms": False, "gigabytes_per_s": True}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "bench/results/gpu.json")
    parser.add_argument("--minutes", type=float, default=7.5, help="the time limit")
    parser.add_argument("--cases", nargs="+", choices=[case.name for case in cases(tiny=True)])
    parser.add_argument("--dry-run", action="store_true", help="tiny models on the CPU, to exercise the harness")
    parser.add_argument("--worker", choices=RUNTIMES, help=argparse.SUPPRESS)
    argv = sys.argv[1:] if argv is None else argv
    args = parser.parse_args(argv)
    chosen = [case for case in cases(args.dry_run) if case.name in (args.cases or [case.name])]
    jobs = {
        f"{case.name} {dtype}": (case, dtype)
        for dtype in ("float16", "float32")
        for case in chosen
        if not (case.scheme if dtype == "float32" else case.is_bandwidth)
    }
    if args.worker:
        return _work(args.worker, jobs, "cpu" if args.dry_run else "cuda", args.report)
    if not args.dry_run and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; --dry-run exercises the harness without one")
    report = _check(argv, list(jobs), args.dry_run, time.monotonic() + 60 * args.minutes)
    report = {"versions": {name: metadata.version(name) for name in ("torch", "triton")}, **report}
    args.report.parent.mkdir(parents=True, exist_ok=True)
    args.report.write_text(text := json.dumps(report, indent=2))
    print(f"{text}\nThe report is in {args.report}")
    return 0 if report["passed"] else 1


def _check(argv: Sequence[str], names: Sequence[str], dry_run: bool, deadline: float) -> dict[str, Any]:
    results: dict[str, dict[str, Any]] = {
        name: {each: {"status": "not finished"} for each in RUNTIMES} for name in names
    }
    with tempfile.TemporaryDirectory() as folder:
        # Cold caches, so that the times to get ready can be compared.
        caches = {f"{name}_CACHE_DIR": f"{folder}/{name}" for name in ("NOX", "TRITON", "TORCHINDUCTOR")}
        environment = {**os.environ, "TRITON_INTERPRET": "0", **({} if dry_run else caches)}
        spread = ["-n", str(min(os.cpu_count() or 1, 8))] * bool(util.find_spec("xdist"))
        selection = ["tests/runtime/test_on_a_card.py"] if dry_run else ["--continue-on-collection-errors", *spread]
        tests = _run(["pytest", "-q", "--tb=short", "-m", "gpu", *selection], environment, SHARES["tests"], deadline)
        endings = {}
        for runtime in RUNTIMES:
            lines = Path(folder, runtime)
            lines.touch()
            command = ["bench.gpu", *argv, "--worker", runtime, "--report", str(lines)]
            endings[runtime] = _run(command, environment, SHARES[runtime], deadline)
            for name, figures in map(json.loads, lines.read_text().splitlines()):
                results[name][runtime].update(figures)
    passed = tests["exit"] == 0 and all(each["nox"]["status"] == "ok" for each in results.values())
    for each in results.values():
        each["nox_speed_over"] = {peer: _speed_ratios(each["nox"], each[peer]) for peer in RUNTIMES[1:]}
    card = "none: a dry run on the CPU, whose figures mean nothing" if dry_run else torch.cuda.get_device_name()
    return {"card": card, "tests": tests, "processes": endings, "results": results, "passed": passed}


def _run(command: Sequence[str], environment: dict[str, str], share: float, deadline: float) -> dict[str, Any]:
    """Runs a Python module for at most a share of the time that is left."""
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", *command],
            cwd=ROOT,
            env=environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
        )
        status: int | str = "out of time"
        try:
            status = process.wait(max(share * (deadline - start), 0))
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGINT)  # pytest then tells of the failures so far
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with the compilers that it started
            process.wait()
        log.seek(0)
        return {"exit": status, "seconds": round(time.monotonic() - start, 1), "output": log.read()[-6000:]}


def _work(runtime: str, jobs: dict[str, tuple[Case, str]], device: str, lines: Path) -> int:
    with torch.no_grad(), lines.open("a", buffering=1) as file:
        for name, job in jobs.items():
            try:
                for figures in measure(runtime, *job, device):
                    print(json.dumps([name, figures]), file=file)
                status = "ok"
            except Exception:
                status = traceback.format_exc(limit=-3)
            print(json.dumps([name, {"status": status}]), file=file)
    return 0


def _speed_ratios(own: dict[str, Any], peer: dict[str, Any]) -> dict[str, float]:
    """Above 1 where nox is faster."""
    shared = (key for key in HIGHER_IS_BETTER if key in own and key in peer)
    return {key: own[key] / peer[key] if HIGHER_IS_BETTER[key] else peer[key] / own[key] for key in shared}


if __name__ == "__main__":
    sys.exit(main())
