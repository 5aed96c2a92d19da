"""Calculates how well each kernel's work would divide among many threads, on a machine that has few.

One thread runs each kernel with the largest share that its schedule gives any of N, and the others are left out.
So work that every thread repeats counts, but memory bandwidth and the time to meet do not. It is no measured speed-up.
"""

import functools
import operator
import os
from collections import Counter
from collections.abc import Callable, Sequence
from unittest import mock

import torch

import nox
from bench import cli
from bench.model import label
from bench.models import MODELS
from bench.runtimes import Job, Nox
from nox.codegen.c import toolchain
from nox.codegen.host.c import CPrinter

_ROUNDS = 2  # the least time counts
_TEAMS = (8, 16, 32, 64)
_PRELUDE = {
    "#include <stdint.h>": "#include <stdint.h>\n#include <stdlib.h>",
    "#if defined(_OPENMP) && __GCC_ATOMIC": "#if 0 && __GCC_ATOMIC",
    "    if (team.size > 1) nox_meet": "    if (0) nox_meet",
    "count * team.id / workers, count * (team.id + 1) / workers}": "0, nox_ceil_div(count, workers)}",
}
_PRETEND = ("team.size = 1;", 'team.size = atoi(getenv("NOX_TEAM")), since = nox_now();')


def _twice(step: Callable[..., list[str]]) -> Callable[..., list[str]]:
    """Runs each kernel whole before its share is timed, so that it and the later ones see real values."""
    return lambda *args: [line for setting in _PRETEND for line in (setting, *step(*args))]


def _edited(function: Callable[..., str], edits: dict[str, str]) -> Callable[..., str]:
    def edited(*args: object) -> str:
        text = function(*args)
        for old, new in edits.items():
            if text.count(old) != 1:
                raise ValueError(f"the generated C no longer has {old!r} once")
            text = text.replace(old, new)
        return text

    return edited


def _seconds(module: nox.Module, feeds: dict[str, torch.Tensor], team: int) -> Counter[str]:
    found = Counter[str]()
    os.environ["NOX_TEAM"] = str(team)
    for kernel in module.profile(feeds, repeats=1).kernels:
        found[kernel.name] += kernel.seconds
    return found


def _measure(job: Job, options: object, result: cli.Result) -> None:
    with (
        mock.patch.object(toolchain, "prelude", _edited(toolchain.prelude, _PRELUDE)),
        mock.patch.object(CPrinter, "step", _twice(CPrinter.step)),
    ):
        module = Nox(Job(job.name, job.path, 1)).module
    result["rows"] = []
    for point in job.model.points(job.model.timed):
        feeds = {name: torch.from_numpy(x) for name, x in job.model.feeds(point).items()}
        rounds = [{team: _seconds(module, feeds, team) for team in (1, *_TEAMS)} for _ in range(_ROUNDS)]
        seconds = {team: functools.reduce(operator.and_, (each[team] for each in rounds)) for team in (1, *_TEAMS)}
        row = {"model": job.name, "shape": label(point)}
        row |= {f"{team} threads": f"{seconds[1].total() / seconds[team].total() / team:.0%}" for team in _TEAMS}
        lost = Counter({name: each - seconds[1][name] / _TEAMS[-1] for name, each in seconds[_TEAMS[-1]].items()})
        worst = (f"{name} {each / seconds[_TEAMS[-1]].total():.0%}" for name, each in lost.most_common(3))
        result["rows"].append(row | {f"idle at {_TEAMS[-1]}": ", ".join(worst)})


def main(arguments: Sequence[str] | None = None) -> int:
    models = [name for name, model in MODELS.items() if model.bound_by == "arithmetic"]
    options = cli.parser("python -m bench.balance", __doc__, models, with_peers=False).parse_args(arguments)
    results = cli.measure_models(options, _measure)
    title = "The mean thread's work as a share of the busiest thread's, summed over kernels (calculated, not measured)"
    cli.print_table(title, [row for result in results for row in result.get("rows", [])])
    return cli.finish(options, results)


if __name__ == "__main__":
    raise SystemExit(main())
