"""torch orders operators with effects by passing tokens between them. nox keeps them in order anyway."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx


def remove_tokens(module: fx.GraphModule) -> None:
    """Replaces each `with_effects(token, operator, ...)` with a call of the operator."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects):
        token, operator, *args = node.args
        is_single = len(operator._schema.returns) == 1
        results = node.meta["val"][1:]
        node.target, node.args, node.meta["val"] = operator, tuple(args), results[0] if is_single else results
        for user in list(node.users):
            position: Any = user.args[1]
            if position == 0 or is_single:
                user.replace_all_uses_with(node if position else token)
                graph.erase_node(user)
            else:
                user.update_arg(1, position - 1)
    for name in ("_sink_tokens", "_make_token"):
        for node in graph.find_nodes(op="call_function", target=getattr(torch.ops.prims, name).default):
            graph.erase_node(node)
