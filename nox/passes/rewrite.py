"""The rewriter, which emits a function afresh and asks a rule about each node.

The builder simplifies, folds and merges as it goes, so a rewrite with no rule is constant folding and the removal of
common subexpressions. Control flow that has become decided is inlined. Each new value has the type of the old one,
with the substitutions applied.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import DomainError, InputError, NoxError, ShapeError
from nox.ir.control import Check, If, Loop, Merge, ReadDim
from nox.ir.graph import Function, Node, Operation, Region, TensorType, Value
from nox.ir.users import Users
from nox.ops import control, views
from nox.ops.builder import Builder, Context
from nox.ops.elementwise import full
from nox.ops.primitive import Primitive
from nox.passes.dead_code import remove_dead_code
from nox.symbolic import Dim, Sym

_FAILS_WHEN_REACHED = (ShapeError, DomainError, InputError)
_COUNTER_LIMIT = 2**62


@dataclass(frozen=True)
class Match:
    """What a rule sees of a node."""

    node: Node  # in the old function, as are its users
    op: Operation  # with the substitutions applied
    inputs: Sequence[Value]  # in the new function
    _rewriter: _Rewriter

    @property
    def function(self) -> Function:
        assert self._rewriter.function is not None
        return self._rewriter.function

    @property
    def users(self) -> Users:
        return self._rewriter.users

    def keep(self, b: Builder, inputs: Sequence[Value]) -> Sequence[Value]:
        """Emits the node itself, on operands of the same types."""
        return self._rewriter.emit(b, self.node, self.op, inputs)


Rule = Callable[[Builder, Match], Value | Sequence[Value] | None]
"""Returns what replaces the node's results, or None to keep the node. It sees all but checks and control flow."""


def rewrite(
    function: Function, rule: Rule | None = None, *, dims: Mapping[Sym, Dim] | None = None, device: str | None = None
) -> Function:
    """The function with `rule` applied to each node, `dims` replaced, and everything placed on `device`."""
    b = Builder(Context(function.domain))
    rewriter = _Rewriter(function.body, rule, device, dict(dims or {}), function=function)
    params = [rewriter.parameter(param) for param in function.body.params]
    return replace(function, body=b.region(params, rewriter.region(b, function.body)))


def rewrite_nodes(function: Function, rules: Mapping[Node, Rule]) -> Function:
    """For a pass that has looked at the whole function first, and has a rule for each node that is to change."""

    def rule(b: Builder, match: Match) -> Value | Sequence[Value] | None:
        return rules[match.node](b, match) if match.node in rules else None

    return remove_dead_code(rewrite(function, rule)) if rules else function


def passing_on(place: int) -> Rule:
    """Drops a node in favour of one of its operands."""
    return lambda b, match: match.inputs[place]


def replay(b: Builder, function: Function, params: Sequence[Value]) -> list[Value]:
    """Emits the function's nodes through `b`, on these parameters, and returns its results."""
    return _Rewriter(function.body, None, None, {}, dict(zip(function.body.params, params))).region(b, function.body)


def inline(b: Builder, region: Region, values: Mapping[Value, Value], dims: Mapping[Sym, Dim]) -> list[Value]:
    """The same for a part of the function that `b` is building. What is not replaced stays itself."""
    inner = list(region.walk())
    used = (
        *region.results,
        *(x for node in inner for x in (*node.inputs, *(y for r in node.op.regions for y in r.results))),
    )
    same = {x: x for x in (*region.captures, *(x for x in used if x.constant is not None))}
    outer = {sym: sym for node in region.nodes for sym in node.symbols if sym.kind == "bound"}
    return _Rewriter(region, None, None, {**outer, **dims}, {**same, **values}).region(b, region)


