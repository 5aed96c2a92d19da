"""A `for` over a dim, and a `while` that data ends."""

import torch
from scripted import compile_and_check


def recurrence(x: torch.Tensor) -> torch.Tensor:
    h = torch.zeros(4)
    for i in range(x.size(0)):
        h = torch.tanh(h + x[i])
    return h


def halve_until_small(x: torch.Tensor) -> torch.Tensor:
    while x.abs().max() > 0.1:
        x = x / 2
    return x


print(compile_and_check(recurrence).source)
compile_and_check(halve_until_small)
