"""If, Loop and Scan."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import nox
from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import InputError, ModelError, NoxError, ShapeError
from nox.functional.support import as_axis, as_dim, builder
from nox.graph import scope
from nox.graph.control import If
from nox.graph.recorder import Recorder
from nox.graph.tensor import Tensor
from nox.onnx import values
from nox.onnx.loops import Iteration, Repetition, repeat
from nox.onnx.operator import ONNXNode, operator
from nox.onnx.structure import ONNXBody
from nox.onnx.subgraph import Continuation, Divergence, MalformedNodeError, Subgraph
from nox.ops import control
from nox.symbolic import Dim

Branches = Mapping[bool, Callable[[], list[Any]]]

_FACTS: WeakKeyDictionary[Recorder, Dim] = WeakKeyDictionary()
"""The condition that holds in each branch."""


class _IllShaped(Exception):
    """Abandons a branch that cannot be built for the shapes that reach it, and then the If that it is part of."""


class _Repack(Exception):
    """The branches give sequences of different lengths, which must be packed to be merged."""

    def __init__(self, elements: dict[int, values.Element]) -> None:
        self.elements = elements


@operator("If")
def if_(node: ONNXNode, cond: Tensor) -> tuple[Any, ...]:
    branches: dict[bool, Subgraph] = {True: node["then_branch"], False: node["else_branch"]}
    _check_branches(node, branches[True].body, branches[False].body)
    condition = given_the_path(scope.current().condition_of(_boolean(node, cond, "its condition")))
    return branch(
        node, condition, {when: functools.partial(each.build, (), node.rest) for when, each in branches.items()}
    )


def branch(node: ONNXNode, condition: Dim, branches: Branches) -> tuple[Any, ...]:
    """The values that one of two functions builds, as the condition decides. The one for True is built first."""
    elements: dict[int, values.Element] = {}
    while True:
        try:
            return _branch(node, condition, branches, elements)
        except _Repack as found:
            elements.update(found.elements)


def given_the_path(condition: Dim) -> Dim:
    """The condition, simplified by those of the branches around it. Exporters test one flag again and again."""
    for graph in scope.current().ancestry():
        fact = _FACTS.get(graph, 1)
        known = {atom: truth for atom, truth in ((fact, 1), (S.negate(fact), 0)) if isinstance(atom, S.Atom)}
        condition = 1 if condition == fact else 0 if condition == S.negate(fact) else S.substitute(condition, known)
    return condition


def _branch(node: ONNXNode, condition: Dim, branches: Branches, elements: dict[int, values.Element]) -> tuple[Any, ...]:
    block = If(condition, node.name)
    # Where what follows is built for each branch, it meets ranks that the model's author may never have meant.
    misfits = (ShapeError, InputError, ModelError if node.rest else MalformedNodeError)
    built: dict[bool, list[Any]] = {}
    failures: dict[bool, NoxError] = {}
    local: set[S.Sym] = set()
    with suppress(_IllShaped), block:
        for when in (True, False) if block.decided is None else (block.decided,):
            with suppress(_IllShaped), block.then() if when else block.else_() as graph:
                _FACTS[graph] = condition if when else S.negate(condition)
                try:
                    results = branches[when]()
                except misfits as error:
                    failures[when] = error
                    raise _IllShaped from None
                built[when] = [values.packed(x, elements[i]) if i in elements else x for i, x in enumerate(results)]
                local |= values.bound_in(graph)
                if len(built) == 2:
                    _check_mergeable(node, built[True], built[False], local)
                for tensor in values.tensors_in(built[when]):
                    graph.add_output(tensor)
        if failures:
            raise _IllShaped
    if not built:
        raise next(iter(failures.values()))
    node.op.subgraphs = block.subgraphs
    outputs = _sole_branch(node, block, *failures.popitem()) if failures else block.outputs
    return tuple(values.rebuilt(next(iter(built.values())), iter(outputs)))


def _sole_branch(node: ONNXNode, block: If, failed: bool, error: NoxError) -> list[Tensor]:
    """The results of the branch that could be built. The model is right as long as no call takes the other."""
    (graph,), b = block.subgraphs.values(), builder()
    path = f"take the {'then' if failed else 'else'} branch, which" if node.op_type == "If" else "give it a rank that"
    b.require(_FACTS[graph], f"these inputs {path} does not fit: {error}")
    block.graph.state_values.update(graph.state_values)
    return list(map(Tensor.of, control.inline(b, graph.builder.region([], graph.output_values))))


def _check_mergeable(node: ONNXNode, firsts: Sequence[Any], seconds: Sequence[Any], local: set[S.Sym]) -> None:
    for i, pair in enumerate(zip(firsts, seconds)):
        _check_types(node, i, [tensors[0].dtype for side in pair if (tensors := values.tensors_in(side))])
    elements = {}
    for i, (first, second) in enumerate(zip(firsts, seconds)):
        if values.form(first) != values.form(second):
            element = values.common_element([first, second], local)
            if element is None:
                raise Divergence(
                    f"{node.name}: a result is {values.form(first)} after the then branch but {values.form(second)} "
                    "after the else branch; decide the condition, with a narrower domain or with constants={...}"
                )
            elements[i] = element
    if elements:
        raise _Repack(elements)


def _check_branches(node: ONNXNode, then: ONNXBody, otherwise: ONNXBody) -> None:
    """What the file itself says must agree, even of a branch that is never built."""
    if not len(then.outputs) == len(otherwise.outputs) == len(node.wanted):
        raise ModelError(
            f"{node.name}: the then branch gives {len(then.outputs)} outputs and the else branch "
            f"{len(otherwise.outputs)}; both must give as many as the If has, which is {len(node.wanted)}"
        )
    for i, pair in enumerate(zip(then.declared_types(), otherwise.declared_types())):
        _check_types(node, i, [dtype for dtype in pair if dtype])


def _check_types(node: ONNXNode, position: int, types: Sequence[DataType]) -> None:
    if len(set(types)) > 1:
        found = f"{types[0]} in the then branch but {types[1]} in the else branch"
        raise ModelError(f"{node.name}: output {position} is {found}; the branches must agree in type")


def _boolean(node: ONNXNode, condition: Any, role: str) -> Tensor:
    if not isinstance(condition, Tensor) or condition.dtype is not DataType.BOOL:
        found = condition.dtype if isinstance(condition, Tensor) else values.form(condition)
        raise ModelError(f"{node.name}: {role} is {found}, but must be bool; add a Cast or a comparison")
    return condition


@operator("Loop")
def loop(node: ONNXNode, count: Tensor | None = None, cond: Tensor | None = None, *starts: Any) -> tuple[Any, ...]:
    subgraph: Subgraph = node["body"]
    _check_body(node, subgraph.body, len(starts) + 2, len(starts) + 1, len(subgraph.body.outputs) - 1)
    iterations = None if count is None else builder().simplify(as_dim(count))
    if isinstance(iterations, int) and iterations >= S.UNBOUNDED:  # how exporters write a while loop
        iterations = None
    enter = 1 if cond is None else scope.current().condition_of(_boolean(node, cond, "its condition"))

    def iterate(counter: Tensor, carries: list[Any]) -> Iteration:
        counter = counter.reshape([1] * subgraph.body.declared_rank(0))
        shape = [1] * subgraph.body.declared_rank(1) if cond is None else cond.dims
        running = nox.full(shape, True, "bool", node.device)
        proceed, *results = subgraph.build([counter, running, *carries], _keeping_ranks([None, *carries]))
        proceed = _boolean(node, proceed, "the condition that its body gives")
        is_counted = cond is None and count is not None  # the standard then ignores the body's condition
        return Iteration(
            results[: len(starts)], _tensors(node, results[len(starts) :]), True if is_counted else proceed
        )

    appended = [i for i in _append_only(subgraph.body, len(starts)) if isinstance(starts[i], list | values.Stacked)]
    finals, stacks = repeat(Repetition(subgraph.op, iterations, enter, iterate, node.device, appended), starts)
    return (*finals, *stacks)


def _keeping_ranks(carries: Sequence[Any]) -> Continuation:
    """Ends a body. Where that is built once for each branch, a branch that changes a carry's rank is ill-shaped."""
    body = scope.current()

    def end(results: list[Any]) -> list[Any]:
        for old, new in zip(carries, results) if scope.current() is not body else ():
            if isinstance(old, Tensor) and values.form(old) != values.form(new):
                raise ShapeError(f"a carry enters as {values.form(old)} but leaves as {values.form(new)}")
        return results

    return end


