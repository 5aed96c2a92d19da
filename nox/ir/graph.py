"""The graph IR: pure, typed SSA with nested regions. It knows nothing of strides or storage."""

from __future__ import annotations

import builtins
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import torch

from nox.dtypes import DataType
from nox.symbolic import Dim, Expr, Shape, Sym, product, symbols

if TYPE_CHECKING:
    from nox.runtime.program import Call, View
    from nox.symbolic.domain import Domain

T = TypeVar("T")


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: DataType
    device: str

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]" + (
            "" if self.device == "cpu" else f" on {self.device}"
        )

    @property
    def numel(self) -> Dim:
        return product(self.shape)

    @property
    def is_static(self) -> bool:
        return all(isinstance(dim, int) for dim in self.shape)

    def with_shape(self, shape: Sequence[Dim]) -> TensorType:
        return TensorType(tuple(shape), self.dtype, self.device)

    def with_dtype(self, dtype: DataType) -> TensorType:
        return TensorType(self.shape, dtype, self.device)


@dataclass(eq=False, repr=False, slots=True)
class Value:
    """A tensor: the result of a node, the parameter of a region, or a literal.

    Passes that change an If or a Loop keep its results, so for those `producer` may be an earlier form of the node.
    A literal needs no node and is visible in every region. It has a `constant`, which lies on the CPU whatever its
    device, or `contents`: its elements in row-major order, as expressions that the host can compute.
    """

    type: TensorType
    name: str = ""
    producer: Node | None = None
    constant: torch.Tensor | None = None
    contents: Shape | None = None

    def __repr__(self) -> str:
        return f"<{self.name or 'value'}: {self.type}>"

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DataType:
        return self.type.dtype

    @property
    def device(self) -> str:
        return self.type.device

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def is_literal(self) -> bool:
        return self.constant is not None or self.contents is not None

    @property
    def symbols(self) -> frozenset[Sym]:
        return symbols(*self.shape, *(self.contents or ()))

    def made_by(self, kind: builtins.type[T]) -> T | None:
        """The operation that produced this value, if it is of that kind."""
        op = self.producer.op if self.producer else None
        return op if isinstance(op, kind) else None

    def behind(self, *kinds: builtins.type) -> Value:
        """The value from which this one follows by operations of these kinds alone, each on its first operand."""
        value = self
        while value.producer and isinstance(value.producer.op, kinds):
            value = value.operands[0]
        return value

    @property
    def operands(self) -> tuple[Value, ...]:
        """The inputs of the node that produced this value."""
        return self.producer.inputs if self.producer else ()


@dataclass(frozen=True)
class Operation:
    """What a node does. Its fields are its attributes."""

    has_effect: ClassVar[bool] = False
    """Such a node is never merged, moved or dropped."""

    can_fail: ClassVar[bool] = False
    """It may raise an error, so it never moves to where it would run without need, or ahead of an effect."""

    addresses_operands: ClassVar[bool] = False
    """Its operands must lie in memory, so nothing is fused into them."""

    is_external: ClassVar[bool] = False
    """The host hands it to something that nox did not generate, as `call` says."""

    @property
    def label(self) -> str:
        return type(self).__name__.lower()

    @property
    def regions(self) -> tuple[Region, ...]:
        return ()

    @property
    def binds(self) -> tuple[Sym, ...]:
        """The symbols that have a value once the node has run."""
        return ()

    def call(self, inputs: tuple[View, ...], outputs: tuple[View, ...], function: Function) -> Call:
        """The step that carries out an external operation."""
        raise NotImplementedError

    def unchecked(self) -> Self:
        """The operation where it is known not to fail, because the forward pass has checked the same."""
        return self

    def placed_on(self, device: str) -> Self:
        """The operation in a function that lies wholly on that device."""
        return self

    def map_dims(self, change: Callable[[Dim], Dim]) -> Self:
        """The operation with `change` applied to each symbolic attribute. Regions are left as they are."""
        return map_dims(self, change)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One operation. For If and Loop, `inputs` ends with every outer value that the regions capture."""

    op: Operation
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    origin: tuple[str, ...]  # the names of the model's nodes that this one stands for

    @property
    def output(self) -> Value:
        """The first result, which for most operations is the only one."""
        return self.outputs[0]

    @property
    def name(self) -> str:
        """What messages and reports call it."""
        return self.origin[0] if self.origin else self.op.label

    @classmethod
    def new(
        cls, op: Operation, inputs: Sequence[Value], results: Sequence[TensorType], name: str, origin: tuple[str, ...]
    ) -> Node:
        """A node with new values of these types. The captures of the operation's regions are added to its inputs."""
        node = cls(op, _with_captures(op, inputs), tuple(Value(result, name) for result in results), origin)
        for output in node.outputs:
            output.producer = node
        return node

    def with_regions(self, op: Operation, starts: Sequence[Value], outputs: Sequence[Value]) -> Node:
        """Another form of this If or Loop, with some of its outputs."""
        return Node(op, _with_captures(op, starts), tuple(outputs), self.origin)

    def map_regions(self, change: Callable[[Region], Region]) -> Node:
        """The node with `change` applied to each of its regions."""
        fields = {name: change(part) for name, part in vars(self.op).items() if isinstance(part, Region)}
        if not fields:
            return self
        starts = self.inputs[: len(self.op.regions[0].params)]
        return self.with_regions(dataclasses.replace(self.op, **fields), starts, self.outputs)

    @cached_property
    def has_effect(self) -> bool:
        return self.op.has_effect or any(node.has_effect for region in self.op.regions for node in region.nodes)

    @cached_property
    def symbols(self) -> frozenset[Sym]:
        """Every symbol that the node mentions, in its regions too."""
        found: set[Sym] = set()

        def note(dim: Dim) -> Dim:
            found.update(symbols(dim))
            return dim

        self.op.map_dims(note)
        values = [*self.inputs, *self.outputs, *(value for region in self.op.regions for value in region.results)]
        inner = (node.symbols for region in self.op.regions for node in region.nodes)
        return frozenset(found).union(*(value.symbols for value in values), *inner)


