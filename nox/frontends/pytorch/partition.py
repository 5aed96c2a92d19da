"""Splits the joint graph of a `torch.compile` call that needs gradients into its forward and its backward graph.

torch's min cut chooses which values are saved and which are computed again. This file adds what nox needs of that cut.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.schemas import ViewAndMutationMeta
from torch._functorch.partitioners import min_cut_rematerialization_partition, must_recompute
from torch.utils.checkpoint import CheckpointPolicy

from nox.frontends.pytorch.aliasing import is_view
from nox.frontends.pytorch.operators.strided import reads_strides

ANY_STRIDES = "nox_any_strides"
"""In the `meta` of a forward node that only the backward module reads, so it need not have the traced strides."""


def partition(
    joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    _save_draws(joint)
    forward, backward = min_cut_rematerialization_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
    results: Any = forward.graph.output_node().args[0]
    saved = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    for node in set(results[num_fwd_outputs:]) - set(results[:num_fwd_outputs]):
        if node.name in saved and not _shows_strides(saved[node.name]):
            node.meta[ANY_STRIDES] = not any(map(_shows_strides, filter(is_view, node.users)))
    return forward, backward


def protect_saved(forward: fx.GraphModule, metadata: ViewAndMutationMeta) -> None:
    """Lets the saved values serve any number of backward passes, whatever the forward pass writes to."""
    if metadata.bw_donated_idxs:
        metadata.bw_donated_idxs.clear()  # torch refuses `retain_graph` if a compiler may overwrite some
    graph, output = forward.graph, forward.graph.output_node()
    inputs = zip(graph.find_nodes(op="placeholder"), metadata.input_info)
    overwritten = {node for node, info in inputs if info.mutates_data}

    def kept(node: fx.Node) -> fx.Node:
        """The cut may save such an input, in the place of a value that eager torch computed from it."""
        source: Any = node
        while is_view(source):
            source = source.args[0]
        if source not in overwritten:
            return node
        with graph.inserting_before(output):
            copy = graph.call_function(torch.ops.aten.clone.default, (node,))
        copy.meta["val"] = node.meta["val"]
        return copy

    results: Any = output.args[0]
    output.args = ((*results[: metadata.num_forward], *map(kept, results[metadata.num_forward :])),)


def _save_draws(joint: fx.GraphModule) -> None:
    """Activation checkpointing would draw again from torch's generator, which is not where nox's numbers come from."""
    for node in joint.graph.find_nodes(op="call_function", target=torch.ops.aten.native_dropout.default):
        if must_recompute(node):
            _compute_from_mask(node)
    for node in joint.graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            for each in (node, *(user for user in node.users if user.target is operator.getitem)):
                each.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _compute_from_mask(dropout: fx.Node) -> None:
    """Then only the mask is saved, at one byte an element."""
    results = {user.args[1]: user for user in dropout.users}
    x, p, train = dropout.args
    if len(results) == len(dropout.users) == 2 and train is not False and isinstance(p, float) and p < 1:
        dropout.append(results[1])
        results[0].target = torch.ops.aten.native_dropout_backward.default
        results[0].args = (x, results[1], 1 / (1 - p))


def _shows_strides(node: fx.Node) -> bool:
    """Whether torch, and not a module, gets to see this tensor or a view of it."""
    users = node.users
    return any(each.op == "output" or reads_strides(each) or (is_view(each) and _shows_strides(each)) for each in users)
