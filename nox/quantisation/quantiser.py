"""`quantize`: the stages from a float graph to a quantised one."""

from __future__ import annotations

import gc
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from nox.errors import InputError
from nox.graph.freeze import freeze
from nox.graph.graph import Graph
from nox.graph.thaw import thaw
from nox.ir.graph import Function
from nox.ir.verify import verify_function
from nox.ops.builder import SHARED_CONSTANT_BYTES
from nox.ops.conv import Conv
from nox.ops.linear import Matmul
from nox.ops.primitive import Primitive
from nox.ops.widen import Widen
from nox.passes.dead_code import remove_dead_code
from nox.passes.fold_scales import fold_scales
from nox.passes.rewrite import rewrite
from nox.quantisation.activations import keep_quantised, with_range_by_row
from nox.quantisation.calibration import EXPECTED, Sample, output_errors, read_samples, require_variety, run
from nox.quantisation.changes import Changes
from nox.quantisation.report import Report
from nox.quantisation.schemes import Scheme, scheme_of
from nox.quantisation.static import Calibrator
from nox.quantisation.survey import Survey, is_among, survey, with_weights_on_the_right
from nox.quantisation.weights import Encoder, identity
from nox.utils.collector import collector_paused, return_free_memory
from nox.utils.progress import progress_bar


@collector_paused()
def quantize(
    graph: Graph,
    scheme: str,
    calibration: Iterable[Any] | None = None,
    *,
    activations: str = "float",
    group_size: int | None = None,
    skip: Collection[str] = (),
) -> Graph:
    """A new graph with integer weights. Its `quantization` reports what changed, and the error that this introduced.

    Args:
        scheme: "int8" or "int4" for the weights alone. "dynamic-int8" also quantises each row of a matmul's input at
            run time, and "static-int8" the inputs of convs and matmuls, with ranges that come from `calibration`.
        calibration: Samples, each as a module takes them: a dict by name, a tuple, or one tensor. With any scheme,
            the error of the outputs is measured on them.
        activations: With "int8", matmuls under "int8" and "int4" quantise their input in blocks of 32 at run time, and
            multiply integers. On the CPU that is faster.
        group_size: How many weights along K share a scale under "int4"; by default 32.
        skip: The names of nodes to leave in float. An If or a Loop stands for all that is in it.
    """
    chosen = scheme_of(scheme, group_size, activations)
    original = freeze(graph, with_formats=False)
    verify_function(original)
    skipped = _skipped(graph, skip)
    if calibration is None and chosen.activations == "static":
        raise InputError(f"{chosen.name!r} needs calibration data, to find the activations' ranges; give {EXPECTED}")
    samples = [] if calibration is None else read_samples(calibration, original)

    result, report, expected, rescaled = _rounded(original, chosen, samples, skipped)
    gc.collect(0)  # the float weights into which scales were folded
    return_free_memory()
    errors = dict(zip(result.output_names, output_errors(run(result, samples), expected))) if samples else {}
    new = thaw(result, graph, rescaled)
    new.quantization = replace(report, output_errors=errors)
    return new


def _rounded(
    original: Function, chosen: Scheme, samples: Sequence[Sample], skipped: Collection[str]
) -> tuple[Function, Report, list[Sample], set[str]]:
    """The quantised function; its report, without the outputs' errors; the float outputs; the rescaled matmuls."""
    function = with_weights_on_the_right(fold_scales(remove_dead_code(rewrite(original))), skipped)
    found = survey(function, skipped)
    is_static = chosen.activations == "static"
    calibrator = Calibrator(function, found.uses if is_static else (), skipped)
    expected = list(run(function, samples, calibrator.watchers)) if samples else []
    if calibrator.unreached and len(calibrator.unreached) == sum(use.is_matmul for use in found.uses):
        raise InputError(
            f"the calibration data gives {calibrator.unreached[0].name!r} and every other matmul an empty input "
            "or none, so there are no ranges; give inputs like those that the model will meet"
        )
    found.left |= dict.fromkeys(calibrator.unreached, "the calibration data never reached it")

    changes, encoder = Changes(), Encoder(chosen, found.uses)
    _change_weights(changes, function, found, encoder, skipped)
    weights, ranges = tuple(encoder.entries), calibrator.change_activations(changes)
    if ranges:
        require_variety(samples, function)
    calibrator.correct_biases(changes, encoder)
    for use in found.uses if chosen.activations == "dynamic" else ():
        changes[use.node] |= {0: with_range_by_row} if isinstance(use.node.op, Matmul) else {}
    for use in found.uses if chosen.activations == "blockwise" else ():
        changes.ops |= {use.node: Matmul(quantises_rows=True)} if isinstance(use.node.op, Matmul) else {}
    result = changes.applied_to(function)
    result = remove_dead_code(rewrite(result, keep_quantised)) if is_static else result

    left = {node.name: reason for node, reason in found.left.items()}
    before, after = _constants(function), _constants(result)
    gone = {_key(use.data) for use in found.uses} - after.keys()
    after_bytes = sum(before[key] for key in before.keys() - gone) + sum(each.bytes_after for each in weights)
    report = Report(chosen.name, weights, ranges, left, sum(before.values()), after_bytes, len(samples), {})
    return result, report, expected, _rescaled(function, original)


def _skipped(graph: Graph, skip: Any) -> set[str]:
    given = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [] if skip is None else [skip]
    ops = [op for part in graph.walk() for op in part.ops]
    if unknown := [name for name in given if not isinstance(name, str) or all(op.name != name for op in ops)]:
        raise InputError(
            f"skip names {unknown}, but {graph.name!r} has no such nodes; see graph.ops.keys(), or the quantisation "
            "report's `node` of each tensor"
        )
    inside = (part for op in ops if op.name in given for subgraph in op.subgraphs.values() for part in subgraph.walk())
    return {*given, *(op.name for part in inside for op in part.ops)}


def _change_weights(
    changes: Changes, function: Function, found: Survey, encoder: Encoder, skip: Collection[str]
) -> None:
    """Every other user of a rounded weight reads its quantised values too, so that no float copy stays behind."""
    uses = [use for use in found.uses if use.node not in found.left]
    with progress_bar("quantising", "weights", len(uses)) as bar:
        for use in uses:
            changes[use.user].setdefault(use.user.inputs.index(use.weight), encoder.encode(use).emit)
            bar.update()
    for node in function.body.walk():
        is_user = isinstance(node.op, Primitive) and not isinstance(node.op, Widen)
        if is_user and node not in found.left and not is_among(node, skip):
            for place, value in enumerate(node.inputs):
                if encoded := encoder.find(value):
                    changes[node].setdefault(place, encoded.emit)


def _constants(function: Function) -> dict[Hashable, int]:
    """The bytes of each. Small ones are copied by every pass, so they are known by their elements."""
    values = [*function.body.results, *(value for node in function.body.walk() for value in node.inputs)]
    return {_key(value.constant): value.constant.nbytes for value in values if value.constant is not None}


def _key(data: torch.Tensor) -> Hashable:
    return identity(data) if data.nbytes > SHARED_CONSTANT_BYTES else (data.dtype, *data.flatten().tolist())


def _rescaled(function: Function, original: Function) -> set[str]:
    """The matmuls into whose weights scales were folded."""
    known = _constants(original)
    weights = ((node, node.inputs[1].constant) for node in function.body.walk() if isinstance(node.op, Matmul | Conv))
    return {node.name for node, data in weights if data is not None and _key(data) not in known}
