"""Gradients of the operators for which torch has no backward formula that nox can use.

Some exist only for nox, or are kept from torch's decompositions. The formulas of the others read by-products of torch's
kernels, such as attention's log-sum-exp. While AOTAutograd traces, the backward pass of any of them is one call of the
operator `nox::gradients`. Its row builds the forward operator's row again, and takes nox's own gradient of that.
"""

from __future__ import annotations

import contextlib
import functools
import json
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._C import DispatchKey
from torch.autograd.function import once_differentiable
from torch.utils import _pytree as pytree

from nox.errors import UnsupportedError
from nox.frontends.pytorch.operators.backward import gradients_of
from nox.frontends.pytorch.operators.table import op_map, row_of, whole_operators, with_node
from nox.frontends.pytorch.stand_ins import COMPUTED_BY, define
from nox.graph.tensor import Tensor

_KEYS = (DispatchKey.AutogradCPU, DispatchKey.AutogradCUDA)
_OWN = ("nox.recurrent.default", "nox.upsample.default")
_WITH_BY_PRODUCTS = (
    "aten._embedding_bag.default",
    "aten._scaled_dot_product_cudnn_attention.default",
    "aten._scaled_dot_product_efficient_attention.default",
    "aten._scaled_dot_product_flash_attention.default",
    "aten._scaled_dot_product_flash_attention_for_cpu.default",
)
"""Only their first result has a gradient."""

_NEEDS_TORCHS_FORMULA = ("dropout_p", "scale_grad_by_freq", "sparse")
"""With one of these arguments set, the backward pass is more than the derivative of what a row builds."""


@contextlib.contextmanager
def differentiated_by_nox() -> Iterator[None]:
    """Enter this before `kept_whole`, which otherwise leaves its operators without gradients."""
    targets = [*whole_operators(), *map(_named, (*_OWN, *_WITH_BY_PRODUCTS))]
    before = {target: target.py_kernels.copy() for target in targets}
    for target in targets:
        target.py_kernels.update({key: functools.partial(_under_autograd, target) for key in _KEYS})
        target._dispatch_cache.clear()
    try:
        yield
    finally:
        for target, kernels in before.items():
            target.py_kernels.clear()
            target.py_kernels.update(kernels)
            target._dispatch_cache.clear()


def _named(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


def _under_autograd(target: Any, *args: Any, **kwargs: Any) -> Any:
    tensors: list[torch.Tensor] = []
    sizes: list[torch.SymInt] = []

    def written(x: Any) -> Any:
        if isinstance(x, torch.Tensor | torch.SymInt):
            kind, found = ("tensor", tensors) if isinstance(x, torch.Tensor) else ("size", sizes)
            found.append(x)  # type: ignore[arg-type]
            return f"{kind} {len(found) - 1}"
        return x

    arguments = pytree.tree_map(written, (args, kwargs))
    if any(map(torch._C._functorch.is_gradtrackingtensor, tensors)):  # as in `torch.func.grad` and `jvp`
        return _by_torch(target)(*args, **kwargs)
    if not torch.is_grad_enabled() or not any(x.requires_grad for x in tensors):
        with torch._C._AutoDispatchBelowAutograd():
            return target(*args, **kwargs)
    given = dict(zip((each.name for each in target._schema.arguments), args), **kwargs)
    if any(map(given.get, _NEEDS_TORCHS_FORMULA)) or torch._C._are_functorch_transforms_active():
        return _by_torch(target)(*args, **kwargs)
    results = _Whole.apply(json.dumps([str(target), *arguments]), sizes, *tensors)  # type: ignore[no-untyped-call]
    return list(results) if isinstance(target._schema.returns[0].type, torch.ListType) else results


def _by_torch(target: Any) -> Callable[..., Any]:
    """The operator as torch's own autograd can follow it."""
    if target in COMPUTED_BY:
        return COMPUTED_BY[target]
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(target.name(), DispatchKey.CompositeImplicitAutograd)
    return functools.partial(
        target._op_dk, DispatchKey.CompositeImplicitAutograd if is_composite else DispatchKey.Autograd
    )


def _read(call: str, tensors: Sequence[Any], sizes: Sequence[Any]) -> tuple[Any, Any, Any]:
    """The operator and its arguments. In `call`, "tensor 0" and "size 0" stand for the first of each."""
    name, *arguments = json.loads(call)
    found = {f"tensor {i}": x for i, x in enumerate(tensors)} | {f"size {i}": n for i, n in enumerate(sizes)}
    args, kwargs = pytree.tree_map_only(str, lambda word: found.get(word, word), arguments)
    return _named(name), args, kwargs


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: str, sizes: list[torch.SymInt], *tensors: torch.Tensor) -> Any:
        ctx.call, ctx.sizes = call, sizes
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        target, args, kwargs = _read(call, tensors, sizes)
        with torch._C._AutoDispatchBelowAutograd():
            results = target(*args, **kwargs)
        if str(target) in _WITH_BY_PRODUCTS:
            ctx.mark_non_differentiable(*(x for x in results[1:] if isinstance(x, torch.Tensor)))
        return tuple(results) if isinstance(results, list) else results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        wanted = [i for i, is_needed in enumerate(ctx.needs_input_grad[2:]) if is_needed]
        seeded = [i for i, grad in enumerate(grads) if grad is not None]
        tensors, found = ctx.saved_tensors, {}
        if seeded:
            found = dict(
                zip(wanted, _gradients(ctx.call, tensors, ctx.sizes, wanted, [grads[i] for i in seeded], seeded))
            )
        return None, None, *map(found.get, range(len(tensors)))


