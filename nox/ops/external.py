"""Operations that the host hands to someone else: a copy between devices, and a user's custom op."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from nox.ir.graph import Function, Operation, TensorType, Value
from nox.ops.builder import Builder
from nox.ops.primitive import Backward, Templated
from nox.runtime.external import DeviceCopy, External
from nox.runtime.program import Call, View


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

    def gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        return at.b.emit(Transfer(at.inputs[0].device), grad)

    def call(self, inputs: tuple[View, ...], outputs: tuple[View, ...], function: Function) -> Call:
        """All of a function's copies share one staging buffer."""
        moved = (node.output for node in function.body.walk() if isinstance(node.op, Transfer))
        largest_bytes = max(function.domain.maximum(x.type.numel) * x.dtype.itemsize for x in moved)
        return Call(DeviceCopy(largest_bytes), inputs, outputs)

    def simplify(self, b: Builder, *inputs: Value) -> Value | None:
        (x,) = inputs
        if x.device == self.device:
            return x
        return b.dims(x.contents, self.infer(x.type)) if x.contents is not None else None


@dataclass(frozen=True, eq=False)
class Custom(Operation):
    """Calls a function on row-major torch tensors. It may have effects, so it is never moved."""

    external: External
    has_effect = can_fail = addresses_operands = is_external = True

    @property
    def label(self) -> str:
        return self.external.name

    def call(self, inputs: tuple[View, ...], outputs: tuple[View, ...], function: Function) -> Call:
        return Call(self.external, inputs, outputs, is_started=self.external.can_start)
