"""Lowers a function to a program: gives values their buffers, and turns groups and control flow into steps."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from msgspec import structs

from nox import symbolic as S
from nox.codegen.commit import computed_before_updates, in_order_of_writing, with_updates_in_position
from nox.codegen.fusion.finish import copy_launch, finish
from nox.codegen.fusion.fuser import fuse
from nox.codegen.fusion.group import Fault
from nox.dtypes import DataType
from nox.ir.control import Check, If, Loop, Merge, ReadDim
from nox.ir.graph import Function, Node, Region, Value
from nox.ir.verify import verify_function
from nox.ops.elementwise import Copy
from nox.ops.indexing import Append, Gather
from nox.ops.primitive import Primitive, ViewPrimitive
from nox.ops.views import behind_reshapes
from nox.passes.kv_caches import Cache, find_caches
from nox.passes.layouts import Address, Layouts
from nox.runtime import program as P
from nox.runtime.program import Buffer, BufferKind, Step, Version, View
from nox.symbolic import Dim, Shape, Sym
from nox.utils.named import Namer


def lower(function: Function, gear: tuple[int, ...] | None, wide_devices: Collection[str]) -> Version:
    """Every result and every carry is first copied to where it belongs. `coalesce` then removes most of the copies.

    A cache needs none: all its values lie in one buffer.
    """
    verify_function(function)
    return _Lowering(function, gear, wide_devices).version


def parameter_buffers(function: Function) -> tuple[Buffer, ...]:
    """The buffers of the inputs and the state."""
    params, given = function.body.params, len(function.input_names)
    inputs = [Buffer(name, "input", x.dtype, x.device, x.type.numel) for name, x in zip(function.input_names, params)]
    states = zip(function.state_names, params[given:], function.declared[given:], function.next_state_shapes())
    for name, x, *shapes in states:
        buffer = Buffer(
            name, "state", x.dtype, x.device, _capacity(x, *shapes), growing_axis=function.growing_axes.get(name)
        )
        buffer = structs.replace(buffer, is_replaceable=name in function.replaceable_caches)
        inputs.append(structs.replace(buffer, is_updated_in_place=name in function.updated_in_place))
    return tuple(inputs)


def _capacity(state: Value, declared: Shape, following: Shape) -> Dim:
    """A state's next extents are checked against their ranges alone, so they may be more than a constraint allows."""
    extents = (
        S.minimum(S.ceiling(n), dim.hi) if isinstance(dim, Sym) and n != dim else n
        for dim, n in zip(declared, following)
    )
    return _largest([state.type.numel, S.product(extents)])


def _cache_capacity(cache: Cache) -> Dim:
    appends = ((value.shape[0], op) for value in cache.members if (op := value.made_by(Append)))
    lengths = [cache.root.shape[0], *(S.minimum(n, op.capacity) for n, op in appends)]
    return _largest(list(map(S.ceiling, lengths))) * S.product(cache.root.shape[1:])


def _largest(dims: Sequence[Dim]) -> Dim:
    return functools.reduce(S.maximum, dims)