def _picked(
    run: Callable[..., Any], call: str, tensors: Sequence[Any], sizes: Any, wanted: Sequence[int], seeded: Sequence[int]
) -> Callable[..., list[Any]]:
    """The call as a function from the operands that want gradients to the results that have them."""

    def function(*operands: Any) -> list[Any]:
        replaced = dict(zip(wanted, operands))
        _, args, kwargs = _read(call, [replaced.get(i, x) for i, x in enumerate(tensors)], sizes)
        results = run(*args, **kwargs)
        return [results[i] for i in seeded] if isinstance(results, list | tuple) else [results]

    return function


def _in_torch(call: str, tensors: Any, sizes: Any, wanted: Any, grads: Any, seeded: Any) -> list[torch.Tensor]:
    target = _read(call, tensors, sizes)[0]
    function = _picked(COMPUTED_BY.get(target, target), call, tensors, sizes, wanted, seeded)
    return list(torch.func.vjp(function, *(tensors[i] for i in wanted))[1](list(grads)))


_gradients = define(
    "gradients(str call, Tensor[] operands, SymInt[] sizes, int[] wanted, Tensor[] grads, int[] seeded) -> Tensor[]",
    _in_torch,
    lambda call, tensors, sizes, wanted, *_: [tensors[i].new_empty(tensors[i].shape) for i in wanted],
)


@with_node
def _by_row(
    node: fx.Node, call: str, tensors: list[Tensor], sizes: Any, wanted: Any, grads: list[Tensor], seeded: Any
) -> list[Tensor]:
    forward = _forward_node(node)
    if (row := row_of(forward)) is None:
        raise UnsupportedError(f"nox lacks {forward.target}")
    run = functools.partial(row, forward) if hasattr(row, "takes_node") else row
    return gradients_of(_picked(run, call, tensors, sizes, wanted, seeded), [tensors[i] for i in wanted], grads)


def _forward_node(node: fx.Node) -> fx.Node:
    """The call that `node` differentiates, in a graph of its own. A row may ask it for strides and users."""
    graph = fx.Graph()

    def placeholder(source: fx.Node) -> fx.Node:
        copy = graph.placeholder(source.name)
        copy.meta["val"] = source.meta["val"]
        return copy

    arguments: Any = node.args
    call, tensors, sizes, _, _, seeded = arguments
    target, args, kwargs = _read(call, *fx.map_arg((tensors, sizes), placeholder))
    forward = graph.call_function(target, tuple(args), kwargs)
    graph.output([graph.call_function(operator.getitem, (forward, i)) for i in seeded])
    return forward


op_map["nox.gradients"] = _by_row
