"""Replaces weights by quantised tensors."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from nox.ir.graph import Value
from nox.ops.builder import Builder
from nox.ops.linear import Matmul
from nox.ops.quantised import Dequantize
from nox.ops.widen import stored
from nox.quantisation import rounding
from nox.quantisation.report import TensorReport
from nox.quantisation.schemes import Scheme
from nox.quantisation.survey import Use
from nox.utils.chunks import chunks
from nox.utils.collector import return_free_memory

_LEAST_GROUPED_K = 16  # a weight with a smaller K, such as that of a conv on an image, keeps 8 bits


@dataclass(eq=False)
class Encoded:
    """A weight's quantised values, scales and zero points, with their axes in the weight's memory order."""

    parts: Sequence[torch.Tensor]
    blocks: Sequence[int]
    entry: TensorReport
    _literals: dict[Hashable, list[Value]] = field(default_factory=dict)

    def emit(self, b: Builder, weight: Value) -> Value:
        """What replaces the weight, or a transpose of it. All users share the same literals."""
        data = stored(weight)
        assert data is not None
        order = _memory_order(data)
        axes = tuple(map(order.index, range(weight.rank)))
        if (key := (axes, weight.device)) not in self._literals:
            self._literals[key] = [b.constant(part.permute(axes), weight.device, weight.name) for part in self.parts]
        return b.emit(Dequantize(tuple(self.blocks[axis] for axis in axes), weight.dtype), *self._literals[key])

    def errors(self, data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """What symmetric 8-bit rounding took from the weight, or from a transpose of it, in float32."""
        errors, (quantised, scale, _) = data.to(torch.float32, copy=True), self.parts
        for place, steps, step in chunks(errors.permute(_memory_order(data)), quantised, scale.expand_as(quantised)):
            place -= (steps * step).to(dtype)
        return errors


class Encoder:
    """Rounds each weight once for each axis that is its K, however many nodes read it and its transposes."""

    def __init__(self, scheme: Scheme, uses: Sequence[Use]) -> None:
        self._scheme = scheme
        self._tied = _tied(uses) if scheme.group_size else set()
        self._done: dict[Hashable, dict[Hashable, Encoded]] = {}

    @property
    def entries(self) -> list[TensorReport]:
        return [encoded.entry for forms in self._done.values() for encoded in forms.values()]

    def encode(self, use: Use) -> Encoded:
        order, forms = _memory_order(use.data), self._done.setdefault(identity(use.data), {})
        if (key := tuple(map(order.index, (use.axis, *use.taps)))) not in forms:
            forms[key] = self._rounded(use, order)
            return_free_memory()
        return forms[key]

    def find(self, value: Value) -> Encoded | None:
        """Some form of a constant that has been rounded for another user."""
        forms = None if (data := stored(value)) is None else self._done.get(identity(data))
        return next(iter(forms.values())) if forms else None

    def _rounded(self, use: Use, order: Sequence[int]) -> Encoded:
        data, summed = use.data, (*use.taps, use.axis)
        axes = [*(axis for axis in range(data.ndim) if axis not in summed), *summed]
        shape = [data.shape[axis] for axis in axes]
        channels, taps, k = shape[: -len(summed)], shape[-len(summed) : -1], shape[-1]
        if self._scheme.group_size and k >= _LEAST_GROUPED_K and identity(data) not in self._tied:
            block = min(self._scheme.group_size, k)
            method, form, bits = partial(rounding.to_int4, group_size=block), f"int4 in groups of {block}", 4
        else:
            paired = use.is_matmul and self._scheme.activations in ("dynamic", "static")
            method, form, bits, block = partial(rounding.to_int8, paired=paired), "int8", 8, 1
            if isinstance(use.node.op, Matmul) and not paired:
                method = partial(rounding.to_uint8)
        *parts, energies = rounding.in_chunks(method, data.permute(axes).reshape(math.prod(channels), -1, k))

        def unfolded(part: torch.Tensor) -> torch.Tensor:
            whole = part.reshape(*channels, *(taps if part.shape[1] > 1 else [1] * len(taps)), -1)
            return whole.permute([axes.index(axis) for axis in order])

        error, energy = energies.sum(0).tolist()
        size_bytes = math.ceil(data.numel() * bits / 8) + parts[1].nbytes + (parts[2].nbytes if bits == 4 else 0)
        name = use.weight.name or use.node.name
        entry = TensorReport(name, use.node.name, form, math.sqrt(error / energy), data.nbytes, size_bytes)
        blocks = [block if axis == use.axis else 1 for axis in order]
        return Encoded(list(map(unfolded, parts)), blocks, entry)


def _tied(uses: Sequence[Use]) -> set[Hashable]:
    """Tables that are also multiplied by, as a language model's output head is. In 4 bits they ruin its choices.

    An exporter may have written the two apart, so they are compared by their elements.
    """
    tables = {use.weight: use.data.movedim(use.axis, -1) for use in uses if not use.is_matmul}
    heads = [use.data.movedim(use.axis, -1) for use in uses if use.is_matmul]
    pairs = ((table, head) for table in tables.values() for head in heads if torch.equal(table[:1], head[:1]))
    return {identity(data) for pair in pairs if torch.equal(*pair) for data in pair}


def identity(data: torch.Tensor) -> Hashable:
    """What a constant shares with its transposes, which folding leaves as views of the same memory."""
    return data.data_ptr(), data.dtype, tuple(sorted(zip(data.stride(), data.shape)))


def _memory_order(data: torch.Tensor) -> list[int]:
    return sorted(range(data.ndim), key=lambda axis: (-data.stride()[axis], -data.shape[axis]))
