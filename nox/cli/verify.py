"""`noxc verify`: compares a module with ONNX Runtime across its domain, and finds the first node that differs."""

from __future__ import annotations

import math
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nox.cli import models
from nox.cli.arrays import Array, as_numpy
from nox.cli.oracle import Oracle, Refusal, difference
from nox.cli.outcome import Outcome, point_text, table
from nox.cli.sampling import Point, Sampler, distinct
from nox.errors import InputError, NoxError
from nox.module.module import Module
from nox.onnx.files import read_model
from nox.onnx.structure import read_graph

TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
QUANTISED_TOLERANCES = {"int8": 0.1, "dynamic-int8": 0.2, "int4": 0.5, "static-int8": 0.5}
"""From the float model, on random inputs. They tell a quantised module from a broken one, and no more than that."""

_ROUNDING_OPS = re.compile("(Dynamic)?Quantize.*|QLinear.*|QGemm")
_ROUNDING_TOLERANCE = 0.2  # one last bit can move a quantised value by a whole step, and later layers amplify that


@dataclass(frozen=True)
class Verdict:
    point: Point
    status: str  # "same", "differs", or "skipped" where ONNX Runtime refuses the inputs
    text: str
    error: float | None = None


@dataclass(frozen=True)
class Trial:
    """The inputs at one point. The state starts at zero."""

    inputs: Mapping[str, torch.Tensor]
    state: Mapping[str, torch.Tensor]

    def on_nox(self, module: Module, next_state: Mapping[str, str]) -> dict[str, Array]:
        module.reset_state()
        module.state = self.state
        results = {**module.run(self.inputs), **{name: module.state[key] for key, name in next_state.items()}}
        return {name: as_numpy(tensor) for name, tensor in results.items()}

    def on_oracle(self, oracle: Oracle) -> dict[str, Array]:
        return oracle({name: as_numpy(tensor) for name, tensor in {**self.inputs, **self.state}.items()})


def verify(args: Namespace) -> Outcome:
    if models.is_artifact(args.model):
        raise InputError(f"verify needs the ONNX file first, as in: noxc verify MODEL.onnx {args.model}")
    module = models.load_artifact(args, args.artifact, ("dim", "where")) if args.artifact else models.open_module(args)
    signature, next_state = module.instance.signature, models.state_of(args)
    if set(module.state) != next_state.keys():
        raise InputError(f"the module's state is {list(module.state)}; give the --state options that it was made with")
    oracle = Oracle(args.model, [*module.outputs.keys(), *next_state.values()], models.constants_of(args))
    if missing := [name for name in oracle.needed if name not in (*module.inputs.keys(), *next_state)]:
        raise InputError(
            f"{args.model!r} has the inputs {missing}, which the module lacks; "
            "give the model and the --constant options that it was made with"
        )
    dtypes = [args.dtype, *(str(spec.dtype) for spec in (*signature.inputs, *signature.outputs))]
    usual = max(TOLERANCES.get(dtype, TOLERANCES["float32"]) for dtype in dtypes)
    scheme, rounds = module.compiled.quantization, any(map(_ROUNDING_OPS.fullmatch, oracle.op_types))
    usual = max(usual, QUANTISED_TOLERANCES.get(scheme or "", 0), _ROUNDING_TOLERANCE * rounds)
    tolerance = usual if args.tolerance is None else args.tolerance
    sampler = Sampler(signature, args.fill, args.seed)

    def trial_at(point: Point) -> Trial:
        specs = [spec for spec in signature.state if spec.name in next_state]
        zeros = {spec.name: torch.zeros(sampler.shape(spec, point), dtype=spec.dtype.torch) for spec in specs}
        return Trial(sampler.inputs(point), zeros)

    def judge(point: Point) -> Verdict:
        trial = trial_at(point)
        try:
            expected = trial.on_oracle(oracle)
            found = trial.on_nox(module, next_state)
        except Refusal as refusal:
            return Verdict(point, "skipped", f"ONNX Runtime refuses: {str(refusal).splitlines()[0][:300]}")
        except NoxError as error:
            return Verdict(point, "differs", f"nox refuses: {error}")
        differences = {name: difference(found[name], expected[name], bool(scheme or rounds)) for name in found}
        name, worst = max(differences.items(), key=lambda item: item[1].error)
        status = "same" if worst.error <= tolerance else "differs"
        return Verdict(point, status, f"{name!r} {worst.text}", worst.error)

    points = sampler.given(args.at) or distinct([*sampler.corners(), *sampler.random_points(args.points)])
    verdicts = list(map(judge, points))
    lines = [_summary(verdicts, tolerance)]
    culprit = None
    if scheme:
        lines.append(
            f"the module is quantised to {scheme}, so these errors are what that costs on random inputs; "
            "`noxc compile --calibration` measures it on real ones"
        )
    elif wrong := next((each for each in verdicts if each.status == "differs" and each.error is not None), None):
        culprit, explanation = _first_node(args, module, trial_at(wrong.point), tolerance)
        lines.append(f"at {point_text(wrong.point)}, {explanation}")
    ok = {each.status for each in verdicts} - {"skipped"} == {"same"}
    records = [{**vars(each), "error": None if each.error == math.inf else each.error} for each in verdicts]
    facts = {"ok": ok, "quantization": scheme, "tolerance": tolerance, "points": records, "first_node": culprit}
    return Outcome(facts, [*table((point_text(v.point), v.status, v.text) for v in verdicts), *lines], ok)


def _summary(verdicts: Sequence[Verdict], tolerance: float) -> str:
    same, differs, skipped = (sum(v.status == status for v in verdicts) for status in ("same", "differs", "skipped"))
    if skipped == len(verdicts):
        return "nothing was verified: ONNX Runtime refused every point; give valid inputs with --fill and --at"
    verb, count = ("differs from", differs) if differs else ("agrees with", same)
    text = f"nox {verb} ONNX Runtime at {count} of {len(verdicts)} points, with a tolerance of {tolerance:g}"
    return f"{text}; {skipped} could not be compared" if skipped else text


def _first_node(args: Namespace, module: Module, trial: Trial, tolerance: float) -> tuple[dict[str, Any] | None, str]:
    """Compiles the model again with the result of each node as an output. An If or a Loop counts as one node."""
    next_state = models.state_of(args)
    steps = read_graph(read_model(args.model)[0].graph, [*module.outputs.keys(), *next_state.values()]).steps
    try:
        graph = models.import_graph(args, module.domain)
        tensors = {tensor.name for op in graph.ops for tensor in op.outputs}
        producers = {name: step for step in steps for name in step.outputs if name and name in tensors}
        exposed = models.compile_graph(args, models.import_graph(args, module.domain, list(producers)))
        found = trial.on_nox(exposed, {})
        expected = trial.on_oracle(Oracle(args.model, list(producers), models.constants_of(args)))
    except NoxError as error:
        return None, f"the nodes could not be compared one by one: {error}"
    for name, step in producers.items():
        gap = difference(found[name], expected[name])
        if gap.error > tolerance:
            node = {"node": step.label, "op": step.proto.op_type, "value": name, "text": gap.text}
            return node, f"the first to differ is {step}: its result {name!r} {gap.text}"
    causes = "the artifact was edited, or made from another model or with other options; or " if args.artifact else ""
    return None, f"no node differs once each result is an output: {causes}fusing the nodes changes the result"
