"""Runs one of torch's operators that nox has no kernel for."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from nox.errors import DomainError, InputError, ModelError, ShapeError
from nox.runtime.external import External


class TorchOperator(External):
    """Calls `torch.ops.<name>`, and copies its results into the outputs.

    `arguments` is `[args, kwargs]` in JSON, in which `{kind: content}` stands for what JSON lacks: see `_read`.
    `open_axes` has an entry for each result: the axes whose extent depends on data, or None if nothing uses it. Such a
    result fills the start of its output, and one more output takes those extents. Complex tensors travel as pairs.
    """

    library = "torch"
    has_effect = True  # it may raise, or draw from torch's generator
    allocates_results = True

    def __init__(self, name: str, arguments: str, open_axes: list[list[int] | None]) -> None:
        self.name, self.arguments, self.open_axes = name, arguments, open_axes

    def __repr__(self) -> str:
        return f"{self.name}{self.arguments}"

    def load(self, code: Mapping[str, Any]) -> Callable[..., Any]:
        operator = _operator(self.name)
        args, kwargs = json.loads(self.arguments)
        run = functools.partial(self._run, operator, args, kwargs)
        if not (ranks := code.get("ranks")) or torch.Tag.nondeterministic_seeded not in getattr(operator, "tags", ()):
            return run

        def draw_alike(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
            with ranks.seeded_alike({x.device for x in (*inputs, *outputs)}):
                run(inputs, outputs)

        return draw_alike

    def _run(
        self, operator: Any, args: Any, kwargs: Any, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
    ) -> None:
        device = next((x.device for x in (*outputs, *inputs) if x.device.type != "cpu"), torch.device("cpu"))
        try:
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                named = {key: _read(each, inputs, device) for key, each in kwargs.items()}
                results = pytree.tree_leaves(operator(*_read(args, inputs, device), **named))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError, ValueError) as error:
            raise InputError(f"{self.name} fails in torch: {error}") from error
        used = [(result, axes) for result, axes in zip(results, self.open_axes) if axes is not None]
        with torch.inference_mode():
            extents = [n for (result, axes), output in zip(used, outputs) for n in self._store(result, axes, output)]
            if extents:
                outputs[-1].copy_(torch.tensor(extents))

    def _store(self, result: Any, axes: Sequence[int], output: torch.Tensor) -> list[int]:
        """Gives the result's extents along `axes`."""
        data = as_pairs(result if isinstance(result, torch.Tensor) else torch.tensor(result, dtype=output.dtype))
        for axis in axes:
            if data.shape[axis] > output.shape[axis]:
                raise DomainError(
                    f"{self.name} gives an extent of {data.shape[axis]}, but max_data_dim is {output.shape[axis]}; "
                    "compile with a larger one"
                )
            output = output.narrow(axis, 0, data.shape[axis])
        if data.shape != output.shape:
            raise ShapeError(
                f"{self.name} gives the shape {list(data.shape)}, but torch traced it as {list(output.shape)}; "
                "import the model for these sizes alone"
            )
        output.copy_(data)
        return [data.shape[axis] for axis in axes]


def as_pairs(data: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(data.resolve_conj()) if data.is_complex() else data


def _read(item: Any, inputs: Sequence[torch.Tensor], device: torch.device) -> Any:
    match item:
        case list():
            return [_read(each, inputs, device) for each in item]
        case {"tensor": place}:
            return inputs[place].detach()  # the view itself serves later calls
        case {"pairs": place}:
            return torch.complex(*inputs[place].unbind(-1))
        case {"number": place}:
            return inputs[place].item()
        case {"complex": parts}:
            return complex(*parts)
        case {"torch": name}:  # an element type, a layout or a memory format
            return getattr(torch, name)
        case {"operator": name}:
            return _operator(name)
        case {"device": _}:
            return device
    return item


def _operator(name: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), torch.ops)
    except AttributeError:
        raise ModelError(
            f"the module calls torch.ops.{name}, which is not registered; first import the library that defines it"
        ) from None
