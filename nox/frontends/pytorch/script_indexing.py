"""Carries torch's indexing operators through the TorchScript exporter whole.

Their ONNX forms count a negative index from the end, where torch refuses it.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import onnx
import torch
from torch.onnx._internal.torchscript_exporter import registration, symbolic_helper

from nox import functional as F
from nox.frontends.pytorch.operators import indexing, op_map
from nox.functional.selection import checked
from nox.functional.support import as_dim
from nox.graph.tensor import Tensor
from nox.onnx import ONNXLoader

Calls = list[Callable[[Iterator[Tensor]], Tensor]]
"""For each node that was kept whole, the function that builds it from the node's inputs."""


def _loss(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int) -> Tensor:
        return function(x, target, weight, ignore_index=ignore_index, reduction=("none", "mean", "sum")[reduction])

    return loss


def _one_hot(x: Tensor, count: Tensor) -> Tensor:
    return checked(x, (x >= 0) & (x < count), "a class is out of range").one_hot(as_dim(count))


_OPERATORS: dict[str, tuple[str, Callable[..., Tensor]]] = {
    "embedding": ("vv", op_map["aten.embedding"]),
    "index_select": ("viv", op_map["aten.index_select"]),
    "gather": ("viv", op_map["aten.gather"]),
    "scatter": ("vivv", indexing.scatter),
    "scatter_add": ("vivv", op_map["aten.scatter_add"]),
    "scatter_reduce": ("vivvs", indexing.scatter_reduce),
    "index_add": ("vivv", indexing.index_add),
    "index_copy": ("vivv", indexing.put_slices),
    "one_hot": ("vv", _one_hot),
    "cross_entropy_loss": ("vvvii", _loss(F.cross_entropy)),
    **dict.fromkeys(("nll_loss", "nll_loss2d", "nll_loss_nd"), ("vvvii", _loss(F.nll_loss))),
}
"""The kinds of each operator's first arguments, as the exporter spells them (value, int, string), and its row.
The exporter refuses a call whose other arguments matter."""


@contextlib.contextmanager
def kept_whole(opset: int) -> Iterator[Calls]:
    for version in range(9, opset + 1):  # the exporter registers its functions only once it runs
        importlib.import_module(f"{registration.__package__}.symbolic_opset{version}")
    calls: Calls = []
    with contextlib.ExitStack() as stack:
        for name, (kinds, row) in _OPERATORS.items():
            group: Any = registration.registry.get_function_group(f"aten::{name}")
            group.add_custom(functools.partial(_symbolic, group.get(opset), kinds, row, calls), opset)
            stack.callback(group.remove_custom, opset)
        yield calls


def teach(loader: ONNXLoader, calls: Calls) -> None:
    def build(node: onnx.NodeProto) -> Tensor:
        call: int = loader.attributes(node)["call"]
        return calls[call](map(loader.tensor, node.input))

    loader.op_map["nox.Indexing"] = build


def _symbolic(original: Any, kinds: Any, row: Callable[..., Tensor], calls: Calls, graph: Any, *args: Any) -> Any:
    """The exporter's own nodes tell the result's type, and are then dropped."""
    kind = original(graph, *args).type()
    given = [None if symbolic_helper._is_none(x) else symbolic_helper._parse_arg(x, k) for x, k in zip(args, kinds)]
    calls.append(lambda inputs: row(*(next(inputs) if isinstance(x, torch.Value) else x for x in given)))
    operands = [x for x in given if isinstance(x, torch.Value)]
    return graph.op("nox::Indexing", *operands, call_i=len(calls) - 1).setType(kind)
