"""How close `nox.memory.pack` comes to the peak of live bytes, and how long it takes.

    python -m bench.packing FOLDER

FOLDER holds instances named NAME.CAPACITY.csv with the columns lower, upper and size, such as the "challenging"
set of github.com/google/minimalloc. The exit status is 1 if a target is missed.
"""

import argparse
import csv
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random

import numpy as np

from nox.memory.packing import COMPILER_STEPS, pack, peak_bytes

Buffers = list[tuple[int, int, int]]


class Trace:
    """The buffers of a made-up network, recorded one step at a time."""

    def __init__(self, seed: int) -> None:
        self.random = Random(seed)
        self.buffers: Buffers = []

    def step(self, kibibytes: int, *operands: int) -> int:
        """Add a step that reads `operands`, and return its result."""
        now = len(self.buffers)
        for operand in operands:
            lower, _, size = self.buffers[operand]
            self.buffers[operand] = lower, now + 1, size
        self.buffers.append((now, now + 1, 1024 * kibibytes))
        return now


def chain(trace: Trace) -> None:
    value = trace.step(64)
    for _ in range(300):
        value = trace.step(trace.random.randint(1, 512), value)


def residual(trace: Trace) -> None:
    value = trace.step(588)
    for stage in range(4):
        size = 3136 >> stage
        skip = trace.step(size, value)
        for _ in range(trace.random.randint(3, 12)):
            inner = size * trace.random.choice([1, 2, 6, 12]) // 4
            value = trace.step(inner, trace.step(inner, value))
            value = skip = trace.step(size, trace.step(size, value), skip)


def u_net(trace: Trace) -> None:
    value, skips = trace.step(192), []
    for level in range(5):
        for _ in range(3):
            size = trace.random.randint(8, 16) * 256 >> level
            value = trace.step(size, trace.step(size, value), value)
            skips.append((value, size))
    for skip, size in reversed(skips):
        joined = trace.step(2 * size, trace.step(size, value), skip)
        value = trace.step(size, trace.step(size, joined), joined)


def dense(trace: Trace) -> None:
    value = trace.step(588)
    for stage in range(4):
        growth = 392 >> stage
        features = [trace.step(2 * growth, value)]
        for _ in range(trace.random.randint(6, 32)):
            joined = trace.step(growth * (len(features) + 1), *features)
            features.append(trace.step(growth, trace.step(4 * growth, joined)))
        value = trace.step(growth * len(features) // 2, *features)


def transformer(trace: Trace) -> None:
    width, scores = trace.random.randint(200, 800), trace.random.randint(100, 4000)
    mask, value = trace.step(8), trace.step(width)
    for _ in range(48):
        normed = trace.step(width, value, trace.step(2, value))
        queries, keys, values = (trace.step(size, normed) for size in (width, width // 4, width // 4))
        weights = trace.step(scores, trace.step(scores, queries, keys, mask))
        value = trace.step(width, trace.step(width, weights, values), value)
        normed = trace.step(width, value, trace.step(2, value))
        gate, hidden = (trace.step(width * 8 // 3, normed) for _ in range(2))
        value = trace.step(width, trace.step(width * 8 // 3, gate, hidden), value)


def branching(trace: Trace) -> None:
    value = trace.step(588)
    for _ in range(20):
        ends = [value] * 4
        for branch in trace.random.choices(range(4), k=10):
            ends[branch] = trace.step(49 * trace.random.randint(2, 24), ends[branch])
        value = trace.step(sum(trace.buffers[end][2] for end in ends) // 2048, *ends)


NETWORKS: list[Callable[[Trace], None]] = [chain, residual, u_net, dense, transformer, branching]


def network(build: Callable[[Trace], None], seed: int) -> Buffers:
    trace = Trace(seed)
    build(trace)
    return trace.buffers


def scattered(count: int, longest: int) -> Buffers:
    """One buffer born at each step, with a random size and lifetime."""
    random = Random(0)
    return [(step, step + random.randint(1, longest), 64 * random.randint(1, 4096)) for step in range(count)]


def read_instance(path: Path) -> Buffers:
    with path.open(newline="") as file:
        return [(int(row["lower"]), int(row["upper"]), int(row["size"])) for row in csv.DictReader(file)]


@dataclass(frozen=True)
class Result:
    buffers: int
    peak_bytes: int
    arena_bytes: int
    seconds: float

    @property
    def excess(self) -> float:
        return self.arena_bytes / self.peak_bytes - 1


def measure(buffers: Buffers, packer: Callable[[Buffers], list[int]]) -> Result:
    """Time one packing, and check every pair of its buffers for overlap."""
    started = time.perf_counter()
    bottom = np.array(packer(buffers))
    seconds = time.perf_counter() - started
    lower, upper, size = np.array(buffers).T
    top = bottom + size
    for i in range(len(buffers)):
        if ((lower[:i] < upper[i]) & (upper[:i] > lower[i]) & (bottom[:i] < top[i]) & (top[:i] > bottom[i])).any():
            raise AssertionError(f"buffer {i} overlaps an earlier one")
    return Result(len(buffers), peak_bytes(buffers), int(top.max()), seconds)


def print_heading(title: str) -> None:
    print(f"\n{title}\n{'instance':<16}{'buffers':>8}{'peak':>15}{'result':>15}{'excess':>9}{'seconds':>9}")


def print_row(name: str, result: Result) -> None:
    sizes = f"{result.buffers:>8}{result.peak_bytes:>15,}{result.arena_bytes:>15,}"
    print(f"{name:<16}{sizes}{result.excess:>9.2%}{result.seconds:>9.2f}", flush=True)


def report_instances(paths: list[Path], time_limit: float) -> bool:
    print_heading(f"Hard instances, time_limit={time_limit:g} (excess is over the peak)")
    ratios = []
    for path in paths:
        name, capacity = path.stem.rsplit(".", 1)
        result = measure(read_instance(path), lambda buffers: pack(buffers, time_limit))
        ratios.append(result.arena_bytes / int(capacity))
        print_row(name, result)
    print(f"{sum(ratio <= 1 for ratio in ratios)} of {len(paths)} fit their published capacity exactly or better")
    print(f"{sum(ratio <= 1.1 for ratio in ratios)} of {len(paths)} are within 10% of it (target: all)")
    return max(ratios) <= 1.1


def report_networks() -> bool:
    print_heading(f"Network-like, steps={COMPILER_STEPS}, the worst of 10 seeds (target: within 2%)")
    met = True
    for build in NETWORKS:
        instances = (network(build, seed) for seed in range(10))
        results = [measure(instance, lambda buffers: pack(buffers, steps=COMPILER_STEPS)) for instance in instances]
        worst = max(results, key=lambda result: (result.excess, result.seconds))
        print_row(build.__name__, worst)
        met &= worst.excess <= 0.02
    return met


def report_scale() -> bool:
    met = True
    for title, steps in (("the default time limit", None), (f"steps={COMPILER_STEPS}", COMPILER_STEPS)):
        print_heading(f"10,000 buffers, {title} (target: under 2 s)")
        for longest in (4, 100, 10_000):
            result = measure(scattered(10_000, longest), partial(pack, steps=steps))
            print_row(f"life <= {longest}", result)
            met &= result.seconds < 2
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--time-limit", type=float, default=4.0, help="seconds for each instance in the folder")
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.glob("*.[0-9]*.csv"))
    if not paths:
        parser.error(f"{arguments.folder} holds no file named NAME.CAPACITY.csv")
    return 0 if all([report_instances(paths, arguments.time_limit), report_networks(), report_scale()]) else 1


if __name__ == "__main__":
    sys.exit(main())
