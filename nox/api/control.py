"""`If` and `Loop`."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self

from nox import symbolic as S
from nox.api import scope
from nox.api.graph import Graph
from nox.api.growth import ANY_LENGTH, Place, growth_limits
from nox.api.journal import Journal, journaled
from nox.api.tensor import Tensor
from nox.dtypes import DataType
from nox.errors import InputError, ModelError, ShapeError
from nox.ir.graph import Region, Value
from nox.ops import control
from nox.ops.base import Op
from nox.ops.builder import Builder
from nox.symbolic import Dim


class _Block(Op):
    """An op with subgraphs, which is complete once they are."""

    def __init__(self, name: str | None) -> None:
        self.graph = scope.current()
        self.name, self.type = name or self.graph.unique_name(type(self).__name__.lower()), type(self).__name__
        self.attributes, self.inputs = {}, []
        self.subgraphs = {}
        self._results: list[Tensor] | None = None
        self._entered = False
        self._state_before: dict[str, Value] | None = None

    def __enter__(self) -> Self:
        self._entered = True
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        self._entered = False
        if error is None:
            self._complete()

    @property
    def outputs(self) -> list[Tensor]:  # type: ignore[override]
        return self._complete()

    @property
    def output(self) -> Tensor:
        """The first result."""
        if not self.outputs:
            raise ModelError(f"{self.name!r} has no outputs; end each subgraph with add_output")
        return self.outputs[0]

    def _complete(self) -> list[Tensor]:
        if self._results is None:
            self.graph.unfinished[:] = [op for op in self.graph.unfinished if op is not self]
            self._require_same_state()
            with self.graph, self.graph.record(self):
                self._results = self._finish()
            for subgraph in self.subgraphs.values():
                subgraph.is_closed = True
        return self._results

    def _finish(self) -> list[Tensor]:
        raise NotImplementedError

    def _subgraph(self, role: str) -> Graph:
        if role in self.subgraphs or self._results is not None:
            raise ModelError(f"{self.name!r} already has its {role} subgraph, or is complete")
        if self._state_before is None:
            self._state_before = dict(self.graph.state_values)
        self._require_same_state()
        return Graph(f"{self.name}.{role}", self.graph)

    def _require_same_state(self) -> None:
        """The subgraphs read the state as it was when the first opened, so a write beside them has no place in time."""
        for key, value in (self._state_before or {}).items():
            if self.graph.state_values[key] is not value:
                raise ModelError(
                    f"the state {key!r} was set while {self.name!r} was unfinished; set it before or after"
                )

    def _commit(self, values: Sequence[Value], keys: Sequence[str]) -> list[Tensor]:
        """Takes the new state from the end of `values`, and returns the rest as tensors."""
        count = len(values) - len(keys)
        self.graph.state_values.update(zip(keys, values[count:]))
        return [Tensor.of(value) for value in values[:count]]


class If(_Block):
    """Runs one of two subgraphs. `cond` is one bool or integer element, or a sympy relation between dims.

    The branches give the same number of outputs, alike in rank and type; their lengths may differ.
    """

    def __init__(self, cond: Any, name: str | None = None) -> None:
        super().__init__(name)
        self.inputs = [cond] if isinstance(cond, Tensor) else []
        with self.graph.builder.on_behalf_of((self.name,)):
            self._condition = self.graph.condition_of(cond)
        if not isinstance(cond, Tensor):
            self.attributes["cond"] = cond

    @property
    def decided(self) -> bool | None:
        """The value of the condition, if it is the same over the whole domain."""
        return bool(self._condition) if isinstance(self._condition, int) else None

    def then(self) -> AbstractContextManager[Graph]:
        """Opens the subgraph that runs if the condition holds."""
        return self._branch("then", True)

    def else_(self) -> AbstractContextManager[Graph]:
        """Opens the subgraph that runs otherwise. It can be left out if the other has no outputs."""
        return self._branch("else", False)

    @contextmanager
    def _branch(self, role: str, when: bool) -> Iterator[Graph]:
        graph = self._subgraph(role)
        graph.builder.is_reachable &= self.decided in (None, when)
        try:
            with graph:
                yield graph
        except (ShapeError, InputError):
            if self.decided in (None, when):
                raise  # only a branch that can never run may be ill-shaped
        self.subgraphs[role] = graph
        if len(self.subgraphs) == 2:
            self._complete()
        elif not self._entered and not self.graph.is_recording:  # an importer finishes its Ifs in its own way
            self.graph.unfinished.append(self)

    def _finish(self) -> list[Tensor]:
        live = [role for role, when in (("then", True), ("else", False)) if self.decided in (None, when)]
        if any(role not in self.subgraphs for role in live) and any(g.outputs for g in self.subgraphs.values()):
            raise ModelError(f"{self.name!r} has outputs, so it needs both branches: fill then() and else_()")
        changes = {
            role: {k: v for k, v in graph.state_values.items() if v is not self.graph.state_values[k]}
            for role, graph in self.subgraphs.items()
        }
        keys = list(dict.fromkeys(key for changed in changes.values() for key in changed))

        def region(role: str) -> Region:
            graph = self.subgraphs.get(role) or Graph(role, self.graph)
            state = [changes.get(role, {}).get(key, self.graph.state_values[key]) for key in keys]
            return graph.builder.region([], [*graph.output_values, *state])

        counts = [len(self.subgraphs[role].outputs) for role in live if role in self.subgraphs]
        if len(set(counts)) > 1:
            raise ShapeError(f"{self.name}: the then branch gives {counts[0]} outputs but the else branch {counts[1]}")
        return self._commit(control.branch(self.graph.builder, self._condition, region("then"), region("else")), keys)


class Loop(_Block):
    """Repeats a subgraph over carried tensors, which start as `init_inputs`.

    `max_iter` is an int, a dim or an integer tensor. None is no limit if the loop ends by `continue_if`; otherwise
    the first init input is the count. No trip is made unless `cond` holds at the start. `outputs` are the last
    carries and then the collected stacks.
    """

    def __init__(self, max_iter: Any = None, name: str | None = None, *, cond: Any = True) -> None:
        super().__init__(name)
        self.max_iter, self.cond = max_iter, cond
        self.init_inputs: Sequence[Any] = []
        self._growth: dict[tuple[int | str, int], Dim] = {}
        self._loop: control.LoopBuilder | None = None
        self._keys: list[str] = []
        self._starts: list[Value] = []
        self._trips: Dim | None = None
        self._enter: Dim = 1
        self._limits: dict[Place, Dim] = {}
        self._collected: list[tuple[Value, Tensor]] = []
        self._capacity: int | None = None
        self._proceed: Dim | None = None
        self._body: Graph | None = None

    def grow(self, carry: int | str, axis: int, up_to: Any) -> None:
        """Lets one axis of a carry, or of the state with this key, change its extent. Call it before `body()`.

        It is needed only for a bound of your own, or where the body reads that shape or holds other blocks.
        """
        if self._loop:
            raise ModelError(f"{self.name!r}: call grow() before body()")
        self._growth[carry, axis] = self.graph.dims.read(up_to)

    @contextmanager
    def body(self) -> Iterator[Graph]:
        """Opens the body. Its `inputs` are the carries, and its outputs their next values."""
        outer, body = self.graph, self._subgraph("body")
        self._keys = list(outer.state_values)
        if isinstance(self.init_inputs, Tensor):
            raise ModelError(f"{self.name!r}: init_inputs is a list of tensors, so write [{self.init_inputs.name}]")
        with outer, outer.builder.on_behalf_of((self.name,)):
            self._starts = [*map(outer.value_of, self.init_inputs), *outer.state_values.values()]
            self._trips = None if self.max_iter is None else outer.dim_of(self.max_iter)
            self._enter = outer.condition_of(self.cond)
            self._limits = {self._place(carry, axis, self._starts): n for (carry, axis), n in self._growth.items()}
            self._begin(outer.builder, body, self._limits)
        self.inputs = [x for x in (self.max_iter, self.cond, *self.init_inputs) if isinstance(x, Tensor)]
        if self.max_iter is not None and not isinstance(self.max_iter, Tensor):
            self.attributes["max_iter"] = self.max_iter
        body.journal = Journal(body)
        with body:
            yield body
        self.subgraphs["body"] = body
        if not self._entered:
            self._complete()

    @property
    @journaled(lambda self: self._body)
    def iteration(self) -> Tensor:
        """The number of trips made before this one, as an int64 scalar. The host counts it."""
        body, loop = self._open("iteration")
        with body:
            return Tensor.of(
                body.builder.scalar(loop.counter, DataType.INT64, body.default_device), f"{self.name}_trip"
            )

    @journaled(lambda self: self._body)
    def continue_if(self, condition: Any) -> None:
        """Makes this trip the last unless `condition` holds."""
        body, _ = self._open("continue_if")
        with body, body.builder.on_behalf_of((self.name,)):
            self._proceed = body.condition_of(condition) * (1 if self._proceed is None else self._proceed)
        body.other_uses += [("continue if", condition)] if isinstance(condition, Tensor) else []

    @journaled(lambda self: self._body)
    def collect(self, tensor: Any, max_length: int | None = None) -> Tensor:
        """Stacks `tensor` along a new first axis, once a trip, and returns the stack for use after the loop.

        `max_length` bounds the stack where the trip count has no bound.
        """
        body, _ = self._open("collect")
        with body:
            self._collected.append((body.value_of(tensor), Tensor.pending()))
        body.other_uses += [("collect", tensor)] if isinstance(tensor, Tensor) else []
        if max_length is not None:
            self._capacity = min(max_length, self._capacity or max_length)
        return self._collected[-1][1]

    def _begin(self, b: Builder, body: Graph, limits: dict[Place, Dim]) -> None:
        """Gives an empty body its carries."""
        self._loop = loop = control.LoopBuilder(b, self._starts, self._trips, self._enter, limits)
        body.builder, self._body, self._collected, self._proceed = loop.body, body, [], None
        with body:
            for i, carry in enumerate(loop.carries[: len(self.init_inputs)]):
                body.register(body.add_input(Tensor.of(carry, f"{self.name}_carry{i}")))
        body.state_values.update(zip(self._keys, loop.carries[len(self.init_inputs) :]))

    def _nexts(self) -> list[Value]:
        body, loop = self._open("outputs")
        passed = loop.carries[len(body.output_values) : len(self.init_inputs)]
        return [*body.output_values, *passed, *(body.state_values[key] for key in self._keys)]

    def _extents(self) -> dict[Place, tuple[Dim, Dim, Dim]]:
        """Each axis of each carry: at the start, and before and after a trip."""
        values = zip(self._starts, self._open("outputs")[1].carries, self._nexts())
        return {
            (i, axis): extents
            for i, (start, carry, following) in enumerate(values)
            if carry.rank == following.rank
            for axis, extents in enumerate(zip(start.shape, carry.shape, following.shape))
        }

    def _changing(self, growing: Collection[Place]) -> list[Place]:
        """Further axes that surely change, only rise, or follow a growing one. The others are checked in the run."""
        extents = self._extents()
        lengths = S.symbols(*(extents[place][1] for place in growing if place in extents))
        return [
            place
            for place, (_, before, after) in extents.items()
            if place not in growing
            and (same := self.graph.builder.settle(S.eq(before, after))) != 1
            and (same == 0 or S.bounds(after - before)[0] >= 0 or S.symbols(after) & lengths)
        ]

    def _grow_as_needed(self, journal: Journal, trips: Dim | None) -> None:
        """Builds the body again with any length on the axes that change, to find their bounds, and then with those."""
        b = self.graph.builder
        trial: dict[Place, Dim] = {}
        while found := self._changing(self._limits | trial):
            trial |= dict.fromkeys(found, ANY_LENGTH)
            self._rebuild(b.child(), journal, trial)  # a builder apart, so that a trial leaves no checks behind
        if not trial:
            return
        everything = self._extents()
        extents = {place: each for place, each in everything.items() if place in trial}
        lengths = S.symbols(*(each[1] for place, each in everything.items() if place in self._limits | trial))
        limits = {}  # an extent that is replaced, not built upon, is most likely a mistake, which is then reported
        if any(S.symbols(after) & lengths for _, _, after in extents.values()):
            way_out = "call Loop.grow, give the Graph a max_data_dim, or bound the number of trips"
            limits = growth_limits(b, trips, extents, self.name, way_out)
        self._rebuild(b, journal, limits)

    def _rebuild(self, b: Builder, journal: Journal, limits: dict[Place, Dim]) -> None:
        body, _ = self._open("outputs")
        stacks = [stack for _, stack in self._collected]
        body.clear()
        self._begin(b, body, self._limits | limits)
        try:
            with body:
                journal.repeat()
        except ShapeError as error:
            if not limits:
                raise
            i, axis = next(iter(limits))
            carry = [*range(len(self.init_inputs)), *self._keys][i]
            raise ShapeError(
                f"{self.name}: carry {carry!r} changes its extent on axis {axis}, but {error}; "
                f"if it is meant to, call Loop.grow({carry!r}, {axis}, up_to=...) before body()"
            ) from None
        self._collected = [(value, stack) for (value, _), stack in zip(self._collected, stacks)]

    def _open(self, what: str) -> tuple[Graph, control.LoopBuilder]:
        if self._body is None or self._loop is None or self._results is not None:
            raise ModelError(f"{what} belongs inside `with loop.body():` of {self.name!r}")
        return self._body, self._loop

    def _place(self, carry: int | str, axis: int, starts: Sequence[Value]) -> tuple[int, int]:
        names = [*range(len(self.init_inputs)), *self._keys]
        if carry not in names or not -(rank := starts[names.index(carry)].rank) <= axis < rank:
            raise ModelError(f"{self.name!r} has no carry {carry!r} with an axis {axis} to grow")
        return names.index(carry), axis % rank

    def _finish(self) -> list[Tensor]:
        if "body" not in self.subgraphs:
            raise ModelError(f"{self.name!r} has no complete body; fill `with loop.body() as body:`")
        body, _ = self._open("outputs")
        given, count = body.output_values, len(self.init_inputs)
        if count != len(body.inputs):
            raise ModelError(f"{self.name!r}: set init_inputs before body(), and add no inputs to the body")
        if len(given) > count:
            raise ShapeError(
                f"{self.name}: the body gives {len(given)} outputs for {count} carries; "
                "add init_inputs, or stack a value with loop.collect"
            )
        if any(key not in self._keys for key in body.state_values):
            raise ModelError(f"{self.name!r}: declare state before the loop that uses it")
        journal, body.journal, trips = body.journal, None, self._trips
        if self.max_iter is None and self._proceed is None:
            if count == 0:
                raise ModelError(f"{self.name!r} never ends; give it max_iter, or call continue_if in its body")
            trips = self.graph.dim_of(self.init_inputs[0])
        if journal and journal.is_complete and body.builder.is_reachable:
            self._grow_as_needed(journal, trips)
        loop, nexts = self._open("outputs")[1], self._nexts()
        loop.trips = trips
        proceed = 1 if self._proceed is None else self._proceed
        values = loop.finish(nexts, [value for value, _ in self._collected], proceed, self._capacity)
        for (_, stack), value in zip(self._collected, values[len(nexts) :]):
            stack.graph, stack.value = self.graph, value
        return [*self._commit(values[: len(nexts)], self._keys), *(stack for _, stack in self._collected)]