@dataclass(frozen=True, eq=False, repr=False)
class Region:
    """Nodes in the order in which they run. A check guards, and a bound symbol serves, only what comes after it."""

    params: tuple[Value, ...]
    nodes: tuple[Node, ...]
    results: tuple[Value, ...]

    @cached_property
    def captures(self) -> tuple[Value, ...]:
        """The outer values that the region uses."""
        own = {*self.params, *(value for node in self.nodes for value in node.outputs)}
        used = [*(value for node in self.nodes for value in node.inputs), *self.results]
        return tuple(value for value in dict.fromkeys(used) if value not in own and not value.is_literal)

    @property
    def binds(self) -> set[Sym]:
        """The symbols that the region's own nodes bind."""
        return {sym for node in self.nodes for sym in node.op.binds}

    def walk(self) -> Iterator[Node]:
        """Every node at every depth, each before those of its regions."""
        for node in self.nodes:
            yield node
            for region in node.op.regions:
                yield from region.walk()


@dataclass(frozen=True, eq=False)
class Function:
    """A whole model. The body takes the inputs and then the state, and gives the outputs and then the next state."""

    name: str
    domain: Domain
    body: Region
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    state_names: tuple[str, ...] = ()
    declared: tuple[Shape, ...] = field(default=())
    """The parameters' shapes as the user wrote them: a dim that the domain fixes is still its symbol here."""
    channels_last: frozenset[tuple[str, str]] = frozenset()
    """The ("input", name) and ("output", name) whose channels are axis 1 to the caller, but last in the body."""
    growing_axes: Mapping[str, int] = field(default_factory=dict)
    """The states that are only appended to, each with the axis that grows. In the body that axis comes first."""
    initial_state: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """The states that do not start at zero, on the CPU and as the caller sees them."""
    updated_in_place: frozenset[str] = frozenset()
    """The states whose next value must be written over the old one, with no second buffer."""
    may_copy_updates: bool = False
    """Whether one of those gets a second buffer after all, if its own kernel reads other elements of it."""
    replaceable_caches: frozenset[str] = frozenset()
    """The states with a growing axis that one branch of an If does not append to, but replaces."""

    def next_state_shapes(self) -> list[Shape]:
        """As the caller sees them."""
        shapes = []
        for name, value in zip(self.state_names, self.body.results[len(self.output_names) :]):
            end = self.growing_axes.get(name, 0) + 1
            shapes.append((*value.shape[1:end], *value.shape[:1], *value.shape[end:]))
        return shapes


def _with_captures(op: Operation, inputs: Sequence[Value]) -> tuple[Value, ...]:
    return (*inputs, *dict.fromkeys(value for region in op.regions for value in region.captures))


def map_dims(item: T, change: Callable[[Dim], Dim]) -> T:
    """Applies `change` to the expressions in a nest of tuples and frozen dataclasses."""
    if isinstance(item, int | str):
        return item
    result: Any = item
    if isinstance(item, Expr):
        result = change(item)
    elif isinstance(item, tuple):
        result = tuple(map_dims(part, change) for part in item)
    elif dataclasses.is_dataclass(item) and not isinstance(item, Region | Value | type):
        result = type(item)(*(map_dims(getattr(item, f.name), change) for f in dataclasses.fields(item)))
    return result  # type: ignore[no-any-return]
