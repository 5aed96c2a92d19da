"""The stages from a job to a compiled module: passes, plan, schedule, print and build."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from msgspec import structs

from nox import symbolic as S
from nox.codegen.host.python import print_module
from nox.codegen.lower import parameter_buffers
from nox.codegen.reference import Interpreter
from nox.codegen.render import render
from nox.codegen.schedule import schedule
from nox.compiler.job import Job
from nox.compiler.passes import run_passes
from nox.errors import DomainError
from nox.ir.data_sizes import unbounded_sizes
from nox.ir.printing import print_function
from nox.memory.plan import Plan
from nox.memory.planner import Placement, place
from nox.memory.validate import validate
from nox.memory.weights import WeightLayout
from nox.runtime import program as P
from nox.runtime.compiled import Compiled
from nox.runtime.executable import ArenaSlot, Executable, Weights
from nox.runtime.listing import LibraryCall
from nox.runtime.program import Buffer, Version
from nox.utils.logging import get_logger
from nox.utils.named import one_line

log = get_logger(__name__)


def build(jobs: Sequence[Job]) -> list[Compiled]:
    """Compiles functions that share one copy of their weights."""
    if not all(job.targets for job in jobs):
        return list(map(interpret, jobs))
    versions = list(map(run_passes, jobs))
    layout, weights = WeightLayout([version for each in versions for version in each]), Weights()
    with ThreadPoolExecutor(1) as pool:
        blobs = pool.submit(layout.blobs)  # a long copy, which leaves Python free meanwhile
        compiled = [_generate(job, own, plan_memory(job, own, layout), weights) for job, own in zip(jobs, versions)]
    weights.blobs = blobs.result()
    return compiled


def plan(job: Job) -> Plan:
    return plan_memory(job, run_passes(job)).plan if job.targets else interpret(job).plan


def plan_memory(job: Job, versions: Sequence[Version], layout: WeightLayout | None = None) -> Placement:
    """Nothing is built or allocated."""
    try:
        placement = place(versions, job.function.domain, layout or WeightLayout(versions))
    except DomainError as error:
        if causes := unbounded_sizes(job.function.body):
            raise DomainError(f"{', and '.join(causes)}, so {error}") from None
        raise
    for version in versions:
        validate(version, placement)
    steps = [step for version in versions for step in P.walk(version.steps)]
    launches = [step for step in steps if isinstance(step, P.Launch)]
    needs = (target.thread_scratch_bytes([x for x in launches if x.device == at]) for at, target in job.targets.items())
    results = (step.outputs for step in steps if isinstance(step, P.Call) and step.external.allocates_results)
    sizes = (S.total(S.product(view.shape) * view.dtype.itemsize for view in views) for views in results)
    outside = max(map(job.function.domain.maximum, sizes), default=0)
    plan = replace(placement.plan, thread_scratch_bytes=max(needs, default=0), fallback_bytes=outside)
    if part := job.parted:
        plan = replace(plan, ranks=part.sharding.ranks, splits=part.splits, collectives=part.collectives)
    return replace(placement, plan=plan)


def _generate(job: Job, versions: Sequence[Version], placement: Placement, weights: Weights) -> Compiled:
    function, plan, targets = job.function, placement.plan, job.targets
    program = schedule(function.name, job.signature, versions, placement, targets, job.options.debug)
    imports, definitions = zip(*(target.python_source() for target in targets.values()))
    source = print_module(
        program, plan.arena_bytes, *([x for each in parts for x in each] for parts in (imports, definitions))
    )
    binaries, compilations = zip(*(target.build(program) for target in targets.values()))

    executable = Executable(
        source,
        job.signature,
        plan.arena_bytes,
        weights,
        dict(zip(targets, binaries)),
        tuple(program.externals()),
        _state_slots(job, versions[0].state, placement),
        tuple(_slot(buffer, placement) for buffer in placement.offsets if buffer.kind in ("faults", "counters")),
        function.initial_state,
        sharding=job.parted.sharding if job.parted else None,
    )
    calls = (step for step in P.walk(program.versions[0].steps) if isinstance(step, P.Call))
    listed = [LibraryCall(call.name, call.origin) for call in calls if call.external.is_listed]
    log.info("compiled", graph=function.name, compilations=sum(compilations), arena_bytes=plan.arena_bytes)
    return Compiled(function.name, executable, plan, program, listed, sum(compilations))


def interpret(job: Job) -> Compiled:
    """The module of the reference back end, in whose arena only the state lies."""
    (function,) = run_passes(replace(job, targets={}))
    state = parameter_buffers(function)[len(function.input_names) :]
    placement = plan_memory(job, [Version(None, (), state, (), (), (), ())])
    slots = _state_slots(job, state, placement)
    listing = (one_line(line, 400).replace('"', "'") for line in print_function(function).splitlines())
    source = render("templates/reference.py.j2", listing=listing)
    externals, sizes = [Interpreter(function, tuple(job.signature.values), slots)], placement.plan.arena_bytes
    executable = Executable(source, job.signature, sizes, Weights(), {}, externals, slots, (), function.initial_state)
    executable = replace(executable, sharding=job.parted.sharding if job.parted else None)
    return Compiled(function.name, executable, placement.plan)


def _state_slots(job: Job, state: Sequence[Buffer], placement: Placement) -> tuple[ArenaSlot, ...]:
    return tuple(
        structs.replace(_slot(buffer, placement), dtype=None if buffer.dtype is declared.dtype else buffer.dtype)
        for buffer, declared in zip(state, job.signature.state, strict=True)
    )


def _slot(buffer: Buffer, placement: Placement) -> ArenaSlot:
    place = placement.offsets[buffer], placement.sizes[buffer]
    return ArenaSlot(buffer.device, *place, buffer.growing_axis, buffer.is_replaceable)
