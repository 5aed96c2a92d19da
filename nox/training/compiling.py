"""`nox.training.compile`: from a model and its optimiser to a step whose plan fits."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import torch

from nox.codegen.target import Options
from nox.compiler import pipeline
from nox.compiler.job import Job
from nox.compiler.mesh import Mesh
from nox.dtypes import DataType
from nox.errors import DomainError, InputError, ModelError, UnsupportedError
from nox.frontends.pytorch.training import loss_graph
from nox.graph.freeze import freeze
from nox.memory.plan import Plan
from nox.memory.units import aligned
from nox.passes.precision import narrow_type
from nox.quantisation import quantize as quantize_graph
from nox.runtime.cpu.native import require_threads
from nox.symbolic.domain import Domain
from nox.training.program import Recipe, step_function
from nox.training.step import Step
from nox.training.variables import Variables
from nox.training.watch import Watch
from nox.utils.blanks import WAY_OUT
from nox.utils.collector import collector_paused, return_free_memory
from nox.utils.progress import progress_bar
from nox.utils.units import human

_PRESSURES = [0, *(1.05**n for n in range(1, 129))]
"""What a memory limit chooses from. The last recomputes all but a few checkpoints."""

_STRIDE = 16


@collector_paused()
def compile(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    example_args: Any = None,
    *,
    shapes: Mapping[str, Sequence[Any]] | None = None,
    domain: Domain | Mapping[Any, Any] | None = None,
    max_grad_norm: float | None = None,
    accumulate: int = 1,
    memory_limit: int | None = None,
    quantize: str | None = None,
    dtypes: Mapping[str, Any] | None = None,
    max_data_dim: int | None = None,
    fallback: bool = True,
    gears: Sequence[Mapping[Any, int]] | None = None,
    threads: int | None = None,
    arena: torch.Tensor | Mapping[str, torch.Tensor] | None = None,
    mesh: Any = None,
    shard: Mapping[str, int | None] | None = None,
    **compile_options: Any,
) -> Step:
    """Compiles the forward pass, the backward pass and the update, once for a whole domain.

    Args:
        model: It returns a scalar loss, or an object or a dict with one as `loss`. It is traced in its present mode.
        optimizer: torch's SGD, Adam or AdamW. The settings of its groups are read at each step.
        max_grad_norm: Clips the gradients as `torch.nn.utils.clip_grad_norm_` does.
        accumulate: Only each so-manyth call updates, by the mean of the calls' gradients.
        memory_limit: The most bytes of the arena, which holds the parameters, the moments and the activations.
        quantize: "int8" or "int4", for the weights that are not trained.

    The other arguments are those of `nox.from_torch` and `nox.compile`.
    """
    with Mesh.of(mesh, shard).compiling() as team:
        require_threads(threads)
        options, model = team.placed(Options(**compile_options)), getattr(model, "_orig_mod", model)
        _require_sound(model, options, max_grad_norm, accumulate, memory_limit, quantize)
        variables = Variables.of(model, optimizer)
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            tracing: dict[str, Any] = {"shapes": shapes, "dtypes": dtypes, "domain": domain, "fallback": fallback}
            graph, read = loss_graph(model, variables.parameters, example_args, **tracing, max_data_dim=max_data_dim)
        graph = quantize_graph(graph, quantize) if quantize else graph
        variables = replace(variables, buffers=tuple(graph.initial_state))
        recipe = Recipe(replace(freeze(graph), initial_state={}), variables, max_grad_norm, accumulate, max_data_dim)

        def planned(pressure: float) -> Plan:
            """That of the first rank, whose part is the largest, so that all ranks recompute the same."""
            tried, first = step_function(recipe, pressure), replace(team, member=replace(team.member, rank=0))
            return pipeline.plan(Job.of(tried.function, options, gears, split=first.request(graph, tried.moments)))

        made = step_function(recipe, 0 if memory_limit is None else _least_pressure(planned, memory_limit))
        job = Job.of(made.function, options, gears, to_build=True, split=team.request(graph, made.moments))
        (compiled,) = team.built([job])
    scheme = graph.quantization.scheme if graph.quantization else compiled.quantization
    compiled = replace(compiled, plan=_with_roles(compiled.plan, made.roles), quantization=scheme)
    watch = Watch(variables, read)
    step = Step(compiled, graph.domain, made.variables, watch, threads, arena, options.arch is None, team.ranks)
    return_free_memory()
    return step


def _require_sound(
    model: Any, options: Options, max_grad_norm: Any, accumulate: Any, limit: Any, quantize: Any
) -> None:
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise ModelError(f"a step needs an nn.Module that is not TorchScript, not a {type(model).__name__}")
    if blank := next((name for name, x in model.named_parameters() if x.is_meta), None):
        raise ModelError(f"the parameter {blank!r} has no data; {WAY_OUT}")
    for name, given, kind in (
        ("accumulate", accumulate, Integral),
        ("max_grad_norm", max_grad_norm, Real),
        ("memory_limit", limit, Real),
    ):
        is_left_out = given is None and kind is Real
        if not is_left_out and (isinstance(given, bool) or not isinstance(given, kind) or not float(given) > 0):
            raise InputError(f"{name} is {given!r}, but must be a positive {'number' if kind is Real else 'int'}")
    if quantize not in (None, "int8", "int4"):
        raise InputError(f"quantize is {quantize!r}, but gradients pass only through 'int8' and 'int4' weights")
    if narrow_type(options.dtype) is DataType.FLOAT16:
        raise UnsupportedError("small gradients vanish in float16, and a step does not scale its loss; use 'bfloat16'")
    if options.defer_index_checks:
        raise UnsupportedError("a step must know of a bad label before it updates, so it cannot defer_index_checks")


def _least_pressure(planned: Callable[[float], Plan], limit: int) -> float:
    """The pressure that fits with the least recomputation, of the few that are tried."""
    sizes: dict[float, int] = {}
    with progress_bar("fitting the memory limit", "plans") as bar:

        def fits(pressure: float) -> bool:
            sizes[pressure] = max(planned(pressure).arena_bytes.values())
            bar.update()
            return sizes[pressure] <= limit

        # More pressure does not always give less memory, so the bisection is only over the last stride.
        if enough := next((i for i in range(0, len(_PRESSURES), _STRIDE) if fits(_PRESSURES[i])), 0):
            bisect.bisect(_PRESSURES, False, enough - _STRIDE + 1, enough, key=fits)
    if (least := min(sizes.values())) > limit:
        raise DomainError(
            f"memory_limit is {limit} bytes, but the least that this step can reach is {least} bytes ({human(least)}); "
            "raise the limit, narrow the domain, or accumulate the gradients of smaller batches"
        )
    return min(pressure for pressure, size in sizes.items() if size <= limit)


def _with_roles(plan: Plan, roles: Mapping[str, str]) -> Plan:
    sizes = Counter(dict.fromkeys(("parameters", "moments"), 0))
    for buffer in plan.buffers:
        if buffer.name in roles:
            sizes[roles[buffer.name]] += aligned(buffer.max_bytes)
    return replace(plan, training_bytes={**sizes, "activations": sum(plan.arena_bytes.values()) - sizes.total()})
