"""Three common loops: a sum, a conditional sum and a nested loop."""

import torch
from scripted import compile_and_check


def plain_sum(x: torch.Tensor) -> torch.Tensor:
    total = torch.zeros(4)
    for i in range(x.size(0)):
        total = total + x[i]
    return total


def conditional_sum(x: torch.Tensor) -> torch.Tensor:
    total = torch.zeros(4)
    for i in range(x.size(0)):
        if x[i, 0] > 0:
            total = total + x[i]
    return total


def sum_over_pairs(x: torch.Tensor) -> torch.Tensor:
    total = torch.zeros(4)
    for i in range(x.size(0)):
        for j in range(i):
            total = total + (x[i] - x[j]).abs()
    return total


for pattern in (plain_sum, conditional_sum, sum_over_pairs):
    compile_and_check(pattern)
