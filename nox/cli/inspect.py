"""`noxc inspect`: what an ONNX model or an artifact holds."""

from __future__ import annotations

import re
import shlex
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nox import symbolic as S
from nox.artifact import archive
from nox.artifact.folder import Reader
from nox.artifact.parts import parts_here
from nox.cli import models
from nox.cli.outcome import Outcome, table, with_hints
from nox.cli.suggestion import is_a_mistake, suggest
from nox.compiler.targets import binary_type
from nox.errors import DeviceError, NoxError
from nox.module.module import HIDDEN_STATE_PREFIX, Module
from nox.runtime.signature import TensorSpec
from nox.utils.units import human


def inspect(args: Namespace) -> Outcome:
    if not models.is_artifact(args.model):
        return _onnx(args)
    return _generator(args) if models.is_generator(args.model) else _artifact(args)


def describe(module: Module, path: str, part: str | None = None) -> Outcome:
    """A compiled module, and the artifact in which it is saved: alone, or as this part of a generator."""
    manifest, signature, plan = Reader(parts_here(path)[0]).manifest, module.compiled.executable.signature, module.plan
    sharding = module.compiled.executable.sharding
    if part:
        manifest |= manifest["modules"][part]
    targets = [
        {"device": t["device"], "backend": t["backend"], "arch": [each["name"] for each in t.get("architectures", ())]}
        for t in manifest["targets"]
    ]
    signature = sharding.whole(signature) if sharding else signature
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
        "ranks": plan.ranks,
        "collectives": dict(Counter(each.kind for each in plan.collectives)),
        "kernels": len(module.kernels),
        "library_calls": len(module.library_calls),
        "arena_bytes": dict(plan.arena_bytes),
        "weight_bytes": dict(plan.weight_bytes),
    }
    lines = [f"{path}: an artifact of {_build_text(facts)}", *lines]
    lines += _section("dims", [*facts["dims"].items(), *(("where", text) for text in facts["where"])])
    lines += _section("collectives", list(facts["collectives"].items()))
    if sharding:
        lines.append(f"the part of rank {sharding.rank} has")
    lines.append(f"kernels: {facts['kernels']}, library calls: {facts['library_calls']}")
    lines += [
        f"{device}: an arena of {human(size)}, and {human(plan.weight_bytes[device])} of weights"
        for device, size in plan.arena_bytes.items()
        if device in module.compiled.executable.binaries
    ]
    return Outcome(facts, lines)


def _build_text(facts: Mapping[str, Any]) -> str:
    built = "; ".join(
        f"{t['backend']} on {t['device']} for {', '.join(t['arch']) or 'the interpreter'}" for t in facts["targets"]
    )
    if facts["quantization"]:
        built += f", quantised to {facts['quantization']}"
    if facts["ranks"] > 1:
        built += f", split among {facts['ranks']} ranks"
    return f"nox {facts['versions']['nox']}, {built}"


def _artifact(args: Namespace) -> Outcome:
    module = models.load_artifact(args, args.model)
    for part in parts_here(args.model)[1:]:
        archive.load(part, binary_type)  # checks its files
    return _with_verdict(describe(module, args.model), [module])


def _generator(args: Namespace) -> Outcome:
    """Needs no transformers."""
    models.refuse_options(args, args.model, models.IMPORT_OPTIONS)
    (parts, record, _), *_ = (archive.load_together(each, binary_type) for each in parts_here(args.model))
    modules = {name: Module(*part, None, eager=False) for name, part in parts.items()}
    described = {name: describe(module, args.model, name).facts for name, module in modules.items()}
    limits, companions = record["limits"], record["companions"]
    facts = {"generator": args.model, "model_class": record["model_class"], "companions": companions}
    facts |= {"context": limits["context"], "batch": limits["batch"], "modules": described}
    rows = [
        (name, f"{each['kernels']} kernels", f"an arena of {human(sum(each['arena_bytes'].values()))}")
        for name, each in described.items()
    ]
    weight_bytes = sum(blob.nbytes for blob in modules["decoder"].compiled.executable.weights.blobs.values())
    lines = [
        f"{args.model}: a generator of {_build_text(described['decoder'])}",
        f"model: {re.split('[.:]', record['model_class'])[-1]}, with {human(weight_bytes)} of weights",
        f"context: {limits['context']} tokens, batch: {limits['batch']}",
        f"comes with: {', '.join(companions).replace('_', ' ') or 'no tokenizer'}",
        *_section("modules", rows),
        f"run it with `noxc generate {shlex.quote(args.model)}`, or load it with nox.generation.load",
    ]
    return _with_verdict(Outcome(facts, lines), modules.values())


def _with_verdict(described: Outcome, modules: Iterable[Module]) -> Outcome:
    obstacle = None
    try:
        for module in modules:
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
