"""Gradients of the open graph, as more of that graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nox import symbolic as S
from nox.autodiff import add_gradients
from nox.errors import ModelError, ShapeError, UnsupportedError
from nox.functional.promotion import typed
from nox.functional.support import builder, factory, value
from nox.graph import scope
from nox.graph.tensor import Tensor
from nox.ir.graph import Value
from nox.ops import views
from nox.ops.elementwise import full
from nox.ops.marks import Detach, Recalled, recalled
from nox.ops.primitive import ViewPrimitive
from nox.ops.widen import Widen

__all__ = ["detach", "grad", "watch"]


@factory
def detach(input: Tensor) -> Tensor:
    """The same elements, through which no gradient passes."""
    return Tensor.of(builder().emit(Detach(), value(input)))


def differentiated_as(result: Tensor, stand_in: Tensor) -> Tensor:
    """The elements of `result`, with the gradient of `stand_in`. Only a gradient computes any of that."""
    other = views.spelt(builder(), value(stand_in.cast(result.dtype)), result.dims)
    return Tensor.of(builder().emit(Detach(), value(result), other))


def stopped(x: Tensor, mask: Tensor) -> Tensor:
    """`x`, with no gradient where the mask holds: not even the NaN of a branch that is not taken."""
    return differentiated_as(x, x.masked_fill(mask, 0))


class _Watched(Tensor):
    """The result of `watch` inside another factory, where no op is recorded as its producer."""


@factory
def watch(input: Tensor) -> Tensor:
    """The same elements, as a tensor that `grad` can always tell from others: it is never merged or folded."""
    return _Watched.of(recalled(builder(), value(input)))


@factory
def grad(output: Tensor, inputs: Any, grad_output: Any = None) -> list[Tensor]:
    """The gradient of `output` for each of `inputs`, which is zero where it does not depend on one.

    `grad_output` is the gradient of `output` itself. It may be left out if that has one element.
    """
    b, result = builder(), value(output)
    tensors = list(inputs) if isinstance(inputs, Sequence) else [inputs]
    for each in (output, *tensors):
        if not isinstance(each, Tensor) or not each.dtype.is_float:
            raise ModelError(f"{b.where}only a float Tensor has a gradient, not {each!r}")
    if grad_output is None:
        if b.simplify(S.eq(result.type.numel, 1)) != 1:
            raise ShapeError(f"{b.where}the output is {result.type}; reduce it to one element, or give grad_output")
        seed = full(b, result.shape, 1, result.dtype, result.device)
    else:
        given = value(typed(grad_output, result.dtype, result.device))
        seed = views.conform(b, given, result.shape, "grad_output does not fit the output")
    chains = list(map(_views_behind, tensors))
    grads = add_gradients(b, result, seed, [chain[-1] for chain in chains])
    found = []
    for chain, each in zip(chains, grads):
        for view in reversed(chain[:-1]) if each else ():
            each = b.emit(view.producer.op, each)  # type: ignore[union-attr, arg-type]
        found.append(Tensor.of(each or full(b, chain[0].shape, 0, chain[0].dtype, chain[0].device)))
    return found


def _views_behind(x: Tensor) -> list[Value]:
    """The value of `x` and those that it only rearranges. Users may have skipped all but the last.

    The builder also merges equal results, so `x` is refused unless its own users are all that read that last value.
    """
    chain, b = [value(x)], builder()
    if chain[0].type.numel == 0:  # even a watched one is a constant, and has only one gradient
        return chain
    if _is_constant(chain[0]):
        raise UnsupportedError(
            f"{b.where}{x.name!r} is a constant, which is folded into its users; make it an input or a state, "
            "or use nox.watch of it in its place"
        )
    root = scope.current().root
    is_watched = isinstance(x, _Watched) or (x.producer and x.producer.type == watch.__name__)
    if x.is_declared or (is_watched and chain[0].made_by(Recalled)):
        return chain
    if x.producer is None:  # a loop's carry, or a state, which once it is set is the tensor that it was set to
        if chain[0].producer or any(root.declare(each) is chain[0] for each in root.inputs):
            raise _indistinct(x)
        return chain
    while chain[-1].made_by(views.Reshape) or chain[-1].made_by(views.Transpose):
        chain.append(chain[-1].operands[0])
    base = chain[-1]
    ops = [op for graph in root.walk() for op in graph.ops] + [
        op for graph in scope.current().ancestry() for op in graph.ops
    ]

    def holds(tensors: Sequence[Tensor]) -> bool:
        return any(each.value is not None and _base(each.value) is base for each in tensors) or any(
            each.is_declared and root.declare(each) is base for each in tensors
        )

    readers = {x.producer.name, *(op.name for op in ops if holds(op.inputs))}
    nodes = (node for graph in scope.current().ancestry() for node in graph.builder.region((), ()).walk())
    users = (node for node in nodes if not node.op.regions and base in map(_base, node.inputs))
    names = {op.name for op in ops}
    is_shared = any(node.origin and node.origin[0] in names - readers for node in users)
    has_twin = any(holds(op.outputs) and not holds(op.inputs) for op in ops if op is not x.producer)
    siblings = [each for each in x.producer.outputs if each is not x]
    is_own = base.producer is not None and _base(base) is base  # a branch may hand on an input as it is
    if not is_own or holds([*x.producer.inputs, *siblings]) or is_shared or has_twin:
        raise _indistinct(x)
    return chain


def _is_constant(x: Value) -> bool:
    """Also a view of one, or a 16-bit one that is widened as it is read."""
    base = _base(x)
    return _is_constant(base.operands[0]) if base.made_by(Widen) else base.is_literal


def _indistinct(x: Tensor) -> UnsupportedError:
    return UnsupportedError(
        f"{builder().where}{x.name!r} is a view of another tensor, or equal to one, so their gradients cannot be told "
        "apart; use nox.watch of it in its place"
    )


def _base(x: Value) -> Value:
    while x.made_by(ViewPrimitive) and not x.made_by(Recalled):
        x = x.operands[0]
    return x
