"""Joins the traces of a model into one graph, with its weights, state and outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

import nox
from nox.errors import DomainError, InputError, UnsupportedError
from nox.frontends.pytorch.operators.complex_values import Complex
from nox.frontends.pytorch.programs import MUTATIONS, Trace, mutated_by, remembered_by, stored
from nox.frontends.pytorch.signature import Input, check_keys, output_names
from nox.frontends.pytorch.sizes import formula
from nox.frontends.pytorch.walker import Walker, as_output, declare, draws
from nox.functional.support import emit
from nox.graph import scope
from nox.graph.graph import Graph
from nox.graph.tensor import Tensor
from nox.ops import views


@dataclass(frozen=True)
class _Operands:
    """What every trace is built from."""

    inputs: Sequence[Tensor]
    buffers: Mapping[str, Tensor]  # those that a trace changes, as they are when the call begins
    walker: Walker


def assemble(
    graph: Graph,
    inputs: Sequence[Input],
    traces: Sequence[Trace],
    device: str,
    state: Mapping[str, str],
    allows_fallback: bool,
    trained: Mapping[str, torch.Tensor] | None = None,
) -> Graph:
    """`state` maps inputs to the outputs that are their next values. The `trained` parameters become state too."""
    check_keys({"state": state}, [each.name for each in inputs])
    walker = Walker(graph, device, allows_fallback)
    mutated = {name: x for trace in traces for name, x in mutated_by(trace.program).items()}
    with graph:
        declared = [graph.add_input(declare(each.name, each.shape, each.dtype, device)) for each in inputs]
        for name, initial in mutated.items():
            graph.add_state(name, Tensor(f"{name}.state", initial.shape, initial.dtype, device), initial)
        for name, parameter in (trained or {}).items():
            graph.add_state(name, Tensor(f"{name}.state", parameter.shape, parameter.dtype, device))
            walker.stand_for(parameter, graph.get_state(name))
        buffers = {name: graph.get_state(name) for name in mutated}
        if any(draws(trace.program.graph_module) for trace in traces):
            nox.generator(device)  # its state must exist before a subgraph opens
        outputs, changed = _dispatch(traces, _Operands(declared, buffers, walker), [])
        walker.report(stacklevel=3)
        if unknown := [name for name in state.values() if name not in outputs]:
            raise InputError(f"state= names the outputs {unknown}, but the model's outputs are {list(outputs)}")
        for name, result in outputs.items():
            if name not in state.values():
                graph.add_output(result, name)
        for name, result in zip(buffers, changed):
            graph.set_state(name, result)
        # These are declared last, so that until here they are ordinary inputs that no If or Loop has to carry.
        following = {key: Tensor.of(graph.value_of(outputs[name])) for key, name in state.items()}
        for key, result in following.items():
            graph.add_state(key, graph.tensors[key])
            graph.set_state(key, result)
    return graph


def inline(traces: Sequence[Trace], inputs: Sequence[Tensor], walker: Walker) -> dict[str, Tensor]:
    """The results of a model in the open graph. It may write to a buffer, but not read what an earlier call wrote."""
    possible = [trace for trace in traces if scope.current().builder.simplify(trace.holds) != 0] or traces
    for trace in possible:
        if names := remembered_by(trace.program):
            raise UnsupportedError(f"the model keeps state in {names}; import it with nox.from_torch")
    return _dispatch(possible, _Operands(inputs, {}, walker), [])[0]


def _dispatch(
    traces: Sequence[Trace], operands: _Operands, passed: list[Trace]
) -> tuple[dict[str, Tensor], list[Tensor]]:
    """The outputs and the next buffers, from the first trace whose conditions hold."""
    trace, *others = traces
    if not others:
        known = " or ".join(" and ".join(map(str, each.conditions)) for each in (*passed, trace))
        problem = (
            f"torch traced the model only for sizes with {known}; import it with a domain of the sizes of this call"
        )
        scope.current().builder.require(trace.holds, problem, error=DomainError)
        return _build(trace, operands)
    branch, forms = nox.If(trace.holds), list[dict[str, str]]()
    for opened in (branch.then, branch.else_):
        with opened() as graph:
            outputs, changed = _dispatch(others, operands, [*passed, trace]) if forms else _build(trace, operands)
            forms.append({name: f"{x.dtype} of rank {x.ndim}" for name, x in outputs.items()})
            if list(forms[0].items()) != list(forms[-1].items()):
                raise UnsupportedError(
                    f"the model returns {forms[0]} where {trace.holds}, but otherwise {forms[1]}; "
                    "narrow the domain to one of the two"
                )
            for result in (*outputs.values(), *changed):
                graph.add_output(result)
    return dict(zip(forms[0], branch.outputs)), branch.outputs[len(forms[0]) :]


def _build(trace: Trace, operands: _Operands) -> tuple[dict[str, Tensor], list[Tensor]]:
    program, inputs = trace.program, iter(operands.inputs)
    arguments: list[Any] = []
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs):
        traced, name = node.meta.get("val"), str(spec.target)
        if spec.kind is InputKind.USER_INPUT and isinstance(traced, torch.Tensor):
            given = next(inputs)
            shape = [*(trace.sizes.read(formula(n)) for n in traced.shape), *given.dims[traced.ndim :]]
            given = emit(views.conform, given, shape, f"{node.name!r} differs from what was traced")
            arguments.append(Complex(given) if traced.is_complex() else given)
        elif spec.kind is InputKind.USER_INPUT or not node.users:
            arguments.append(traced)
        elif name in operands.buffers:
            arguments.append(operands.buffers[name])
        else:
            arguments.append(operands.walker.constant(stored(program, name), name))
    results = operands.walker.walk(program.graph_module, arguments, trace.sizes)
    specs = list(zip(program.graph_signature.output_specs, results, strict=True))
    returned = [result for spec, result in specs if spec.kind is OutputKind.USER_OUTPUT]
    written = {spec.target: result for spec, result in specs if spec.kind in MUTATIONS}
    names = output_names(pytree.tree_unflatten(range(len(returned)), program.call_spec.out_spec))
    changed = [written.get(name, old).cast(old.dtype).expand(old.dims) for name, old in operands.buffers.items()]
    return {name: as_output(result) for name, result in zip(names, returned) if result is not None}, changed
