"""The reference back end: evaluates the graph op by op, with no pass, no fusion and no generated code.

It is the oracle for the other back ends, and shares only the primitives' definitions and the argument checks.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nox import symbolic as S
from nox.errors import InputError
from nox.ir.control import Check, If, Loop, Merge, ReadDim
from nox.ir.graph import Function, Node, Region, Value
from nox.ops.collectives import Collective
from nox.ops.external import Custom
from nox.ops.primitive import Primitive, ViewPrimitive
from nox.runtime import storage
from nox.runtime.arguments import torch_device
from nox.runtime.executable import ArenaSlot
from nox.runtime.external import External
from nox.symbolic import Dim, Sym
from nox.utils.collector import return_free_memory

_LARGE_BYTES = 8 << 20  # a result from which on the holes in the heap would show in the peak of memory


@dataclass(frozen=True, eq=False)
class Interpreter(External):
    """Stands where a generated `forward` would. Only the state lies in the arena."""

    function: Function
    dims: Sequence[Sym]
    state_slots: Sequence[ArenaSlot]

    def load(self, code: Mapping[str, Any]) -> Callable[..., Any]:
        return functools.partial(self._forward, code["commit"], code.get("ranks"))

    def _forward(self, commit: Any, ranks: Any, arenas: Mapping[str, torch.Tensor], *arguments: Any) -> tuple[Any, ...]:
        body, given = self.function.body, len(self.function.input_names)
        *dims, new_output = arguments[given:]
        run = _Evaluation(dict(zip(self.dims, dims)), {}, ranks)

        def in_slot(slot: ArenaSlot, value: Value) -> torch.Tensor:
            data = storage.typed(arenas[slot.device][slot.offset_bytes :], value.dtype.torch)
            return storage.strided(data, 0, run.shape(value), S.dense_strides(run.shape(value)))  # type: ignore[arg-type]

        state = [in_slot(slot, value).clone() for slot, value in zip(self.state_slots, body.params[given:])]
        with torch.no_grad():
            results = run.region(body, [tensor.cpu() for tensor in (*arguments[:given], *state)])
        count = len(self.function.output_names)
        outputs = [new_output(i, tuple(result.shape)) for i, result in enumerate(results[:count])]
        state = [in_slot(slot, value) for slot, value in zip(self.state_slots, body.results[count:])]
        for target, result in zip(outputs, results):
            target.copy_(result)
        shapes = [tuple(tensor.shape) for tensor in state]
        if ranks:
            ranks.agree(is_last=True)
        commit(lambda: [target.copy_(result) for target, result in zip(state, results[count:])], shapes)
        return outputs, shapes, run.launches


@dataclass
class _Evaluation:
    dims: dict[Sym, int]
    values: dict[Value, torch.Tensor]
    ranks: Any = None
    launches: int = 0

    def dim(self, dim: Dim) -> int:
        return S.evaluate(dim, self.dims)

    def shape(self, value: Value) -> tuple[int, ...]:
        return tuple(map(self.dim, value.shape))

    def value(self, value: Value) -> torch.Tensor:
        if value in self.values:  # first, because `add_const` may since have made an input of the graph a literal
            return self.values[value]
        if value.constant is not None:
            return value.constant
        assert value.contents is not None
        return torch.tensor(list(map(self.dim, value.contents)), dtype=value.dtype.torch).reshape(self.shape(value))

    def region(self, region: Region, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        self.values.update(zip(region.params, arguments, strict=True))
        last_uses = {value: node for node in region.nodes for value in node.inputs}
        own = {value for node in region.nodes for value in node.outputs} - set(region.results)
        for node in region.nodes:
            self.values.update(zip(node.outputs, self.node(node), strict=True))
            for value in node.inputs:
                if last_uses[value] is node and value in own:
                    self.values.pop(value, None)
        return [self.value(result) for result in region.results]

    def node(self, node: Node) -> Sequence[torch.Tensor]:
        op, inputs = node.op, [self.value(value) for value in node.inputs]
        if isinstance(op, Check):
            if not self.dim(op.condition):
                raise op.error("".join(part if isinstance(part, str) else str(self.dim(part)) for part in op.message))
            return []
        if isinstance(op, ReadDim):
            self.dims[op.symbol] = int(inputs[0].item())
            return []
        if isinstance(op, If):
            holds = self.dim(op.condition)
            results = self.region(op.then if holds else op.otherwise, [])
            self.merge(op.merges, lambda merge: merge.first if holds else merge.second)
            return results
        if isinstance(op, Loop):
            return self.loop(node, op, inputs[: len(op.body.params)])
        self.launches += 1
        if isinstance(op, Custom | Collective):
            if self.ranks:  # here any op raises at once
                self.ranks.agree()
            kinds = [(self.shape(value), value.dtype.torch, torch_device(value.device)) for value in node.outputs]
            outputs = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in kinds]
            dense = torch.contiguous_format
            copies = [t.to(torch_device(v.device), copy=True, memory_format=dense) for t, v in zip(inputs, node.inputs)]
            work = op.external.load({"ranks": self.ranks})(copies, outputs)
            if op.external.can_start:
                work.wait()
            return [output.cpu() for output in outputs]
        assert isinstance(op, Primitive)
        size_bytes = math.prod(self.shape(node.output)) * node.output.dtype.itemsize
        storage.require_memory(size_bytes, "cpu", repr(node.output.name))
        if size_bytes >= _LARGE_BYTES and not isinstance(op, ViewPrimitive):
            return_free_memory()
        try:
            results = op.map_dims(self.dim).run([output.type for output in node.outputs], inputs)
        except InputError as error:
            raise InputError(": ".join([*node.origin[:1], str(error)])) from None
        for result, output in zip(results, node.outputs):
            assert tuple(result.shape) == self.shape(output), f"{op} gave {result.shape} for {output}"
        return results

    def loop(self, node: Node, op: Loop, carries: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        count, collected = len(carries), []
        self.merge(op.merges, lambda merge: merge.first)
        for iteration in itertools.count() if op.iterations is None else range(self.dim(op.iterations)):
            if not self.dim(op.condition):
                break
            self.dims[op.counter] = iteration
            results = self.region(op.body, carries)
            carries = results[:count]
            if len(results) > count:
                collected.append(results[count:])
            self.merge(op.merges, lambda merge: merge.second)
        empty = [torch.empty(self.shape(value), dtype=value.dtype.torch) for value in node.outputs[count:]]
        return [*carries, *(map(torch.stack, zip(*collected)) if collected else empty)]

    def merge(self, merges: Sequence[Merge], side: Callable[[Merge], Dim]) -> None:
        self.dims.update({merge.symbol: self.dim(side(merge)) for merge in merges})
