"""Makes a trace say where gradients flow, which an export leaves to autograd.

In the trace only `detach` stops a gradient, and only `nox.with_gradients` changes one. All else is refused.
"""

from __future__ import annotations

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any, NoReturn
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from nox.errors import UnsupportedError
from nox.frontends.pytorch import autograd_functions
from nox.frontends.pytorch.autograd_functions import requires_grad
from nox.frontends.pytorch.running_statistics import cumulative_averages_traced, instance_norm

_HOOKS = (torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook)
_BACKWARD_PASSES = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)
_REQUIRES_GRAD = vars(torch._C.TensorBase)["requires_grad"]
_GRAD_FN = vars(torch._C.TensorBase)["grad_fn"]
_BELOW, _ABOVE = ("lt", "le", "__lt__", "__le__"), ("gt", "ge", "__gt__", "__ge__")


def refuse_hook(what: str) -> NoReturn:
    raise UnsupportedError(
        f"{what}, which a compiled step would never call; remove the hook, and to change a gradient use a "
        "torch.autograd.Function in forward"
    )


class _Node:
    """What a model finds as a tensor's `grad_fn`. Hooks could be hung on the real one, or on those behind it."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise UnsupportedError(
            f"forward uses grad_fn.{name}, but a compiled step has no autograd graph; "
            "to change a gradient use a torch.autograd.Function"
        )


class GradientFlow(TorchFunctionMode):
    """Detaches the operands of what runs with gradients off."""

    def __init__(self) -> None:
        self.is_plain = True  # gradients flow wherever values do
        self._is_in_call = False

    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # in a branch of `torch.cond`
            return function(*args, **(kwargs or {}))
        self._is_in_call = True
        try:
            return self._call(function, args, kwargs or {})
        finally:
            self._is_in_call = False

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function is torch._C._set_grad_enabled:
            with torch._C.DisableTorchFunction():  # or the export would cut its graph here
                return function(*args)
        _refuse_untraceable(function, args, kwargs)
        if function is torch.nn.functional.instance_norm:
            function = instance_norm
        name = getattr(function, "__name__", "")
        if name == "__get__" and function.__self__ is _GRAD_FN:
            return None if function(*args) is None else _Node()
        if name in ("detach", "detach_") and requires_grad(args[0]):
            self.is_plain = False
        if torch.is_grad_enabled() or name in ("__set__", "requires_grad_"):
            return function(*args, **kwargs)
        if name == "__get__":  # such as `x.T`
            found = function(*args)
            return self._detached(found) if requires_grad(found) else found
        originals: dict[int, torch.Tensor] = {}

        def cut(x: Any) -> Any:
            if requires_grad(x):
                originals[id(alias := self._detached(x))] = x
                return alias
            return x

        args, kwargs = pytree.tree_map(cut, (args, kwargs), is_leaf=lambda x: isinstance(x, torch.Size))
        result = function(*args, **kwargs)
        return originals.get(id(result), result)  # `x.float()` may be `x` itself, which keeps its gradient

    def _detached(self, x: torch.Tensor) -> torch.Tensor:
        self.is_plain = False
        return x.detach()

    def functions_traced(self) -> contextlib.AbstractContextManager[Any]:
        """Patches the base class, because models keep `Function.apply` in variables of their own."""
        base = torch.autograd.function._SingleLevelFunction

        def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
            is_needed = torch.is_grad_enabled() and any(map(requires_grad, (*args, *kwargs.values())))
            modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
            is_own = self in modes and not self._is_in_call
            if not is_needed or not is_own or function.__module__.startswith("torch._higher_order_ops"):
                return super(base, function).apply(*args, **kwargs)  # type: ignore[misc]
            self.is_plain = False
            return autograd_functions.apply(function, *args, **kwargs)

        return mock.patch.object(base, "apply", classmethod(apply), create=True)


def _refuse_untraceable(function: Any, args: Any, kwargs: Any) -> None:
    if function in _HOOKS:
        refuse_hook(f"forward calls {function.__name__} on a tensor")
    if function in _BACKWARD_PASSES:
        raise UnsupportedError(
            f"the model calls autograd's {function.__name__} itself, which torch cannot trace; "
            "import it with nox.from_torch, and take such gradients with nox.grad"
        )
    is_setter = getattr(function, "__name__", "") == "__set__" and function.__self__ is _REQUIRES_GRAD
    is_switch = is_setter or function is torch.Tensor.requires_grad_
    if is_switch and args[0].requires_grad and not (*args[1:], *kwargs.values(), True)[0]:
        raise UnsupportedError(
            "forward switches a tensor's requires_grad off; freeze it before compiling, or use its detach()"
        )


class _DrawsDecided(TorchFunctionMode):
    """LayerDrop branches on `torch.rand([]) < p`, even where `p` is 0. Only then is the branch known."""

    def __init__(self) -> None:
        self._draws: Any = WeakIdKeyDictionary()
        self._tests: Any = WeakIdKeyDictionary()

    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **(kwargs or {}))
        name, x = getattr(function, "__name__", ""), args[0] if args and isinstance(args[0], torch.Tensor) else None
        if name == "__bool__" and x in self._tests:
            if self._tests[x] is None:
                raise UnsupportedError(
                    "the model branches on a random number, as LayerDrop does, but a step takes the same path each "
                    "time; set that probability (such as layerdrop) to 0, or multiply by a random mask"
                )
            return self._tests[x]
        result = function(*args, **(kwargs or {}))
        if function is torch.rand:
            self._draws[result] = True
        elif x is not None and x in self._draws and name in _BELOW + _ABOVE and type(args[-1]) in (int, float):
            self._tests[result] = None if 0 < args[-1] < 1 else (args[-1] >= 1) == (name in _BELOW)
        elif x is not None and name != "__get__":  # it may be written to, now or through a view
            self._draws.pop(x, None)
            self._tests.pop(x, None)
        return result


def _inference_mode_as_no_grad() -> contextlib.AbstractContextManager[Any]:
    """In inference mode a `detach` is not traced."""

    def enter(mode: Any) -> None:
        mode.was_enabled = torch.is_grad_enabled()
        torch.set_grad_enabled(not mode.mode)

    def leave(mode: Any, *_: Any) -> None:
        torch.set_grad_enabled(mode.was_enabled)

    return mock.patch.multiple(torch.inference_mode, __enter__=enter, __exit__=leave)


def _saved_tensors_kept() -> contextlib.AbstractContextManager[Any]:
    """torch's own hooks only move or recompute what is saved. A model's may change it."""
    hooks = torch.autograd.graph.saved_tensors_hooks
    original = hooks.__enter__

    def enter(self: Any) -> None:
        if not (getattr(self.pack_hook, "__module__", None) or "").startswith(("torch.autograd.", "torch.utils.")):
            raise UnsupportedError(
                "forward uses saved_tensors_hooks, which a compiled step would never call; "
                "remove them, and to save memory give a memory_limit"
            )
        original(self)

    return mock.patch.object(hooks, "__enter__", enter)


@contextlib.contextmanager
def gradients_traced(model: torch.nn.Module) -> Iterator[GradientFlow]:
    """Around an export. The modes are entered with `forward`, so that they see each call before the export's own do."""
    flow, modes, depth, before = GradientFlow(), contextlib.ExitStack(), 0, host_generators()

    def enter(*_: Any) -> None:
        nonlocal depth
        if (depth := depth + 1) == 1:  # the model may call itself
            modes.enter_context(_DrawsDecided())
            modes.enter_context(flow)
            modes.enter_context(_inference_mode_as_no_grad())
            modes.enter_context(_saved_tensors_kept())

    def leave(*_: Any) -> None:
        nonlocal depth
        if (depth := depth - 1) == 0:
            modes.close()

    with (
        modes,
        model.register_forward_pre_hook(enter, prepend=True),
        model.register_forward_hook(leave),
        flow.functions_traced(),
        cumulative_averages_traced(),
    ):
        yield flow
    if host_generators() != before:
        raise UnsupportedError(
            "the model draws random numbers from Python or NumPy, and a step would repeat the traced ones for ever; "
            "draw them with torch, or switch that part off (in transformers: layerdrop=0, apply_spec_augment=False)"
        )


def host_generators() -> Any:
    return random.getstate(), pickle.dumps(np.random.get_state())
