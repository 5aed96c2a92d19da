"""Emits one rank's part of a function, with the exchanges between its placements.

Every decision is made on the whole function, so all ranks get the same collectives in the same order. Only their
extents and their weights differ. An exchange starts as soon as its operand exists. Sums that lead to the next state
with little work, as gradients do, are collected into buckets, whose users wait until the next bucket has been started.
"""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nox import symbolic as S
from nox.ir.control import If, Loop, ReadDim
from nox.ir.graph import Function, Node, Region, Value
from nox.ops import views
from nox.ops.builder import Builder, Context
from nox.ops.collectives import Collective, Kind, Member, Move, agreed, kind_of, sent_type
from nox.ops.elementwise import full
from nox.ops.indexing import Concat
from nox.ops.primitive import Decoder, Primitive, Templated, ViewPrimitive
from nox.ops.splits import PARTIAL, WHOLE, Part, Placement, Split, Way
from nox.passes.kv_caches import require_capacity
from nox.sharding.costs import Ways, placement, target_of
from nox.sharding.sites import Sites
from nox.symbolic import Sym

BUCKET_BYTES = 16 << 20

Forms = MutableMapping[tuple[Value, Placement], Value]
"""What this rank has of each value of the whole function, by placement."""


class Exchanged(NamedTuple):
    kind: Kind
    values: Sequence[Value]
    is_in_loop: bool


@dataclass
class _Bucket:
    sums: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)  # those that wait for the sums
    states: list[Value] = field(default_factory=list)  # next values, which only the commit needs
    size_bytes: int = 0


def partition(sites: Sites, ways: Ways, member: Member) -> tuple[Function, list[Exchanged]]:
    emitter = _Emitter(sites, ways, member)
    return emitter.function(), list(emitter.exchanges.values())


