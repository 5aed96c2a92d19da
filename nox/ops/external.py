"""Operations that the host hands to someone else: a copy between devices, and a user's custom op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from nox.ir.graph import Operation, TensorType, Value
from nox.ops.builder import Builder
from nox.ops.primitive import Templated


@dataclass(frozen=True)
class Transfer(Templated):
    """The operand, on another device."""

    device: str
    is_external = moves_elements = True

    def placed_on(self, device: str) -> Self:
        return replace(self, device=device)

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(inputs[0].shape, inputs[0].dtype, self.device)

    def run(self, results: Sequence[TensorType], inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [inputs[0]]

    def simplify(self, b: Builder, *inputs: Value) -> Value | None:
        (x,) = inputs
        if x.device == self.device:
            return x
        return b.dims(x.contents, self.infer(x.type)) if x.contents is not None else None


@dataclass(frozen=True)
class Custom(Operation):
    """Calls `execute(inputs, outputs)` on row-major torch tensors. It may have effects, so it runs where it stands."""

    name: str
    execute: Callable[[list[torch.Tensor], list[torch.Tensor]], object]
    has_effect = can_fail = addresses_operands = is_external = True

    @property
    def label(self) -> str:
        return self.name
