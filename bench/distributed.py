"""Runs real models on several CPU processes of this machine, over gloo on loopback, with one thread each.

results  MiniLM and ResNet-50 on 2 and 3 ranks beside one process, with each rank's weights and collectives.
losses   20 training steps on 2 ranks beside one process, at changing shapes with dropout off.
speed    A step on 2 ranks at each of four shapes, in turns with torch's DistributedDataParallel and a fused optimiser.
         Its batch norm uses each rank's own statistics, which saves exchanges that nox makes.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections import Counter

import torch
from torch import distributed
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import nox
from bench.models import MODELS
from bench.training.trainers import compiled, in_torch, of_step, random_sizes
from bench.training.workloads import WORKLOADS

_MIB = 2**20


def results(mesh: DeviceMesh, name: str, args: argparse.Namespace) -> str:
    model = MODELS[name]
    graph = nox.load_onnx(model.source.fetch(model, "torchscript"), domain=model.domain)
    split, whole = nox.compile(graph, mesh=mesh), nox.compile(graph)
    calls = map(model.feeds, model.points([*model.timed, *model.checked]))
    pairs = [pair for feeds in calls for pair in zip(split.run(feeds).values(), whole.run(feeds).values())]
    apart = max(((x - y).norm() / y.norm()).item() for x, y in pairs)
    share = split.plan.weight_bytes["cpu"] / whole.plan.weight_bytes["cpu"]
    kinds = dict(Counter(each.kind for each in split.plan.collectives))
    return f"{apart:.1e} from one process; {share:.3f} of the weights; {kinds}"


def losses(mesh: DeviceMesh, name: str, args: argparse.Namespace) -> str:
    workload = WORKLOADS[name]
    split, whole = (compiled(workload, workload.build(False), mesh=each) for each in (mesh, None))
    batches = workload.batches(random_sizes(workload, 20))
    apart = max((split(**batch)["loss"] - whole(**batch)["loss"]).abs().item() for batch in batches)
    moved = max(
        (split.state[key] - whole.state[key]).abs().max().item() for key in split.state if key.endswith("weight")
    )
    share = split.plan.training_bytes["moments"] / whole.plan.training_bytes["moments"]
    return f"losses {apart:.1e} and weights {moved:.1e} from one process; {share:.3f} of the moments"


def speed(mesh: DeviceMesh, name: str, args: argparse.Namespace) -> str:
    workload, rank, count = WORKLOADS[name], mesh.get_rank(), mesh.size()
    model = workload.build().to(memory_format=torch.channels_last)
    peer = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)
    step, wholes = compiled(workload, workload.build(), mesh=mesh), workload.batches()
    parts = [{key: x[rank::count].contiguous() for key, x in batch.items()} for batch in wholes]
    runs = {"nox": (of_step(step), wholes), "DistributedDataParallel": (in_torch(workload, peer), parts)}
    times_ms: dict[str, list[float]] = {key: [] for key in runs}
    for _, (key, (train, batches)) in itertools.product(range(2 + args.rounds), runs.items()):
        distributed.barrier()
        start = time.perf_counter()
        for batch in batches:
            train(batch)
        distributed.barrier()
        times_ms[key].append((time.perf_counter() - start) * 1e3 / len(batches))
    own, theirs = (statistics.median(each[2:]) for each in times_ms.values())
    arena = step.plan.arena_bytes["cpu"] / _MIB
    return f"nox {own:.0f} ms in {arena:.0f} MiB, DistributedDataParallel {theirs:.0f} ms; {theirs / own:.2f} times"


_PARTS = {"results": results, "losses": losses, "speed": speed}


def _run(rank: int, count: int, store: str, args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", world_size=count, rank=rank)
    mesh = init_device_mesh("cpu", (count,))
    for part in (each for each in args.only if count == 2 or each == "results"):
        for name in ("minilm", "resnet50") if part == "results" else args.models:
            line = _PARTS[part](mesh, name, args)
            if rank == 0:
                print(f"{part}, {name} on {count} ranks: {line}", flush=True)
    distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m bench.distributed", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=list(_PARTS))
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="those to train")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for count in (2, 3) if "results" in args.only else (2,):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(_run, (count, os.path.join(folder, "store"), args), count)


if __name__ == "__main__":
    main()
