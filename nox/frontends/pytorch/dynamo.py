"""The back end of `torch.compile(model, backend="nox")`.

torch splits the model into graphs, guards them, and carries out their writes to inputs and buffers. What arrives here
is a pure graph whose sizes often have no upper bound, which a nox module needs. A call that needs gradients
gives two such graphs. The values that the forward one saves are ordinary results, and autograd keeps them.
"""

from __future__ import annotations

import functools
import inspect
import re
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd.schemas import InputAliasInfo
from torch._guards import TracingContext

import nox
from nox.errors import DomainError, InputError
from nox.frontends.pytorch.aliasing import (
    Views,
    alias_idle_dropouts,
    guard_memory,
    split_off_strided_arguments,
    split_off_views,
)
from nox.frontends.pytorch.decompositions import decompose
from nox.frontends.pytorch.effects import remove_tokens
from nox.frontends.pytorch.frozen_weights import FrozenWeights, note_training
from nox.frontends.pytorch.operators import kept_whole
from nox.frontends.pytorch.operators.complex_values import Complex
from nox.frontends.pytorch.operators.strided import memory_order
from nox.frontends.pytorch.operators.whole_gradients import differentiated_by_nox
from nox.frontends.pytorch.partition import ANY_STRIDES, partition, protect_saved
from nox.frontends.pytorch.sizes import TracedSizes, formula, limits
from nox.frontends.pytorch.stand_ins import use_under_dynamo
from nox.frontends.pytorch.walker import Walker, as_output, declare, draws
from nox.functional.randomness import take_key_as_input
from nox.graph.graph import Graph
from nox.graph.tensor import Tensor
from nox.module.module import Module
from nox.runtime.randomness import draw_key
from nox.runtime.torch_operator import as_pairs
from nox.symbolic.domain import Domain
from nox.utils.devices import device_name

_WIDEST_RANGE = 4096  # a wider range of torch's is a limit of some kernel or integer type, not one of the model
# These need one graph, or a module in the user's hands, and torch may make many and keeps them all.
_NOT_PASSED = ("graph", "device", "arena", "gears", "defer_index_checks")
_SOURCE = re.compile(r".*\['(\w+)'\]\.size\(\)\[(\d+)\]")  # as in L['x'].size()[0]
_TORCH_SETTINGS = {
    "unlift_effect_tokens": True,
    "recompute_views": True,  # a module would copy a saved view, such as a transposed weight, to make it dense
    "force_non_lazy_backward_lowering": True,  # decomposing adds guards, which Dynamo reads before the first call
}


@dataclass(frozen=True)
class DynamoOptions:
    """The `options` of `torch.compile`."""

    domain: Domain
    shapes: Mapping[str, Sequence[Any]]
    freeze: bool
    fallback: bool
    max_data_dim: int | None
    for_compile: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, options: Mapping[str, Any] | None) -> DynamoOptions:
        rest, own = dict(options or {}), ("domain", "shapes", "freeze", "fallback", "max_data_dim")
        domain, shapes, freeze, fallback, max_data_dim = (rest.pop(name, None) for name in own)
        passed = [name for name in inspect.signature(nox.compile).parameters if name not in _NOT_PASSED]
        if unknown := [name for name in rest if name not in passed]:
            raise InputError(f"the nox back end has no options {unknown}; it takes {[*own, *passed]}")
        return cls(
            Domain.of(domain), shapes or {}, bool(freeze), fallback is None or bool(fallback), max_data_dim, rest
        )


