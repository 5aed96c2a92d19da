"""Carries through the TorchScript exporter the operators whose ONNX forms differ from torch's.

Those forms count a negative index from the end, round `//` towards zero, and do not define an integer division by 0.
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
from nox.frontends.pytorch.operators.pointwise import dividing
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
    symbolics: dict[str, Callable[..., Any]]
    symbolics = {name: functools.partial(_symbolic, kinds, row) for name, (kinds, row) in _OPERATORS.items()}
    symbolics |= dict.fromkeys(("floor_divide", "floordiv"), functools.partial(_division, F.floor_divide))
    symbolics |= {"remainder": functools.partial(_division, F.remainder), "div": _div}
    with contextlib.ExitStack() as stack:
        for name, symbolic in symbolics.items():
            group: Any = registration.registry.get_function_group(f"aten::{name}")
            group.add_custom(functools.partial(symbolic, group.get(opset), calls), opset)
            stack.callback(group.remove_custom, opset)
        yield calls


def register(loader: ONNXLoader, calls: Calls) -> None:
    def build(node: onnx.NodeProto) -> Tensor:
        call: int = loader.attributes(node)["call"]
        return calls[call](map(loader.tensor, node.input))

    def divide(node: onnx.NodeProto) -> Tensor:
        a, b = map(loader.tensor, node.input)
        if node.op_type == "Div":
            return dividing(F.div)(a, b, rounding_mode=None if a.dtype.is_float else "trunc")
        return dividing(F.fmod if loader.attributes(node).get("fmod") else F.remainder)(a, b)

    loader.op_map.update({"nox.Call": build, "Div": divide, "Mod": divide})


def _symbolic(kinds: Any, row: Callable[..., Tensor], original: Any, calls: Calls, graph: Any, *args: Any) -> Any:
    """The exporter's own nodes tell the result's type, and are then dropped."""
    given = [None if symbolic_helper._is_none(x) else symbolic_helper._parse_arg(x, k) for x, k in zip(args, kinds)]
    return _call(row, calls, graph, given).setType(original(graph, *args).type())


def _call(row: Callable[..., Tensor], calls: Calls, graph: Any, given: list[Any]) -> Any:
    calls.append(lambda inputs: row(*(next(inputs) if isinstance(x, torch.Value) else x for x in given)))
    return graph.op("nox::Call", *(x for x in given if isinstance(x, torch.Value)), call_i=len(calls) - 1)


def _div(original: Any, calls: Calls, graph: Any, a: Any, b: Any, *mode: Any) -> Any:
    if mode and not symbolic_helper._is_none(mode[0]) and symbolic_helper._parse_arg(mode[0], "s") == "floor":
        return _division(F.floor_divide, original, calls, graph, a, b)
    return original(graph, a, b, *mode)


def _division(row: Callable[..., Tensor], original: Any, calls: Calls, graph: Any, a: Any, b: Any) -> Any:
    """`row` is `floor_divide` or `remainder`. Integers use only operators that the exporter can fold into sizes."""
    if symbolic_helper._is_fp(a) or symbolic_helper._is_fp(b):
        total = graph.op("Add", a, b)  # it has the promoted type
        result = _call(lambda a, b, like: row(a.type_as(like), b.type_as(like)), calls, graph, [a, b, total])
        return result.setType(total.type())
    if row is F.remainder:
        return original(graph, a, b)
    quotient, zero = graph.op("Div", a, b), graph.op("Constant", value_t=torch.tensor(0))
    rest = graph.op("Sub", a, graph.op("Mul", quotient, b))
    borrows = graph.op("Where", graph.op("Less", b, zero), *(graph.op(op, rest, zero) for op in ("Greater", "Less")))
    lower = graph.op("Sub", quotient, graph.op("Constant", value_t=torch.tensor(1)))
    return graph.op("Where", borrows, lower, quotient)
