"""Times runtimes against each other in one process, and compilers in fresh ones."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from bench.runtimes import RUNTIMES, Call, Job

T = TypeVar("T")

WARM_UP_SECONDS = 0.05
ROUND_SECONDS = 0.2
IDLE_PROBE_SECONDS = 0.02
IDLE_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class Timing:
    median_ms: float
    # The interquartile range of the rounds, as a share of their median.
    spread: float
    rounds_ms: list[float]

    @classmethod
    def of(cls, rounds_ms: list[float]) -> "Timing":
        median = statistics.median(rounds_ms)
        low, _, high = statistics.quantiles(rounds_ms, method="inclusive") if len(rounds_ms) > 1 else [median] * 3
        return cls(median, (high - low) / median, rounds_ms)


def alternate(calls: Mapping[str, Call], rounds: int, *, warms_up: bool = True) -> dict[str, Timing]:
    """Gives each runtime one turn a round, so that a slow spell of the machine hits them all.

    Long calls that the caller has already made once can do without the warm-up, which would double their cost.
    """
    names = list(calls)
    rounds_ms: dict[str, list[float]] = {name: [] for name in names}
    for index in range(rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            _wait_until_idle()
            # The last turn was another runtime's: this one's threads are asleep and its weights out of the caches.
            if warms_up:
                _median_ms(calls[name], WARM_UP_SECONDS)
            rounds_ms[name].append(_median_ms(calls[name], ROUND_SECONDS))
    return {name: Timing.of(values) for name, values in rounds_ms.items()}


def _wait_until_idle() -> None:
    """Lets the last runtime's threads fall asleep.

    Thread pools spin for a while after a call. Turning that off would slow them down in their own turn.
    """
    deadline = time.monotonic() + IDLE_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(IDLE_PROBE_SECONDS)
        if time.process_time() - before < IDLE_PROBE_SECONDS / 10:
            return
    raise RuntimeError("idle threads keep spinning, and would slow the next runtime: unset OMP_WAIT_POLICY")


def _median_ms(call: Call, seconds: float) -> float:
    """Calls for about `seconds`, and at least once."""
    durations = [_seconds(call)]
    deadline = time.perf_counter() + seconds - durations[0]
    while time.perf_counter() < deadline:
        durations.append(_seconds(call))
    return statistics.median(durations) * 1e3


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_fresh_process(function: Callable[..., T], *args: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def compile_seconds(name: str, job: Job, cache: str) -> float:
    """From the model to a callable, with the build cache in the folder `cache`. Meant for a fresh process.

    Some compilers wait for the first call, so what that call takes beyond the second one counts too.
    """
    runtime = RUNTIMES[name]
    assert runtime.cache_variable is not None
    os.environ[runtime.cache_variable] = cache
    feeds = job.model.feeds(job.model.points(job.model.timed)[0])
    if runtime.needs_network:
        _ = job.network  # Loading it is not the compiler's work.
    start = time.perf_counter()
    call = runtime.open(job).bind(feeds)
    call()
    return time.perf_counter() - start - _seconds(call)
