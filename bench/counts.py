"""Counts the launches, programs and bytes of one call on a GPU, from the compiled program. Nothing is built or run."""

import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import nox
from bench.model import Point
from bench.training.workloads import Workload
from nox import symbolic as S
from nox.codegen.target import Options
from nox.codegen.triton import printer
from nox.codegen.triton.quantised import DecodingMatmul, IntegerMatmul
from nox.codegen.triton.spec import GPU_SPECS, Settings
from nox.codegen.triton.templates.matmul import TiledMatmul
from nox.compiler.job import Job
from nox.compiler.passes import run_passes
from nox.frontends.pytorch.training import loss_graph
from nox.graph.freeze import freeze
from nox.ir import scalar as K
from nox.ir.graph import Function, Value
from nox.ir.kernel import extent
from nox.ops.attention import Attention, AttentionGradient
from nox.ops.indexing import Gather
from nox.ops.primitive import Primitive, ViewPrimitive
from nox.passes.dead_code import remove_dead_code
from nox.passes.precision import lower_precision
from nox.runtime import program as P
from nox.training.program import Recipe, step_function
from nox.training.variables import Variables

ARCHITECTURES = ("sm_80", "sm_90")
MULTIPLYING = TiledMatmul | IntegerMatmul | DecodingMatmul | Attention | AttentionGradient
Work = tuple[P.Launch | P.Call, Mapping[S.Sym, int]]
"""A launch or an external call, and the host's integers at that moment."""


@dataclass(frozen=True)
class Lowered:
    function: Function
    steps: Sequence[P.Step]
    settings: Settings


def program_of(graph: nox.Graph, dtype: str | None = None, architectures: Sequence[str] = ARCHITECTURES) -> Lowered:
    """What `nox.compile` would launch on such GPUs."""
    return _lowered(freeze(graph), dtype, architectures)


def step_of(workload: Workload, dtype: str | None = None) -> Lowered:
    """The same for `nox.training.compile`."""
    model, example = workload.build(), workload.batches()[0]
    variables = Variables.of(model, workload.optimizer_of(model))
    tracing = {"shapes": workload.shapes, "domain": workload.domain, "dtypes": None, "max_data_dim": None}
    graph, _ = loss_graph(model, variables.parameters, example, **tracing, fallback=False)
    recipe = Recipe(replace(freeze(graph), initial_state={}), variables, None, 1, None)
    return _lowered(step_function(recipe, 0).function, dtype, ARCHITECTURES)


def _lowered(function: Function, dtype: str | None, architectures: Sequence[str]) -> Lowered:
    job = Job.of(function, Options(arch=architectures, dtype=None if dtype == "float32" else dtype))
    settings = Settings(job.function.domain, tuple(GPU_SPECS[name] for name in architectures))
    return Lowered(job.function, run_passes(job)[0].steps, settings)


def work(program: Lowered, point: Point) -> list[Work]:
    """What a call at this point runs. A loop counts once, and a size that comes from data is at its bound."""
    values = _values(program.function, point)

    def visit(steps: Sequence[P.Step]) -> Iterator[Work]:
        for step in steps:
            if isinstance(step, P.Launch | P.Call):
                yield step, dict(values)
            elif isinstance(step, P.Bind):
                values.update(zip(step.symbols, [S.evaluate(dim, values) for dim in step.values]))
            elif isinstance(step, P.Fetch):
                values[step.symbol] = S.evaluate(step.symbol.limit, values)
            elif isinstance(step, P.Branch):
                yield from visit(step.then if S.evaluate(step.condition, values) else step.otherwise)
            elif isinstance(step, P.Repeat):
                values[step.counter] = 0
                yield from visit(step.body)
            elif isinstance(step, P.Commit):
                yield from visit(step.steps)

    return list(visit(program.steps))


def traffic(program: Lowered, point: Point) -> tuple[int, int]:
    """The launches, library calls included, and the bytes that they read and write, each element once."""
    steps = work(program, point)
    return len(steps), sum(size for step, values in steps for size in _moved(step, values))


def library_calls(program: Lowered, point: Point) -> int:
    return sum(isinstance(step, P.Call) for step, _ in work(program, point))


def launches_per_layer(program: Lowered, point: Point) -> int | None:
    """The most launches from one attention to the next, in a transformer."""
    places = [i for i, (step, _) in enumerate(work(program, point)) if _is_template(step, Attention)]
    return max((later - earlier for earlier, later in itertools.pairwise(places)), default=None)


def programs(program: Lowered, point: Point) -> list[tuple[P.Launch, int]]:
    """Each matmul and attention, with the programs that have work in the schedule that the call chooses.

    The surplus programs of a replayed graph are not among them, and a sum never has more parts than steps.
    """
    found = []
    for step, values in work(program, point):
        if _is_template(step, MULTIPLYING):
            own = {sym: S.evaluate(dim, values) for sym, dim in zip(step.kernel.dims, step.dims)}
            (variant,) = (each for when, each in printer.schedules(step, program.settings) if S.evaluate(when, own))
            (grid,) = printer.print_kernel(step, "kernel", replace(program.settings, variant=variant)).grid
            found.append((step, S.evaluate(grid, own)))
    return found


def _is_template(step: P.Step, ops: type) -> bool:
    return isinstance(step, P.Launch) and step.kernel.template is not None and isinstance(step.kernel.template.op, ops)


def _moved(step: P.Launch | P.Call, values: Mapping[S.Sym, int]) -> Iterator[int]:
    if isinstance(step, P.Call):
        for view in (*step.inputs, *step.outputs):
            yield min(S.evaluate(n, values) for n in (S.product(view.shape), view.buffer.numel)) * view.dtype.itemsize
        return
    kernel = step.kernel
    own = {sym: S.evaluate(dim, values) for sym, dim in zip(kernel.dims, step.dims)}
    accesses = [(scalar.slot, scalar.offset) for scalar in kernel.scalars if isinstance(scalar, K.Load)]
    accesses += [(store.slot, store.offset) for store in kernel.stores if not store.guard]
    accesses += [(operand.slot, operand.offset) for operand in kernel.template.operands] if kernel.template else []
    for slot, buffer in enumerate(step.buffers):
        counts = (S.product(map(extent, kernel.axes_of(offset))) for each, offset in accesses if each == slot)
        touched = sum(S.evaluate(count, own) for count in counts)
        yield min(touched, S.evaluate(buffer.numel, values)) * buffer.dtype.itemsize


def unfused_traffic(graph: nox.Graph, dtype: str, point: Point) -> tuple[int, int]:
    """The same with a launch for each primitive of the imported graph. Views and shape arithmetic cost nothing."""
    function = remove_dead_code(lower_precision(freeze(graph), None if dtype == "float32" else dtype))
    values = _values(function, point)

    def numel(value: Value) -> int:
        own = S.evaluate(value.type.numel, values)
        return min(own, numel(value.operands[0])) if value.made_by(ViewPrimitive) else own

    nodes = [n for n in function.body.nodes if isinstance(n.op, Primitive) and not isinstance(n.op, ViewPrimitive)]
    total = 0
    for node in nodes:
        most = numel(node.output) if isinstance(node.op, Gather) else sys.maxsize
        total += sum(min(numel(value), most) * value.dtype.itemsize for value in (*node.inputs, node.output))
    return len(nodes), total


def _values(function: Function, point: Point) -> dict[S.Sym, int]:
    return {function.domain.symbol(name): value for name, value in point.items()}