@dataclass
class _Rewriter:
    body: Region
    rule: Rule | None
    device: str | None
    dims: dict[Sym, Dim]
    values: dict[Value, Value] = field(default_factory=dict)
    no_counters: set[Value] = field(default_factory=set)  # remembered, or each loop would double the tries inside it
    function: Function | None = None  # whose body it is, where there is a rule

    @cached_property
    def users(self) -> Users:
        return Users(self.body)

    def dim(self, dim: Dim) -> Dim:
        return S.substitute(dim, self.dims)

    def type(self, old: TensorType) -> TensorType:
        return TensorType(tuple(map(self.dim, old.shape)), old.dtype, self.device or old.device)

    def parameter(self, old: Value) -> Value:
        self.values[old] = Value(self.type(old.type), old.name)
        return self.values[old]

    def renewed(self, b: Builder, old: Sym, is_positive: bool = False) -> Sym:
        # The limit may mention a symbol that nothing binds any more, and whose name is about to be given again.
        limit = S.ceiling(old.limit, lambda sym: sym.kind == "bound" and sym not in self.dims)
        self.dims[old] = new = b.fresh(
            old.name.rpartition("_")[0], max(old.lo, 1) if is_positive else old.lo, self.dim(limit)
        )
        return new

    def value(self, b: Builder, old: Value) -> Value:
        if old.constant is not None and old not in self.values:
            self.values[old] = b.constant(old.constant, self.device or old.device, old.name)
        elif old.constant is None and old.contents is not None:
            return b.dims(tuple(map(self.dim, old.contents)), self.type(old.type))
        return self.values[old]

    def region(self, b: Builder, old: Region) -> list[Value]:
        for node in old.nodes:
            with b.on_behalf_of(node.origin, undo=False):  # what comes before a failure may have effects
                for before, after in zip(node.outputs, self.node(b, node), strict=True):
                    self.values[before] = views.spelt(b, after, self.type(before.type).shape)
        return [self.value(b, result) for result in old.results]

    def node(self, b: Builder, node: Node) -> Sequence[Value]:
        op = node.op
        if isinstance(op, If):
            return self.branch(b, node, op)
        if isinstance(op, Loop):
            return self.loop(b, node, op)
        inputs = [self.value(b, value) for value in node.inputs]
        if isinstance(op, ReadDim) and (known := b.known_dim(inputs[0])) is not None:
            self.dims[op.symbol] = b.abbreviated(known)
            return []
        op = op.map_dims(self.dim) if self.dims and not op.binds else op
        if isinstance(op, Check):
            b.check(op)
            return []
        op = op.placed_on(self.device) if self.device else op
        changed = self.rule(b, Match(node, op, inputs, self)) if self.rule else None
        if changed is None:
            return self.emit(b, node, op, inputs)
        return [changed] if isinstance(changed, Value) else changed

    def emit(self, b: Builder, node: Node, op: Operation, inputs: Sequence[Value]) -> Sequence[Value]:
        if isinstance(op, ReadDim):
            b.bind(inputs[0], self.renewed(b, op.symbol))
            return []
        kinds = [self.type(output.type) for output in node.outputs]
        return b.emit_all(op, inputs, kinds) if isinstance(op, Primitive) else b.append(op, inputs, kinds)

    def branch(self, b: Builder, node: Node, op: If) -> Sequence[Value]:
        condition = b.simplify(self.dim(op.condition))
        regions: list[Region] = []
        for taken, old in () if isinstance(condition, int) else ((condition, op.then), (1 - condition, op.otherwise)):
            inner = b.child()
            try:
                regions.append(inner.region([], self.region(inner, old)))
            except _FAILS_WHEN_REACHED as error:
                _fail_if(b, taken, inner, error)
                condition = int(old is op.otherwise)
                break
        if isinstance(condition, int):
            results = self.region(b, op.then if condition else op.otherwise)
            self.dims.update({each.symbol: self.dim(each.first if condition else each.second) for each in op.merges})
            return results
        merges = [
            Merge(self.renewed(b, each.symbol), self.dim(each.first), self.dim(each.second)) for each in op.merges
        ]
        kinds = [self.type(output.type) for output in node.outputs]
        return b.append(If(condition, regions[0], regions[1], tuple(merges)), [], kinds)

    def loop(self, b: Builder, node: Node, op: Loop) -> Sequence[Value]:
        starts = [self.value(b, value) for value in node.inputs[: len(op.body.params)]]
        firsts = {merge.symbol: self.dim(merge.first) for merge in op.merges}
        iterations = None if op.iterations is None else self.dim(op.iterations)
        entered = b.simplify(
            S.substitute(op.condition, {**self.dims, **firsts}) * (1 if iterations is None else S.ge(iterations, 1))
        )
        if entered != 0:
            counters = [i for i, start in enumerate(starts) if _may_count(start, op.body.params[i])]
            counters = [i for i in counters if op.body.params[i] not in self.no_counters]
            try:
                while (outputs := self.loop_with_counters(b, node, op, starts, counters)) is None:
                    pass
                return outputs
            except _FAILS_WHEN_REACHED as error:
                _fail_if(
                    b, entered, self.first_iteration(b, op, starts, firsts) if node.has_effect else b.child(), error
                )
        self.dims.update(firsts)
        stacks = [self.type(output.type) for output in node.outputs[len(starts) :]]
        return [*starts, *(full(b, stack.shape, 0, stack.dtype, stack.device) for stack in stacks)]

    def first_iteration(self, b: Builder, op: Loop, starts: Sequence[Value], firsts: Mapping[Sym, Dim]) -> Builder:
        """The body of a loop that must fail, as far as it gets."""
        inner = b.child()
        self.dims.update({**firsts, op.counter: 0})
        self.values.update(zip(op.body.params, starts))
        with contextlib.suppress(*_FAILS_WHEN_REACHED):
            self.region(inner, op.body)
        return inner

    def loop_with_counters(
        self, b: Builder, node: Node, op: Loop, starts: Sequence[Value], counters: list[int]
    ) -> list[Value] | None:
        """Rewrites a loop with some integer carries kept on the host. The others are removed from `counters`."""
        old, inner = op.body, b.child()
        inner.loops += 1
        leaders = _in_step(op.merges)
        distinct = [merge for merge in op.merges if leaders[merge.symbol] is merge.symbol]
        firsts = [self.dim(merge.first) for merge in distinct]
        counter = self.renewed(b, op.counter)
        symbols = [self.renewed(b, merge.symbol, _is_positive(merge)) for merge in distinct]
        self.dims.update({sym: self.dims[leader] for sym, leader in leaders.items()})
        outputs: dict[int, Value] = {}
        hosted: dict[int, Sym] = {}
        for i, (param, start) in enumerate(zip(old.params, starts)):
            if old.results[i] is param and self.type(param.type) == start.type:
                outputs[i] = self.values[param] = start
            elif i in counters:
                low, high = (0, 1) if start.dtype is DataType.BOOL else (-_COUNTER_LIMIT, _COUNTER_LIMIT)
                hosted[i] = b.fresh("counter", low, high)
                outputs[i] = self.values[param] = b.dims((hosted[i],), start.type)
        carried = [i for i in range(len(starts)) if i not in outputs]
        params = [self.parameter(old.params[i]) for i in carried]
        results = self.region(inner, old)

        if lost := [i for i, sym in hosted.items() if not _counts(sym, results[i])]:
            self.no_counters.update(old.params[i] for i in lost)
            counters[:] = [i for i in counters if i not in lost]
            return None
        merges = [Merge(sym, first, self.dim(each.second)) for sym, first, each in zip(symbols, firsts, distinct)]
        merges += [Merge(sym, b.read_dim(starts[i]), b.read_dim(results[i])) for i, sym in hosted.items()]
        kept = [*carried, *range(len(starts), len(results))]
        body = inner.region(params, [results[i] for i in kept])
        iterations = None if op.iterations is None else self.dim(op.iterations)
        loop = Loop(counter, iterations, self.dim(op.condition), body, tuple(merges), self.dim(op.length))
        kinds = [self.type(node.outputs[i].type) for i in kept]
        outputs.update(zip(kept, b.append(loop, [starts[i] for i in carried], kinds)))
        return [outputs[i] for i in range(len(results))]


