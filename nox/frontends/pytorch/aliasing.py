"""Makes the results of a `torch.compile` graph share memory exactly where torch's do.

The code after a graph break may write to one result and read another. Every output of a nox module has memory of its
own, so the module computes only the tensors that own memory in torch, and torch takes the views of them.
"""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._functorch._aot_autograd.schemas import OutputType, ViewAndMutationMeta
from torch._guards import Guard, Source

from nox.frontends.pytorch.operators.strided import reads_strides

Views = Callable[[Sequence[Any], Sequence[Any]], list[Any]]


def split_off_views(traced: fx.GraphModule, metadata: ViewAndMutationMeta | None) -> Views:
    """Makes `traced` return the bases of its results. Gives the function `(arguments, bases) -> results`.

    A backward graph has no `metadata`.
    """
    views, output = fx.Graph(), traced.graph.output_node()
    arguments, computed = fx.Proxy(views.placeholder("arguments")), fx.Proxy(views.placeholder("computed"))
    positions = {node: i for i, node in enumerate(traced.graph.find_nodes(op="placeholder"))}
    bases: list[fx.Node] = []
    copies: dict[fx.Node, fx.Node] = {}

    def copy(node: fx.Node) -> fx.Node:
        if node not in copies:
            if node in positions:
                copies[node] = arguments[positions[node]].node  # type: ignore[index]
            elif is_view(node) or _is_size_arithmetic(node):
                copies[node] = views.node_copy(node, copy)
            else:
                copies[node] = computed[len(bases)].node  # type: ignore[index]
                bases.append(node)
        return copies[node]

    # The new values of mutated inputs come first. torch copies those back, and lays out a view of such an input as the
    # result that it gets, so that must be a view of the argument itself.
    traced_results: Any = output.args[0]
    written: dict[fx.Node, int] = {}
    aliases: set[int] = set()
    if metadata is not None:
        mutated = dict(zip(metadata.mutated_inp_runtime_indices, traced_results))
        written = {node: i for i, node in mutated.items() if not metadata.input_info[i].mutates_metadata}
        outputs = enumerate(metadata.output_info, len(mutated))
        aliases = {i for i, each in outputs if each.output_type is OutputType.alias_of_input}

    def of_argument(node: fx.Node) -> fx.Node:
        if node in written:
            return arguments[written[node]].node  # type: ignore[index, no-any-return]
        return views.node_copy(node, of_argument) if is_view(node) else copy(node)

    for write in traced.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        if write.args[0] in positions and not write.users:  # a custom backward function has changed a saved tensor
            views.node_copy(write, copy)
            traced.graph.erase_node(write)
    views.output([fx.map_arg(each, of_argument if i in aliases else copy) for i, each in enumerate(traced_results)])
    output.args = (tuple(bases),)
    traced.graph.eliminate_dead_code(lambda node: not is_view(node))
    return fx.GraphModule(torch.nn.Module(), views).forward


def split_off_strided_arguments(traced: fx.GraphModule) -> Callable[[Sequence[Any]], list[Any]]:
    """Makes each `as_strided` of an argument a further argument, since it may reach memory that a module does not get.

    Gives the function from the arguments to those further ones.
    """
    views, placeholders = fx.Graph(), traced.graph.find_nodes(op="placeholder")
    arguments = fx.Proxy(views.placeholder("arguments"))
    copies = {node: arguments[i].node for i, node in enumerate(placeholders)}  # type: ignore[index]
    reads = []
    for node in traced.graph.nodes:
        is_read = node.target in (torch.ops.aten.as_strided.default, torch.ops.aten.as_strided_copy.default)
        is_size = node.op == "call_function" and isinstance(node.meta.get("val"), torch.SymInt)
        is_size = is_size and node.target is not torch.ops.aten._local_scalar_dense.default
        if (is_read or is_size or is_view(node)) and all(each in copies for each in node.all_input_nodes):
            copies[node] = views.node_copy(node, copies.__getitem__)
            if is_read:
                reads.append(node)
    for node in reads:
        with traced.graph.inserting_after(placeholders[-1]):
            placeholders.append(traced.graph.placeholder(f"{node.name}_argument"))
        node.replace_all_uses_with(placeholders[-1], propagate_meta=True)
    views.output([copies[node] for node in reads])
    views.eliminate_dead_code()
    return fx.GraphModule(torch.nn.Module(), views).forward


