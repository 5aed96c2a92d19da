"""Traces a model for training: its one output is the loss, and the parameters that are trained are state."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from nox.errors import ModelError, UnsupportedError
from nox.frontends.pytorch.assembly import assemble
from nox.frontends.pytorch.gradient_flow import refuse_hook
from nox.frontends.pytorch.programs import Trace, mutated_by, read_by, stored
from nox.frontends.pytorch.signature import call_of
from nox.frontends.pytorch.statefulness import is_unknown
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
) -> tuple[Graph, set[str]]:
    """The graph, and the names of the model's tensors that it reads.

    The states that are named in `trained` have no initial value. The other arguments are those of `from_torch`.
    """
    _refuse_hooks(model, trained)
    first = next(iter(trained.values()))
    dtypes = by_input("dtypes", dtypes)
    call = call_of(inspect.signature(model.forward), example_args, by_input("shapes", shapes), dtypes, first.dtype)
    call = replace(call, trains=True)
    calls = [call, call.with_dtype(torch.int64)] if example_args is None and not dtypes else [call]
    graph = Graph(type(model).__name__, domain=Domain.of(domain), max_data_dim=max_data_dim)
    with model.register_forward_hook(_only_loss):
        call, traces = traces_of(model, calls, graph.dims, first.device)
    for trace in traces:
        _require_sole_access(trace, trained)
    read = {name for trace in traces for name in read_by(trace.program)}
    return assemble(graph, call.inputs, traces, device_name(first.device), {}, fallback, trained), read


def _refuse_hooks(model: torch.nn.Module, trained: Mapping[str, torch.Tensor]) -> None:
    if torch.nn.modules.module._global_backward_hooks or torch.nn.modules.module._global_backward_pre_hooks:
        refuse_hook("a backward hook is registered for all modules")
    for name, module in model.named_modules():
        if module._backward_hooks or module._backward_pre_hooks:
            refuse_hook(f"the module {name or type(model).__name__!r} has a backward hook")
    for name, parameter in trained.items():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            refuse_hook(f"the parameter {name!r} has a hook for its gradient")


def _require_sole_access(trace: Trace, trained: Mapping[str, torch.Tensor]) -> None:
    """Only the optimiser may change a trained parameter, and no other tensor may stand for it."""
    program, names = trace.program, {id(x): name for name, x in trained.items()}
    for written in mutated_by(program).values():
        if id(written) in names:
            raise UnsupportedError(
                f"forward writes to the trained parameter {names[id(written)]!r}, as an embedding with max_norm does; "
                "compute the changed values into a new tensor, or use torch.nn.utils.parametrize"
            )
    owners = defaultdict(list)
    for name, x in trained.items():
        owners[x.untyped_storage().data_ptr()].append(name)
    for read in read_by(program):
        x = stored(program, read)
        if x.grad_fn is not None:
            raise UnsupportedError(
                f"{read!r} was computed from parameters outside forward, so a step would not update it; "
                "compute it in forward, or detach it"
            )
        for name in owners.get(x.untyped_storage().data_ptr(), ()) if x.layout is torch.strided else ():
            if x is not trained[name] and _overlap(x, trained[name]):
                raise UnsupportedError(
                    f"{read!r} shares memory with the trained parameter {name!r}; "
                    "to tie them assign the Parameter itself to both places, or else clone one"
                )


def _overlap(*tensors: torch.Tensor) -> bool:
    spans = [(1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride()))) * x.itemsize for x in tensors]
    ends = (x.data_ptr() + span if x.numel() else 0 for x, span in zip(tensors, spans))
    return max(x.data_ptr() for x in tensors) < min(ends)


def _only_loss(model: torch.nn.Module, args: Any, result: Any) -> dict[str, torch.Tensor]:
    loss: Any = result.get(LOSS) if isinstance(result, Mapping) else getattr(result, LOSS, result)
    if is_unknown(loss):
        return {LOSS: loss}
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
