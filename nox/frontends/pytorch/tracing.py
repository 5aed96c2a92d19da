"""Exports a module as often as it takes to cover its domain.

A trace follows one path through Python code, so a model that tests `seq > 1` has two. Each trace comes with torch's
guards, and the next is taken at a point where the guards of all earlier ones fail.
"""

from __future__ import annotations

import inspect
import itertools
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx.experimental import _config as symbolic_config
from torch.nn.modules import transformer
from torch.utils import _pytree as pytree
from torch.utils.hooks import RemovableHandle

from nox import symbolic as S
from nox.errors import UnsupportedError
from nox.frontends.pytorch.aliasing import alias_idle_dropouts
from nox.frontends.pytorch.attributes import left_unchanged
from nox.frontends.pytorch.autograd_functions import requires_grad
from nox.frontends.pytorch.equivalence import widened
from nox.frontends.pytorch.gradient_flow import GradientFlow, gradients_traced
from nox.frontends.pytorch.hidden_writes import refuse_hidden_switches, refuse_hidden_writes
from nox.frontends.pytorch.in_place import make_plain
from nox.frontends.pytorch.nodes import SYMBOLIC, calls
from nox.frontends.pytorch.operators.strided import reads_strides
from nox.frontends.pytorch.programs import Trace, calling_torch, functionalised, mutated_by, trace_of
from nox.frontends.pytorch.quick_export import results_remembered
from nox.frontends.pytorch.signature import ModelCall, Point, leaf_names, point_outside, sample_points, shape_at
from nox.frontends.pytorch.sizes import fixes_a_size
from nox.frontends.pytorch.stand_ins import exporting
from nox.frontends.pytorch.statefulness import require_repeatable, watched
from nox.frontends.pytorch.training_mode import is_training, refuse_training_layers, training_noticed
from nox.graph.dims import Dims
from nox.utils.progress import progress_bar

MAX_EXPORTS = 8
_SHOWN_INPUTS = 6
_LEAST_SIZE = 1  # torch's symbols are positive, so it drops a test such as `n == 0` with no guard


@dataclass(frozen=True)
class _Export:
    program: ExportedProgram
    examples: list[torch.Tensor]
    dynamic: ShapesCollection
    changed: set[str]  # the names of the Python variables that the call changed
    is_plain: bool  # gradients flow wherever values do, which is all that a strict export can say


def traces_of(
    model: torch.nn.Module, candidates: list[ModelCall], dims: Dims, device: torch.device
) -> tuple[ModelCall, list[Trace]]:
    """The first of `candidates` that the model accepts, and its traces. The first trace is the most general."""
    points = sample_points(candidates[0].inputs, dims)
    # Without this torch takes every symbolic size to be at least 2, and drops a test such as `n == 1` with no guard.
    with symbolic_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        call, first = _first_accepted(model, candidates, next(points), dims, device)
        traces, exports, problem = [_trace(model, call, first, dims)], 1, ""
        # After the likely points come any that are left, unless the model is already known to fail somewhere.
        gaps = iter(lambda: None if problem else point_outside([x.holds for x in traces], call.inputs, dims), None)
        for point in itertools.chain(points, gaps):
            if any(S.evaluate(trace.holds, point) for trace in traces):
                continue
            if (exports := exports + 1) > MAX_EXPORTS:
                problem = problem or f"at {point} it takes yet another path, after {MAX_EXPORTS} exports"
                break
            try:
                _add(traces, _trace(model, call, _export(model, call, point, dims, device, []), dims), point)
            except UnsupportedError as error:
                problem = problem or f"at {point}, {error}"
    if problem:
        warnings.warn(
            f"calls in part of the domain will be refused, since the model was not traced there: {problem}",
            stacklevel=4,
        )
    return call, traces


def _add(traces: list[Trace], new: Trace, point: Point) -> None:
    for i, earlier in enumerate(traces):
        if wider := widened(earlier, new, point):
            traces[i] = wider
            return
    traces.append(new)


def _first_accepted(
    model: torch.nn.Module, candidates: list[ModelCall], point: Point, dims: Dims, device: torch.device
) -> tuple[ModelCall, _Export]:
    """If all fail, the one that got furthest tells the real cause."""
    errors = []
    for call in candidates:
        recorded: list[Any] = []
        try:
            return call, _export(model, call, point, dims, device, recorded)
        except UnsupportedError as error:
            errors.append((len(recorded), error))
    raise max(errors, key=lambda each: each[0])[1]


