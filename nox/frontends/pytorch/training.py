"""Traces a model for training: its one output is the loss, and the parameters that are trained are state."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from nox.errors import ModelError
from nox.frontends.pytorch.assembly import assemble
from nox.frontends.pytorch.signature import call_of
from nox.frontends.pytorch.tracing import traces_of
from nox.graph.graph import Graph
from nox.graph.importing import by_input
from nox.symbolic.domain import Domain
from nox.utils.devices import device_name

LOSS = "loss"


def loss_graph(
    model: torch.nn.Module,
    trained: Mapping[str, torch.Tensor],
    example_args: Any,
    *,
    shapes: Any,
    dtypes: Any,
    domain: Any,
    max_data_dim: int | None,
    fallback: bool,
) -> Graph:
    """The states that are named in `trained` have no initial value. The other arguments are those of `from_torch`."""
    first = next(iter(trained.values()))
    dtypes = by_input("dtypes", dtypes)
    call = call_of(inspect.signature(model.forward), example_args, by_input("shapes", shapes), dtypes, first.dtype)
    call = replace(call, trains=True)
    calls = [call, call.with_dtype(torch.int64)] if example_args is None and not dtypes else [call]
    graph = Graph(type(model).__name__, domain=Domain.of(domain), max_data_dim=max_data_dim)
    with model.register_forward_hook(_only_loss):
        call, traces = traces_of(model, calls, graph.dims, first.device)
    return assemble(graph, call.inputs, traces, device_name(first.device), {}, fallback, trained)


def _only_loss(model: torch.nn.Module, args: Any, result: Any) -> dict[str, torch.Tensor]:
    loss = result.get(LOSS) if isinstance(result, Mapping) else getattr(result, LOSS, result)
    if not isinstance(loss, torch.Tensor) or not loss.is_floating_point() or loss.ndim > 1 or loss.numel() != 1:
        found = (
            f"{loss.dtype}{list(loss.shape)}"
            if isinstance(loss, torch.Tensor)
            else f"a {type(result).__name__} with no loss"
        )
        raise ModelError(
            f"the model returns {found}, but training needs one float, or an object with such a `loss`; "
            "give it its labels in example_args, or wrap it in a module that computes the loss"
        )
    return {LOSS: loss.reshape(())}
