"""A workload's training step, in nox and in torch."""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import nox.training
from bench.training.workloads import Batch, Workload, torch_step

Trainer = Callable[[Batch], torch.Tensor]
"""Takes one step, and returns the loss."""


def compiled(workload: Workload, model: nn.Module, **options: Any) -> nox.training.Step:
    example, optimizer = workload.batches()[0], workload.optimizer_of(model)
    return nox.training.compile(model, optimizer, example, shapes=workload.shapes, domain=workload.domain, **options)


def of_step(step: nox.training.Step) -> Trainer:
    return lambda batch: step(**batch)["loss"]


def in_torch(workload: Workload, model: nn.Module, compiles: bool = False) -> Trainer:
    optimizer = workload.optimizer_of(model.to(memory_format=torch.channels_last))
    forward = torch.compile(model, dynamic=True) if compiles else model
    return lambda batch: torch_step(forward, optimizer, batch)


def random_sizes(workload: Workload, count: int) -> list[tuple[int, int]]:
    rng, (batches, sizes) = random.Random(0), workload.domain.values()
    return [(rng.randint(*batches), rng.randint(*sizes)) for _ in range(count)]
