"""Finds the states and carries that are only ever appended to, and stores each with its growing axis outermost.

The strides of such a cache do not depend on its length, so each value that it takes is a prefix of the next, and all
can lie in one buffer. A cache is traced back from its next value, so its appends follow each other on every path, and
none overwrites a value that exists already: older values stay readable, and any other concat onto them is a copy.

A state's last step may be an If of which only one branch appends. The other's result then gets a buffer of its own,
which the commit copies over the cache if that branch ran.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from nox import symbolic as S
from nox.errors import DomainError
from nox.ir.control import If, Loop
from nox.ir.graph import Function, Node, Region, Value
from nox.ir.users import Users
from nox.ops import views
from nox.ops.builder import Builder, Context
from nox.ops.control import state_out_of_range
from nox.ops.elementwise import Copy
from nox.ops.indexing import Append, Concat
from nox.passes.rewrite import rewrite
from nox.symbolic import Dim, Sym

Members = dict[Value, int]
"""Values, each with its growing axis."""


class Replacement(NamedTuple):
    value: Value  # the state's next value, which is a member, but lies in a buffer of its own
    region: int  # the branch of its If that does not append
    condition: Dim  # of the If


@dataclass(frozen=True, eq=False)
class Cache:
    root: Value  # the state or the carry, as a parameter
    members: Members  # the root, and all that is made from it on the way to its next value, or its last
    owner: str | Node  # the state's name, or the carry's Loop
    replacement: Replacement | None = None


def find_caches(function: Function, stored: bool = False) -> dict[Value, Cache]:
    """The cache that each value belongs to. With `stored`, only those that `store_caches` made and are still whole.

    A carry that continues a state or an outer carry is part of that cache.
    """
    tracer, found = _Tracer(function, stored), {}
    for owner, root, following in _roots(function):
        members, replacement = None if root in found else tracer.cycle(root, following), None
        if members is None and isinstance(owner, str):
            members, replacement = tracer.cycle_in_one_branch(root, following)
        if members and any(value.made_by(Concat) for value in members):
            if isinstance(owner, Node):
                if S.symbols(*_without(root.shape, members[root])).intersection(owner.op.binds):
                    continue  # its rows have no shape until the loop starts
                members[owner.outputs[owner.op.regions[0].params.index(root)]] = members[root]
            found.update(dict.fromkeys(members, Cache(root, members, owner, replacement)))
    return found


def store_caches(function: Function) -> Function:
    caches = find_caches(function)
    if not caches:
        return function
    states = dict(_states(function, function.body.params))
    axes = {name: caches[param].members[param] for name, param in states.items() if param in caches}
    targets = [*[None] * len(function.output_names), *states.values()]
    body = _Twins(caches).region(Builder(Context(function.domain)), function.body, targets)
    replaced = frozenset(name for name in axes if caches[states[name]].replacement)
    return rewrite(replace(function, body=body, growing_axes=axes, replaceable_caches=replaced))


def _states(function: Function, values: Sequence[Value]) -> Iterator[tuple[str, Value]]:
    return zip(function.state_names, values[len(values) - len(function.state_names) :])


def _roots(function: Function) -> Iterator[tuple[str | Node, Value, Value]]:
    """Each state and carry with its next value, outer ones first."""
    body = function.body
    for (name, param), (_, result) in zip(_states(function, body.params), _states(function, body.results)):
        yield name, param, result
    for node in body.walk():
        if isinstance(node.op, Loop):
            yield from ((node, *pair) for pair in zip(node.op.body.params, node.op.body.results))


class _Tracer:
    def __init__(self, function: Function, stored: bool) -> None:
        self._function, self._stored = function, stored

    @cached_property
    def _producers(self) -> dict[Value, Node]:
        return {value: node for node in self._function.body.walk() for value in node.outputs}

    @cached_property
    def _users(self) -> Users:
        return Users(self._function)

    def cycle_in_one_branch(self, param: Value, following: Value) -> tuple[Members | None, Replacement | None]:
        """For a next value that an If makes for the state alone: no user could tell in which buffer it lies."""
        node = self._producers.get(following)
        if node is None or not isinstance(node.op, If) or len(self._users.of(following)) > 1:
            return None, None
        for other, region in ((1, node.op.then), (0, node.op.otherwise)):
            members = self.cycle(param, region.results[node.outputs.index(following)])
            if members and _without(following.shape, members[param]) == _without(param.shape, members[param]):
                return members | {following: members[param]}, Replacement(following, other, node.op.condition)
        return None, None

    def cycle(self, param: Value, following: Value) -> Members | None:
        """The values from a parameter to its next value, if nothing happens on the way but appends."""
        changed = [axis for axis, (old, new) in enumerate(zip(param.shape, following.shape)) if old != new]
        if len(changed) != 1 or not (self._stored or isinstance(param.shape[changed[0]], Sym)):
            return None
        members: Members = {}
        first = self._back(following, changed[0], members)
        return members | {param: changed[0]} if first == (param, changed[0]) else None

    def _back(self, value: Value, axis: int, members: Members, within: Region | None = None) -> tuple[Value, int]:
        """Follows a value back as far as it goes, or until it has left a region, and notes what it passes."""
        own = set(within.nodes) if within else None
        while (node := self._producers.get(value)) and (own is None or node in own):
            if (earlier := self._before(node, value, axis, members)) is None:
                break
            members[value] = axis
            value, axis = earlier
        return value, axis

    def _before(self, node: Node, value: Value, axis: int, members: Members) -> tuple[Value, int] | None:
        """The value that this one continues."""
        op, place = node.op, node.outputs.index(value)
        if isinstance(op, If):
            first, second = (self._back(each.results[place], axis, members, each) for each in op.regions)
            return first if first == second else None
        if isinstance(op, Loop):
            inner = place < len(op.body.params) and self.cycle(op.body.params[place], op.body.results[place])
            if not inner or inner[op.body.params[place]] != axis:
                return None
            members.update(inner)
            return node.inputs[place], axis
        if isinstance(op, Append if self._stored else Concat):
            return (node.inputs[0], axis) if op.axis == axis else None
        source = None if self._stored else _axis_before_view(node, axis)
        return None if source is None else (node.inputs[0], source)


def _axis_before_view(node: Node, axis: int) -> int | None:
    """Where an axis was before a view that keeps it whole, and keeps the order of the elements along the others.

    A slice is taken to respell those others. Nothing on a cache's way adds to them, so one that crops them fails a
    check of shapes in any case.
    """
    op, shape = node.op, node.outputs[0].shape
    if isinstance(op, Copy):
        return axis
    if isinstance(op, views.Slice):
        is_plain = set(op.starts) == {0} and set(op.steps) == {1}
        return axis if is_plain and node.inputs[0].shape[axis] == shape[axis] else None
    if isinstance(op, views.Transpose):
        others = [old for new, old in enumerate(op.axes) if new != axis and shape[new] != 1]
        return op.axes[axis] if others == sorted(others) else None
    if isinstance(op, views.Reshape):
        source, outer = node.inputs[0].shape, S.product(shape[:axis])
        return next((i for i, n in enumerate(source) if n == shape[axis] and S.product(source[:i]) == outer), None)
    return None


class _Twins:
    """Gives each member of a cache a twin that is `[length, *row]`, and makes the member a view of its twin.

    That changes the types of parameters and carries, which no rule of `rewrite` can.
    """

    def __init__(self, caches: dict[Value, Cache]) -> None:
        self._caches = caches
        self._twins: dict[Value, Value] = {}

    def region(self, b: Builder, old: Region, targets: Sequence[Value | None]) -> Region:
        """`targets` are the values that the results become."""
        b.is_reachable = False  # a check that must fail is left for `rewrite`, which knows whether it is reached
        params = [self._new_twin(param) for param in old.params]
        self._expose(b, old.params)
        for node in old.nodes:
            with b.on_behalf_of(node.origin):
                self._node(b, node)
        return b.region(params, [self._result(b, x, target) for x, target in zip(old.results, targets)])

    def _result(self, b: Builder, x: Value, target: Value | None) -> Value:
        cache = None if target is None else self._caches.get(target)
        if target is None or cache is None:
            return x
        if cache.replacement and cache.replacement.value is target and x not in cache.members:
            return _as_stored(b, x, cache.members[target], cache)
        return self._twins[x]

    def _node(self, b: Builder, node: Node) -> None:
        op = node.op
        if isinstance(op, If | Loop):
            starts = [self._start(b, start, carry) for start, carry in zip(node.inputs, op.regions[0].params)]
            op = node.map_regions(lambda part: self.region(b.child(), part, node.outputs)).op
            b.nodes.append(node.with_regions(op, starts, [self._new_twin(output) for output in node.outputs]))
            self._expose(b, node.outputs)
        elif not node.outputs or node.outputs[0] not in self._caches:
            b.nodes.append(node)
        elif isinstance(op, Concat):
            cache = self._caches[node.output]
            capacity = require_capacity(b, cache, node.output.shape[op.axis])
            rows = [_as_stored(b, part, op.axis, cache) for part in node.inputs[1:]]
            kind = node.output.type.with_shape((node.output.shape[op.axis], *_row(cache)))
            (self._twins[node.output],) = b.append(Append(0, capacity), [self._twins[node.inputs[0]], *rows], [kind])
            self._expose(b, node.outputs)
        else:
            self._twins[node.output] = self._twins[node.inputs[0]]
            b.nodes.append(node)

    def _start(self, b: Builder, start: Value, carry: Value) -> Value:
        cache = self._caches.get(carry)
        if cache is None:
            return start
        return _as_stored(b, start, cache.members[carry], cache) if cache.root is carry else self._twins[start]

    def _new_twin(self, value: Value) -> Value:
        if cache := self._caches.get(value):
            length = value.shape[cache.members[value]]
            self._twins[value] = Value(value.type.with_shape((length, *_row(cache))), value.name)
        return self._twins.get(value, value)

    def _expose(self, b: Builder, values: Sequence[Value]) -> None:
        for value in filter(self._caches.__contains__, values):
            axis = self._caches[value].members[value]
            moved = views.reshape(b, self._twins[value], (value.shape[axis], *_without(value.shape, axis)))
            b.nodes.append(Node(views.Reshape(value.shape), (views.move_axis(b, moved, 0, axis),), (value,), ()))


def _without(shape: Sequence[Dim], axis: int) -> tuple[Dim, ...]:
    return (*shape[:axis], *shape[axis + 1 :])


def _row(cache: Cache) -> tuple[Dim, ...]:
    return _without(cache.root.shape, cache.members[cache.root])


def _as_stored(b: Builder, value: Value, axis: int, cache: Cache) -> Value:
    return views.reshape(b, views.move_axis(b, value, axis, 0), (value.shape[axis], *_row(cache)))


def require_capacity(b: Builder, cache: Cache, length: Dim) -> Dim:
    """The check at the end of the call or the iteration would come too late for the buffer. Returns the capacity."""
    axis = cache.members[cache.root]
    dim = cache.root.shape[axis]
    assert isinstance(dim, Sym)
    if isinstance(cache.owner, str):
        capacity: Dim = dim.hi
        problem = state_out_of_range(cache.owner, axis, dim, length)
    else:
        capacity = S.ceiling(dim.limit)
        problem = (f"axis {axis} of a carry reaches ", length, ", past its bound of ", capacity, "; raise the bound")
    with b.on_behalf_of(() if isinstance(cache.owner, str) else cache.owner.origin):
        b.require(S.le(length, capacity), *problem, error=DomainError)
    return capacity
