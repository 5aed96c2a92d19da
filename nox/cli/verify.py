"""`noxc verify`: compares a module with ONNX Runtime across its domain, and finds the first node that differs."""

from __future__ import annotations

import functools
import math
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

import nox
from nox.cli import models
from nox.cli.arrays import Array
from nox.cli.first_node import first_node
from nox.cli.oracle import Difference, Oracle, Refusal, difference
from nox.cli.outcome import Outcome, point_text, table
from nox.cli.sampling import Point, Sampler, distinct
from nox.cli.trial import Trial
from nox.errors import InputError, NoxError
from nox.graph.graph import Graph
from nox.module.module import Module
from nox.quantisation.schemes import scheme_of

TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
QUANTISED_TOLERANCES = {"int8": 0.1, "dynamic-int8": 0.2, "int4": 0.5, "static-int8": 0.5}
"""From the float model, on random inputs. The close check of such a module is against its quantised graph."""

_SAME_ORDER = 2  # two errors that come from the same rounding lie within this factor

_ROUNDING_OPS = re.compile("(Dynamic)?Quantize.*|QLinear.*|QGemm")
_ROUNDING_TOLERANCE = 0.2  # one last bit can move a quantised value by a whole step, and later layers amplify that


@dataclass(frozen=True)
class Verdict:
    point: Point
    status: str  # "same", "differs", or "skipped" where ONNX Runtime refuses the inputs
    text: str
    error: float | None = None
    output: str | None = None  # the one with that error
    own_error: float | None = None  # where nox differs: of ONNX Runtime with its optimisations, against its plain run
    cost: float | None = None  # of quantising: the error of the quantised graph on the reference back end
    gap: float | None = None  # between the module and that


def verify(args: Namespace) -> Outcome:
    if models.is_artifact(args.model):
        raise InputError(f"verify needs the ONNX file first, as in: noxc verify MODEL.onnx {args.model}")
    if args.artifact:
        module, graph = models.load_artifact(args, args.artifact, ("dim", "where")), None
    else:
        module, graph = models.open_with_graph(args)
    signature, next_state = module.instance.signature, models.state_of(args)
    if set(module.state) != next_state.keys():
        raise InputError(f"the module's state is {list(module.state)}; give the --state options that it was made with")
    outputs = [*module.outputs.keys(), *next_state.values()]
    oracle = Oracle(args.model, outputs, models.constants_of(args))
    optimised = functools.cache(lambda: Oracle(args.model, outputs, models.constants_of(args), optimises=True))
    if missing := [name for name in oracle.needed if name not in (*module.inputs.keys(), *next_state)]:
        raise InputError(
            f"{args.model!r} has the inputs {missing}, which the module lacks; "
            "give the model and the --constant options that it was made with"
        )
    dtypes = [args.dtype, *(str(spec.dtype) for spec in (*signature.inputs, *signature.outputs))]
    scheme, rounds = module.compiled.quantization, any(map(_ROUNDING_OPS.fullmatch, oracle.op_types))
    rounding = max(TOLERANCES.get(dtype, TOLERANCES["float32"]) for dtype in dtypes)
    rounding = max(rounding, _ROUNDING_TOLERANCE if rounds else 0)
    tolerance = max(rounding, QUANTISED_TOLERANCES.get(scheme or "", 0)) if args.tolerance is None else args.tolerance
    reference = _reference(args, module, graph) if scheme else None
    del graph  # it holds a copy of the weights
    sampler = Sampler(signature, args.fill, args.seed)

    def trial_at(point: Point) -> Trial:
        specs = [spec for spec in signature.state if spec.name in next_state]
        zeros = {spec.name: torch.zeros(sampler.shape(spec, point), dtype=spec.dtype.torch) for spec in specs}
        return Trial(sampler.inputs(point), zeros)

    def worst(found: Mapping[str, Array], expected: Mapping[str, Array]) -> tuple[str, Difference]:
        differences = {name: difference(found[name], expected[name], bool(scheme or rounds)) for name in found}
        return max(differences.items(), key=lambda item: item[1].error)

    def judge(point: Point) -> Verdict:
        trial = trial_at(point)
        try:
            expected = trial.on_oracle(oracle)
            found = trial.on_nox(module, next_state)
            meant = None if reference is None else trial.on_nox(reference, next_state)
        except Refusal as refusal:
            return Verdict(point, "skipped", f"ONNX Runtime refuses: {str(refusal).splitlines()[0][:300]}")
        except NoxError as error:
            return Verdict(point, "differs", f"nox refuses: {error}")
        name, gap = worst(found, expected)
        verdict = Verdict(
            point, "same" if gap.error <= tolerance else "differs", f"{name!r} {gap.text}", gap.error, name
        )
        if meant:
            return replace(verdict, cost=worst(meant, expected)[1].error, gap=worst(found, meant)[1].error)
        with suppress(NoxError):  # the optimiser may refuse a model, and then there is no second run to speak of
            if verdict.status == "differs":
                own = difference(trial.on_oracle(optimised())[name], expected[name], rounds)
                verdict = replace(verdict, own_error=own.error)
                if own.error > tolerance or gap.error <= _SAME_ORDER * own.error:
                    return replace(verdict, text=f"{verdict.text}; ONNX Runtime's optimised run {own.text}")
        return verdict

    points = sampler.given(args.at) or distinct([*sampler.corners(), *sampler.random_points(args.points)])
    verdicts = list(map(judge, points))
    optimised.cache_clear()
    verdicts = _against_reference(verdicts, scheme, rounding) if scheme else verdicts
    lines = [_summary(verdicts, tolerance)]
    wrong, culprit = [each for each in verdicts if each.status == "differs" and each.output is not None], None
    lines += _own_differences(wrong, tolerance)
    if scheme:
        lines.append(
            f"the module is quantised to {scheme}, and was also compared with its quantised graph on the reference "
            "back end; `noxc compile --calibration` measures the error on real inputs"
        )
        if wrong and args.artifact:
            lines.append("if the artifact was made with --group-size, --skip or --dtype, give them here too")
    elif wrong:
        first = min(wrong, key=lambda each: (each.own_error or 0) > tolerance)
        culprit, explanation = first_node(args, module.domain, trial_at(first.point), str(first.output), tolerance)
        lines.append(f"at {point_text(first.point)}, {explanation}")
    ok = {each.status for each in verdicts} - {"skipped"} == {"same"}
    records = [{key: None if x == math.inf else x for key, x in vars(each).items()} for each in verdicts]
    facts = {"ok": ok, "quantization": scheme, "tolerance": tolerance, "points": records, "first_node": culprit}
    return Outcome(facts, [*table((point_text(v.point), v.status, v.text) for v in verdicts), *lines], ok)