def _append_only(body: ONNXBody, carries: int) -> list[int]:
    """The carries that are read by nothing but the SequenceInsert which gives their next value."""
    reads = Counter([*(name for step in body.steps for name in step.reads), *body.outputs])
    appends = {
        (step.inputs[0], step.outputs[0])
        for step in body.steps
        if (step.domain, step.proto.op_type) == ("", "SequenceInsert") and len(step.reads) == 2
    }
    pairs = zip(body.inputs[2 : 2 + carries], body.outputs[1:])
    return [i for i, (old, new) in enumerate(pairs) if (old, new) in appends and reads[old] == reads[new] == 1]


def _check_body(node: ONNXNode, body: ONNXBody, inputs: int, least_outputs: int, results: int) -> None:
    if len(body.inputs) < inputs or len(body.outputs) < least_outputs or results < len(node.wanted):
        raise ModelError(
            f"{node.name}: the body has {len(body.inputs)} inputs and {len(body.outputs)} outputs, but this "
            f"{node.op_type} needs {inputs} and {max(least_outputs, len(body.outputs) - results + len(node.wanted))}"
        )


def _tensors(node: ONNXNode, collected: list[Any]) -> list[Tensor]:
    if wrong := [value for value in collected if not isinstance(value, Tensor)]:
        raise ModelError(f"{node.name}: a scan output is {values.form(wrong[0])}, but must be a tensor")
    return collected


