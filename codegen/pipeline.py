"""The stages from a function to an executable."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from nox import symbolic as S
from nox.codegen.coalesce import coalesce
from nox.codegen.host.python import Host
from nox.codegen.lower import lower, parameter_buffers
from nox.codegen.poison import with_poison
from nox.codegen.reference import Interpreter
from nox.codegen.render import render
from nox.codegen.target import Backend
from nox.ir.graph import Function, Value
from nox.ir.printing import print_function, print_steps
from nox.ir.verify import verify_function, verify_program
from nox.memory.planner import Placement, place
from nox.memory.validate import validate
from nox.ops.builder import Builder
from nox.ops.quantised import Dequantize
from nox.passes.attention import recover_attention
from nox.passes.dead_code import remove_dead_code
from nox.passes.hoist import hoist_invariants
from nox.passes.kv_caches import store_caches
from nox.passes.layouts import choose_layouts
from nox.passes.pack_int4 import pack_codes
from nox.passes.rewrite import Match, rewrite
from nox.passes.split_reductions import split_long_reduction
from nox.runtime import storage
from nox.runtime.compiled import Compiled
from nox.runtime.executable import Executable, Slot
from nox.runtime.program import Buffer, Launch, Program, walk
from nox.runtime.signature import Signature
from nox.utils.logging import get_logger, is_enabled
from nox.utils.named import one_line

Gear = Mapping[S.Sym, int]
log = get_logger(__name__)


def schedule(
    function: Function, backends: Mapping[str, Backend], gears: Sequence[Gear]
) -> tuple[list[Program], Placement]:
    """The general program and one for each gear, and their memory. Nothing is built or allocated."""

    def for_its_device(b: Builder, match: Match) -> Value | None:
        return backends[match.inputs[0].device].lower(b, match) if match.inputs else None

    function = store_caches(remove_dead_code(rewrite(function, recover_attention)))
    # Before the gears are made, so that they share packed weights.
    function = remove_dead_code(rewrite(function, for_its_device))
    if any(isinstance(node.op, Dequantize) for node in function.body.walk()):
        function = remove_dead_code(rewrite(function, pack_codes))
    programs = [_program(rewrite(function, split_long_reduction, dims=gear)) for gear in ({}, *gears)]
    placement = place(programs)
    for program in programs:
        validate(program, placement)
    launches = [step for program in programs for step in walk(program.steps) if isinstance(step, Launch)]
    scratch_bytes = max(each.thread_scratch_bytes(list(filter(each.takes, launches))) for each in backends.values())
    return programs, replace(placement, plan=replace(placement.plan, thread_scratch_bytes=scratch_bytes))


def _program(function: Function) -> Program:
    function = hoist_invariants(remove_dead_code(choose_layouts(remove_dead_code(function))))
    verify_function(function)
    program = coalesce(lower(function))
    verify_program(program)
    if is_enabled("debug"):
        log.debug(f"lowered\n{print_function(function)}\n{print_steps(program.steps)}")
    return program


def generate(
    function: Function, signature: Signature, backends: Mapping[str, Backend], gears: Sequence[Gear], debug: bool
) -> Compiled:
    """Schedules, prints and builds."""
    programs, placement = schedule(function, backends, gears)
    with ThreadPoolExecutor(1) as pool:
        blobs = pool.submit(_weight_blobs, placement)  # a long copy, which leaves Python free meanwhile
        host = Host(signature, placement, backends)
        for program, gear in zip(programs, (None, *gears)):
            program = with_poison(program, placement) if debug else program
            host.add_version(program, None if gear is None else tuple(gear[sym] for sym in signature.values))
        source = host.source(function.name)
        builds = {device: backend.build() for device, backend in backends.items()}
    executable = Executable(
        source,
        signature,
        placement.plan.arena_bytes,
        blobs.result(),
        {device: build.binary for device, build in builds.items()},
        tuple(host.externals),
        _state_slots(programs[0], placement),
        _slots([buffer for program in programs for buffer in program.faults], "faults", placement),
        tuple(host.sites),
        function.initial_state,
    )
    kernels = [kernel for build in builds.values() for kernel in build.kernels]
    log.info("compiled", graph=function.name, kernels=len(kernels), arena_bytes=placement.plan.arena_bytes)
    compilations = sum(build.compilations for build in builds.values())
    recipes = {device: build.recipe for device, build in builds.items() if build.recipe}
    return Compiled(executable, placement.plan, kernels, host.library_calls, compilations, recipes)


def interpret(function: Function, signature: Signature) -> Compiled:
    """The executable of the reference back end."""
    function = remove_dead_code(function)
    params = parameter_buffers(function)
    placement = place([Program(function, params, (), (), {})])
    slots = _slots(params, "state", placement)
    listing = (one_line(line, 400).replace('"', "'") for line in print_function(function).splitlines())
    source = render("templates/reference.py.j2", listing=listing)
    interpreter = Interpreter(function, tuple(signature.values), slots)
    arenas, initial = placement.plan.arena_bytes, function.initial_state
    executable = Executable(source, signature, arenas, {}, {}, (interpreter,), slots, (), initial_state=initial)
    return Compiled(executable, placement.plan)


def _slots(buffers: Sequence[Buffer], kind: str, placement: Placement) -> tuple[Slot, ...]:
    return tuple(Slot(b.device, placement.offsets[b], placement.sizes[b]) for b in buffers if b.kind == kind)


def _state_slots(program: Program, placement: Placement) -> tuple[Slot, ...]:
    slots = zip(program.function.state_names, _slots(program.params, "state", placement))
    return tuple(replace(slot, growing_axis=program.function.growing_axes.get(name)) for name, slot in slots)


def _weight_blobs(placement: Placement) -> dict[str, torch.Tensor]:
    blobs = {
        device: storage.allocate(size, "cpu", "the weights") for device, size in placement.plan.weight_bytes.items()
    }
    places = {
        (b.device, offset): b.data for b, offset in placement.offsets.items() if b.data is not None and b.numel != 0
    }
    for (device, offset), data in places.items():
        blobs[device][offset : offset + data.numel() * data.itemsize].view(data.dtype).view(data.shape).copy_(data)
    return blobs