def compile_graph(
    module: fx.GraphModule, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """The entry point. `mode` is a setting of torch's own back end, and changes nothing here."""
    settings = DynamoOptions.of(options)

    weights: set[str] = set()  # the names of their placeholders, which the backward graph shares

    def runner(traced: fx.GraphModule, views: Views, trained: Sequence[int] = ()) -> Runner:
        names = [node.name for node in traced.graph.find_nodes(op="placeholder")]
        return Runner(traced, views, [i for i, name in enumerate(names) if name in weights], trained, settings)

    def for_forward(traced: fx.GraphModule, _: Any, is_inference: bool = False) -> Runner:
        metadata = TracingContext.get().fw_metadata
        assert metadata is not None
        remove_tokens(traced)
        guard_memory(traced, metadata, module)
        if not is_inference:
            protect_saved(traced, metadata)
        views = split_off_views(traced, metadata)
        trained = [] if is_inference else [i for i in metadata.static_input_indices if _trains(metadata.input_info[i])]
        for i, node in enumerate(traced.graph.find_nodes(op="placeholder")):
            if i in metadata.static_input_indices and i not in trained:
                weights.add(node.name)
        # torch calls this with gradients off, and autograd lets nobody change a view taken so while they are on.
        return runner(traced, torch.enable_grad()(views) if is_inference else views, trained)

    def for_backward(traced: fx.GraphModule, _: Any) -> Runner:
        remove_tokens(traced)
        return runner(traced, split_off_views(traced, None))

    alias_idle_dropouts(module)
    backend = aot_autograd(
        inference_compiler=functools.partial(for_forward, is_inference=True),
        fw_compiler=for_forward,
        bw_compiler=for_backward,
        partition_fn=partition,
    )
    with functorch_config.patch(_TORCH_SETTINGS), differentiated_by_nox(), kept_whole():
        return backend(module, example_inputs)


def _trains(weight: InputAliasInfo) -> bool:
    return weight.requires_grad or weight.mutates_data


use_under_dynamo(compile_graph)


@dataclass
class _Variable:
    """One of torch's symbols: where a call has its value, and the values that the current module serves."""

    name: str
    argument: int
    axis: int | None  # None for an int that is an argument of its own
    ceiling: int | None
    values: Sequence[int]
    grows: bool

    def read(self, args: Sequence[Any]) -> int:
        return int(args[self.argument] if self.axis is None else args[self.argument].shape[self.axis])

    def admit(self, n: int) -> bool:
        """Widens the range to the next power of two if `n` lies outside it, and says whether it did."""
        if n in self.values:
            return False
        if not self.grows:
            raise DomainError(f"the dim {self.name} is {n}, which the domain in options does not allow; widen it")
        reach = 1 << (abs(n) - 1).bit_length()
        high = max(self.values[-1], reach if n > 0 else 0)
        self.values = range(min(self.values[0], -reach if n < 0 else n), min(high, self.ceiling or high) + 1)
        return True


class Runner:
    """Runs one of torch's graphs. It compiles at the first call, and again when a size or a frozen weight moves."""

    def __init__(
        self,
        traced: fx.GraphModule,
        views: Views,
        weights: Sequence[int],
        trained: Sequence[int],
        options: DynamoOptions,
    ) -> None:
        self._boxed_call = True  # torch then passes one list. Its wrappers copy only an instance's own attributes.
        self._strided_arguments = split_off_strided_arguments(traced)
        decompose(traced)
        self._traced, self._views, self._options = traced, views, options
        self._inputs = [node.meta.get("val") for node in traced.graph.find_nodes(op="placeholder")]
        results: Any = traced.graph.output_node().args[0]
        self._outputs = [each.meta["val"] for each in results]
        self._orders = [_memory_order(each) for each in results]
        tensors = [x for x in (*self._inputs, *self._outputs) if isinstance(x, torch.Tensor)]
        self._device = device_name(next((x.device for x in tensors if x.device.type != "cpu"), "cpu"))
        self._variables = _variables(traced, options)
        self._draws = draws(traced)
        self._frozen = FrozenWeights(weights if options.freeze else ())
        self._trained = trained
        self._module: Module | None = None
        self._has_reported = False
        self._lock = threading.Lock()

    def __call__(self, args: list[Any]) -> list[Any]:
        args = [*args, *self._strided_arguments(args)]
        if self._trained:
            note_training(args[i] for i in self._trained)
        with self._lock:
            if self._frozen.thaw_changed(args):
                self._module = None
            for variable in self._variables.values():
                if variable.admit(variable.read(args)):
                    self._module = None
            if self._module is None:
                self._module = self._compile(args)
            tensors = [as_pairs(x) for i, x in enumerate(args) if isinstance(x, torch.Tensor) and i not in self._frozen]
            integers = [torch.empty(v.read(args) - v.values[0], 0) for v in self._variables.values() if v.axis is None]
            keys = [draw_key(self._device)] if self._draws else []
            results = self._module(*tensors, *integers, *keys)
        return self._views(args, [self._as_traced(i, results[f"output_{i}"]) for i in range(len(self._outputs))])

    def _compile(self, args: Sequence[Any]) -> Module:
        # An int, which may be negative, arrives as the extent of an empty tensor, counted from its least value.
        offsets = {v.name: v.values[0] if v.axis is None else 0 for v in self._variables.values()}
        ranges = {v.name: _shifted(v.values, offsets[v.name]) for v in self._variables.values()}
        constraints = [c for c in self._options.domain.constraints if {*map(str, c.free_symbols)} <= ranges.keys()]
        graph = Graph("compiled", domain=Domain(ranges, constraints), max_data_dim=self._options.max_data_dim)
        sizes = TracedSizes(
            {symbol: graph.dims.read(v.name) + offsets[v.name] for symbol, v in self._variables.items()}
        )
        device = self._device
        walker, operands = Walker(graph, device, self._options.fallback), list[Any]()
        self._frozen.freeze(args, self._inputs)
        with graph:
            for i, each in enumerate(self._inputs):
                if i in self._frozen:
                    operands.append(walker.constant(args[i], f"input_{i}"))
                elif isinstance(each, torch.Tensor):
                    shape = [sizes.read(formula(n)) for n in each.shape]
                    given = graph.add_input(declare(f"input_{i}", shape, each.dtype, device))
                    operands.append(Complex(given) if each.is_complex() else given)
                else:
                    operands.append(sizes.read(formula(each)) if isinstance(each, torch.SymInt) else each)
            for variable in self._variables.values():
                if variable.axis is None:
                    graph.add_input(Tensor(variable.name, (variable.name, 0), device=device))
            if self._draws:
                take_key_as_input(device)
            for i, result in enumerate(walker.walk(self._traced, operands, sizes) or [0]):  # a graph needs an output
                graph.add_output(as_output(result), f"output_{i}")
        if not self._has_reported:
            walker.report(stacklevel=1)
            self._has_reported = True
        return nox.compile(graph, **self._options.for_compile)

    def _as_traced(self, position: int, result: Any) -> Any:
        """The code that follows was traced with torch's strides, and may take a view that only those allow."""
        traced, order = self._outputs[position], self._orders[position]
        if isinstance(traced, torch.Tensor):
            result = (torch.view_as_complex(result) if traced.is_complex() else result).to(traced.device)
            if order:
                return torch.empty_permuted(result.shape, order, dtype=result.dtype, device=result.device).copy_(result)
            return result
        kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}.get(type(traced))
        return kind(result.item()) if kind else traced


