"""Refuses a model that was left in training mode, if that changes what it computes.

A model in eval mode that asks for dropout, or for batch statistics, gets them.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import fx
from torch.fx.operator_schemas import get_signature_for_torch_op

from nox.errors import UnsupportedError
from nox.frontends.pytorch.gradient_flow import host_generators
from nox.frontends.pytorch.nodes import calls, describe

_LAYERS = ("dropout", "batch_norm", "instance_norm", "attention", "rrelu", "lstm", "gru", "rnn_")
_SWITCHES = ("train", "training", "use_input_stats", "p", "dropout", "dropout_p", "running_mean")
"""Such a layer works as in inference if one of these arguments is False, 0 or None."""


def refuse_training(what: str) -> NoReturn:
    raise UnsupportedError(
        f"{what} is in training mode, and this import is for inference; "
        "call model.eval() first, or train it with nox.training.compile or torch.compile"
    )


def is_training(model: Any) -> bool:
    return isinstance(model, torch.nn.Module) and any(getattr(each, "training", False) for each in model.modules())


def refuse_training_layers(module: fx.GraphModule) -> None:
    """For a graph that is not yet decomposed."""
    for node in calls(module):
        name = getattr(node.target, "__name__", "").partition(".")[0]
        if any(layer in name for layer in _LAYERS) and _trains(node):
            refuse_training(f"the model, which runs {describe(node, name)},")


def _trains(node: fx.Node) -> bool:
    target: Any = getattr(node.target, "original", node.target)  # of a stand-in
    for signature in (
        [inspect.signature(target)] if inspect.isfunction(target) else get_signature_for_torch_op(target) or ()
    ):
        with contextlib.suppress(TypeError):
            given = signature.bind(*node.args, **node.kwargs)
            given.apply_defaults()
            switches = [_traced(given.arguments[name]) for name in _SWITCHES if name in given.arguments]
            return bool(switches) and all(isinstance(each, torch.Tensor) or each for each in switches)
    return False


def _traced(argument: Any) -> Any:
    traced = argument.meta.get("val", argument.meta.get("example_value")) if isinstance(argument, fx.Node) else argument
    return traced.node.hint if isinstance(traced, torch.SymFloat) else traced


@contextlib.contextmanager
def training_noticed(model: torch.nn.Module) -> Iterator[None]:
    """Around an export. In training, layers branch on random numbers, or draw them where a trace cannot see it."""
    before = host_generators()
    try:
        yield
    except UnsupportedError as error:
        if is_training(model):
            raise UnsupportedError(
                f"the model is in training mode, so call model.eval() first. As it is, {error}"
            ) from error
        raise
    if is_training(model) and host_generators() != before:
        refuse_training("the model, which draws random numbers outside of torch,")
