"""Spells out the updates of running statistics that torch cannot trace, or drops from its trace."""

from __future__ import annotations

import contextlib
from typing import Any
from unittest import mock

import torch
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm


def cumulative_averages_traced() -> contextlib.AbstractContextManager[Any]:
    """With `momentum=None`, torch's batch norm makes a Python float of its count of batches."""
    original = _BatchNorm.forward

    def forward(norm: Any, x: torch.Tensor) -> torch.Tensor:
        if norm.momentum is not None or not (norm.training and norm.track_running_stats):
            return original(norm, x)
        norm._check_input_dim(x)
        seen, axes = x.detach().to(norm.running_mean.dtype), [0, *range(2, x.ndim)]
        share = norm.num_batches_tracked.add_(1).to(seen.dtype).reciprocal()
        norm.running_mean.lerp_(seen.mean(axes), share)
        norm.running_var.lerp_(seen.var(axes), share)
        return functional.batch_norm(x, None, None, norm.weight, norm.bias, True, 0.0, norm.eps)

    return mock.patch.object(_BatchNorm, "forward", forward)


def instance_norm(x: torch.Tensor, *, running_mean: Any, running_var: Any, **rest: Any) -> torch.Tensor:
    """torch hands a mode all but the input by name."""
    if running_mean is None or not rest["use_input_stats"]:
        return functional.instance_norm(x, running_mean, running_var, **rest)
    seen, axes, momentum = x.detach().to(running_mean.dtype), [*range(2, x.ndim)], rest["momentum"]
    running_mean.lerp_(seen.mean(axes).mean(0), momentum)
    running_var.lerp_(seen.var(axes).mean(0), momentum)
    return functional.instance_norm(x, **rest)
