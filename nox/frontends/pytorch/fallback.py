"""Builds a node that nox cannot lower as a call of torch's own operator."""

from __future__ import annotations

import json
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from nox import functional as F
from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import UnsupportedError
from nox.frontends.pytorch.nodes import subgraphs
from nox.frontends.pytorch.operators import name_of
from nox.frontends.pytorch.operators.complex_values import Complex
from nox.frontends.pytorch.sizes import TracedSizes, formula, limits
from nox.functional.support import as_dim, builder, value
from nox.graph.tensor import Tensor
from nox.ir.data_sizes import has_natural_bound
from nox.ir.graph import TensorType, Value
from nox.ops.external import Custom
from nox.runtime.torch_operator import TorchOperator
from nox.symbolic import Dim
from nox.utils.blanks import is_blank

_READS_STRIDES = ("as_strided", "_reshape_alias", "resize", "set", "sym_stride", "sym_storage_offset")
_NUMBERS: dict[type, torch.dtype] = {
    **dict.fromkeys((bool, torch.SymBool), torch.bool),
    **dict.fromkeys((int, torch.SymInt), torch.int64),
    **dict.fromkeys((float, torch.SymFloat), torch.float64),
}


def can_run(node: fx.Node) -> bool:
    """An operator gets row-major copies of its operands and must leave them alone. No subgraph can be saved."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return not subgraphs(node)
    if not isinstance(node.target, torch._ops.OpOverload) or node.target._schema.is_mutable:
        return False
    stem = node.target.overloadpacket.__name__.removesuffix("_copy").removesuffix("_scatter")
    return node.target.namespace not in ("aten", "prims") or stem not in _READS_STRIDES


def run_in_torch(node: fx.Node, args: Any, kwargs: Any, sizes: TracedSizes, device: str) -> tuple[Any, bool]:
    """The node's results, and whether each call computes them. A pure operator on constants runs at once."""
    inputs: list[Value] = []
    arguments = [_written(list(args), list(node.args), inputs)]
    arguments.append({key: _written(kwargs[key], each, inputs) for key, each in node.kwargs.items()})
    traced, structure = pytree.tree_flatten(node.meta.get("val"))
    layouts = [
        None if x is None or _is_unused(node, i) else _layout(node, x, sizes, device) for i, x in enumerate(traced)
    ]
    kinds = [kind for kind, _ in filter(None, layouts)]
    open_count = sum(len(axes) for _, axes in filter(None, layouts))
    if open_count:
        kinds.append(TensorType((open_count,), DataType.INT64, "cpu"))
    operator = TorchOperator(name_of(node.target), json.dumps(arguments), [each and each[1] for each in layouts])
    is_folded = _can_fold(node, inputs, kinds)
    values = _folded(operator, inputs, kinds) if is_folded else builder().append(Custom(operator), inputs, kinds)
    outputs, extents = map(Tensor.of, values), iter(Tensor.of(values[-1]).unbind() if open_count else ())

    def result(x: Any, axes: list[int]) -> Any:
        output = next(outputs)
        for axis in axes:
            output = output.slice_axis(
                axis, 0, builder().read_dim(value(next(extents)), (0, output.dims[axis]), "count")
            )
        if isinstance(x, torch.Tensor):
            return Complex(output) if x.is_complex() else output
        return output if output.dtype.is_float else as_dim(output)

    results = [layout and result(x, layout[1]) for x, layout in zip(traced, layouts)]
    return pytree.tree_unflatten(results, structure), not is_folded


