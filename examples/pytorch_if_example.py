"""An `if` on data becomes an `if` in the generated module. The branches may differ in length."""

import torch
from scripted import compile_and_check


def double_or_mirror(x: torch.Tensor) -> torch.Tensor:
    if x.sum() > 0:
        return x * 2
    return torch.cat([x, -x])


print(compile_and_check(double_or_mirror).source)
