"""What the benchmark's commands share: their options, the walk over the models, tables, and the JSON report."""

import argparse
import json
import os
import platform
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from bench.models import MODELS
from bench.runtimes import NOX, ORACLE, PEERS, RUNTIMES, Job
from bench.sources import EXPORTERS

# What was measured on one model, as it goes into the JSON report.
Result = dict[str, Any]


def at_least(low: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < low:
            raise argparse.ArgumentTypeError(f"found {text}, expected at least {low}")
        return int(text)

    return integer


def parser(
    command: str,
    description: str | None,
    models: Sequence[str] = tuple(MODELS),
    with_peers: bool = True,
    exports: bool = True,
) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(prog=command, description=description)
    add = result.add_argument
    add("--models", nargs="+", choices=models, default=list(models), metavar="NAME", help=f"of: {', '.join(models)}")
    if with_peers:
        add("--peers", nargs="*", choices=PEERS, default=[ORACLE, "torch"], help="default: %(default)s")
        add("--peers-only", action="store_true", help="leave nox out")
    if exports:
        add("--exporter", choices=EXPORTERS, default=EXPORTERS[0], help="for models from torch; default: %(default)s")
    add("--threads", type=at_least(1), default=torch.get_num_threads(), metavar="N", help="default: %(default)s")
    add("--json", type=Path, metavar="PATH", help="also write the results there")
    add("--traceback", action="store_true", help="show where each failure came from")
    return result


def runtime_names(options: argparse.Namespace, job: Job) -> list[str]:
    """The chosen runtimes that can run the job's model, nox first."""
    names = options.peers if options.peers_only else [NOX, *options.peers]
    return [name for name in dict.fromkeys(names) if RUNTIMES[name].runs(job.model)]


@contextmanager
def recording_failure(result: Result, step: str, options: argparse.Namespace) -> Iterator[None]:
    """One failure must not cost a long run its other rows. It is reported at the end."""
    try:
        yield
    except Exception as error:
        result["failures"][step] = f"{type(error).__name__}: {error}"
        if options.traceback:
            traceback.print_exc()


def measure_models(
    options: argparse.Namespace, measure: Callable[[Job, argparse.Namespace, Result], None]
) -> list[Result]:
    """Fetches each chosen model, and lets `measure` fill in its result."""
    results = []
    for name in options.models:
        print(f"{name} ...", file=sys.stderr, flush=True)
        result: Result = {"model": name, "failures": {}}
        with recording_failure(result, "benchmark", options):
            path = MODELS[name].source.fetch(MODELS[name], options.exporter)
            result["file"] = path.name
            measure(Job(name, path, options.threads), options, result)
        results.append(result)
    return results


def own_failures(result: Result) -> list[str]:
    """The steps that failed, apart from peers that could not run the model."""
    return [step for step in result["failures"] if step not in PEERS]


def finish(options: argparse.Namespace, results: list[Result], **measured: Any) -> int:
    """Prints the machine and the failures, writes the JSON report, and returns the exit status."""
    machine = _hardware()
    print(f"\n{machine['cpu']}, {options.threads} of {machine['logical_cpus']} threads")
    failures = [f"{r['model']}, {step}: {why}" for r in results for step, why in r["failures"].items()]
    for failure in failures:
        print(f"FAILED {failure.splitlines()[0]}")
    if options.json:
        report = {
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
            "options": {key: value for key, value in vars(options).items() if key != "json"},
            "hardware": machine | measured,
            "versions": _versions(),
            "results": results,
        }
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps(report, indent=2) + "\n")
    return int(any(map(own_failures, results)))


def print_table(title: str, rows: Sequence[dict[str, str]]) -> None:
    """In Markdown, ready for the docs. The columns are the rows' keys, and a missing cell is a dash."""
    if not rows:
        return
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, *([row.get(column, "-") for column in columns] for row in rows)]
    widths = [max(map(len, cells)) for cells in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for line in lines:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(line, widths)) + " |")


def mebibytes(size_bytes: float) -> str:
    return f"{size_bytes / 2**20:.2f}"


def _hardware() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "cpu": next(names, platform.processor() or platform.machine()),
        "simd": torch.backends.cpu.get_cpu_capability(),
        "logical_cpus": os.cpu_count(),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "system": platform.platform(),
    }


def _versions() -> dict[str, str | None]:
    wanted = {"numpy", "onnx", "transformers", *(runtime.distribution for runtime in RUNTIMES.values())}
    installed = {name: found.version for name in sorted(wanted) for found in metadata.distributions(name=name)}
    return {
        "commit": _first_line("git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"),
        "python": platform.python_version(),
        "cc": _first_line("cc", "--version"),
        **installed,
    }


def _first_line(*command: str) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.partition("\n")[0]
    except (OSError, subprocess.CalledProcessError):
        return None
