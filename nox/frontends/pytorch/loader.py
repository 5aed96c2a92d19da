"""`from_torch`: tells the kinds of model apart, and takes each on its way."""

from __future__ import annotations

import inspect
import itertools
import os
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from nox.errors import ModelError
from nox.frontends.pytorch import programs, script
from nox.frontends.pytorch.assembly import assemble
from nox.frontends.pytorch.signature import call_of, free_dims
from nox.frontends.pytorch.tracing import traces_of
from nox.frontends.pytorch.training_mode import refuse_training_layers
from nox.graph.graph import Graph
from nox.graph.importing import by_input
from nox.symbolic.domain import Domain
from nox.utils.devices import device_name


def from_torch(
    model: Any,
    example_args: Any = None,
    *,
    shapes: Mapping[str, Sequence[Any]] | None = None,
    domain: Domain | Mapping[Any, Any] | None = None,
    device: Any = None,
    dtypes: Mapping[str, Any] | None = None,
    max_data_dim: int | None = None,
    state: Mapping[str, str] | None = None,
    fallback: bool = True,
) -> Graph:
    """Imports an `nn.Module`, an `ExportedProgram`, TorchScript, or a file of one of the last two. Weights are copied.

    Args:
        example_args: The arguments of `forward`: a tensor, a tuple, or a dict by name. Those that are not tensors
            become constants. By default there is a tensor for each key of `shapes`.
        shapes: Shapes by parameter name, with a name for each dim that varies. Others are as in the examples.
        domain: The bounds of the dims. An `ExportedProgram` has its own for those that are left out.
        device: Where the graph is placed; by default where the weights are. Meta weights serve only `nox.plan`.
        dtypes: Element types by parameter name, for inputs that have no example.
        max_data_dim: Bounds each extent that only data decides.
        state: Maps an input to the output that is its next value. The module keeps it, and starts it at zero.
        fallback: Lets an operator that nox lacks run in torch, with a warning. False refuses such a model.
    """
    shapes, dtypes, domain = by_input("shapes", shapes), by_input("dtypes", dtypes), Domain.of(domain)
    state = by_input("state", state)
    model = _read(model) if isinstance(model, str | os.PathLike) else getattr(model, "_orig_mod", model)
    if not isinstance(model, torch.nn.Module | ExportedProgram | torch.jit.ScriptFunction):
        raise ModelError(
            f"expected an nn.Module, an ExportedProgram, TorchScript or a path, not {type(model).__name__}"
        )
    weights = [] if isinstance(model, torch.jit.ScriptFunction) else [*model.parameters(), *model.buffers()]
    tensors = itertools.chain(weights, pytree.tree_leaves(example_args))
    home = next((x.device for x in tensors if isinstance(x, torch.Tensor)), torch.device("cpu"))
    place = device_name(device if device is not None else "cpu" if home.type == "meta" else home)

    if isinstance(model, ExportedProgram):
        refuse_training_layers(model.graph_module)  # a program does not record the mode that it was exported in
        inputs, domain = programs.signature_of(model, shapes, domain)
        graph = Graph("program", domain=domain, max_data_dim=max_data_dim)
        free_dims(inputs, graph.dims)
        trace = programs.trace_of(model, programs.functionalised(model), inputs, graph.dims)
        return assemble(graph, inputs, [trace], place, state, fallback)

    floats = next((x.dtype for x in weights if x.is_floating_point()), torch.float32)
    if isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        call = call_of(script.signature_of(model), example_args, shapes, dtypes, floats)
        return script.load(model, call, domain, home, place, max_data_dim, state)
    call = call_of(inspect.signature(model.forward), example_args, shapes, dtypes, floats)
    # With nothing to tell their types, inputs are floats or, if the model will not have those, indices.
    calls = [call, call.with_dtype(torch.int64)] if example_args is None and not dtypes else [call]
    graph = Graph(type(model).__name__, domain=domain, max_data_dim=max_data_dim)
    call, traces = traces_of(model, calls, graph.dims, home)
    return assemble(graph, call.inputs, traces, place, state, fallback)


def _read(path: str | os.PathLike[str]) -> Any:
    expected = "expected a file from torch.jit.save or torch.export.save"
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.rpartition("/")[2] for name in archive.namelist()}
    except (OSError, zipfile.BadZipFile) as error:
        raise ModelError(f"cannot read {os.fspath(path)!r} ({error}); {expected}") from None
    if not members & {"archive_format", "constants.pkl"}:
        raise ModelError(f"{os.fspath(path)!r} holds no program; {expected}, or load its weights into an nn.Module")
    with programs.calling_torch(f"load {os.fspath(path)!r}", "save it again with this version of torch"):
        if "archive_format" in members:
            return torch.export.load(path)
        return torch.jit.load(path, map_location="cpu")  # type: ignore[no-untyped-call]
