"""Calls a small model a million times at random shapes, and fails if the process's resident memory grows.

The model has a state, a loop, a lookup and an extent that data decides. Some calls are refused, and some pass `out`.
"""

import argparse
import mmap
import random
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

import nox
from bench import cli

WIDTH, MOST_ROWS, MOST_COLUMNS = 8, 96, 96  # far more shapes than a module remembers
REPORTS = 10


def model() -> nox.Graph:
    domain = {"rows": (1, MOST_ROWS), "columns": (1, MOST_COLUMNS)}
    with nox.Graph("endurance", state_tensors={"calls": nox.Tensor("calls", (), "int64")}, domain=domain) as graph:
        x, at = nox.Tensor("x", ("rows", "columns", WIDTH)), nox.Tensor("at", (1,), "int64")
        loop = nox.Loop(nox.Tensor("iterations", (), "int64"))
        loop.init_inputs = [x.index_select(0, at)]
        with loop, loop.body() as body:
            body.add_output(body.inputs[0] @ torch.eye(WIDTH) + 1)
        graph.set_state("calls", graph.get_state("calls") + 1)
        graph.add_output(x + loop.outputs[0], "y")
        graph.add_output(x[0, :, 0].nonzero(), "found")
    return graph


def call(module: nox.Module, rng: random.Random, ones: torch.Tensor) -> bool:
    """Makes one call and checks it. Returns whether it was a valid one."""
    rows, columns, iterations, kind = (
        rng.randint(1, MOST_ROWS),
        rng.randint(1, MOST_COLUMNS),
        rng.randrange(4),
        rng.random(),
    )
    x = ones[: rows * columns * WIDTH].view(rows, columns, WIDTH)
    if kind < 0.02:
        mistakes = [(x, torch.tensor([rows]), 1), (x[:0], torch.tensor([0]), 1), (x.double(), torch.tensor([0]), 1)]
        try:
            module(*rng.choice(mistakes))
        except nox.NoxError:
            return False
        raise AssertionError("a wrong call was not refused")
    inputs = [x.numpy() if kind > 0.9 else x, torch.tensor([rows - 1]), iterations]
    y, found = module.run(inputs, out={"y": torch.empty_like(x)} if kind < 0.04 else None).values()
    assert y[-1, -1, -1].item() == 2 + iterations and len(found) == columns
    return True


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m bench.endurance", description=__doc__)
    parser.add_argument("--calls", type=cli.at_least(REPORTS), default=1_000_000, metavar="N", help="how many to make")
    parser.add_argument("--backend", default="c", choices=["c", "reference"])
    parser.add_argument("--slack", type=cli.at_least(0), default=1024, metavar="KIB", help="growth that passes")
    options = parser.parse_args(arguments)
    module, rng = nox.compile(model(), backend=options.backend), random.Random(0)
    ones, valid, sizes = torch.ones(MOST_ROWS * MOST_COLUMNS * WIDTH), 0, []
    for report in range(1, REPORTS + 1):
        valid += sum(call(module, rng, ones) for _ in range(options.calls // REPORTS))
        sizes.append(resident_bytes())
        print(f"{report * (options.calls // REPORTS):>10,} calls {sizes[-1] / 2**20:9.2f} MiB", flush=True)
    assert module.state["calls"] == valid
    growth = (max(sizes) - sizes[0]) // 1024  # the first tenth touches the arena and fills the caches
    print(f"growth after the first tenth: {growth} KiB, of {options.slack} allowed")
    return int(growth > options.slack)


if __name__ == "__main__":
    sys.exit(main())