def _summary(verdicts: Sequence[Verdict], tolerance: float) -> str:
    same, differs, skipped = (sum(v.status == status for v in verdicts) for status in ("same", "differs", "skipped"))
    if skipped == len(verdicts):
        return "nothing was verified: ONNX Runtime refused every point; give valid inputs with --fill and --at"
    verb, count = ("differs from", differs) if differs else ("agrees with", same)
    text = f"nox {verb} ONNX Runtime at {count} of {len(verdicts)} points, with a tolerance of {tolerance:g}"
    return f"{text}; {skipped} could not be compared" if skipped else text


def _own_differences(wrong: Sequence[Verdict], tolerance: float) -> list[str]:
    """Says where ONNX Runtime is no steady measure."""
    errors = [(each.error or 0, each.own_error) for each in wrong if each.own_error is not None]
    as_much = sum(ours <= _SAME_ORDER * own for ours, own in errors)
    less = sum(tolerance < own < ours / _SAME_ORDER for ours, own in errors)
    amounts = [(as_much, "about as much"), (less, "less, but also by more than the tolerance,")]
    lines = [f"at {n} of them ONNX Runtime differs {how} from its own unoptimised run" for n, how in amounts if n]
    return lines and [*lines, "so the model amplifies rounding; try realistic inputs with --fill, or raise --tolerance"]


def _reference(args: Namespace, module: Module, graph: Graph | None) -> Module:
    """The quantised graph on the reference back end. For an artifact, the model is quantised again."""
    scheme = str(module.compiled.quantization)
    if graph is None:
        if scheme_of(scheme).activations == "static" and not args.calibration:
            raise InputError(f"the artifact is quantised to {scheme}; give the --calibration that it was made with")
        again = Namespace(**vars(args) | {"quantize": scheme})
        graph = models.quantised(again, models.import_graph(args, module.domain))
    return nox.compile(graph, backend="reference", dtype=args.dtype)


def _against_reference(verdicts: Sequence[Verdict], scheme: str, rounding: float) -> list[Verdict]:
    """Quantised weights are the same in both. Activations may round otherwise, and then stray as far as they cost."""
    cost = max((each.cost for each in verdicts if each.cost is not None and each.cost < math.inf), default=0)
    allowed = rounding + (_SAME_ORDER * cost if scheme_of(scheme).activations != "float" else 0)
    return [
        replace(
            v,
            status="differs",
            text=f"{v.text}, and is {v.gap:.1e} from the quantised graph, not {allowed:.1e} at most",
        )
        if v.gap is not None and v.gap > allowed
        else v
        for v in verdicts
    ]
