"""Turns writes such as `x += y` and `relu_` into pure operators, where nothing else can see the tensor.

That covers most models. The others are traced a second time, under torch's functionalisation.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from nox.frontends.pytorch.nodes import calls
from nox.frontends.pytorch.operators import name_of, row_of

_NEW_RESULTS = (
    "linear", "matmul", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
    "batch_norm", "layer_norm", "group_norm", "max_pool2d", "softmax",
)  # fmt: skip
"""Composite operators whose result never shares memory with an operand. A composite's schema does not tell."""

_UPDATE_STATISTICS = ("batch_norm", "_batch_norm_impl_index", "native_batch_norm", "instance_norm")
"""These write to their fourth argument if the sixth is true, though their schemas do not say so."""

_SAME_AS: dict[Any, Any] = {
    torch.ops.aten.detach_.default: torch.ops.aten.detach.default,  # as in `torch.tensor([])`
    torch.ops.aten.unsafe_chunk.default: torch.ops.aten.chunk.default,
    torch.ops.aten.unsafe_split.Tensor: torch.ops.aten.split.Tensor,
    torch.ops.aten.unsafe_split_with_sizes.default: torch.ops.aten.split_with_sizes.default,
}
"""Operators that differ only for autograd. The schemas of the unsafe ones hide that they give views."""


def make_plain(module: fx.GraphModule) -> bool:
    """Removes all writes from a pre-dispatch graph, or none if it needs a second trace. Says which.

    A pure operator gets the element type and the strides of the write only from the first trace.
    """
    writes = {}
    for node in module.graph.nodes:
        node.target = _SAME_AS.get(node.target, node.target)
        if _writes(node) and (pure := _pure_form(node)) and _is_only_seen_by(node.args[0], node):
            writes[node], node.target = node.target, pure
    if not any(_writes(node) or _is_transform(node) for node in calls(module)):
        return True
    for node, write in writes.items():
        node.target = write
    return False


def _is_transform(node: fx.Node) -> bool:
    """Autocast and vmap change what later operators do, which only a second trace spells out."""
    if name_of(node.target) == "higher_order.wrap_with_autocast":
        return bool(node.args[2])
    return name_of(node.target).startswith("python.") and row_of(node) is None


def _writes(node: fx.Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    if node.target.overloadpacket.__name__ in _UPDATE_STATISTICS:
        return bool(node.args[5]) and node.args[3] is not None
    return node.target._schema.is_mutable


def _pure_form(node: fx.Node) -> Any:
    """`add.Tensor` for `add_.Tensor`, if that computes in the same type."""
    namespace, name, overload = name_of(node.target).split(".")
    pure = getattr(getattr(torch.ops.aten, name.removesuffix("_"), None), overload, None)
    if namespace != "aten" or pure is None or torch.Tag.pointwise not in pure.tags or pure._schema.is_mutable:
        return None
    operands: list[Any] = [each.meta.get("val") for each in node.all_input_nodes]
    kinds = {x.dtype for x in operands if isinstance(x, torch.Tensor)} - {torch.bool}
    is_alike = [each.name for each in pure._schema.arguments] == [each.name for each in node.target._schema.arguments]  # type: ignore[union-attr]
    return pure if is_alike and kinds <= {operands[0].dtype} else None


def _is_only_seen_by(written: Any, writer: fx.Node) -> bool:
    """Whether it has memory of its own, of which no view is taken and which nothing reads after the write."""
    others = [user for user in written.users if user is not writer]
    return _is_new(written) and all(user < writer and _is_new(user) for user in others)


def _is_new(node: fx.Node) -> bool:
    target = node.target
    if not isinstance(target, torch._ops.OpOverload) or target.namespace != "aten":
        return False
    if any(each.alias_info for each in target._schema.returns) or target is torch.ops.aten._unsafe_view.default:
        return False
    return not target._can_decompose() or target.overloadpacket.__name__ in _NEW_RESULTS
