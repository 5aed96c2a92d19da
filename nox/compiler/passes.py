"""The list of passes: from the frozen graph to the steps of each version, before memory is planned."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from nox.codegen.agreements import add_agreements
from nox.codegen.coalesce import coalesce
from nox.codegen.commit import commit_updates, postpone_updates
from nox.codegen.fusion.siblings import merge_sibling_reductions
from nox.codegen.lower import lower
from nox.codegen.target import Target
from nox.codegen.waits import place_waits
from nox.compiler.job import Job
from nox.ir.graph import Function, Value
from nox.ir.printing import print_function, print_steps
from nox.ir.verify import verify_function, verify_types, verify_version
from nox.memory.step_order import order_for_memory
from nox.ops.builder import Builder
from nox.passes.attention import recover_attention
from nox.passes.dead_code import remove_dead_code
from nox.passes.fold_scales import fold_scales
from nox.passes.group_statistics import reduce_by_channel
from nox.passes.hoist import hoist_invariants
from nox.passes.index_formulas import simplify_indexing
from nox.passes.kv_caches import store_caches
from nox.passes.layouts import choose_layouts
from nox.passes.marks import drop_marks, forget_ties
from nox.passes.pack_int4 import pack_int4
from nox.passes.precision import lower_precision
from nox.passes.rewrite import Match, rewrite
from nox.passes.split_reductions import split_long_reductions
from nox.passes.tied_tables import tie_tables
from nox.passes.unused_rows import skip_unused_rows
from nox.runtime.program import Version
from nox.symbolic import Sym
from nox.utils.logging import get_logger, is_enabled

Gear = Mapping[Sym, int]
log = get_logger(__name__)


class Pass(NamedTuple):
    """Takes a `Function` or a `Version` with the job and the gear, and gives the next one."""

    name: str
    run: Callable[[Any, Job, Gear], Function | Version]
    for_reference: bool = False  # the oracle takes only what the user's options ask for
    splits_gears: bool = False  # from here on each gear has a copy, so all before it is shared, packed weights too


def _by_targets(method: Callable[[Target], Callable[[Any], Any]]) -> Callable[[Any, Job, Gear], Any]:
    """A pass that each target runs in turn."""
    return lambda form, job, gear: functools.reduce(lambda each, at: method(at)(each), job.targets.values(), form)


PASSES = (
    Pass("remove dead code", lambda f, job, gear: remove_dead_code(f), for_reference=True),
    Pass("drop the marks for gradients", lambda f, job, gear: drop_marks(f), for_reference=True),
    Pass("fold scales into weights", lambda f, job, gear: fold_scales(f)),
    Pass("skip unused rows", lambda f, job, gear: skip_unused_rows(f)),
    Pass("partition", _by_targets(lambda target: target.partition)),
    Pass("narrow to 16 bits", lambda f, job, gear: lower_precision(f, job.options.dtype), for_reference=True),
    Pass("simplify indexing", lambda f, job, gear: simplify_indexing(f)),
    Pass("recover attention", lambda f, job, gear: remove_dead_code(rewrite(f, _recover))),
    Pass("store key-value caches", lambda f, job, gear: store_caches(f)),
    Pass("lower for the targets", lambda f, job, gear: remove_dead_code(rewrite(f, functools.partial(_lower, job)))),
    Pass("look up in packed weights", lambda f, job, gear: tie_tables(f)),
    Pass("pack 4-bit weights", lambda f, job, gear: pack_int4(f)),
    Pass("fix dims", lambda f, job, gear: remove_dead_code(rewrite(f, dims=gear)) if gear else f, splits_gears=True),
    Pass("reduce groups by channel", lambda f, job, gear: reduce_by_channel(f, _wide_devices(job))),
    Pass("split long sums", lambda f, job, gear: split_long_reductions(f, _wide_devices(job))),
    Pass("choose layouts", lambda f, job, gear: remove_dead_code(choose_layouts(f))),
    Pass("hoist out of loops", lambda f, job, gear: hoist_invariants(f)),
    Pass("fuse into steps", lambda f, job, gear: lower(f, _values_of(gear, job), _wide_devices(job))),
    Pass("merge sibling reductions", lambda version, job, gear: merge_sibling_reductions(version)),
    Pass("postpone updates in place", lambda version, job, gear: postpone_updates(version)),
    Pass("share buffers", lambda version, job, gear: coalesce(version)),
    Pass("commit updates in place", lambda version, job, gear: commit_updates(version, job.function.may_copy_updates)),
    Pass("order for memory", lambda version, job, gear: order_for_memory(version, job.function.domain)),
    Pass("add the targets' launches", _by_targets(lambda target: target.add_launches)),
    Pass("merge small launches", _by_targets(lambda target: target.merge_launches)),
    Pass("agree on errors", lambda version, job, gear: add_agreements(version) if job.parted else version),
    Pass("wait for started calls", lambda version, job, gear: place_waits(version)),
    Pass("arrange runs", _by_targets(lambda target: target.arrange)),
    Pass("add workspaces", _by_targets(lambda target: target.add_workspaces)),
)


def run_passes(job: Job, passes: Sequence[Pass] | None = None) -> list[Any]:
    """The general version and one for each gear, or for the reference back end the one function to evaluate."""
    is_strict = is_enabled("debug") or bool(os.environ.get("NOX_VERIFY"))
    forms: list[tuple[Any, Gear]] = [(job.function, {})]
    passes = [each for each in passes or PASSES if job.targets or each.for_reference]
    for each in passes:
        forms = [(forms[0][0], gear) for gear in ({}, *job.gears)] if each.splits_gears else forms
        before, forms = forms[0][0], [(each.run(form, job, gear), gear) for form, gear in forms]
        for form, _ in forms if is_strict or each is passes[-1] else ():
            _verify(form)
        if is_enabled("debug") and (form := forms[0][0]) is not before:
            log.debug(f"{each.name}\n{print_function(form) if isinstance(form, Function) else print_steps(form.steps)}")
    return [form for form, _ in forms]


def _recover(b: Builder, match: Match) -> Value | Sequence[Value] | None:
    return forget_ties(b, match) or recover_attention(b, match)


def _lower(job: Job, b: Builder, match: Match) -> Value | Sequence[Value] | None:
    return job.targets[match.inputs[0].device].lower(b, match) if match.inputs else None


def _wide_devices(job: Job) -> list[str]:
    return [device for device, target in job.targets.items() if target.is_wide]


def _values_of(gear: Gear, job: Job) -> tuple[int, ...] | None:
    return tuple(map(gear.__getitem__, job.signature.values)) if gear else None


def _verify(form: Function | Version) -> None:
    if isinstance(form, Version):
        verify_version(form)
    else:
        verify_function(form)
        verify_types(form)
