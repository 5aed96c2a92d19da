"""Checks nox against ONNX Runtime at several shapes from one compilation, then times it beside its peers."""

import argparse
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import asdict

from bench import cli
from bench.check import CheckError, compare
from bench.cli import Result, mebibytes
from bench.model import HELD_OUT, Point, label
from bench.models import MODELS
from bench.runtimes import NOX, ORACLE, RUNTIMES, Job, Nox, Session
from bench.timing import alternate, compile_seconds, in_fresh_process
from nox.codegen.c.roofline import cpu_limits


def main(arguments: Sequence[str] | None = None) -> int:
    parser = cli.parser("python -m bench", __doc__)
    parser.add_argument("--check-only", action="store_true", help="check results, and time nothing")
    parser.add_argument("--rounds", type=cli.at_least(1), default=9, metavar="N", help="default: %(default)s")
    parser.add_argument("--no-compile-time", action="store_true", help="skip the cold and the warm compilation")
    options = parser.parse_args(arguments)
    results = cli.measure_models(options, _measure)
    _print(results)
    if options.check_only:
        return cli.finish(options, results)
    limits = cpu_limits(options.threads)
    print(
        f"\nMeasured limits: {limits.operations_per_second / 1e9:.0f} GFLOP/s, {limits.bytes_per_second / 1e9:.0f} GB/s"
    )
    return cli.finish(options, results, limits=asdict(limits))


def _measure(job: Job, options: argparse.Namespace, result: Result) -> None:
    sessions = _checked_sessions(job, options, result)
    if options.check_only or not sessions or NOX in result["failures"]:
        return
    result["timings"] = [_time(job, sessions, point, options.rounds) for point in job.model.points(job.model.timed)]
    if not options.no_compile_time:
        compilers = [name for name in sessions if RUNTIMES[name].cache_variable]
        result["compile_seconds"] = {name: _time_compiler(name, job) for name in compilers}


def _checked_sessions(job: Job, options: argparse.Namespace, result: Result) -> dict[str, Session]:
    """Opens the model in each runtime, and keeps those whose results are right."""
    oracle = RUNTIMES[ORACLE].open(job)
    sessions = {}
    result["errors"] = {}
    for name in cli.runtime_names(options, job):
        with cli.recording_failure(result, name, options):
            session = oracle if name == ORACLE else RUNTIMES[name].open(job)
            if isinstance(session, Nox):
                result["errors"][name] = _check_nox(job, session, oracle, result)
            elif session is not oracle:
                result["errors"][name] = _check(job, session, oracle, job.model.timed)
            sessions[name] = session
    return sessions


def _check(job: Job, session: Session, oracle: Session, points: Sequence[tuple[int, ...]]) -> dict[str, float]:
    errors = {}
    for point in job.model.points(points):
        expected = list(oracle.bind(job.model.feeds(point))())
        errors[label(point)] = compare(session.bind(job.model.feeds(point))(), expected, f"at {point}")
    return errors


def _check_nox(job: Job, session: Nox, oracle: Session, result: Result) -> dict[str, float]:
    module = session.module
    compilations = module.stats.compilations
    # The first timed point comes last, so that `launches` is counted there.
    errors = _check(job, session, oracle, [*job.model.checked, *reversed(job.model.timed)])
    if module.stats.compilations != compilations:
        raise CheckError(f"calls caused {module.stats.compilations - compilations} builds, expected none")
    result["launches"] = module.stats.launches
    result["arena_bytes"] = module.plan.arena_bytes["cpu"]
    result["lower_bound_bytes"] = module.plan.lower_bound_bytes["cpu"]
    return errors


def _time(job: Job, sessions: dict[str, Session], point: Point, rounds: int) -> Result:
    feeds = job.model.feeds(point)
    timings = alternate({name: session.bind(feeds) for name, session in sessions.items()}, rounds)
    peers = [name for name in timings if name != NOX] if NOX in timings else []
    return {
        "point": point,
        "runtimes": {name: asdict(timing) for name, timing in timings.items()},
        "speedups": {name: timings[name].median_ms / timings[NOX].median_ms for name in peers},
    }


def _time_compiler(name: str, job: Job) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        return {state: in_fresh_process(compile_seconds, name, job, cache) for state in ("cold", "warm")}


def _print(results: list[Result]) -> None:
    cli.print_table(
        "Each model (errors: the largest relative L2 distance from ONNX Runtime)",
        [_model_row(result) for result in results],
    )
    timed = [(result["model"], timing) for result in results for timing in result.get("timings", [])]
    cli.print_table(
        "Median ms a call, with the rounds' interquartile range (vs: the peer's time over nox's, so above 1 nox wins)",
        [_timing_row(name, timing) for name, timing in timed],
    )
    for kind in ("arithmetic", HELD_OUT, "overhead"):
        rows = [timing["speedups"] for name, timing in timed if MODELS[name].bound_by == kind]
        if against_best := [min(speedups.values()) for speedups in rows if speedups]:
            mean, worst = statistics.geometric_mean(against_best), min(against_best)
            print(
                f"\nBound by {kind}, against each row's fastest peer: geometric mean {mean:.2f}, worst row {worst:.2f}"
            )


def _model_row(result: Result) -> dict[str, str]:
    row = {"model": result["model"], "check": "FAILED" if cli.own_failures(result) else "ok"}
    row |= {f"{name} error": f"{max(errors.values()):.1e}" for name, errors in result.get("errors", {}).items()}
    if "launches" in result:
        row["launches"] = str(result["launches"])
        row["arena MiB"] = mebibytes(result["arena_bytes"])
        row["live peak MiB"] = mebibytes(result["lower_bound_bytes"])
    for name, seconds in result.get("compile_seconds", {}).items():
        row |= {f"{name} {state} s": f"{value:.1f}" for state, value in seconds.items()}
    return row


def _timing_row(model: str, timing: Result) -> dict[str, str]:
    row = {"model": model, "shape": label(timing["point"])}
    row |= {name: f"{t['median_ms']:.4g} ({t['spread']:.0%})" for name, t in timing["runtimes"].items()}
    return row | {f"vs {name}": f"{speedup:.2f}" for name, speedup in timing["speedups"].items()}
