"""Traces a `torch.autograd.Function` with its own backward, which an export would ignore.

The backward is traced right behind the forward, on a blank for the gradient of the results. So it shares the forward's
values and symbolic sizes, and `nox.grad` later fills the blank in.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.function import FunctionCtx
from torch.utils.checkpoint import CheckpointFunction

from nox.errors import ModelError, NoxError, UnsupportedError
from nox.frontends.pytorch.operators.custom_gradients import upstream, with_gradients


class _Context(FunctionCtx):
    to_save: Sequence[Any] = ()  # type: ignore[assignment]
    non_differentiable: Sequence[Any] = ()  # type: ignore[assignment]

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.to_save)

    saved_variables = saved_tensors


def requires_grad(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.requires_grad


def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    """What `function.apply` gives, for arguments of which some require a gradient."""
    if function is CheckpointFunction:  # it only saves memory, as nox does by itself
        return args[0](*args[2:])
    if any(map(requires_grad, kwargs.values())):
        raise UnsupportedError(f"{function.__name__}.apply gets a tensor by keyword; pass it by position")
    context = _Context(tuple(map(requires_grad, args)))
    with torch.no_grad():
        if function.setup_context is torch.autograd.Function.setup_context:
            returned = function.forward(context, *args, **kwargs)
        else:
            returned = function.forward(*args, **kwargs)
            function.setup_context(context, (*args, *kwargs.values()), returned)
        results = [
            x.detach() if requires_grad(x) else x for x in (returned if isinstance(returned, tuple) else [returned])
        ]
    originals = returned if isinstance(returned, tuple) else [returned]
    places = [i for i, x in enumerate(originals) if _is_differentiable(x, context)]
    if places:
        joined = _joined([results[i] for i in places])
        blank = upstream(joined)
        given = [torch.zeros_like(x) if isinstance(x, torch.Tensor) else None for x in results]
        for i, part in zip(places, _parted(blank, [results[i] for i in places])):
            given[i] = part
        inputs, grads = _backward(function, context, args, given)
        for i, part in zip(places, _parted(with_gradients(joined, blank, inputs, grads), [results[i] for i in places])):
            results[i] = part
    if not isinstance(returned, tuple):
        return results[0]
    return getattr(returned, "_make", tuple)(results)


def _is_differentiable(x: Any, context: _Context) -> bool:
    if not isinstance(x, torch.Tensor) or any(x is each for each in context.non_differentiable):
        return False
    if x.is_complex():
        raise UnsupportedError("a torch.autograd.Function returns complex numbers; return view_as_real of them")
    return x.is_floating_point()


def _joined(results: Sequence[torch.Tensor]) -> torch.Tensor:
    """One tensor, because the backward needs the gradients of all results at once."""
    return results[0] if len(results) == 1 else torch.cat([x.flatten() for x in results])


def _parted(joined: torch.Tensor, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    if len(like) == 1:
        return [joined]
    parts = joined.split_with_sizes([x.numel() for x in like])
    return [part.reshape(x.shape).to(x.dtype) for part, x in zip(parts, like)]


def _backward(
    function: Any, context: _Context, args: Sequence[Any], given: Sequence[Any]
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The arguments that get a gradient, and those gradients."""
    backward = function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
    operands = [list(given)] if getattr(function, "boxed_grads_call", False) else given
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            returned = backward(context, *operands)
    except Exception as error:
        cause = str(error) if isinstance(error, NoxError) else f"{type(error).__name__}: {error}".partition("\n")[0]
        raise UnsupportedError(
            f"torch cannot trace the backward of {function.__name__} ({cause}); "
            "write that function with plain operators, which nox differentiates"
        ) from error
    grads = returned if isinstance(returned, tuple) else (returned,)
    if len(grads) < len(args) or any(grad is not None for grad in grads[len(args) :]):
        raise ModelError(f"the backward of {function.__name__} returns {len(grads)} gradients, not {len(args)}")
    pairs = [(x, grad) for x, grad in zip(args, grads) if requires_grad(x) and grad is not None]
    return [x for x, _ in pairs], [grad.sum_to_size(x.shape).to(x.dtype) for x, grad in pairs]
