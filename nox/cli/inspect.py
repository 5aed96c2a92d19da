"""`noxc inspect`: what an ONNX model or an artifact holds."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from typing import Any

from nox import symbolic as S
from nox.artifact.folder import Reader
from nox.cli import models
from nox.cli.outcome import Outcome, table, with_hints
from nox.cli.suggestion import is_a_mistake, suggest
from nox.errors import DeviceError, NoxError
from nox.module.module import HIDDEN_STATE_PREFIX, Module
from nox.runtime.signature import TensorSpec
from nox.utils.units import human


def inspect(args: Namespace) -> Outcome:
    return _artifact(args) if models.is_artifact(args.model) else _onnx(args)


def describe(module: Module, path: str) -> Outcome:
    """A compiled module, and the artifact in which it is saved."""
    manifest, signature, plan = Reader(path).manifest, module.compiled.executable.signature, module.plan
    targets = [
        {"device": t["device"], "backend": t["backend"], "arch": [each["name"] for each in t.get("architectures", ())]}
        for t in manifest["targets"]
    ]
    state = [spec for spec in signature.state if not spec.name.startswith(HIDDEN_STATE_PREFIX)]
    facts, lines = _tensors(inputs=signature.inputs, state=state, outputs=signature.outputs)
    facts |= {
        "artifact": path,
        "format": manifest["format"],
        "versions": manifest["versions"],
        "targets": targets,
        "dims": {sym.name: _values(values) for sym, values in signature.values.items()},
        "where": [text for _, text in signature.constraints],
        "quantization": module.compiled.quantization,
        "kernels": len(module.kernels),
        "library_calls": len(module.library_calls),
        "arena_bytes": dict(plan.arena_bytes),
        "weight_bytes": dict(plan.weight_bytes),
    }
    built = "; ".join(
        f"{t['backend']} on {t['device']} for {', '.join(t['arch']) or 'the interpreter'}" for t in targets
    )
    if facts["quantization"]:
        built += f", quantised to {facts['quantization']}"
    lines = [f"{path}: an artifact of nox {manifest['versions']['nox']}, {built}", *lines]
    lines += _section("dims", [*facts["dims"].items(), *(("where", text) for text in facts["where"])])
    lines.append(f"kernels: {facts['kernels']}, library calls: {facts['library_calls']}")
    lines += [
        f"{device}: an arena of {human(size)}, and {human(plan.weight_bytes[device])} of weights"
        for device, size in plan.arena_bytes.items()
        if device in module.compiled.executable.binaries
    ]
    return Outcome(facts, lines)


def _artifact(args: Namespace) -> Outcome:
    module = models.load_artifact(args, args.model)
    described, obstacle = describe(module, args.model), None
    try:
        module.instance  # noqa: B018  (loading is the test)
    except DeviceError as error:
        obstacle = str(error)
    facts = {**described.facts, "runs_here": obstacle is None, "obstacle": obstacle}
    return Outcome(facts, [*described.lines, obstacle or "it is undamaged, and runs on this machine"])


def _onnx(args: Namespace) -> Outcome:
    from nox.onnx.definitions import Definitions
    from nox.onnx.files import read_model
    from nox.onnx.structure import read_graph

    model, _ = read_model(args.model)
    definitions = Definitions(model, {})
    steps = list(definitions.steps(read_graph(model.graph, args.keep or None)))
    ops = Counter(f"{step.domain}.{step.proto.op_type}".lstrip(".") for step, _ in steps)
    lacking: dict[str, list[str]] = {}
    for step, opsets in steps:
        if name := definitions.lack(step, opsets):
            lacking.setdefault(name, []).append(step.label)

    domain, state, problem = models.domain_of(args), models.state_of(args), None
    inputs: list[TensorSpec] = []
    suggestion = None
    try:
        inputs = models.declared_inputs(args)
        suggestion = suggest(args, [name for name in models.dim_names(inputs) if name not in domain])
    except NoxError as error:
        if is_a_mistake(error):
            raise
        problem = str(error)

    outputs = suggestion.outputs if suggestion else []
    dims = {name: domain.values.get(domain.symbol(name)) for name in models.dim_names(inputs)}
    facts, lines = _tensors(
        inputs=[x for x in inputs if x.name not in state], state=[x for x in inputs if x.name in state], outputs=outputs
    )
    facts |= {
        "model": args.model,
        "opsets": dict(definitions.opsets),
        "dims": {name: values and _values(values) for name, values in dims.items()},
        "ops": dict(ops.most_common()),
        "unsupported": lacking,
        "problem": problem,
        "data_sizes": suggestion.data_sizes if suggestion else [],
        "command": suggestion and suggestion.command,
    }
    versions = ", ".join(f"{name or 'opset'} {version}" for name, version in definitions.opsets.items())
    lines = [f"{args.model}: an ONNX model of {len(steps)} nodes, {versions}", *lines]
    lines += _section("dims", [(name, values or "needs a bound") for name, values in facts["dims"].items()])
    lines += _section("ops", ops.most_common())
    lines += _section("unsupported", [(name, len(nodes), f"such as {nodes[0]!r}") for name, nodes in lacking.items()])
    if suggestion:
        lines += _section(
            "sizes that only data decides, which --max-data-dim bounds", [[x] for x in facts["data_sizes"]]
        )
        lines += ["nox imports this model; this compiles it, and you may change its bounds", f"  {suggestion.command}"]
    else:
        lines.append(
            "nox cannot import this model" if lacking else f"nox cannot import this model: {with_hints(str(problem))}"
        )
    return Outcome(facts, lines, ok=problem is None)


def _tensors(**groups: Sequence[TensorSpec]) -> tuple[dict[str, Any], list[str]]:
    facts, lines = {}, []
    for role, specs in groups.items():
        shapes = [[dim if isinstance(dim, int) else str(dim) for dim in spec.dims] for spec in specs]
        facts[role] = [{"name": x.name, "dtype": str(x.dtype), "shape": shape} for x, shape in zip(specs, shapes)]
        lines += _section(role, [(x.name, f"{x.dtype}[{', '.join(map(_shown, x.dims))}]") for x in specs])
    return facts, lines


def _shown(dim: S.Dim) -> str:
    """A formula of symbols that the run binds would tell the user nothing."""
    return "?" if any(sym.kind == "bound" for sym in S.symbols(dim)) else str(dim)


def _section(title: str, rows: Sequence[Sequence[Any]]) -> list[str]:
    return [title, *table(rows)] if rows else []


def _values(values: Sequence[int]) -> str:
    """As `--dim` takes them."""
    return f"{values[0]}:{values[-1]}" if isinstance(values, range) else ",".join(map(str, values))
