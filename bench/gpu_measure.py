"""Measures one runtime on the GPU benchmark's cases. It is a worker of `gpu-check`, and may be cut short."""

import copy
import functools
import gc
import itertools
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import torch

import nox
from bench import gpu_jobs
from bench.gpu_jobs import Figures
from bench.gpu_models import Case, Network, cases

Call = Callable[[torch.Tensor], torch.Tensor]

TOLERANCES = {"float32": 1e-4, "float16": 1e-2}  # in relative L2 norm, from torch in float32 on the CPU
ROUNDS = 7


@torch.no_grad()
def main(runtime: str, device: str, *names: str) -> None:
    jobs = {
        f"{case.name} {dtype}": functools.partial(measure, runtime, case, dtype, device)
        for dtype in ("float16", "float32")
        for case in cases(tiny=device == "cpu")
        if case.name in (names or [case.name]) and not (case.scheme if dtype == "float32" else case.is_bandwidth)
        if case.is_encoder or runtime != "dynamic"
    }
    gpu_jobs.serve(jobs)


def measure(runtime: str, case: Case, dtype: str, device: str) -> Iterator[Figures]:
    """Yields figures as they come. A result is checked before it is timed."""
    on_gpu, calls = device != "cpu", 100 if device != "cpu" else 2
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False  # float32 means float32, for all
    network, x = Network(case), case.sample(case.timed)
    shapes = random.Random(0)
    stream = [
        case.sample({dim: shapes.randint(*ends) for dim, ends in case.domain.items()})
        for _ in range(0 if case.is_bandwidth else calls)
    ]
    # torch.compile's CUDA graphs would be recorded for each new shape, so there "dynamic" takes its place.
    fresh = (
        fresh_inputs(case, calls * (ROUNDS if on_gpu else 1) + 1) if case.is_encoder and runtime != "compile" else []
    )
    graph = network.graph() if runtime == "nox" else None
    # Quantised weights are judged by what they stand for, which the reference back end computes in float32.
    oracle = nox.compile(graph, backend="reference") if graph is not None and case.scheme else None
    checked = [(each, network(each) if oracle is None else oracle(each)["y"]) for each in (x, *stream[:1], *fresh[:1])]
    fresh = [_for_runtime(each, runtime, dtype, device) for each in fresh[1:]]
    x, *stream = (_for_runtime(each, runtime, dtype, device) for each in (x, *stream))
    idle_bytes = reset_memory(on_gpu)

    def error(call: Call, place: int) -> float:
        given, expected = checked[place]
        found = call(_for_runtime(given, runtime, dtype, device)).double().cpu()
        distance = float((found - expected).norm() / expected.double().norm())
        if not distance < TOLERANCES[dtype]:
            raise ValueError(f"the result is off by {distance:.1e} at shape {list(given.shape)}")
        return distance

    start = time.perf_counter()
    call, facts = _open(runtime, network, graph, dtype, device)
    yield {"error": error(call, 0), "ready_s": time.perf_counter() - start}
    if case.is_bandwidth:
        target = torch.empty_like(x)
        own, copying = (_milliseconds(each, [x] * (calls // 2), on_gpu) for each in (call, target.copy_))
        yield {"gigabytes_per_s": 2 * x.nbytes / own / 1e6, "share_of_copy": copying / own}
        return
    if fresh:  # each round has shapes of its own, and the median leaves out those in which torch compiles again
        rounds = [_pass_ms(call, fresh[at : at + calls], on_gpu) for at in range(0, len(fresh), calls)]
        yield {"fresh_error": error(call, 2), "fresh_ms": statistics.median(rounds), "fresh_worst_ms": max(rounds)}
    if runtime == "dynamic":
        return
    yield {"latency_ms": _milliseconds(call, [x] * calls, on_gpu, waits=True)}
    first_ms = _pass_ms(call, stream, on_gpu)  # with whatever each new shape costs: builds, plans, captures
    yield {
        "stream_first_ms": first_ms,
        "stream_error": error(call, 1),
        "stream_ms": _milliseconds(call, stream, on_gpu),
    }
    yield {"peak_bytes": torch.cuda.max_memory_reserved() - idle_bytes if on_gpu else None, **facts()}


def fresh_inputs(case: Case, count: int) -> list[torch.Tensor]:
    """Of different shapes, none of which nox warms up at. They are the same for every runtime."""
    ranges = [range(low, high + 1) for low, high in case.domain.values()]
    warm = (case.timed, {dim: high for dim, (_, high) in case.domain.items()})
    points = [point for sizes in itertools.product(*ranges) if (point := dict(zip(case.domain, sizes))) not in warm]
    return [case.sample(point) for point in random.Random(1).sample(points, count)]


def _for_runtime(x: torch.Tensor, runtime: str, dtype: str, device: str) -> torch.Tensor:
    """nox's `dtype=` keeps float32 inputs. torch is given what suits it best."""
    if runtime == "nox" or not x.is_floating_point():
        return x.to(device)
    layout = torch.channels_last if x.ndim == 4 and dtype == "float16" else torch.contiguous_format
    return x.to(device, getattr(torch, dtype), memory_format=layout)


def _open(
    runtime: str, network: Network, graph: nox.Graph | None, dtype: str, device: str
) -> tuple[Call, Callable[[], Figures]]:
    if graph is not None:
        gears = None if network.case.is_bandwidth else [network.case.timed]
        module = nox.compile(graph, device=device, dtype=dtype, gears=gears)
        if gears:
            module.warm_up()  # which alone brings cuDNN's calls into the graph

        def facts() -> Figures:
            workspace = {name: vars(each) for name, each in module.library_workspace.items()}
            return {
                "launches": module.stats.launches,
                "arena_bytes": module.plan.arena_bytes[device],
                "workspace": workspace,
            }

        return lambda x: module(x)["y"], facts
    placed = copy.deepcopy(network)
    for weight in placed.parameters():
        weight.data = _for_runtime(weight.data, runtime, dtype, device)
    if runtime == "eager":
        return placed, dict
    # The first shape gets static code, as nox's gear does, and the stream then makes it compile for dynamic shapes.
    options: Figures = {"dynamic": True} if runtime == "dynamic" else {"mode": "max-autotune"}
    torch.compiler.reset()
    if device == "cpu":
        options = {"backend": "eager", "dynamic": options.get("dynamic")}
    return torch.compile(placed, **options), dict


def _milliseconds(call: Call, inputs: Sequence[torch.Tensor], on_gpu: bool, waits: bool = False) -> float:
    """For one call: the median over rounds, after as many that are not counted."""
    rounds = ROUNDS if on_gpu else 1
    return statistics.median([_pass_ms(call, inputs, on_gpu, waits) for _ in range(2 * rounds)][rounds:])


def _pass_ms(call: Call, inputs: Sequence[torch.Tensor], on_gpu: bool, waits: bool = False) -> float:
    """The wall time of one call, as the mean of a pass. With `waits`, each result is awaited before the next call."""
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    wait()
    start = time.perf_counter()
    for x in inputs:
        call(x)
        if waits:
            wait()
    wait()
    return (time.perf_counter() - start) * 1e3 / len(inputs)


def reset_memory(on_gpu: bool) -> int:
    if not on_gpu:
        return 0
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_reserved()


if __name__ == "__main__":
    main(*sys.argv[1:])
