"""`break` and `continue`, which torch exports as conditions that the loop carries."""

import torch
from scripted import compile_and_check


def sum_until_outlier(x: torch.Tensor) -> torch.Tensor:
    total = torch.zeros(4)
    for i in range(x.size(0)):
        if x[i, 0] > 1:
            break
        if x[i, 1] < 0:
            continue
        total = total + x[i]
    return total


compile_and_check(sum_until_outlier)