def _fail_if(b: Builder, condition: Dim, before: Builder, error: NoxError) -> None:
    """Replaces a region that must fail. It keeps only the effects of the nodes `before` the failure."""
    if any(node.has_effect for node in before.nodes):
        control.branch(b, condition, before.region([], []), Region((), (), ()))
    b.check(Check(1 - condition, type(error), (str(error),)))


def _in_step(merges: Sequence[Merge]) -> dict[Sym, Sym]:
    """For each symbol of a loop, the first that equals it on every iteration, as the lengths of all layers' caches do.

    Those that start alike are taken to be equal until their next values tell them apart.
    """
    leaders: dict[Sym, Sym] = {}
    keys: list[object] = [(merge.first, merge.symbol.lo, merge.symbol.limit) for merge in merges]
    while True:
        firsts: dict[object, Sym] = {}
        found = {merge.symbol: firsts.setdefault(key, merge.symbol) for merge, key in zip(merges, keys)}
        if found == leaders:
            return leaders
        leaders = found
        keys = [(leaders[merge.symbol], S.substitute(merge.second, leaders)) for merge in merges]


def _is_positive(merge: Merge) -> bool:
    """As when a carry is first the prompt and then one token. Its users then need no case for an empty tensor."""
    sym = merge.symbol
    following = S.substitute(merge.second, {sym: S.maximum(sym, 1)})  # by induction
    return sym.hi > 1 and all(S.at_most(1, dim) for dim in (merge.first, following, sym.limit))


def _may_count(start: Value, param: Value) -> bool:
    if start.contents is None or param.type.numel != 1 or start.dtype not in (DataType.INT64, DataType.BOOL):
        return False
    return max(map(abs, S.bounds(start.contents[0]))) <= S.UNBOUNDED


def _counts(sym: Sym, following: Value) -> bool:
    """Whether the host knows the next value, and its steps are too small for it ever to overflow its type."""
    if following.contents is None:
        return False
    sizes = (max(map(abs, S.bounds(dim))) for dim in (following.contents[0], following.contents[0] - sym))
    return min(sizes) <= 2**20