def guard_memory(traced: fx.GraphModule, metadata: ViewAndMutationMeta, captured: fx.GraphModule) -> None:
    """Has Dynamo, whose graph is `captured`, trace again when its inputs lie otherwise than `traced` assumes.

    It guards their strides, but neither their offsets nor whether a write to one changes another.
    """
    inputs = [(node._dynamo_source, node.meta["example_value"]) for node in captured.graph.find_nodes(op="placeholder")]
    tensors = {source: x for source, x in inputs if isinstance(x, torch.Tensor) and source is not None}
    if any(map(reads_strides, traced.graph.nodes)):
        fixed = [source for source, x in tensors.items() if isinstance(x.storage_offset(), int)]
        _guard(_offsets, fixed)
    if metadata.mutated_inp_runtime_indices:
        _guard(_overlaps, [source for source, x in tensors.items() if not isinstance(x, torch.nn.Parameter)])


def _guard(measure: Callable[..., Any], sources: Sequence[Source]) -> None:
    """Guards that `measure` of these inputs stays what it is."""

    def add(builder: GuardBuilder, _: Guard) -> None:
        tensors = [each for each in sources if isinstance(builder.get(each), torch.Tensor)]  # a float is traced as one
        expected = measure(*map(builder.get, tensors))
        code = [f"measure({', '.join(source.name for source in tensors)}) == {expected!r}"]
        builder.add_python_lambda_leaf_guard_to_root(code, code, {**_get_closure_vars(), "measure": measure})

    if sources:
        install_guard(sources[0].make_guard(add))


def _offsets(*tensors: torch.Tensor) -> list[int]:
    return [x.storage_offset() for x in tensors]  # type: ignore[misc]


def _overlaps(*tensors: torch.Tensor) -> list[tuple[int, int]]:
    """The pairs of tensors of which one starts between the first and the last element of the other."""
    shared = defaultdict(list)
    for i, x in enumerate(tensors):
        shared[x.untyped_storage().data_ptr()].append(i)
    pairs = (pair for group in shared.values() for pair in itertools.permutations(group, 2))
    return [(i, j) for i, j in pairs if 0 <= tensors[j].data_ptr() - tensors[i].data_ptr() < _span_bytes(tensors[i])]


def _span_bytes(x: torch.Tensor) -> int:
    return (1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.stride()))) * x.itemsize if x.numel() else 0


def alias_idle_dropouts(module: fx.GraphModule) -> None:
    """A dropout that drops nothing returns its input, but torch traces it as a copy."""
    for node in module.graph.nodes:
        if node.target in (torch.nn.functional.dropout, torch.dropout, torch.ops.aten.dropout.default):
            given = dict(zip(("input", "p", "training"), node.args), **node.kwargs)
            if given.get("training", given.get("train")) is False or given.get("p") == 0:
                node.target, node.args, node.kwargs = torch.ops.aten.alias.default, (given["input"],), {}
    module.recompile()


def is_view(node: Any) -> bool:
    if not isinstance(node, fx.Node):
        return False
    if node.target is operator.getitem:
        return is_view(node.args[0])
    is_operator = isinstance(node.target, torch._ops.OpOverload)
    return is_operator and (node.target.is_view or node.target is torch.ops.aten._unsafe_view.default)  # type: ignore[union-attr]


def _is_size_arithmetic(node: fx.Node) -> bool:
    is_python = not isinstance(node.target, torch._ops.OperatorBase) and node.target is not operator.getitem
    return is_python and isinstance(node.meta.get("val"), torch.SymInt)
