"""`Loop`: a subgraph runs again and again, over carried tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import ModelError, ShapeError
from nox.graph.control.control_op import ControlOp
from nox.graph.control.growth import ANY_LENGTH, Place, growth_limits
from nox.graph.graph import Graph
from nox.graph.journal import Journal, journaled
from nox.graph.tensor import Tensor
from nox.ir.graph import Value
from nox.ops import control
from nox.ops.builder import Builder
from nox.symbolic import Dim

R = TypeVar("R")


class Loop(ControlOp):
    """Repeats a subgraph over carried tensors, which start as `init_inputs`.

    `max_iter` is an int, a dim or an integer tensor. None is no limit if the loop ends by `continue_if`; otherwise
    the first init input is the count. No iteration runs unless `cond` holds at the start. `outputs` are the last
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
        self._iterations: Dim | None = None
        self._enter: Dim = 1
        self._limits: dict[Place, Dim] = {}
        self._collected: list[tuple[Value, Tensor]] = []
        self._capacity: int | None = None
        self._proceed: Dim | None = None
        self._body: Graph | None = None
        self._fill: Callable[[], None] | None = None  # see `build`

    def grow(self, carry: int | str, axis: int, up_to: Any) -> None:
        """Lets one axis of a carry, or of the state with this key, change its extent. Call it before `body()`.

        It is needed only for a bound of your own, or where the body reads that shape or holds an If or a Loop.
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
            self._iterations = None if self.max_iter is None else outer.dim_of(self.max_iter)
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

    def build(self, fill: Callable[[Graph], R]) -> R:
        """In place of `with loop.body()`: completes the loop with a function that fills its body, as importers do.

        Any axis of a carry may then change. To find how far, `fill` is called several times; its last result is given.
        """
        results: list[R] = []
        with self, self.body() as body:
            body.journal, self._fill = None, lambda: results.append(fill(body))
            self._fill()
        return results[-1]

    @property
    @journaled(lambda self: self._body)
    def iteration(self) -> Tensor:
        """The number of iterations before this one, as an int64 scalar. The host counts it."""
        body, loop = self._open("iteration")
        with body:
            return Tensor.of(
                body.builder.scalar(loop.counter, DataType.INT64, body.default_device), f"{self.name}_iteration"
            )

    @journaled(lambda self: self._body)
    def continue_if(self, condition: Any) -> None:
        """Makes this iteration the last unless `condition` holds."""
        body, _ = self._open("continue_if")
        with body, body.builder.on_behalf_of((self.name,)):
            self._proceed = body.condition_of(condition) * (1 if self._proceed is None else self._proceed)
        if isinstance(condition, Tensor):
            body.other_uses.append(("continue if", condition))

    @journaled(lambda self: self._body)
    def collect(self, tensor: Any, max_length: int | None = None) -> Tensor:
        """Stacks `tensor` along a new first axis, once an iteration, and returns the stack for use after the loop.

        `max_length` bounds the stack where the iteration count has no bound.
        """
        body, _ = self._open("collect")
        with body:
            self._collected.append((body.value_of(tensor), Tensor.pending()))
        if isinstance(tensor, Tensor):
            body.other_uses.append(("collect", tensor))
        if max_length is not None:
            self._capacity = min(max_length, self._capacity or max_length)
        return self._collected[-1][1]

    def _begin(self, b: Builder, body: Graph, limits: dict[Place, Dim]) -> None:
        """Gives an empty body its carries."""
        self._loop = loop = control.LoopBuilder(b, self._starts, self._iterations, self._enter, limits)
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
        """Each axis of each carry: at the start, and before and after an iteration."""
        _, loop = self._open("outputs")
        values = zip(self._starts, loop.carries, self._nexts())
        return {
            (i, axis): extents
            for i, (start, carry, following) in enumerate(values)
            if carry.rank == following.rank
            for axis, extents in enumerate(zip(start.shape, carry.shape, loop.spelt_out(following.shape)))
        }

    def _changing(self, growing: Collection[Place]) -> list[Place]:
        """Further axes that may change.

        In a `with` block, only those that surely change, only rise, or follow a growing one count. The others are
        checked when the loop runs.
        """
        extents = self._extents()
        lengths = S.symbols(*(extents[place][1] for place in growing if place in extents))

        def changes(before: Dim, after: Dim) -> bool:
            stays = self.graph.builder.simplify(S.eq(before, after))
            if self._fill or isinstance(stays, int):
                return stays != 1
            return S.bounds(after - before)[0] >= 0 or bool(S.symbols(after) & lengths)

        return [place for place, (_, *ends) in extents.items() if place not in growing and changes(*ends)]

    def _infer_growth(self, refill: Callable[[], None], iterations: Dim | None) -> None:
        """Builds the body again with any length on the axes that change, to find their bounds, and then with those."""
        b = self.graph.builder
        trial: dict[Place, Dim] = {}
        while found := self._changing(self._limits | trial):
            trial |= dict.fromkeys(found, ANY_LENGTH)
            self._rebuild(b.child(), refill, trial)  # in a separate builder, so that a trial leaves no checks behind
        if not trial:
            return
        everything = self._extents()
        extents = {place: everything[place] for place in trial if place in everything}
        lengths = S.symbols(*(each[1] for place, each in everything.items() if place in self._limits | trial))
        # In a `with` block, a new extent that does not depend on the old one is most likely a mistake. It gets no
        # bound, so the loop reports it.
        limits = {}
        if self._fill or any(S.symbols(after) & lengths for _, _, after in extents.values()):
            way_out = "give the importer" if self._fill else "call Loop.grow, give the Graph"
            limits = growth_limits(b, iterations, extents, self.name, way_out)
        self._rebuild(b, refill, limits)

    def _rebuild(self, b: Builder, refill: Callable[[], None], limits: dict[Place, Dim]) -> None:
        body, _ = self._open("outputs")
        stacks = [stack for _, stack in self._collected]
        body.clear()
        self._begin(b, body, self._limits | limits)
        try:
            with body:
                refill()
        except ShapeError as error:
            if self._fill or not limits:
                raise
            i, axis = next(iter(limits))
            carry = self._carry_names()[i]
            raise ShapeError(
                f"{self.name}: carry {carry!r} changes its extent on axis {axis}, but {error}; "
                f"if it is meant to, call Loop.grow({carry!r}, {axis}, up_to=...) before body()"
            ) from None
        if not self._fill:  # the user holds the stacks that `collect` gave the first time
            self._collected = [(value, stack) for (value, _), stack in zip(self._collected, stacks)]

    def _open(self, what: str) -> tuple[Graph, control.LoopBuilder]:
        if self._body is None or self._loop is None or self._results is not None:
            raise ModelError(f"{what} belongs inside `with loop.body():` of {self.name!r}")
        return self._body, self._loop

    def _carry_names(self) -> list[int | str]:
        """What `grow` calls each carry: its position, or for state its key."""
        return [*range(len(self.init_inputs)), *self._keys]

    def _place(self, carry: int | str, axis: int, starts: Sequence[Value]) -> tuple[int, int]:
        names = self._carry_names()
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
            raise ModelError(
                f"{self.name!r}: declare state before the loop that uses it; "
                "if the body draws random numbers, call nox.generator() before the loop"
            )
        journal, body.journal, iterations = body.journal, None, self._iterations
        if self.max_iter is None and self._proceed is None:
            if count == 0:
                raise ModelError(f"{self.name!r} never ends; give it max_iter, or call continue_if in its body")
            iterations = self.graph.dim_of(self.init_inputs[0])
        if self._fill:
            self._infer_growth(self._fill, iterations)
        elif journal and journal.is_complete and body.builder.is_reachable:
            self._infer_growth(journal.repeat, iterations)
        loop, nexts = self._open("outputs")[1], self._nexts()
        loop.iterations = iterations
        proceed = 1 if self._proceed is None else self._proceed
        values = loop.finish(nexts, [value for value, _ in self._collected], proceed, self._capacity)
        for (_, stack), value in zip(self._collected, values[len(nexts) :]):
            stack.graph, stack.value = self.graph, value
        return [*self._commit(values[: len(nexts)], self._keys), *(stack for _, stack in self._collected)]
