"""`compile`, `compile_together`, `plan` and `execute_graph`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from nox.codegen.target import Options
from nox.compiler import pipeline
from nox.compiler.job import Job
from nox.compiler.mesh import Mesh
from nox.errors import InputError
from nox.graph.freeze import freeze
from nox.graph.graph import Graph
from nox.memory.plan import Plan
from nox.module.module import Module
from nox.runtime.compiled import Compiled
from nox.runtime.cpu.native import require_threads
from nox.runtime.results import Outputs
from nox.utils.collector import collector_paused

_ACTIVATIONS = {"relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish", "sigmoid", "tanh", "softplus", "hardtanh"}
_ACTIVATIONS |= {"hardsigmoid", "hardswish"}


@collector_paused()
def compile(
    graph: Graph,
    *,
    backend: str = "auto",
    device: Any = None,
    arch: str | Sequence[str] | None = None,
    gears: Sequence[Mapping[Any, int]] | None = None,
    threads: int | None = None,
    dtype: Any = None,
    arena: torch.Tensor | Mapping[str, torch.Tensor] | None = None,
    debug: bool = False,
    tf32: bool = False,
    tune: bool = False,
    defer_index_checks: bool = False,
    mesh: Any = None,
    shard: Mapping[str, int | None] | None = None,
) -> Module:
    """Compiles a graph once for its whole domain.

    Args:
        backend: "triton", "c", "tensorrt" or "reference". "auto" is Triton on CUDA and C on the CPU.
        device: Places the whole graph there, wherever its tensors were declared.
        arch: Hardware to build for, which need not be present: "sm_90", "x86-64-v3", or a list.
        gears: Points of the domain that get a fully static version.
        threads: CPU threads; by default torch's.
        dtype: Runs a float32 model in "float16" or "bfloat16". Inputs and outputs keep their types.
        arena: A uint8 buffer of yours to use as the arena, or one for each device.
        debug: Checks every access against the plan, and poisons dead buffers.
        tf32: Lets float32 matmuls and convs on CUDA round their operands to 10 bits of mantissa, for tensor cores.
        tune: Times the schedules of kernels on the processor or the GPU that is present, and caches the choice.
        defer_index_checks: A call does not wait for the GPU to learn of a bad index; `module.check_indices` does.
        mesh: A one-dimensional `DeviceMesh`. Each of its ranks compiles its own part, and all call it together.
        shard: With a mesh, the axis along which to split some inputs, states or weights, or None to keep one whole.
    """
    with Mesh.of(mesh, shard).compiling() as team:
        options = Options(backend, device, arch, debug, dtype, tf32, tune, defer_index_checks)
        require_threads(threads)
        job = Job.of(freeze(graph), team.placed(options), gears, to_build=True, split=team.request(graph))
        (compiled,) = team.built([job])
    return _module(graph, job, compiled, threads, arena, team)


@collector_paused()
def compile_together(
    graphs: Mapping[str, Graph],
    *,
    gears: Mapping[str, Sequence[Mapping[Any, int]]] | None = None,
    threads: int | None = None,
    arena: torch.Tensor | Mapping[str, torch.Tensor] | None = None,
    mesh: Any = None,
    shard: Mapping[str, Mapping[str, int | None]] | None = None,
    **options: Any,
) -> dict[str, Module]:
    """A module for each graph, by name. They share one copy of the weights. The options are those of `compile`."""
    require_threads(threads)
    if not isinstance(graphs, Mapping) or not isinstance(gears or {}, Mapping) or (gears or {}).keys() - graphs.keys():
        raise InputError("compile_together takes a dict of graphs by name, and gears as a dict by the same names")
    if not isinstance(shard or {}, Mapping) or (shard or {}).keys() - graphs.keys():
        raise InputError("compile_together takes shard as a dict by the names of the graphs")
    with Mesh.of(mesh, shard).compiling() as team:
        placed, jobs = team.placed(Options(**options)), []
        for name, graph in graphs.items():
            split = replace(team, shard=(shard or {}).get(name)).request(graph)
            jobs.append(Job.of(freeze(graph), placed, (gears or {}).get(name), to_build=True, split=split))
        built = zip(graphs.items(), jobs, team.built(jobs))
    return {name: _module(graph, job, compiled, threads, arena, team) for (name, graph), job, compiled in built}


def _module(graph: Graph, job: Job, compiled: Compiled, threads: int | None, arena: Any, mesh: Mesh) -> Module:
    compiled = replace(compiled, quantization=graph.quantization.scheme) if graph.quantization else compiled
    return Module(compiled, graph.domain, aliases(graph), threads, arena, job.options.arch is None, mesh.ranks)


@collector_paused()
def plan(
    graph: Graph,
    *,
    backend: str = "auto",
    device: Any = None,
    arch: str | Sequence[str] | None = None,
    gears: Sequence[Mapping[Any, int]] | None = None,
    threads: int | None = None,
    dtype: Any = None,
    debug: bool = False,
    tf32: bool = False,
    tune: bool = False,
    defer_index_checks: bool = False,
    mesh: Any = None,
    shard: Mapping[str, int | None] | None = None,
) -> Plan:
    """The plan that `compile` would make with the same options. It builds nothing, and needs no arena or device.

    `mesh` may be a number of ranks, which needs no processes. The plan is then for rank 0, the largest part.
    Weights may be meta tensors, which take no memory.
    """
    options = Options(backend, device, arch, debug, dtype, tf32, tune, defer_index_checks)
    team = Mesh.of(mesh, shard, may_be_number=True)
    function = freeze(graph, on_paper=True)
    return pipeline.plan(Job.of(function, team.placed(options), gears, split=team.request(graph)))


def execute_graph(graph: Graph, input_tensors: Mapping[Any, Any] | None = None, **compile_options: Any) -> Outputs:
    """Runs a graph. It is compiled on first use, and the module, with its state, is kept until the graph changes.

    Inputs that are not given are those set in a `MemoryManager` that has adopted the graph's plan.
    """
    if isinstance(graph, Graph) and graph.memory_manager is not None:
        return graph.memory_manager.execute(graph, input_tensors, **compile_options)
    options = sorted((name, id(x) if name == "arena" else repr(x)) for name, x in compile_options.items())
    key = (getattr(graph, "revision", None), *options)
    if key not in getattr(graph, "modules", ()):
        module = compile(graph, **compile_options)
        graph.modules = {old: kept for old, kept in graph.modules.items() if old[0] == graph.revision} | {key: module}
    return graph.modules[key].run({} if input_tensors is None else input_tensors)


def aliases(graph: Graph) -> dict[str, str]:
    """An activation that is the only user of its input counts as in place, so the input's name finds its result."""
    users = Counter(tensor.serial for op in graph.ops for tensor in op.inputs)
    found = {}
    for output in graph.outputs:
        tensor = output
        while (op := tensor.producer) and op.type in _ACTIVATIONS and len(op.inputs) == 1:
            (tensor,) = op.inputs
            if users[tensor.serial] > 1 or tensor.name in graph.outputs or tensor.is_declared:
                break
            found[tensor.name] = output.name
    return found