def _export(
    model: torch.nn.Module, call: ModelCall, point: Point, dims: Dims, device: torch.device, recorded: list[Any]
) -> _Export:
    """Export reads no data, so the examples hold none. A dim that is 0 or 1 at `point` is traced as that constant.

    `recorded` gets the operators as they are traced.
    """
    examples = [torch.empty(shape_at(each, point, dims), dtype=each.dtype, device=device) for each in call.inputs]
    dynamic = ShapesCollection()  # type: ignore[no-untyped-call]
    for each, example in zip(call.inputs, examples):
        varies = (any(point[sym] > 1 for sym in S.symbols(dims.read(n))) for n in each.shape)
        dynamic[example] = {axis: Dim.AUTO for axis, varying in enumerate(varies) if varying}
    given = ", ".join(
        f"{each.name}: {x.dtype}{list(x.shape)}" for each, x in zip(call.inputs[:_SHOWN_INPUTS], examples)
    )
    given += ", ..." if call.inputs[_SHOWN_INPUTS:] else ""
    way_out = "check these shapes and types (dtypes= sets types), and branch on data with torch.cond or TorchScript"
    with (
        nullcontext() if call.trains else training_noticed(model),
        calling_torch(f"export the model for ({given})", way_out),
        torch.set_grad_enabled(call.trains),
        _keywords_named(model, call.arguments(examples)[1]),
        watched(model) as changed,
        _flow_traced(model, call) as flow,
        progress_bar(f"tracing {type(model).__name__}{f' at {point}' if point else ''}", "ops") as bar,
        results_remembered(recorded.append, lambda _: bar.update()),
        model.register_forward_hook(_require_tensors),
        _masks_unread(),
        exporting(),
        _domain_declared(model, call, dims),
    ):
        program = torch.export.export(model, *call.arguments(examples), dynamic_shapes=dynamic, strict=False)  # type: ignore[arg-type]
    if is_training(model) and not call.trains:
        refuse_training_layers(program.graph_module)
    alias_idle_dropouts(program.graph_module)
    if call.trains:
        refuse_hidden_switches(program.graph_module)
        pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)
        held = {**program.constants, **dict(model.named_parameters(remove_duplicate=False))}
        refuse_hidden_writes(program.graph, {node for node, spec in pairs if requires_grad(held.get(str(spec.target)))})
    return _Export(program, examples, dynamic, changed, flow is None or flow.is_plain)


def _flow_traced(model: torch.nn.Module, call: ModelCall) -> AbstractContextManager[GradientFlow | None]:
    return gradients_traced(model) if call.trains else nullcontext()


def _masks_unread() -> AbstractContextManager[Any]:
    """`nn.Transformer` reads its masks' values to see if they are causal, which only selects a faster kernel."""
    return mock.patch.object(
        transformer, "_detect_is_causal_mask", lambda mask, is_causal=None, size=None: bool(is_causal)
    )


def _keywords_named(model: torch.nn.Module, keywords: Iterable[str]) -> AbstractContextManager[Any]:
    """torch cannot give dynamic shapes to tensors that `forward` takes as `**kwargs`, so its signature names them."""
    original, signature = model.forward, inspect.signature(model.forward)
    unnamed = [inspect.Parameter(x, inspect.Parameter.KEYWORD_ONLY) for x in keywords if x not in signature.parameters]
    if not unnamed:
        return nullcontext()

    def forward(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    vars(forward)["__signature__"] = signature.replace(parameters=[*[*signature.parameters.values()][:-1], *unnamed])
    return mock.patch.object(model, "forward", forward)


def _require_tensors(model: torch.nn.Module, args: Any, result: Any) -> None:
    for name, leaf in zip(leaf_names(result, ""), pytree.tree_leaves(result)):
        if not isinstance(leaf, (torch.Tensor, int, float, type(None), *SYMBOLIC)):
            kind = type(leaf).__name__
            way_out = (
                "pass use_cache=False in example_args or set it in the model's config; to keep the cache, wrap the "
                "model to take and return its tensors, and name them in state="
                if "cache" in kind.lower()
                else "wrap the model to return the tensors in it"
            )
            place = f" as {name!r}" if name else ""
            raise UnsupportedError(f"the model returns a {kind}{place}, but a module returns only tensors; {way_out}")


def _domain_declared(model: torch.nn.Module, call: ModelCall, dims: Dims) -> RemovableHandle:
    """Tells torch which sizes are equal and what bounds them, before it reasons about them. A comparison does that."""

    def declare(_: Any, args: Any, kwargs: Any) -> None:
        handle.remove()
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        first: dict[Any, Any] = {}
        for each, x in zip(call.inputs, tensors):
            for dim, size in zip(map(dims.read, each.shape), x.shape):
                low, high = dims.domain.min_max(dim)
                bool(first.setdefault(dim, size) == size)
                if low < high < S.UNBOUNDED:
                    bool(size >= low and size <= high)

    handle = model.register_forward_pre_hook(declare, prepend=True, with_kwargs=True)
    return handle


def _trace(model: torch.nn.Module, call: ModelCall, export: _Export, dims: Dims) -> Trace:
    trace = _read(export.program, call, dims)
    if export.changed:
        with _flow_traced(model, call):
            require_repeatable(model, call, export.examples, trace.program, export.changed)
    elif trace.conditions and export.is_plain and fixes_a_size(export.program):
        return _by_dynamo(model, call, export, dims, trace)
    return trace


def _read(program: ExportedProgram, call: ModelCall, dims: Dims) -> Trace:
    needs_aliases = any(map(reads_strides, calls(program.graph_module)))  # which only a second trace tells
    is_ready = not needs_aliases and not torch._C._is_any_autocast_enabled() and make_plain(program.graph_module)
    return trace_of(program, program if is_ready else functionalised(program), call.inputs, dims, _LEAST_SIZE)


def _by_dynamo(model: torch.nn.Module, call: ModelCall, export: _Export, dims: Dims, narrow: Trace) -> Trace:
    """Python's `int(n * 0.3)`, `math.sqrt(n)` and `len(x)` need plain numbers. A strict export does not."""
    gradients = torch.enable_grad if call.trains else torch.no_grad
    try:
        with calling_torch("export it", ""), gradients(), left_unchanged(model), exporting(strict=True):
            arguments = call.arguments(export.examples)
            program = torch.export.export(model, *arguments, dynamic_shapes=export.dynamic, strict=True)  # type: ignore[arg-type]
        alias_idle_dropouts(program.graph_module)
        wide = _read(program, call, dims)
    except UnsupportedError:
        return narrow
    return wide if mutated_by(wide.program).keys() == mutated_by(narrow.program).keys() else narrow
