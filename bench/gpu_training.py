"""Measures one runtime's training steps. It is a worker of `gpu-check`, and may be cut short."""

import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import nn

from bench import gpu_jobs
from bench.gpu_jobs import Figures
from bench.training.workloads import WORKLOADS, Batch, ResNet18, Workload, torch_step

Trainer = Callable[[Batch], float]
"""Takes one step, and returns the loss."""

TOLERANCE = 1e-3  # of a loss
ROUNDS = 7


def cases(tiny: bool) -> dict[str, Workload]:
    """With random weights, so that no network is needed. The tiny ones only exercise the harness."""
    own = [
        replace(WORKLOADS["minilm"], model=functools.partial(_minilm, tiny)),
        replace(WORKLOADS["resnet18"], model=ResNet18),
        WORKLOADS["lstm"],
    ]
    if tiny:
        own = [replace(each, sizes=[(each.least[0] + 2, each.least[1] + 1), each.least]) for each in own]
    return {f"train_{each.name}": each for each in own}


def _minilm(tiny: bool) -> nn.Module:
    from transformers import BertConfig, BertForSequenceClassification

    layers, width, heads = (1, 16, 2) if tiny else (6, 384, 12)
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads}
    return BertForSequenceClassification(BertConfig(**sizes, intermediate_size=4 * width, num_labels=4))


def main(runtime: str, device: str, *names: str) -> None:
    chosen = {name: each for name, each in cases(tiny=device == "cpu").items() if name in (names or [name])}
    gpu_jobs.serve({name: functools.partial(measure, runtime, each, device) for name, each in chosen.items()})


def measure(runtime: str, workload: Workload, device: str) -> Iterator[Figures]:
    """Later losses depend on earlier updates, so they check the gradients and the optimiser too."""
    from bench.gpu_measure import reset_memory

    on_gpu = device != "cpu"
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False  # float32 means float32, for all
    batches = [{name: x.to(device) for name, x in batch.items()} for batch in workload.batches()]
    expected = _losses(_open("eager", workload, device, dropout=False), batches * 2)
    start = time.perf_counter()
    train = _open(runtime, workload, device, dropout=False)
    found = _losses(train, batches)
    ready_s = time.perf_counter() - start
    error = float((torch.cat([found, _losses(train, batches)]) - expected).abs().max())
    if not error < TOLERANCE:
        raise ValueError(f"a loss is off by {error:.1e} within {len(expected)} steps")
    yield {"loss_error": error, "ready_s": ready_s}

    del train
    torch.compiler.reset()
    idle_bytes = reset_memory(on_gpu)
    train, rounds = _open(runtime, workload, device, dropout=True), ROUNDS if on_gpu else 1
    _losses(train, batches)
    reset_memory(on_gpu)  # what compiling took does not count, but all that it left does
    times = [_step_ms(train, batches, on_gpu) for _ in range(2 * rounds)][rounds:]
    peak_bytes = torch.cuda.max_memory_reserved() - idle_bytes if on_gpu else None
    yield {"step_ms": statistics.median(times), "peak_bytes": peak_bytes}


def _open(runtime: str, workload: Workload, device: str, dropout: bool) -> Trainer:
    model = workload.build(dropout)
    if runtime == "nox":
        import nox.training

        # The model stays on the CPU, so that its own copy of the parameters is not counted.
        dims = {"shapes": workload.shapes, "domain": workload.domain}
        step = nox.training.compile(model, workload.optimizer_of(model), workload.batches()[0], **dims, device=device)
        step.warm_up([dict(zip(workload.domain, size)) for size in workload.sizes])
        return lambda batch: step(**batch)["loss"].item()
    optimizer = workload.optimizer_of(model.to(device, memory_format=torch.channels_last))
    backend = "aot_eager" if device == "cpu" else "inductor"
    forward = model if runtime == "eager" else torch.compile(model, dynamic=True, backend=backend)
    return lambda batch: torch_step(forward, optimizer, batch).item()


def _losses(train: Trainer, batches: Sequence[Batch]) -> torch.Tensor:
    return torch.tensor([train(batch) for batch in batches], dtype=torch.float64)


def _step_ms(train: Trainer, batches: Sequence[Batch], on_gpu: bool) -> float:
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    wait()
    start = time.perf_counter()
    _losses(train, batches)
    wait()
    return (time.perf_counter() - start) * 1e3 / len(batches)


if __name__ == "__main__":
    main(*sys.argv[1:])
