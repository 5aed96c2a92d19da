"""If, Case and While, whose operands and results are tensors or tensor lists."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from nox import symbolic as S
from nox.errors import UnsupportedError
from nox.frontends.tensorflow.operators.lists import TensorList
from nox.frontends.tensorflow.structure import Ref, TFBody, TFNode
from nox.graph import scope
from nox.graph.control import If, Loop
from nox.graph.custom_op import Op
from nox.graph.graph import Graph
from nox.graph.tensor import Tensor
from nox.symbolic import Shape

Run = Callable[[TFBody, Sequence[Any]], list[Any]]


class _FoundElements(Exception):
    """Abandons a block that writes to lists whose elements had no shape yet, now that it has shown the shapes."""

    def __init__(self, shapes: dict[object, Shape]) -> None:
        self.shapes = shapes


def _with_lists_sized(build: Callable[[TFNode, Op, Run, list[Any]], list[Any]]) -> Callable[..., list[Any]]:
    def attempt(node: TFNode, op: Op, run: Run, inputs: list[Any]) -> list[Any]:
        while True:
            try:
                with scope.current().attempt():
                    return build(node, op, run, inputs)
            except _FoundElements as found:
                shapes = found.shapes
            inputs = [x.sized(shapes[x.origin]) if _is_unsized(x) and x.origin in shapes else x for x in inputs]

    return attempt


def _is_unsized(value: Any) -> bool:
    return isinstance(value, TensorList) and value.elements is None


def _tensors(node: TFNode, operands: Sequence[Any], results: Sequence[Any]) -> list[Tensor]:
    """The tensors that make up the results of a branch or an iteration."""
    unsized = {x.origin for x in operands if _is_unsized(x)}
    lists = [x for x in results if isinstance(x, TensorList) and x.origin in unsized]
    if shapes := {x.origin: x.elements.dims[1:] for x in lists if x.elements is not None}:
        raise _FoundElements(shapes)
    if not all(isinstance(x, Tensor | TensorList) for x in results):
        raise UnsupportedError(f"{node} passes on strings; nox has only numeric tensors")
    return _held(results)


def _held(values: Sequence[Any]) -> list[Tensor]:
    return [x.elements if isinstance(x, TensorList) else x for x in values if not _is_unsized(x)]  # type: ignore[misc]


def _rebuilt(values: Sequence[Any], tensors: Iterator[Tensor]) -> list[Any]:
    """Values like these, made of other tensors."""
    return [
        x if _is_unsized(x) else replace(x, elements=next(tensors)) if isinstance(x, TensorList) else next(tensors)
        for x in values
    ]


def _branch(
    node: TFNode, op: Op, condition: Any, operands: list[Any], sides: Sequence[Callable[[], list[Any]]]
) -> list[Any]:
    block = If(condition, scope.current().unique_name(f"{op.name}/if"))
    if block.decided is not None:
        return sides[0 if block.decided else 1]()
    built = []
    with block:
        for opened, side in zip((block.then, block.else_), sides):
            with opened() as graph:
                built.append(side())
                for tensor in _tensors(node, operands, built[-1]):
                    graph.add_output(tensor)
    op.subgraphs = block.subgraphs
    return _rebuilt(built[0], iter(block.outputs))


@_with_lists_sized
def _if(node: TFNode, op: Op, run: Run, inputs: list[Any]) -> list[Any]:
    flag, *operands = inputs
    condition = S.ge(S.product(flag.dims), 1) if flag.ndim else flag != 0  # only a scalar counts by its value
    sides = (lambda: run(node["then_branch"], operands), lambda: run(node["else_branch"], operands))
    return _branch(node, op, condition, operands, sides)


@_with_lists_sized
def _case(node: TFNode, op: Op, run: Run, inputs: list[Any]) -> list[Any]:
    """An index out of range takes the last branch."""
    (index, *operands), branches = inputs, node["branches"]

    def from_branch(i: int) -> list[Any]:
        if i == len(branches) - 1:
            return run(branches[i], operands)
        return _branch(node, op, index == i, operands, (lambda: run(branches[i], operands), lambda: from_branch(i + 1)))

    return from_branch(0)


@_with_lists_sized
def _while(node: TFNode, op: Op, run: Run, inputs: list[Any]) -> list[Any]:
    """TensorFlow carries all that a loop reads. Here only what changes is carried, so that weights stay constants."""
    body: TFBody = node["body"]
    changing = [
        i for i, (param, result) in enumerate(zip(body.params, _forwarded(body), strict=True)) if param != result
    ]
    starts = [inputs[i] for i in changing]

    def merged(carried: Sequence[Any]) -> list[Any]:
        new = dict(zip(changing, carried))
        return [new.get(i, old) for i, old in enumerate(inputs)]

    def fill(graph: Graph) -> None:
        results = run(body, merged(_rebuilt(starts, iter(graph.inputs))))
        nexts = [results[i] for i in changing]
        for tensor in _tensors(node, starts, nexts):
            graph.add_output(tensor)
        loop.continue_if(run(node["cond"], merged(nexts))[0])

    loop = Loop(name=op.name, cond=run(node["cond"], inputs)[0])
    loop.init_inputs = _tensors(node, (), starts)
    loop.build(fill)
    op.subgraphs = loop.subgraphs
    return merged(_rebuilt(starts, iter(loop.outputs)))


def _forwarded(body: TFBody) -> list[Ref]:
    """A body's results, followed back through the nodes that only pass them on."""
    origins: dict[Ref, Ref] = {}
    for node in body.nodes:
        if node.op in ("Identity", "IdentityN"):
            origins.update((Ref(node.name, port), origins.get(ref, ref)) for port, ref in enumerate(node.inputs))
    return [origins.get(ref, ref) for ref in body.results]


BLOCKS = {
    f"{prefix}{name}": build
    for name, build in (("If", _if), ("Case", _case), ("While", _while))
    for prefix in ("", "Stateless")
}