class _Lowering:
    def __init__(self, function: Function, gear: tuple[int, ...] | None, wide_devices: Collection[str]) -> None:
        self._function = function
        self._layouts = Layouts()
        self._positions: dict[Node, int] = {}
        self._views: dict[Value, View] = {}
        self._copies: set[Value] = set()  # and the other values whose storage is for us to choose
        self._namer = Namer([*function.input_names, *function.output_names, *function.state_names])
        self._faults: dict[str, tuple[Buffer, list[tuple[str, ...]]]] = {}

        old = function.body
        for buffer, value in zip(parameter_buffers(function), old.params):
            self._place(value, buffer)
        self._caches = find_caches(function, stored=True)
        for cache in dict.fromkeys(self._caches.values()):
            self._place_cache(cache)
        params = tuple(self.view(value).buffer for value in old.params)
        count, given = len(function.output_names), len(function.input_names)
        states = enumerate(old.params[given:])
        changed = [i for i, param in states if old.results[count + i] is not param and param not in self._caches]
        changed = in_order_of_writing(function, changed)
        results = [*old.results[:count], *(old.results[count + i] for i in changed)]
        body = self._sealed(replace(old, results=tuple(results)), set())
        in_place = (function.state_names[i] in function.updated_in_place for i in changed)
        body, joining = with_updates_in_position(body, list(itertools.compress(body.results[count:], in_place)))
        outputs = [
            self._place(value, Buffer(name, "output", value.dtype, value.device, value.type.numel))
            for name, value in zip(function.output_names, body.results)
        ]
        self._shapes = {buffer: value.shape for buffer, value in zip(outputs, body.results)}
        self._positions = {node: i for i, node in enumerate(body.walk())}
        self._computing = {name for node in self._positions if not _only_rearranges(node) for name in node.origin}
        self._fusion = fuse(
            body,
            self._layouts,
            {*self._copies, *computed_before_updates(function)},
            self._caches,
            joining,
            bool(function.updated_in_place),
            wide_devices,
        )

        steps = list(self._steps(body))
        if self._faults:
            steps.append(P.CheckFaults())
        following = zip(changed, body.results[count:])
        copies = [copy_launch(self.view(x).buffer, params[given + i], x.type.numel, ()) for i, x in following]
        steps += (copy for copy in copies if copy.buffers[1].is_updated_in_place)  # for `coalesce` to remove
        plain = [copy for copy in copies if not copy.buffers[1].is_updated_in_place]
        if committed := (*plain, *self._replacing_caches()):
            steps.append(P.Commit(committed))
        faults = tuple(P.FaultWords(words, tuple(sites)) for words, sites in self._faults.values())
        shapes = tuple(function.next_state_shapes())
        version = Version(gear, params[:given], params[given:], tuple(outputs), tuple(steps), shapes, faults)
        self.version = version.renamed({x.buffer: structs.replace(x.buffer, numel=len(x.sites)) for x in faults})

    def view(self, value: Value) -> View:
        if value not in self._views:
            kind: BufferKind = "temporary" if value.constant is None else "weight"
            source = value
            while (node := source.producer) and node in self._positions and node.origin and self.is_incidental(node):
                source = source.operands[0]
            name = self._namer.unique((source if source.producer else value).name or "constant")
            self._place(value, Buffer(name, kind, value.dtype, value.device, value.type.numel, value.constant))
        return self._views[value]

    def is_incidental(self, node: Node) -> bool:
        return _only_rearranges(node) and self._computing.issuperset(node.origin)

    def position(self, node: Node) -> int:
        return self._positions[node]

    def fault_words(self, device: str, faults: list[Fault]) -> tuple[Buffer, int]:
        buffer, sites = self._faults.setdefault(device, (Buffer("faults", "faults", DataType.INT64, device, 0), []))
        for fault in faults:
            problem = fault.node.op.problem if isinstance(fault.node.op, Gather) else ""
            sites.append((next(iter(fault.node.origin), ""), str(fault.extent), *filter(None, [problem])))
        return buffer, len(sites) - len(faults)

    def _place(self, value: Value, buffer: Buffer, offset: S.Dim = 0) -> Buffer:
        self._views[value] = View(buffer, value.dtype, value.shape, self._layouts.strides(value), offset)
        return buffer

    def _place_cache(self, cache: Cache) -> None:
        buffer, capacity = self.view(cache.root).buffer, _cache_capacity(cache)
        buffer = structs.replace(
            buffer, numel=_largest([buffer.numel, capacity]) if buffer.kind == "state" else capacity
        )
        for value in cache.members:
            if not (cache.replacement and value is cache.replacement.value):
                self._place(value, buffer)

    def _replacing_caches(self) -> list[Step]:
        """The commit's copies over the caches that a branch has replaced."""
        sides: dict[Dim, tuple[list[Step], list[Step]]] = {}
        for cache in dict.fromkeys(self._caches.values()):
            if cache.replacement:
                value, region, condition = cache.replacement
                copy = copy_launch(self.view(value).buffer, self.view(cache.root).buffer, value.type.numel, ())
                sides.setdefault(condition, ([], []))[region].append(copy)
        return [P.Branch(when, tuple(then), tuple(otherwise), ()) for when, (then, otherwise) in sides.items()]

    def _in_place(self, outputs: Sequence[Value], region: int) -> set[int]:
        """The places of the outputs of an If or a Loop that this region of it leaves in their cache's buffer."""
        caches = {i: self._caches[x] for i, x in enumerate(outputs) if x in self._caches}
        return {i for i, x in caches.items() if not (x.replacement and x.replacement[:2] == (outputs[i], region))}

    def _sealed(self, region: Region, in_place: set[int]) -> Region:
        """Gives each result, and each value that starts a carry, a copy node whose storage is for us to choose.

        `in_place` are the places of the results that need none.
        """
        nodes: list[Node] = []

        def copy(value: Value) -> Value:
            nodes.append(Node.new(Copy(), [value], [value.type], value.name, ()))
            self._copies.add(nodes[-1].output)
            return nodes[-1].output

        for node in region.nodes:
            places = {part: self._in_place(node.outputs, i) for i, part in enumerate(node.op.regions)}
            if isinstance(node.op, Loop):
                places[node.op.body] |= self._made_in_stacks(node.op.body)
            node = node.map_regions(lambda part, places=places: self._sealed(part, places[part]))  # type: ignore[misc]
            if isinstance(node.op, Loop):
                carries = zip(node.inputs, node.op.body.params)
                starts = [start if self._continues(start, carry) else copy(start) for start, carry in carries]
                node = node.with_regions(node.op, starts, node.outputs)
                for start, param, output in zip(starts, node.op.regions[0].params, node.outputs):
                    self._place(start, self._place(param, self.view(output).buffer))
            nodes.append(node)
        results = tuple(result if i in in_place else copy(result) for i, result in enumerate(region.results))
        return Region(region.params, tuple(nodes), results)

    def _made_in_stacks(self, body: Region) -> set[int]:
        """The places of the collected values whose own kernels can write them into their stacks."""
        made, found = {node.output for node in body.nodes if node.outputs}, set()
        for i, result in list(enumerate(body.results))[len(body.params) :]:
            source = behind_reshapes(result)
            op, is_row_major = source.made_by(Primitive), self._layouts.order(source) == tuple(range(source.rank))
            is_own = op and not (op.is_external or isinstance(op, ViewPrimitive) or source in self._caches)
            if is_own and is_row_major and source in made and source not in self._copies:
                self._copies.add(source)
                found.add(i)
        return found

    def _continues(self, start: Value, carry: Value) -> bool:
        return carry in self._caches and self._caches[carry] is self._caches.get(start)

    def _steps(self, region: Region) -> Iterator[Step]:
        for node in region.nodes:
            op = node.op
            if isinstance(op, Check):
                yield from () if op.is_known else [_requirement(op)]
            elif isinstance(op, ReadDim) and (contents := node.inputs[0].contents):
                yield P.Bind((op.symbol,), contents)
            elif isinstance(op, ReadDim):
                yield P.Fetch(op.symbol, self._operand(self._fusion.operands[node][0]))
            elif isinstance(op, If):
                yield self._branch(node, op)
            elif isinstance(op, Loop):
                yield from self._loop(node, op)
            elif node in self._fusion.operands:
                inputs = tuple(map(self._operand, self._fusion.operands[node]))
                call = op.call(inputs, tuple(map(self.view, node.outputs)), self._function)
                yield structs.replace(call, origin=node.origin)
            for group in self._fusion.groups.get(node, ()):
                if (buffer := self.view(node.output).buffer).kind == "output":
                    yield P.Allocate(buffer, self._shapes[buffer])
                if (launch := finish(group, self)).kernel.stores:  # a check of indices may have been proved
                    yield launch

    def _operand(self, address: Address) -> View:
        base, shape = self.view(address.base), tuple(axis.limit + 1 for axis in address.axes)
        strides = tuple(1 if n == 1 else stride for n, stride in zip(shape, address.strides) if stride is not None)
        assert len(strides) == len(shape), "the layout pass copies what is not strided"
        first = S.substitute(address.offset, dict.fromkeys(address.axes, 0))
        return View(base.buffer, base.dtype, shape, strides, base.offset + first)

    def _branch(self, node: Node, op: If) -> Step:
        def block(region: Region, values: Sequence[S.Dim]) -> tuple[Step, ...]:
            for result, output in zip(region.results, node.outputs):
                if result not in self._caches:
                    self._place(result, self.view(output).buffer)
            return (*self._steps(region), *_bind(op.merges, values))

        then = block(op.then, [merge.first for merge in op.merges])
        return P.Branch(op.condition, then, block(op.otherwise, [merge.second for merge in op.merges]), node.origin)

    def _loop(self, node: Node, op: Loop) -> Iterator[Step]:
        count = len(op.body.params)
        for result, stack in zip(op.body.results[count:], node.outputs[count:]):
            self._place(behind_reshapes(result), self.view(stack).buffer, op.counter * result.type.numel)
        body = list(self._steps(op.body))
        # All next values exist before any carry is overwritten, so carries may be swapped.
        for result, carry in zip(op.body.results, node.outputs[:count]):
            if carry not in self._caches:
                body.append(copy_launch(self.view(result).buffer, self.view(carry).buffer, result.type.numel, ()))
        body += _bind(op.merges, [merge.second for merge in op.merges])
        yield from _bind(op.merges, [merge.first for merge in op.merges])
        yield P.Repeat(op.counter, op.iterations, op.condition, tuple(body), node.origin)


def _bind(merges: Sequence[Merge], values: Sequence[S.Dim]) -> list[Step]:
    return [P.Bind(tuple(merge.symbol for merge in merges), tuple(values))] if merges else []


def _requirement(check: Check) -> P.Require:
    texts = ("{}" if isinstance(x, S.Expr) else re.sub("[{}]", r"\g<0>\g<0>", str(x)) for x in check.message)
    values = tuple(part for part in check.message if isinstance(part, S.Expr))
    return P.Require(check.condition, check.error.__name__, "".join(texts), values)


def _only_rearranges(node: Node) -> bool:
    return isinstance(node.op, ViewPrimitive | Copy)
