"""Shows each model's arena, and how much anonymous memory nox and its peers gain over calls of random shapes."""

import argparse
import ctypes
import gc
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bench import cli
from bench.cli import Result, mebibytes
from bench.runtimes import RUNTIMES, Job
from bench.timing import in_fresh_process

# For a model of (batch, length): the largest of each, and a limit on their product.
JOINT_LIMITS = {"minilm": (64, 512, 2048)}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = cli.parser("python -m bench.memory", __doc__)
    parser.add_argument("--calls", type=cli.at_least(0), default=1000, metavar="N", help="0 for the plans alone")
    options = parser.parse_args(arguments)
    results = cli.measure_models(options, _measure)
    cli.print_table(f"MiB (growth: of anonymous memory, over {options.calls} calls)", [_row(r) for r in results])
    cli.print_table("The arena under a joint limit, MiB", [_joint_row(r) for r in results if "joint_limit" in r])
    return cli.finish(options, results)


def _measure(job: Job, options: argparse.Namespace, result: Result) -> None:
    if not options.peers_only:
        with cli.recording_failure(result, "plan", options):
            result["plan"] = _plan_sizes(job)
            if job.name in JOINT_LIMITS:
                result["joint_limit"] = _joint_limit(job, *JOINT_LIMITS[job.name])
    result["growth"] = {}
    for name in cli.runtime_names(options, job) if options.calls else []:
        with cli.recording_failure(result, name, options):
            result["growth"][name] = in_fresh_process(growth, name, job, options.calls)


def _plan_sizes(job: Job) -> dict[str, int]:
    import nox

    plan = nox.plan(job.graph())
    return {size: getattr(plan, size)["cpu"] for size in ("arena_bytes", "lower_bound_bytes", "unshared_bytes")}


def _joint_limit(job: Job, max_batch: int, max_length: int, max_tokens: int) -> Result:
    import sympy

    import nox

    batch, length = map(sympy.Symbol, job.model.domain)
    ranges = {batch: (1, max_batch), length: (1, max_length)}
    limit = batch * length <= max_tokens
    return {
        "largest": f"{max_batch}x{max_length}",
        "limit": str(limit),
        "free_bytes": nox.plan(job.graph(nox.Domain(ranges))).arena_bytes["cpu"],
        "limited_bytes": nox.plan(job.graph(nox.Domain(ranges, [limit]))).arena_bytes["cpu"],
    }


def growth(name: str, job: Job, calls: int) -> dict[str, int]:
    """The most that the process holds between calls, beyond what it held once the model was loaded.

    Every runtime sees the same shapes. Meant for a fresh process, where no earlier work has left free memory to reuse.
    """
    session = RUNTIMES[name].open(job)
    rng = np.random.default_rng(0)
    points = [tuple(job.model.random_point(rng).items()) for _ in range(calls)]
    inputs = {point: job.model.feeds(dict(point)) for point in points}  # made first, so that they are not counted
    _return_free_memory()
    loaded = peak = _anonymous_bytes()
    largest_inputs = largest_outputs = 0
    for feeds in map(inputs.__getitem__, points):
        largest_inputs = max(largest_inputs, sum(value.nbytes for value in feeds.values()))
        largest_outputs = max(largest_outputs, sum(output.nbytes for output in session.bind(feeds)()))
        peak = max(peak, _anonymous_bytes())
    return {
        "loaded_bytes": loaded,
        "growth_bytes": peak - loaded,
        "largest_inputs_bytes": largest_inputs,
        "largest_outputs_bytes": largest_outputs,
    }


def _return_free_memory() -> None:
    """Loading frees much that malloc keeps. Calls would reuse it, and so hide their growth."""
    gc.collect()
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def _anonymous_bytes() -> int:
    """Resident memory that no file backs, as Linux counts it."""
    kibibytes = Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]
    return int(kibibytes) * 1024


def _row(result: Result) -> dict[str, str]:
    row = {"model": result["model"]}
    if plan := result.get("plan"):
        row["arena"] = mebibytes(plan["arena_bytes"])
        row["live peak"] = mebibytes(plan["lower_bound_bytes"])
        if plan["lower_bound_bytes"]:
            row["over the peak"] = f"{plan['arena_bytes'] / plan['lower_bound_bytes'] - 1:.1%}"
        row["no reuse"] = mebibytes(plan["unshared_bytes"])
    for name, measured in result.get("growth", {}).items():
        row["inputs"] = mebibytes(measured["largest_inputs_bytes"])
        row["outputs"] = mebibytes(measured["largest_outputs_bytes"])
        row[f"{name} growth"] = mebibytes(measured["growth_bytes"])
    return row


def _joint_row(result: Result) -> dict[str, str]:
    joint = result["joint_limit"]
    return {
        "model": result["model"],
        "up to": joint["largest"],
        "limit": joint["limit"],
        "without": mebibytes(joint["free_bytes"]),
        "with": mebibytes(joint["limited_bytes"]),
        "ratio": f"{joint['free_bytes'] / joint['limited_bytes']:.1f}",
    }


if __name__ == "__main__":
    sys.exit(main())