class _Emitter:
    def __init__(self, sites: Sites, ways: Ways, member: Member) -> None:
        self._sites, self._ways, self._member, self._whole = sites, ways, member, sites.function
        self._of_nodes = {site.node: site for site in sites.all if site.node}
        self._caches = sites.caches
        self.exchanges: dict[Collective, Exchanged] = {}

    def function(self) -> Function:
        whole, b, forms = self._whole, Builder(Context(self._whole.domain)), dict[tuple[Value, Placement], Value]()
        b.is_reachable = False  # a check that must fail is left for `rewrite`, which knows whether it is reached
        params = self._parameters(b, forms, whole.body.params)
        self._in_buckets(b, forms)
        count, given = len(whole.output_names), len(whole.input_names)
        outputs = [self._form(b, forms, x, WHOLE) for x in whole.body.results[:count]]
        states = zip(whole.body.params[given:], whole.body.results[count:])
        body = b.region(params, [*outputs, *(self._form(b, forms, new, self._source(old)) for old, new in states)])
        declared = tuple(
            each.part(shape, self._member.rank, self._member.ranks) if isinstance(each, Split) else shape
            for shape, each in zip(whole.declared, map(self._source, whole.body.params))
        )
        return replace(whole, body=self._with_late_marks(body) if whole.updated_in_place else body, declared=declared)

    def _source(self, value: Value) -> Placement:
        return placement(self._ways, self._sites.makers.get(value))

    def _target(self, value: Value) -> Placement | None:
        wanted = [placement(self._ways, end) for end in self._sites.users[value]]
        return target_of(self._source(value), [*wanted, WHOLE] if value in self._sites.outputs else wanted)

    def _parameters(self, b: Builder, forms: Forms, olds: Sequence[Value]) -> list[Value]:
        news = [Value(self._member.type(x.type, self._source(x)), x.name) for x in olds]
        self._define(forms, olds, news)
        self._exchange(b, forms, olds)()
        return news

    def _define(self, forms: Forms, olds: Sequence[Value], news: Sequence[Value]) -> None:
        forms.update({(old, self._source(old)): new for old, new in zip(olds, news, strict=True)})

    def _exchange(self, b: Builder, forms: Forms, values: Iterable[Value]) -> Callable[[], None]:
        """Starts the exchanges that these values need, as few as can be. The function that it returns ends them."""
        groups: dict[tuple[Kind, object, str], dict[Value, Move]] = defaultdict(dict)
        for x in values:
            if (target := self._target(x)) is not None:
                source = self._source(x)
                key = kind_of(source, target), sent_type(x.dtype, source), x.device
                groups[key][x] = Move(self._form(b, forms, x, source), x.type, source, target)
        endings = []
        for (kind, *_), moves in groups.items():
            origin = tuple(dict.fromkeys(name for x in moves for name in (x.producer.origin[:1] if x.producer else ())))
            with b.on_behalf_of(origin):
                endings.append((origin, moves, self._member.start(b, list(moves.values()))))
            self._note(b, Exchanged(kind, list(moves), b.loops > 0))

        def end() -> None:
            for origin, moves, ending in endings:
                with b.on_behalf_of(origin[:1]):
                    forms.update({(x, move.target): new for (x, move), new in zip(moves.items(), ending())})

        return end

    def _note(self, b: Builder, exchanged: Exchanged) -> None:
        self.exchanges[next(node.op for node in reversed(b.nodes) if isinstance(node.op, Collective))] = exchanged

    def _form(self, b: Builder, forms: Forms, value: Value, wanted: Placement) -> Value:
        """It needs no exchange by now, except for a weight that is split: that is gathered where it is used."""
        source = self._source(value)
        if (value, wanted) in forms:
            return forms[value, wanted]
        if value.is_literal and wanted == source:
            return self._member.taken(b, value, wanted)
        if source == WHOLE:
            found = self._made_anew(b, forms, value, wanted)
        elif value.is_literal and (value, self._target(value)) not in forms:
            self._exchange(b, forms, [value])()
            return self._form(b, forms, value, wanted)
        else:
            found = None
        whole = value if value.is_literal and source == WHOLE else forms[value, WHOLE]
        forms[value, wanted] = found or self._member.taken(b, whole, wanted)
        return forms[value, wanted]

    def _made_anew(self, b: Builder, forms: Forms, value: Value, wanted: Placement) -> Value | None:
        """The part of a view as a view of a part, so that later passes still see a broadcast or quantised weights."""
        maker = self._sites.makers.get(value)
        node = maker.site.node if maker else None
        if maker and node and isinstance(wanted, Split) and isinstance(node.op, ViewPrimitive | Decoder):
            for way in filter(None, (each.way_with(maker.place, wanted) for each in maker.site.factors)):
                with b.on_behalf_of(node.origin):
                    return self._part(b, forms, node, way)[0]
        return None

    def _part(self, b: Builder, forms: Forms, node: Node, way: Way) -> Sequence[Value]:
        assert isinstance(node.op, Primitive)
        member, wholes = self._member, [x.type for x in (*node.inputs, *node.outputs)]
        inputs = [self._form(b, forms, x, each) for x, each in zip(node.inputs, way)]
        kinds = [member.type(x.type, each) for x, each in zip(node.outputs, way[len(inputs) :])]
        split = next((each for each in way if isinstance(each, Split)), None)
        if split is None:
            return b.emit_all(node.op, inputs, kinds)
        if split.share(member.rank, member.ranks) == 0 and not isinstance(node.op, ViewPrimitive | Concat):
            if way[0] == PARTIAL:
                return inputs[:1]
            return [full(b, x.shape, -0.0 if x.dtype.is_float else 0, x.dtype, x.device) for x in kinds]
        results = node.op.emit_part(Part(b, inputs, kinds, wholes, way, member.rank, member.ranks))
        return [views.spelt(b, x, kind.shape) for x, kind in zip(results, kinds)]

    def _node(self, b: Builder, forms: Forms, node: Node) -> None:
        op = node.op
        with b.on_behalf_of(node.origin):
            if isinstance(op, If | Loop):
                self._define(forms, node.outputs, self._control(b, forms, node, op))
                return
            if isinstance(op, Concat) and node.output in self._caches:  # on every rank, whatever its passes then find
                require_capacity(b, self._caches[node.output], node.output.shape[op.axis])
            if way := self._ways.get(self._of_nodes[node]):
                self._define(forms, node.outputs, self._part(b, forms, node, way))
                return
            inputs = [self._form(b, forms, x, WHOLE) for x in node.inputs]
            if isinstance(op, ReadDim) and not node.inputs[0].is_literal:
                inputs = [agreed(b, inputs[0])]
                self._note(b, Exchanged("all_reduce", node.inputs, b.loops > 0))
            self._define(forms, node.outputs, b.append(op, inputs, [x.type for x in node.outputs]))

    def _control(self, b: Builder, forms: Forms, node: Node, op: If | Loop) -> Sequence[Value]:
        ends = [self._sites.makers[x].site for x in node.outputs]
        ways = [self._ways.get(site, (WHOLE,) * 2) for site in ends]

        def region(old: Region) -> Region:
            inner, scope = b.child(), ChainMap({}, forms)
            inner.loops += isinstance(op, Loop)
            params = self._parameters(inner, scope, old.params)
            for each in old.nodes:
                self._node(inner, scope, each)
                self._exchange(inner, scope, each.outputs)()
            return inner.region(params, [self._form(inner, scope, x, way[0]) for x, way in zip(old.results, ways)])

        starts = [self._form(b, forms, x, way[0]) for x, _, way in zip(node.inputs, op.regions[0].params, ways)]
        kinds = [self._member.type(x.type, self._source(x)) for x in node.outputs]
        return b.append(node.map_regions(region).op, starts, kinds)

    def _in_buckets(self, b: Builder, forms: Forms) -> None:
        """Emits the nodes of the function's own region."""
        body, count = self._whole.body, len(self._whole.output_names)
        nexts = set(body.results[count:])
        may_wait = _leading_to(body.nodes, lambda node: not nexts.isdisjoint(node.outputs)) | nexts
        may_wait -= _leading_to(body.nodes, _is_urgent)
        if any(node.has_effect for node in body.nodes):  # a check of indices must stay ahead of later effects
            may_wait -= _leading_to(body.nodes, _can_fail)
        filling, waiting, unfinished = _Bucket(), set[Value](), list[Callable[[], None]]()

        def emit(node: Node, bucket: _Bucket, takes_sums: bool) -> None:
            self._node(b, forms, node)
            for x in filter(self._target, node.outputs):
                if x in may_wait and all(end.site.node is None for end in self._sites.users[x]):
                    bucket.states.append(x)
                elif x in may_wait and takes_sums and self._source(x) == PARTIAL:
                    bucket.sums.append(x)
                    waiting.add(x)
                else:
                    self._exchange(b, forms, [x])()
                    continue
                bucket.size_bytes += self._sites.max_bytes(x)

        def use(bucket: _Bucket, end: Callable[[], None]) -> None:
            end()
            for node in bucket.nodes:
                emit(node, bucket, takes_sums=False)
            unfinished.append(self._exchange(b, forms, bucket.states))

        def start(bucket: _Bucket) -> None:
            end, earlier = self._exchange(b, forms, bucket.sums), unfinished[:]
            unfinished.clear()
            for finish in earlier:
                finish()
            unfinished.append(lambda: use(bucket, end))

        for node in body.nodes:
            if waiting.isdisjoint(node.inputs):
                emit(node, filling, takes_sums=True)
            else:
                filling.nodes.append(node)
                waiting.update(node.outputs)
            if filling.size_bytes >= BUCKET_BYTES:
                start(filling)
                filling = _Bucket()
        start(filling)
        while unfinished:
            unfinished.pop(0)()

    def _with_late_marks(self, body: Region) -> Region:
        """Marks the collectives behind the last that a check, an index or a shape needs."""
        whole = self._whole
        shapes = S.symbols(*(n for x in whole.body.results for n in x.shape))
        needed = _leading_to(whole.body.nodes, lambda node: _can_fail(node) or not shapes.isdisjoint(node.op.binds))
        needed |= {x for node in whole.body.nodes if _can_fail(node) or node in needed for x in _inside(node)}

        def is_needed(node: Node) -> bool:
            inner = Region((), (node,), ()).walk()
            values = (x for each in inner if isinstance(each.op, Collective) for x in self.exchanges[each.op].values)
            return not needed.isdisjoint(values) or (node.has_effect and _can_fail(node))

        def late(node: Node) -> Node:
            if isinstance(node.op, Collective):
                changed = replace(node, op=replace(node.op, is_late=True))
                node.output.producer = changed
                return changed
            return node.map_regions(lambda part: replace(part, nodes=tuple(map(late, part.nodes))))

        first = max((i + 1 for i, node in enumerate(body.nodes) if is_needed(node)), default=0)
        return replace(body, nodes=(*body.nodes[:first], *map(late, body.nodes[first:])))


def _is_urgent(node: Node) -> bool:
    """Whether what it reads must not wait in a bucket."""
    return not isinstance(node.op, Primitive) or isinstance(node.op, Templated)


def _can_fail(outer: Node) -> bool:
    for node in Region((), (outer,), ()).walk():
        op = node.op
        if (op.can_fail and (op.has_effect or op.unchecked() != op)) or (
            isinstance(op, Loop) and op.iterations is None
        ):
            return True
    return False


def _inside(outer: Node) -> list[Value]:
    nodes = list(Region((), (outer,), ()).walk())
    regions = (region for node in nodes for region in node.op.regions)
    return [
        *(x for node in nodes for x in node.inputs),
        *(x for each in regions for x in (*each.params, *each.results)),
    ]


def _leading_to(nodes: Sequence[Node], is_goal: Callable[[Node], bool]) -> set[Value | Sym | Node]:
    """The goals, and the nodes, values and host integers that they depend on."""
    found: set[Value | Sym | Node] = set()
    for node in reversed(nodes):
        if is_goal(node) or not found.isdisjoint((*node.outputs, *node.op.binds)):
            found.update((node, *node.inputs, *node.symbols))
    return found
