"""Trains MiniLM, ResNet-18, an LSTM tagger and LoRA on SmolLM2-135M, beside torch with its fused optimisers.

speed      One step at each of four shapes, in turns with eager torch and with torch.compile(dynamic=True), whose
           conv nets are channels-last. Dropout is as the model has it, unless --no-dropout.
memory     At the largest shape, beyond the parameters and the moments. torch's is the peak of its live tensors, with
           nothing for its allocator. nox's is the plan: activations, threads' scratch and any extra weights.
losses     The largest difference from eager torch's loss in 50 steps at changing shapes, with dropout off.
endurance  Resident memory over 1,000 steps, which are mostly at small shapes.
limit      MiniLM at 16x256, with a memory limit that halves its activations.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace

import torch

from bench import timing
from bench.endurance import resident_bytes
from bench.training.trainers import Trainer, compiled, in_torch, of_step, random_sizes
from bench.training.workloads import WORKLOADS, Batch, Workload

_MIB = 2**20


def times_ms(trainers: dict[str, Trainer], batches: Sequence[Batch], rounds: int) -> dict[str, timing.Timing]:
    calls = {name: lambda train=train: list(map(train, batches)) for name, train in trainers.items()}
    for call in [*calls.values()] * 2:
        call()
    return timing.alternate(calls, rounds, warms_up=False)


def speed(workload: Workload, args: argparse.Namespace) -> float:
    models = (workload.build(not args.no_dropout) for _ in range(3))
    start = time.perf_counter()
    trainers = {"nox": of_step(compiled(workload, next(models)))}
    seconds = time.perf_counter() - start
    trainers |= {name: in_torch(workload, next(models), name == "torch.compile") for name in ("eager", "torch.compile")}
    found = times_ms(trainers, workload.batches(), args.rounds)
    ratio = min(found[name].median_ms for name in found if name != "nox") / found["nox"].median_ms
    each = ", ".join(
        f"{name} {x.median_ms / len(workload.sizes):.0f} ms (±{x.spread / 2:.0%})" for name, x in found.items()
    )
    print(f"{workload.name}: {each}; {ratio:.2f} times the faster; compiled in {seconds:.0f} s", flush=True)
    return ratio


def memory(workload: Workload, args: argparse.Namespace) -> None:
    model, batch = workload.build(not args.no_dropout), workload.batches()[0]
    plan, frozen = compiled(workload, model).plan, sum(x.nbytes for x in model.parameters() if not x.requires_grad)
    extra = max(plan.weight_bytes["cpu"] - frozen, 0) + plan.thread_scratch_bytes * torch.get_num_threads()
    own, train = plan.training_bytes["activations"] + extra, in_torch(workload, model)
    train(batch)  # which makes the moments
    with torch.profiler.profile(profile_memory=True) as profile:
        train(batch)
    events = sorted(
        (x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"), key=lambda x: x.start_ns()
    )
    peak = max(itertools.accumulate(event.nbytes() for event in events))
    print(f"{workload.name}: nox {own / _MIB:.0f} MiB, eager {peak / _MIB:.0f} MiB; {own / peak:.0%}", flush=True)


def losses(workload: Workload, args: argparse.Namespace) -> None:
    trainers = of_step(compiled(workload, workload.build(False))), in_torch(workload, workload.build(False))
    batches = itertools.islice(itertools.cycle(workload.batches(random_sizes(workload, 10))), 50)
    found, expected = torch.tensor([[train(batch) for train in trainers] for batch in batches]).T
    first, last = expected[:10].mean(), expected[-10:].mean()
    apart = (found - expected).abs().max()
    print(
        f"{workload.name}: at most {apart:.1e} apart, as the loss goes from {first:.3f} to {last:.3f}",
        flush=True,
    )


def endurance(workload: Workload, args: argparse.Namespace) -> None:
    train, sizes = of_step(compiled(workload, workload.build())), list[int]()
    small = replace(workload, sizes=[(workload.least[0] + 1, workload.least[1] + 16)])
    for _ in range(10):
        for batch in workload.batches([workload.sizes[0], *random_sizes(small, 99)]):
            train(batch)
        sizes.append(resident_bytes())
    print(
        f"{workload.name}: {sizes[0] / _MIB:.1f} MiB after 100 steps, and {sizes[-1] / _MIB:.1f} after 1,000",
        flush=True,
    )


def limit(args: argparse.Namespace) -> None:
    workload = replace(WORKLOADS["minilm"], sizes=[(16, 256)])
    free = compiled(workload, workload.build(not args.no_dropout))
    most = free.plan.arena_bytes["cpu"] - free.plan.training_bytes["activations"] // 2
    steps = {"free": free, "limited": compiled(workload, workload.build(not args.no_dropout), memory_limit=most)}
    found = times_ms({name: of_step(step) for name, step in steps.items()}, workload.batches(), args.rounds)
    for name, step in steps.items():
        size, ms = step.plan.training_bytes["activations"] / _MIB, found[name].median_ms
        print(
            f"{name}: {size:.0f} MiB of activations, {ms:.0f} ms ({ms / found['free'].median_ms - 1:+.0%})", flush=True
        )


def main() -> None:
    parts = {"speed": speed, "memory": memory, "losses": losses, "endurance": endurance}
    parser = argparse.ArgumentParser(
        "python -m bench.training", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=[*parts, "limit"], default=[*parts, "limit"])
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-dropout", action="store_true")
    args = parser.parse_args()
    for part in args.only:
        print(part, flush=True)
        if part == "limit":
            limit(args)
        elif ratios := list(filter(None, (parts[part](WORKLOADS[name], args) for name in args.models))):
            print(f"geometric mean: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
