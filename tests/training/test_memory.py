"""What a step keeps, and what it recomputes."""

import re

import pytest
import torch
from torch import nn

import nox
from tests.training.support import ROWS, Classifier, Twins, adam, rows


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))

    def forward(self, x):
        return x + super().forward(x)


def deep():
    return Classifier(nn.Linear(12, 64), *(Block() for _ in range(8)), nn.Linear(64, 5))


LONG = {"shapes": ROWS["shapes"], "domain": {"n": (2, 4096)}}


def test_the_plan_shows_each_part_and_keeps_no_gradient_and_no_cheap_value():
    step = nox.training.compile(model := deep(), adam(model), rows(4), **LONG)
    sizes, parameters = step.plan.training_bytes, sum(x.nbytes for x in model.parameters())
    assert parameters <= sizes["parameters"] == sizes["moments"] / 2 < 1.01 * parameters
    assert sum(sizes.values()) == step.plan.arena_bytes["cpu"]
    assert sizes["activations"] < 4096 * 4 * (8 * (64 + 256) + 4 * 256)
    assert re.search("parameters .*iB, moments .*iB, activations .*iB", repr(step.plan))
    small = nox.training.compile(model, adam(model), rows(1))
    assert small.plan.training_bytes["activations"] < parameters / 4


def test_a_memory_limit_is_met_or_the_least_is_named():
    with pytest.raises(nox.DomainError, match="the least that this step can reach") as refusal:
        nox.training.compile(model := deep(), adam(model), rows(4), **LONG, memory_limit=1000)
    least = int(re.search(r"reach is (\d+) bytes", str(refusal.value))[1])
    twins = Twins(deep(), rows(4), **LONG, memory_limit=least)
    assert twins.step.plan.arena_bytes["cpu"] <= least < 4096 * 4 * 8 * (64 + 256) * 0.7
    twins.train([rows(n) for n in (2, 50, 33)], tolerance=1e-3)


def test_the_step_builds_for_gpus():
    step = nox.training.compile(model := deep(), adam(model), rows(4), **ROWS, arch=["sm_80", "sm_90"])
    assert step.plan.arena_bytes["cuda"] > 3 * sum(x.nbytes for x in model.parameters()) and step.kernels
    if not torch.cuda.is_available():
        with pytest.raises(nox.DeviceError):
            step(*rows(4))
