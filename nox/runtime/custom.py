"""Calls a user's custom op, and catches the ways in which it can leave its outputs unfilled."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from types import SimpleNamespace
from typing import Any

import torch

from nox.errors import ModelError, ShapeError

_HOW = "fill each output in place, as in output_tensors[0].copy_(result)"


def can_start(op: Any) -> bool:
    return callable(getattr(op, "start_", None))


def run_custom(op: Any, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
    """The op gets aliases, because the views themselves serve later calls and an in-place op can reshape a tensor."""
    if can_start(op):  # its class has gained `start_` since the module was saved
        start_custom(op, inputs, outputs).wait()
        return
    given = [output.detach() for output in outputs]
    left = list(given)
    _check(type(op).__name__, op.execute_([each.detach() for each in inputs], left), outputs, given, left)


def start_custom(op: Any, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> SimpleNamespace:
    """`run_custom` for an op that works while the kernels go on. The result's `wait()` completes it."""
    if not can_start(op):  # its class has lost `start_` since the module was saved
        run_custom(op, inputs, outputs)
        return SimpleNamespace(wait=lambda: None)
    name, given = type(op).__name__, [output.detach() for output in outputs]
    left = list(given)
    work = op.start_([each.detach() for each in inputs], left)
    finish = getattr(work, "result", None) if isinstance(work, Future) else getattr(work, "wait", None)
    if finish is None:
        raise ModelError(f"start_ of the custom op {name} returned {work!r}; return a Future, or something with wait()")
    return SimpleNamespace(wait=lambda: _check(name, finish(), outputs, given, left))


def _check(
    name: str, returned: Any, outputs: Sequence[torch.Tensor], given: Sequence[torch.Tensor], left: Sequence[Any]
) -> None:
    if len(left) != len(given):
        raise ModelError(f"the custom op {name} changed the length of output_tensors; {_HOW}")
    for i, (output, alias, result) in enumerate(zip(outputs, given, left)):
        if not isinstance(result, torch.Tensor) or (result.shape, result.dtype) != (output.shape, output.dtype):
            found = f"{result.dtype}{list(result.shape)}" if isinstance(result, torch.Tensor) else type(result).__name__
            raise ShapeError(
                f"the custom op {name} made output {i} {found}, but declared {output.dtype}{list(output.shape)}; "
                "make infer_shape and infer_dtype agree with execute_"
            )
        if result is not alias or not result.is_set_to(output):  # it put a tensor of its own in the list
            output.copy_(result.detach().clone())
    for result in returned if isinstance(returned, list | tuple) else [returned]:
        if isinstance(result, torch.Tensor) and outputs and not any(_lies_in(result, each) for each in left):
            raise ModelError(f"the custom op {name} returned a tensor of its own, which nothing reads; {_HOW}")


def _lies_in(part: torch.Tensor, whole: torch.Tensor) -> bool:
    return not part.numel() or 0 <= part.data_ptr() - whole.data_ptr() < whole.nbytes