def _variables(traced: fx.GraphModule, options: DynamoOptions) -> dict[Any, _Variable]:
    places: dict[Any, tuple[Any, int, int | None]] = {}
    values = [node.meta.get("val") for node in traced.graph.find_nodes(op="placeholder")]
    for i, x in enumerate(values):
        for axis, n in enumerate(x.shape if isinstance(x, torch.Tensor) else ()):
            places.setdefault(formula(n), (n, i, axis))
    for i, n in enumerate(values):
        if isinstance(n, torch.SymInt):
            places.setdefault(formula(n), (n, i, None))
    variables: dict[Any, _Variable] = {}
    for symbol, (size, argument, place) in places.items():
        if not symbol.is_Symbol:
            continue
        shape_env = size.node.shape_env
        low, high = limits(shape_env.var_to_range[symbol])
        first = min(size.node.hint or 0, 0) if low is None or low < 0 else low
        names = _names(symbol, shape_env, options.shapes)
        given = next((name for name in names if name in options.domain), None)
        name = next(
            each for each in [given or names[0], str(symbol)] if all(each != v.name for v in variables.values())
        )
        if given:
            allowed = options.domain.values[options.domain.symbol(given)]
        else:
            allowed = range(first, (high if high is not None and high <= _WIDEST_RANGE else first) + 1)
        variables[symbol] = _Variable(name, argument, place, high, allowed, grows=not given)
    if options.domain.ranges and variables and all(v.grows for v in variables.values()):
        found = [v.name for v in variables.values()]
        warnings.warn(
            f"the domain in options bounds none of this graph's dims, {found}; 'shapes' names them", stacklevel=2
        )
    return variables


def _names(symbol: Any, shape_env: Any, shapes: Mapping[str, Sequence[Any]]) -> list[str]:
    """What the user may call a symbol: its name in `shapes`, `<input>_dim<axis>`, or torch's own."""
    equal = [s for s in shape_env.var_to_sources if shape_env.replace(s) == symbol]
    matches = (_SOURCE.fullmatch(source.name) for s in equal for source in shape_env.var_to_sources[s])
    axes = [(match[1], int(match[2])) for match in matches if match]
    written = [dim for name, axis in axes for dim in shapes.get(name, ())[axis : axis + 1]]
    own = [str(dim) for dim in written if not isinstance(dim, int | None)]
    return [*own, *(f"{name}_dim{axis}" for name, axis in axes), str(symbol)]


def _shifted(values: Sequence[int], offset: int) -> Any:
    return (values[0] - offset, values[-1] - offset) if isinstance(values, range) else [n - offset for n in values]


def _memory_order(result: fx.Node) -> list[int] | None:
    """None if the axes may lie in memory in their own order."""
    if not isinstance(result.meta["val"], torch.Tensor) or result.meta.get(ANY_STRIDES):
        return None
    order = memory_order(result.meta["val"])
    return None if order == sorted(order) else order