@operator("Scan")
def scan(node: ONNXNode, *operands: Any) -> tuple[Any, ...]:
    if node.opset >= 9:
        return _scan(node, operands, node.get("scan_input_directions"))
    lengths, *batched = operands

    def iterate(counter: Tensor, _: list[Any]) -> Iteration:
        sample = [nox.select(x, 0, counter) for x in batched]
        return Iteration(
            [], list(_scan(node, sample, node.get("directions"), None if lengths is None else lengths[counter]))
        )

    samples = _length(batched if lengths is None else operands)
    return tuple(repeat(Repetition(node["body"].op, samples, 1, iterate, node.device), [])[1])


def _scan(
    node: ONNXNode, operands: Sequence[Tensor], directions: Sequence[int] | None, length: Tensor | None = None
) -> tuple[Any, ...]:
    """With a `length`, only so many steps are scanned, and the scan outputs are filled up with zeros."""
    subgraph: Subgraph = node["body"]
    scanned = node["num_scan_inputs"]
    if not 1 <= scanned <= len(operands):
        raise ModelError(f"{node.name}: num_scan_inputs is {scanned}, but the node has {len(operands)} inputs")
    starts, outputs = operands[:-scanned], len(subgraph.body.outputs)
    _check_body(node, subgraph.body, len(operands), len(starts), outputs)
    axes = node.get("scan_input_axes") or [0] * scanned
    sources = [nox.movedim(x, axis, 0) for x, axis in zip(operands[-scanned:], axes, strict=True)]
    whole = steps = _length(sources)
    if length is not None:
        steps = as_dim(length)
        problem = ("sequence_lens has ", steps, ", but the scanned inputs have the length ", whole)
        builder().require(S.ge(steps, 0) * S.le(steps, whole), *problem, error=InputError)
        steps = S.clamp(steps, 0, whole)
        sources = [nox.narrow(x, 0, 0, steps) for x in sources]
    sources = [nox.flip(x, 0) if back else x for x, back in zip(sources, directions or [0] * scanned, strict=True)]

    def iterate(counter: Tensor, carries: list[Any]) -> Iteration:
        results = subgraph.build([*carries, *(nox.select(x, 0, counter) for x in sources)], _keeping_ranks(carries))
        return Iteration(results[: len(starts)], _tensors(node, results[len(starts) :]))

    finals, stacks = repeat(Repetition(subgraph.op, steps, 1, iterate, node.device), starts)
    if length is not None:
        stacks = [nox.pad(stack, [0, 0] * (stack.ndim - 1) + [0, whole - steps]) for stack in stacks]
    settings = (node.get(f"scan_output_{name}") or [0] * len(stacks) for name in ("directions", "axes"))
    for stack, back, axis in zip(stacks, *settings, strict=True):
        finals.append(nox.movedim(nox.flip(stack, 0) if back else stack, 0, axis))
    return tuple(finals)


def _length(sources: Sequence[Tensor]) -> Dim:
    first, *others = (x.dims[as_axis(0, x.ndim)] for x in sources)
    for other in others:
        builder().require(S.eq(first, other), "the scanned inputs have the lengths ", first, " and ", other)
    return first
