"""Stand-ins for the functions of torch that get a size wrong while they are traced, as `linspace` fixes its count.

A stand-in computes the same with operators that take symbolic sizes. It is used only while torch traces for nox.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any
from unittest import mock

import torch
from torch._dynamo import symbolic_convert
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable
from torch._export.verifier import Verifier
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

Function = Callable[..., Any]

check: Function = torch._check  # a condition on symbolic sizes, which the trace then relies on

COMPUTED_BY: dict[Any, Function] = {}  # the operators of `define`, as functions that torch can differentiate

_LIBRARY = torch.library.Library("nox", "FRAGMENT")  # type: ignore[no-untyped-call]
_STAND_INS: dict[Function, Function] = {}
_BACKENDS: list[Function] = []
_is_exporting: ContextVar[bool] = ContextVar("is_exporting", default=False)


def stands_in_for(original: Function, has_gradient: bool = False) -> Callable[[Function], Function]:
    """Registers a function of the same arguments. Where it returns NotImplemented, the original runs.

    The original also runs for a call that needs gradients, unless the stand-in `has_gradient`.
    """

    def register(stand_in: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            tensors = (x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor))
            is_differentiable = has_gradient or is_exporting()  # nox differentiates an export itself
            lacks_gradient = not is_differentiable and torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
            result = NotImplemented if lacks_gradient or "out" in kwargs else stand_in(*args, **kwargs)
            return original(*args, **kwargs) if result is NotImplemented else result

        call.__name__ = call.__qualname__ = original.__name__
        vars(call)["original"], _STAND_INS[original] = original, call
        return stand_in

    return register


def define(schema: str, compute: Function, infer: Function) -> Any:
    """A new operator in the namespace nox. `infer` gives empty results, and `compute` runs it in torch."""
    name = _LIBRARY.define(schema)  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, compute, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"nox::{name}", infer, lib=_LIBRARY)
    operator = getattr(torch.ops.nox, name).default
    COMPUTED_BY[operator] = compute
    return operator


class _StandingIn(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = func if torch.compiler.is_dynamo_compiling() else _STAND_INS.get(func, func)  # as in `torch.cond`
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def exporting(strict: bool = False) -> Iterator[None]:
    """Makes `torch.export` use the stand-ins. A strict export traces with Dynamo."""
    _hook_into_torch()
    token = _is_exporting.set(True)
    try:
        with _unverified() if strict else _StandingIn(), _packed_batch_kept_symbolic():
            yield
    finally:
        _is_exporting.reset(token)


def _unverified() -> contextlib.AbstractContextManager[Any]:
    """Dynamo traces `math.log2` and its like, but the verifier of an export knows only `math.sqrt`."""
    return mock.patch.object(Verifier, "check", lambda *_: None)


def _packed_batch_kept_symbolic() -> contextlib.AbstractContextManager[Any]:
    """A GRU or an RNN checks the state of a packed sequence against `int(batch_sizes[0])`."""
    original = torch.nn.RNNBase.get_expected_hidden_size

    def expected(module: Any, x: torch.Tensor, batch_sizes: torch.Tensor | None) -> tuple[Any, ...]:
        layers, batch, features = original(module, x, None)
        return layers, batch if batch_sizes is None else batch_sizes[0], features

    return mock.patch.object(torch.nn.RNNBase, "get_expected_hidden_size", expected)


def is_exporting() -> bool:
    return _is_exporting.get()


def use_under_dynamo(backend: Function) -> None:
    """Makes Dynamo use the stand-ins, and enter recurrent modules, whenever it traces for this back end."""
    _hook_into_torch()
    _BACKENDS.append(backend)


def _is_for_nox(translator: Any) -> bool:
    backend = translator.output.compiler_fn
    while (inner := getattr(backend, "_torchdynamo_orig_backend", getattr(backend, "compiler_fn", None))) is not None:
        backend = inner
    return is_exporting() or getattr(backend, "func", backend) in _BACKENDS


def _is_symbolic_for_nox(number: Any) -> bool:
    translator = getattr(symbolic_convert.tls, "current_tx", None)
    is_symbolic = isinstance(number, torch.SymInt | torch.SymFloat)
    return is_symbolic and (is_exporting() or (translator is not None and _is_for_nox(translator)))


@functools.cache
def _hook_into_torch() -> None:
    """Dynamo fixes these sizes before it calls a back end, and has no hook for one. Other back ends see no change."""
    call_function, wrap = TorchInGraphFunctionVariable.call_function, VariableBuilder._wrap
    converter_to = torch._prims_common.dtype_to_type_ctor

    @functools.wraps(call_function)
    def call_stand_in(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if self.value in _STAND_INS and "out" not in kwargs and _is_for_nox(tx):
            self = TorchInGraphFunctionVariable(_STAND_INS[self.value])
        return call_function(self, tx, args, kwargs)

    @functools.wraps(wrap)
    def wrap_recurrent(self: Any, value: Any) -> Any:
        if not issubclass(type(value), torch.nn.RNNBase | PackedSequence) or not _is_for_nox(self.tx):
            return wrap(self, value)
        if isinstance(value, PackedSequence):
            warnings.warn(
                "torch.compile runs a recurrent layer over a PackedSequence in eager torch; nox.from_torch compiles it",
                stacklevel=1,
            )
        with torch._dynamo.config.patch(allow_rnn=True):
            return wrap(self, value)

    @functools.wraps(converter_to)
    def symbolic_converter_to(dtype: torch.dtype) -> Function:
        """torch takes `complex(n)` to infer the result of `spectrum / n`."""
        return lambda x: converter_to(dtype.to_real() if _is_symbolic_for_nox(x) else dtype)(x)

    torch._prims_common.dtype_to_type_ctor = symbolic_converter_to
    TorchInGraphFunctionVariable.call_function = call_stand_in  # type: ignore[method-assign]
    VariableBuilder._wrap = wrap_recurrent  # type: ignore[method-assign]
