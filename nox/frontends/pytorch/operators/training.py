"""What layers do only in training mode."""

from __future__ import annotations

from typing import NoReturn

from nox.frontends.pytorch.operators.table import ModelRefused, aten
from nox.graph.tensor import Tensor


def refuse_training(layer: str) -> NoReturn:
    raise ModelRefused(f"{layer} is in training mode, and nox compiles only inference; call model.eval() first")


@aten("native_dropout")
def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if p and train is not False:
        refuse_training("a dropout")
    return x, x.ones_like(dtype="bool")