def _written(given: Any, source: Any, inputs: list[Value]) -> Any:
    """An argument in `TorchOperator`'s JSON. What a call computes is added to `inputs`."""
    if isinstance(given, list | tuple):
        sources = source if isinstance(source, list | tuple) else source.meta["val"]
        return [_written(*pair, inputs) for pair in zip(given, sources, strict=True)]
    kind = type(source.meta.get("val") if isinstance(source, fx.Node) else source)
    if isinstance(given, Complex):
        inputs.append(value(given.pairs))
        return {"pairs": len(inputs) - 1}
    if isinstance(given, Tensor | S.Expr):
        inputs.append(value(F.full((), given, _NUMBERS[kind], device="cpu") if isinstance(given, S.Expr) else given))
        return {"number" if kind in _NUMBERS else "tensor": len(inputs) - 1}
    if isinstance(given, torch.dtype | torch.layout | torch.memory_format):
        return {"torch": str(given).removeprefix("torch.")}
    if isinstance(given, torch._ops.OpOverload):
        return {"operator": str(given)}
    if isinstance(given, torch.device):
        return {"device": None}
    if isinstance(given, complex):
        return {"complex": [given.real, given.imag]}
    if given is None or isinstance(given, int | float | str):
        return bool(given) if kind is torch.SymBool else given
    raise UnsupportedError(f"an argument is a {type(given).__name__}, which a module cannot hold")


def _is_unused(node: fx.Node, position: int) -> bool:
    """torch traces results that only a backward pass reads with other shapes than its kernels give them."""
    results = node.meta["val"]
    if not isinstance(results, list | tuple) or len(results) != len(pytree.tree_leaves(results)):
        return False
    return all(name_of(user.target) == "python.getitem" and user.args[1] != position for user in node.users)


def _layout(node: fx.Node, traced: Any, sizes: TracedSizes, device: str) -> tuple[TensorType, list[int]]:
    """The type of the output that takes a result, and the axes on which that is only a bound."""
    if not isinstance(traced, torch.Tensor):
        if type(traced) not in _NUMBERS:
            raise UnsupportedError(f"it returns a {type(traced).__name__}, which a module cannot hold")
        return TensorType((), DataType.of(_NUMBERS[type(traced)]), device), []
    if traced.layout is not torch.strided or traced.is_nested or traced.is_quantized:
        raise UnsupportedError("it returns a sparse, nested or quantised tensor; compute with plain ones")
    known = [sizes.read(formula(n)) for n in traced.shape]
    shape = [_bound(node, n, sizes) if dim is None else S.maximum(dim, 0) for n, dim in zip(traced.shape, known)]
    pair = [2] if traced.is_complex() else []
    kind = TensorType((*shape, *pair), DataType.of(traced.dtype.to_real()), device)
    return kind, [axis for axis, dim in enumerate(known) if dim is None]


def _bound(node: fx.Node, size: Any, sizes: TracedSizes) -> Dim:
    """The most that data can make of an extent: torch's own limit, or else `max_data_dim`."""
    _, high = limits(size.node.shape_env.bound_sympy(formula(size)))
    cap = builder().context.max_data_dim
    if high is not None and has_natural_bound(high):
        return high
    if cap is None:
        raise UnsupportedError(
            f"the size of the result of {name_of(node.target)} depends on data, and nothing bounds it; "
            "give its largest value as max_data_dim"
        )
    return cap


def _can_fold(node: fx.Node, inputs: list[Value], kinds: list[TensorType]) -> bool:
    """Only torch's own operators are known to depend on nothing but their arguments."""
    target = node.target
    if not isinstance(target, torch._ops.OpOverload) or target.namespace not in ("aten", "prims") or not kinds:
        return False
    is_fixed = all(x.constant is not None and not is_blank(x.constant) for x in inputs)
    is_fixed = is_fixed and not S.symbols(*(n for x in kinds for n in x.shape))
    return is_fixed and torch.Tag.nondeterministic_seeded not in target.tags and builder().parent is None


def _folded(operator: TorchOperator, inputs: list[Value], kinds: list[TensorType]) -> list[Value]:
    outputs = [torch.zeros(kind.shape, dtype=kind.dtype.torch) for kind in kinds]  # type: ignore[arg-type]
    operator.load({})([x.constant for x in inputs], outputs)
    return [builder().constant(data, kind.device) for data, kind in zip(outputs, kinds)]
