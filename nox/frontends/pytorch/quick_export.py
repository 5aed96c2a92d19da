"""Makes `torch.export` infer the result of each distinct operator call once.

Most of an export's time goes into inferring symbolic shapes and strides, and each layer of a deep model repeats the
calls of the first.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree
from torch.utils._mode_utils import no_dispatch

from nox.frontends.pytorch.nodes import signature


@contextlib.contextmanager
def results_remembered(*listeners: Callable[[Any], Any]) -> Iterator[None]:
    """Traced tensors then no longer tell which of them share memory. Only functionalisation needs that.

    The listeners are called with each operator that is recorded.
    """
    record, call = proxy_tensor.proxy_call, torch._ops.OpOverload.__call__
    known: dict[Any, Any] = {}
    recording: dict[tuple[int, Any], Any] = {}  # the tracer for each thread and operator that is about to be inferred

    def record_quickly(mode: Any, operator: Any, pre_dispatch: bool, *arguments: Any) -> Any:
        key = threading.get_ident(), operator
        if pre_dispatch and operator.namespace in ("aten", "nox") and not operator._schema.is_mutable:
            recording[key] = mode.tracer
        try:
            result = record(mode, operator, pre_dispatch, *arguments)
        finally:
            recording.pop(key, None)
        for notify in listeners:
            notify(operator)
        return result

    def call_quickly(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (tracer := recording.pop((threading.get_ident(), operator), None)) is None:
            return call(operator, *args, **kwargs)
        return _infer(known, (tracer, operator), functools.partial(call, operator), *args, **kwargs)

    with (
        mock.patch.object(proxy_tensor, "proxy_call", record_quickly),
        mock.patch.object(torch._ops.OpOverload, "__call__", call_quickly),
    ):
        yield


def _infer(known: dict[Any, Any], scope: Any, infer: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    operands = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if not operands or not all(map(_is_plain, operands)):
        return infer(*args, **kwargs)
    casts = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
    key = (scope, signature((args, kwargs)), torch.is_grad_enabled(), torch.get_default_dtype(), *casts)
    if key in known:
        return pytree.tree_map(lambda x: operands[x] if isinstance(x, int) else _twin(x), known[key])
    with _ones_unguarded(operands[0].fake_mode.shape_env):  # type: ignore[attr-defined]
        result = infer(*args, **kwargs)
    if all(map(_is_plain, pytree.tree_leaves(result))) and not free_unbacked_symbols(result):
        places = {id(x): i for i, x in enumerate(operands)}  # `contiguous` and `to` may return their operand
        known[key] = pytree.tree_map(lambda x: places[id(x)] if id(x) in places else _twin(x), result)
    return result


@contextlib.contextmanager
def _ones_unguarded(shape_env: Any) -> Iterator[None]:
    """An operator asks whether a size is 1 to choose strides or a kernel, and each such guard would cost a trace.

    Strides do not matter to nox, which also checks every shape itself.
    """
    evaluate = shape_env.evaluate_sym_node

    def evaluate_others(condition: Any, *args: Any, **kwargs: Any) -> Any:
        expr = condition.expr
        if isinstance(expr, sympy.Eq | sympy.Ne) and expr.rhs == 1 and condition.hint is isinstance(expr, sympy.Ne):
            return condition.hint
        return evaluate(condition, *args, **kwargs)

    with mock.patch.object(shape_env, "evaluate_sym_node", evaluate_others):
        yield


def _is_plain(x: Any) -> bool:
    return type(x) is FakeTensor and x.constant is None and x.layout is torch.strided and not x.is_nested


def _twin(x: FakeTensor) -> FakeTensor:
    """Another tensor with the same metadata, which keeps what torch has proved about its strides."""
    with no_dispatch(), in_kernel_invocation_manager(x.fake_mode), torch._C.DisableTorchFunction():
        twin = FakeTensor(x.fake_mode, x.detach(), x.fake_device)
        return _Computed.apply(x, [twin]) if x.requires_grad else twin  # type: ignore[no-untyped-call]


class _Computed(torch.autograd.Function):
    """Makes a tensor require a gradient without being a leaf, to which nothing could write."""

    @staticmethod
    def forward(context: Any, source: torch.Tensor, boxed: list[torch.Tensor]) -> torch.Tensor:
        return boxed[0]
