"""The two operators that stand in a trace for the backward of a `torch.autograd.Function`."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from nox.frontends.pytorch.operators.table import op_map
from nox.frontends.pytorch.stand_ins import define
from nox.functional.support import builder, emit, value
from nox.graph.tensor import Tensor
from nox.ops import views
from nox.ops.marks import CustomGradient, Upstream

upstream = define("upstream(Tensor result) -> Tensor", torch.zeros_like, torch.empty_like)
with_gradients = define(
    "with_gradients(Tensor result, Tensor blank, Tensor[] inputs, Tensor[] grads) -> Tensor",
    lambda result, *_: result.clone(),
    lambda result, *_: torch.empty_like(result),
)


def _with_gradients(result: Tensor, blank: Tensor, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> Tensor:
    fitted = [emit(views.conform, g, x.dims, "a gradient does not fit its tensor") for x, g in zip(inputs, grads)]
    return Tensor.of(builder().emit(CustomGradient(len(inputs)), *map(value, (result, blank, *inputs, *fitted))))


op_map["nox.upstream"] = lambda result: Tensor.of(builder().emit(Upstream(), value(result)))
op_map["nox.with_gradients"] = _with_gradients
