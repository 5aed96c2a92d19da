"""Builds If and Loop nodes: checks that their parts agree, and finds the extents that only the run decides."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from nox import limits
from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import DomainError, ShapeError
from nox.ir.control import If, Loop, Merge
from nox.ir.data_sizes import has_natural_bound
from nox.ir.graph import Region, TensorType, Value
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.elementwise import cast
from nox.symbolic import Dim, Shape, Sym


def truth(b: Builder, value: Value) -> Dim:
    """The condition that one bool or integer element holds."""
    if value.dtype.is_float:
        raise ShapeError(f"{b.where}a condition is one bool or integer element, not {value.type}; compare it first")
    b.require(S.eq(value.type.numel, 1), "a condition has one element, but this has shape ", *views.spell(value.shape))
    return b.simplify(b.read_dim(cast(b, views.reshape(b, value, ()), DataType.BOOL), stem="holds"))


def inline(b: Builder, region: Region) -> list[Value]:
    """Makes the nodes of a region that has no parameters part of `b`."""
    b.nodes.extend(region.nodes)
    return list(region.results)


def branch(b: Builder, condition: Dim, then: Region, otherwise: Region) -> list[Value]:
    """The results of `then` where the condition holds, and else those of `otherwise`."""
    if isinstance(condition, int):
        return inline(b, then if condition else otherwise)
    if len(then.results) != len(otherwise.results):
        counts = f"{len(then.results)} and {len(otherwise.results)}"
        raise ShapeError(f"{b.where}the branches give {counts} outputs; both must give the same number")
    local = then.binds | otherwise.binds
    merges: dict[tuple[Dim, Dim], Merge] = {}

    def merged(first: Dim, second: Dim) -> Dim:
        if first == second and not S.symbols(first) & local:
            return first
        if (first, second) not in merges:
            limit = S.maximum(*(S.ceiling(dim, local.__contains__) for dim in (first, second)))
            low = max(0, min(S.bounds(first)[0], S.bounds(second)[0]))
            merges[first, second] = Merge(b.fresh("length", low, limit), first, second)
            formula = b.context.spelt_out(first, local)
            if formula == b.context.spelt_out(second, local) and not S.symbols(formula) & local:
                b.context.abbreviations[merges[first, second].symbol] = formula  # each branch had a name for it
        return merges[first, second].symbol

    results: dict[int, Value] = {}
    computed: dict[int, TensorType] = {}
    for i, (x, y) in enumerate(zip(then.results, otherwise.results)):
        if (x.rank, x.dtype, x.device) != (y.rank, y.dtype, y.device):
            raise ShapeError(
                f"{b.where}output {i} is {x.type} in the then branch but {y.type} in the else branch; "
                "they may differ in length, but not in rank, type or device"
            )
        if x is y:
            results[i] = x
        elif x.contents and y.contents and x.shape == y.shape and not (x.symbols | y.symbols) & local:
            results[i] = b.dims(tuple(S.select(condition, p, q) for p, q in zip(x.contents, y.contents)), x.type)
        else:
            computed[i] = x.type.with_shape(list(map(merged, x.shape, y.shape)))
    kept = [Region((), region.nodes, tuple(region.results[i] for i in computed)) for region in (then, otherwise)]
    op = If(condition, kept[0], kept[1], tuple(merges.values()))
    results.update(zip(computed, b.append(op, [], list(computed.values()))))
    return [results[i] for i in range(len(then.results))]


def state_out_of_range(key: str, axis: int, dim: Sym, extent: Dim) -> tuple[str | Dim, ...]:
    """The message for a state, such as a full cache, whose extent has left the range of its dim."""
    allowed = f"the domain allows {dim} only from {dim.lo} to {dim.hi}"
    way_out = "call reset_state, or compile with a wider domain"
    return f"the state {key!r} reaches ", extent, f" on axis {axis}, but {allowed}; {way_out}"


class LoopBuilder:
    """A loop whose body is being built, in `body`, from `carries` and `counter`.

    `iterations` is the upper limit, or None for no limit; none runs unless the condition `enter` holds.
    `growth` gives the largest extent of each (carry, axis) that changes from iteration to iteration.
    """

    def __init__(
        self,
        b: Builder,
        starts: Sequence[Value],
        iterations: Dim | None,
        enter: Dim = 1,
        growth: Mapping[tuple[int, int], Dim] | None = None,
    ) -> None:
        self._outer, self._starts, self._enter = b, list(starts), enter
        self.iterations = iterations
        self.body = b.child()
        self.body.loops += 1
        limits.require_nesting(0, self.body.loops, b.where)
        self.body.is_reachable &= b.simplify(enter * (1 if iterations is None else S.ge(iterations, 1))) != 0
        self.counter = b.fresh(
            "iteration", 0, S.UNBOUNDED if iterations is None else S.minimum(iterations, S.UNBOUNDED) - 1
        )
        self._extents = {place: b.fresh("length", 0, limit) for place, limit in (growth or {}).items()}
        self.carries: list[Value] = []
        for i, start in enumerate(starts):
            shape = [self._extents.get((i, axis), n) for axis, n in enumerate(start.shape)]
            self.carries.append(Value(start.type.with_shape(shape), start.name))
            self._require_capacity(b, i, start)

    def finish(
        self, nexts: Sequence[Value], collected: Sequence[Value] = (), proceed: Dim = 1, capacity: int | None = None
    ) -> list[Value]:
        """Ends the body, and returns the last carries and then the stacks of collected values.

        The loop ends early once `proceed` fails. `capacity` bounds the stacks where the iteration count does not.
        """
        b = self._outer
        nexts = [self._next(i, value) for i, value in enumerate(nexts)]
        merges = [Merge(n, self._starts[i].shape[axis], nexts[i].shape[axis]) for (i, axis), n in self._extents.items()]
        condition = self._enter
        if proceed != 1:
            condition = b.fresh("running", 0, 1)
            merges.append(Merge(condition, self._enter, proceed))
        length = self._stack_length(merges, condition, capacity) if collected else 0
        collected = [self._unabbreviated(value) for value in collected]
        body = self.body.region(self.carries, [*nexts, *collected])
        varying = body.binds | {self.counter, *self._extents.values()}
        for value in collected:
            if S.symbols(*value.shape) & varying:
                raise ShapeError(
                    f"{b.where}a collected value, {value.type}, changes its shape from iteration to iteration"
                )
        stacks = [value.type.with_shape((length, *value.shape)) for value in collected]
        op = Loop(self.counter, self.iterations, condition, body, tuple(merges), length)
        return list(b.append(op, self._starts, [*(carry.type for carry in self.carries), *stacks]))

    def spelt_out(self, shape: Shape) -> Shape:
        """A shape without the abbreviations that the body made, which hide how it follows from the carries."""
        own = self.body.region([], []).binds if self.body.context.abbreviations else set()
        return tuple(self.body.context.spelt_out(n, own) for n in shape)

    def _next(self, i: int, value: Value) -> Value:
        carry = self.carries[i]
        if (value.rank, value.dtype, value.device) != (carry.rank, carry.dtype, carry.device):
            raise ShapeError(
                f"{self.body.where}carry {i} enters the body as {carry.type} but leaves it as {value.type}; "
                "it must keep its rank, type and device"
            )
        self._require_capacity(self.body, i, value)
        shape = [value.shape[axis] if (i, axis) in self._extents else n for axis, n in enumerate(carry.shape)]
        problem = f"carry {i} changes its shape in the body (declare an axis that grows with Loop.grow)"
        return views.conform(self.body, value, shape, problem)

    def _unabbreviated(self, value: Value) -> Value:
        """A stack's shape is needed outside the body, where the symbols that stand for long formulas have no value."""
        shape = self.spelt_out(value.shape)
        return views.conform(self.body, value, shape) if shape != value.shape else value

    def _require_capacity(self, b: Builder, i: int, value: Value) -> None:
        for axis, n in enumerate(value.shape):
            if (i, axis) in self._extents:
                limit = self._extents[i, axis].limit
                problem = (f"axis {axis} of carry {i} reaches ", n, ", past its bound of ", limit, "; raise the bound")
                b.require(S.le(n, limit), *problem, error=DomainError)

    def _stack_length(self, merges: list[Merge], condition: Dim, capacity: int | None) -> Dim:
        most = S.UNBOUNDED if self.iterations is None else S.maximum(self.iterations, 0)
        if capacity is None and not has_natural_bound(most):
            capacity = self._outer.context.max_data_dim
        if capacity is not None:
            problem = f"the loop collects more than {capacity} values, which is its bound; raise the bound"
            self.body.require(S.lt(self.counter, capacity), problem, error=DomainError)
            most = S.minimum(most, capacity)
        if condition == 1 and self.iterations is not None:
            return most
        merges.append(Merge(self._outer.fresh("count", 0, most), 0, self.counter + 1))
        return merges[-1].symbol
