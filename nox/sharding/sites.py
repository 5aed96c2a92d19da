"""A function as a flat graph of the places at which work or memory can be divided, each with its size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nox import symbolic as S
from nox.ir.control import If, Loop
from nox.ir.graph import Function, Node, Region, Value
from nox.ops.elementwise import Cast
from nox.ops.indexing import Gather
from nox.ops.primitive import Decoder, Primitive, Templated, ViewPrimitive
from nox.ops.splits import Along, Factor, common_axes, factor
from nox.passes.kv_caches import find_caches
from nox.symbolic import Dim, Sym

_ELEMENT_WORK = 4  # operations that one element of a pass over memory takes as long as
_LONGEST_TYPICAL = 2**20  # of an extent that hardly anything bounds
_ENDLESS_ITERATIONS = 16


@dataclass(frozen=True, eq=False)
class Site:
    """A node, a weight, a state, or a place where values meet: a result of an If, or a carry or a stack of a Loop."""

    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    factors: tuple[Factor, ...] = ()
    node: Node | None = None
    work: float = 0  # operations in a typical call
    held_bytes: int = 0

    @property
    def values(self) -> tuple[Value, ...]:
        return (*self.operands, *self.results)

    @property
    def is_heavy(self) -> bool:
        return self.held_bytes > 0 or (self.node is not None and isinstance(self.node.op, Templated))


class End(NamedTuple):
    site: Site
    place: int  # among its values


class Sites:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.all: list[Site] = []
        self.makers: dict[Value, End] = {}
        self.users: dict[Value, list[End]] = defaultdict(list)
        self.repeats: dict[Value, float] = {}  # how often a typical call makes a value, if more than once
        self.held_whole: set[Value] = set()  # states whose users may still take parts of them
        self.caches = find_caches(function)
        lengths = (x.shape[cache.members[x]] for x, cache in self.caches.items())
        self._typical = {n: min(-(-n.hi // 2), _LONGEST_TYPICAL) for n in lengths if isinstance(n, Sym)}  # half full
        body, given, count = function.body, len(function.input_names), len(function.output_names)
        self.outputs = set(body.results[:count])
        self._states = set(body.params[given:])
        self._region(body, 1)
        for old, new in zip(body.params[given:], body.results[count:]):
            fixed = (x for x in common_axes([new.type, old.type]) if isinstance(x.size, int))
            self._add([new], [old], fixed, held_bytes=self.max_bytes(old))
        self._weights()

    def typical(self, dim: Dim) -> int:
        """Each symbol is a third of the way up its range, on a logarithmic scale: small calls are the hard ones."""
        for sym in S.symbols(dim) - self._typical.keys():
            low, high = max(sym.lo, 1), max(min(sym.hi, _LONGEST_TYPICAL), 1)
            self._typical[sym] = min(round(low * (high / low) ** (1 / 3)), sym.hi)
        return max(S.evaluate(dim, self._typical), 1)

    def typical_share(self, sym: Sym) -> float:
        """Of its greatest value."""
        return self.typical(sym) / max(sym.hi, 1)

    def typical_bytes(self, value: Value) -> int:
        return self.typical(value.type.numel) * value.dtype.itemsize

    def max_bytes(self, value: Value) -> int:
        return self.function.domain.maximum(value.type.numel) * value.dtype.itemsize

    def is_weight(self, value: Value) -> bool:
        """Whether it is a matrix that lasts from call to call: a constant or a state."""
        return (value.constant is not None or value in self._states) and sum(n != 1 for n in value.shape) > 1

    def with_views(self, values: Iterable[Value]) -> dict[Value, None]:
        """These values, and those that only show them in another form."""
        found = dict.fromkeys(values)
        pending = list(found)
        while pending:
            for site, _ in self.users[pending.pop()]:
                if (
                    site.node
                    and isinstance(site.node.op, ViewPrimitive | Decoder | Cast)
                    and site.results[0] not in found
                ):
                    pending += site.results
                    found[site.results[0]] = None
        return found

    def _add(
        self, operands: Sequence[Value], results: Sequence[Value], factors: Iterable[Factor], **rest: object
    ) -> None:
        types = [x.type for x in (*operands, *results)]
        usable = tuple(x for x in factors if x.fits(types) and can_be_dealt(x.size))
        site = Site(tuple(operands), tuple(results), usable, **rest)  # type: ignore[arg-type]
        self.all.append(site)
        for place, value in enumerate(site.values):
            if place < len(operands):
                self.users[value].append(End(site, place))
            else:
                self.makers[value] = End(site, place)

    def _region(self, region: Region, repeats: float) -> None:
        for node in region.nodes:
            op = node.op
            self.repeats.update(dict.fromkeys(node.outputs, repeats))
            if isinstance(op, If):
                self._region(op.then, repeats)
                self._region(op.otherwise, repeats)
                for *results, output in zip(op.then.results, op.otherwise.results, node.outputs):
                    self._add(results, [output], common_axes([x.type for x in (*results, output)]))
            elif isinstance(op, Loop):
                self._loop(node, op, repeats)
            else:
                types = [x.type for x in (*node.inputs, *node.outputs)]
                has_elements = isinstance(op, Primitive) and all(x.numel != 0 for x in types)
                factors = op.factors(*types) if isinstance(op, Primitive) and has_elements else ()
                self._add(node.inputs, node.outputs, factors, node=node, work=self._work(node) * repeats)

    def _loop(self, node: Node, op: Loop, repeats: float) -> None:
        body, count = op.body, len(op.body.params)
        repeats *= _ENDLESS_ITERATIONS if op.iterations is None else self.typical(op.iterations)
        self.repeats.update(dict.fromkeys(body.params, repeats))
        self._region(body, repeats)
        for values in zip(node.inputs, body.results, body.params, node.outputs):
            self._add(values[:2], values[2:], common_axes([x.type for x in values]))
        for row, stack in zip(body.results[count:], node.outputs[count:]):
            self._add([row], [stack], (factor(n, axis, axis + 1) for axis, n in enumerate(row.shape)))

    def _work(self, node: Node) -> float:
        op = node.op
        if not isinstance(op, Primitive) or isinstance(op, ViewPrimitive) or op.is_rematerialised:
            return 0
        swept = node.outputs if isinstance(op, Gather) else (*node.outputs, *node.inputs[:1])
        work = _ELEMENT_WORK * max(self.typical(x.type.numel) for x in swept)
        if isinstance(op, Templated):
            work += 2 * self.typical(op.multiplications([x.shape for x in node.inputs], node.output.shape))
        return work

    def _weights(self) -> None:
        """Views of one matrix, such as a tied embedding and output head, are one site."""
        views: dict[Hashable, list[Value]] = defaultdict(list)
        for value in [x for x in self.users if x.constant is not None and self.is_weight(x)]:
            layout = _layout(value)
            is_distinct = len(layout) == sum(n != 1 for n in value.shape)
            views[(value.constant.data_ptr(), *sorted(layout)) if is_distinct else value].append(value)  # type: ignore[union-attr]
        for alike in views.values():
            layouts = list(map(_layout, alike))
            factors = (Factor(key[1], tuple(Along(each[key]) for each in layouts)) for key in layouts[0])
            users = (end.site for x in self.with_views(alike) for end in self.users[x])
            rereads = sum(self.repeats[x.results[0]] - 1 for x in users if x.node and x.is_heavy)  # as in decoding
            work = _ELEMENT_WORK * self.typical(alike[0].type.numel) * rereads
            self._add([], alike, factors, work=work, held_bytes=self.max_bytes(alike[0]))


def can_be_dealt(size: Dim) -> bool:
    """An extent that a branch or a loop binds has a value only in parts of the function."""
    return S.bounds(size)[1] > 1 and all(sym.kind == "dim" for sym in S.symbols(size))


def _layout(weight: Value) -> dict[tuple[int, int], int]:
    """Its axes, by their strides and extents."""
    assert weight.constant is not None
    pairs = zip(weight.constant.stride(), weight.constant.shape)
    return {pair: axis for axis, pair in enumerate(pairs) if pair[1] != 1}
