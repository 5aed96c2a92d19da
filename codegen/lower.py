"""Lowers a function to a program: gives values their buffers, and turns groups and control flow into steps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from nox import symbolic as S
from nox.codegen.fusion.finish import copy_launch, finish
from nox.codegen.fusion.fuser import fuse
from nox.codegen.fusion.group import Fault
from nox.dtypes import DataType
from nox.ir import program as P
from nox.ir.control import Check, If, Loop, Merge, ReadDim
from nox.ir.graph import Function, Node, Region, Value
from nox.ir.program import Buffer, BufferKind, Program, Step, View
from nox.ops.elementwise import Copy
from nox.passes.layouts import Address, Layouts
from nox.utils.named import Namer


def lower(function: Function) -> Program:
    """Every result and every carry is first copied to where it belongs. `coalesce` then removes most of the copies."""
    return _Lowering(function).program


def parameter_buffers(function: Function) -> tuple[Buffer, ...]:
    """The buffers of the inputs and the state."""
    kinds: list[BufferKind] = [
        "input" if i < len(function.input_names) else "state" for i in range(len(function.body.params))
    ]
    parts = zip((*function.input_names, *function.state_names), kinds, function.body.params)
    return tuple(Buffer(name, kind, value.dtype, value.device, value.type.numel) for name, kind, value in parts)


class _Lowering:
    def __init__(self, function: Function) -> None:
        self._layouts = Layouts()
        self._views: dict[Value, View] = {}
        self._copies: set[Value] = set()
        self._namer = Namer([*function.input_names, *function.output_names, *function.state_names])
        self._faults: dict[str, tuple[Buffer, list[P.FaultSite]]] = {}

        params, old = parameter_buffers(function), function.body
        for buffer, value in zip(params, old.params):
            self._place(value, buffer)
        count, given = len(function.output_names), len(function.input_names)
        changed = [i for i, param in enumerate(old.params[given:]) if old.results[count + i] is not param]
        results = [*old.results[:count], *(old.results[count + i] for i in changed)]
        body = self._sealed(replace(old, results=tuple(results)))
        outputs = [
            self._place(value, Buffer(name, "output", value.dtype, value.device, value.type.numel))
            for name, value in zip(function.output_names, body.results)
        ]
        self._shapes = {buffer: value.shape for buffer, value in zip(outputs, body.results)}
        self._positions = {node: i for i, node in enumerate(body.walk())}
        self._fusion = fuse(body, self._layouts, self._copies)

        steps = list(self._steps(body))
        if self._faults:
            steps.append(P.CheckFaults())
        for i, value in zip(changed, body.results[count:]):
            steps.append(copy_launch(self.view(value).buffer, params[given + i], value.type.numel, ()))
        sized = {old: replace(old, numel=len(sites)) for old, sites in self._faults.values()}
        faults = {sized[old]: sites for old, sites in self._faults.values()}
        self.program = Program(function, params, tuple(outputs), P.rename(steps, sized), faults)

    def view(self, value: Value) -> View:
        if value not in self._views:
            kind: BufferKind = "temporary" if value.constant is None else "weight"
            name = self._namer.unique(value.name or "constant")
            self._place(value, Buffer(name, kind, value.dtype, value.device, value.type.numel, value.constant))
        return self._views[value]

    def position(self, node: Node) -> int:
        return self._positions[node]

    def fault_words(self, device: str, faults: list[Fault]) -> tuple[Buffer, int]:
        buffer, sites = self._faults.setdefault(device, (Buffer("faults", "faults", DataType.INT64, device, 0), []))
        sites += [P.FaultSite(next(iter(fault.node.origin), ""), str(fault.extent)) for fault in faults]
        return buffer, len(sites) - len(faults)

    def _place(self, value: Value, buffer: Buffer, offset: S.Dim = 0) -> Buffer:
        self._views[value] = View(buffer, value.dtype, value.shape, self._layouts.strides(value), offset)
        return buffer

    def _sealed(self, region: Region) -> Region:
        """Gives each result, and each value that starts a carry, a copy node whose storage is for us to choose."""
        nodes: list[Node] = []

        def copy(value: Value) -> Value:
            nodes.append(Node.making([Value(value.type, value.name)], Copy(), [value], ()))
            self._copies.add(nodes[-1].output)
            return nodes[-1].output

        for node in region.nodes:
            node = node.map_regions(self._sealed)
            if isinstance(node.op, Loop):
                starts = [copy(value) for value in node.inputs[: len(node.op.body.params)]]
                node = node.with_regions(node.op, starts, node.outputs)
                for start, param, output in zip(starts, node.op.regions[0].params, node.outputs):
                    self._place(start, self._place(param, self.view(output).buffer))
            nodes.append(node)
        results = tuple(map(copy, region.results))
        return Region(region.params, tuple(nodes), results)

    def _steps(self, region: Region) -> Iterator[Step]:
        for node in region.nodes:
            op = node.op
            if isinstance(op, Check):
                yield op
            elif isinstance(op, ReadDim):
                yield P.Fetch(op.symbol, self._operand(self._fusion.operands[node][0]))
            elif isinstance(op, If):
                yield self._branch(node, op)
            elif isinstance(op, Loop):
                yield from self._loop(node, op)
            elif node in self._fusion.operands:
                inputs = tuple(map(self._operand, self._fusion.operands[node]))
                yield P.Call(op, inputs, tuple(map(self.view, node.outputs)), node.origin)
            for group in self._fusion.groups.get(node, ()):
                if (buffer := self.view(node.output).buffer).kind == "output":
                    yield P.Allocate(buffer, self._shapes[buffer])
                yield finish(group, self)

    def _operand(self, address: Address) -> View:
        base, shape = self.view(address.base), tuple(axis.limit + 1 for axis in address.axes)
        strides = tuple(1 if n == 1 else stride for n, stride in zip(shape, address.strides) if stride is not None)
        assert len(strides) == len(shape), "the layout pass copies what is not strided"
        first = S.substitute(address.offset, dict.fromkeys(address.axes, 0))
        return View(base.buffer, base.dtype, shape, strides, base.offset + first)

    def _branch(self, node: Node, op: If) -> Step:
        def block(region: Region, values: Sequence[S.Dim]) -> tuple[Step, ...]:
            for result, output in zip(region.results, node.outputs):
                self._place(result, self.view(output).buffer)
            return (*self._steps(region), *_bind(op.merges, values))

        then = block(op.then, [merge.first for merge in op.merges])
        return P.Branch(op.condition, then, block(op.otherwise, [merge.second for merge in op.merges]), node.origin)

    def _loop(self, node: Node, op: Loop) -> Iterator[Step]:
        count = len(op.body.params)
        for result, stack in zip(op.body.results[count:], node.outputs[count:]):
            self._place(result, self.view(stack).buffer, op.counter * result.type.numel)
        body = list(self._steps(op.body))
        # All next values exist before any carry is overwritten, so carries may be swapped.
        for result, carry in zip(op.body.results, node.outputs[:count]):
            body.append(copy_launch(self.view(result).buffer, self.view(carry).buffer, result.type.numel, ()))
        body += _bind(op.merges, [merge.second for merge in op.merges])
        yield from _bind(op.merges, [merge.first for merge in op.merges])
        yield P.Repeat(op.counter, op.trips, op.condition, tuple(body), node.origin)


def _bind(merges: Sequence[Merge], values: Sequence[S.Dim]) -> list[Step]:
    return [P.Bind(tuple(merge.symbol for merge in merges), tuple(values))] if merges else []
