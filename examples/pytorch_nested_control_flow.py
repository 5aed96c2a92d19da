"""Three levels of control flow: a loop in an `if` in a loop, all in one arena."""

import torch
from scripted import compile_and_check


def three_levels(x: torch.Tensor) -> torch.Tensor:
    h = torch.zeros(4)
    for i in range(x.size(0)):
        if x[i].sum() > 0:
            for j in range(i + 1):
                h = torch.tanh(h + x[j])
        else:
            h = h - x[i]
    return h


print(compile_and_check(three_levels).source)
