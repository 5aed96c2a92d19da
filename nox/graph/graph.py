"""`Graph`: a model as the user builds it, with its inputs, outputs, constants, state and custom ops."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import torch

from nox import symbolic as S
from nox.errors import ModelError, ShapeError
from nox.graph import late, scope
from nox.graph.custom_op import Op
from nox.graph.journal import Journal, journaled
from nox.graph.recorder import Recorder
from nox.graph.tensor import Tensor
from nox.ir.graph import TensorType, Value
from nox.ops.external import Custom
from nox.runtime.external import CustomFunction
from nox.symbolic import Sym
from nox.symbolic.domain import Domain, Point
from nox.utils.blanks import own_copy
from nox.utils.named import Named

if TYPE_CHECKING:
    from nox.manual.manager import MemoryManager, Residence
    from nox.module.module import Module
    from nox.quantisation import Report


def get_state(key: str) -> Tensor:
    """`Graph.get_state` of the open graph."""
    return scope.current().get_state(key)


def set_state(key: str, value: Any) -> None:
    """`Graph.set_state` of the open graph."""
    scope.current().set_state(key, value)


def update_state(key: str, value: Any) -> None:
    """`Graph.update_state` of the open graph."""
    scope.current().update_state(key, value)


class Graph(Recorder):
    """A model, or with `parent` the body of an If or a Loop. Factories add to the innermost `with graph:`.

    `state_tensors` names the tensors that last from call to call. `max_data_dim` bounds each extent that only data
    decides and that has no natural bound.
    """

    def __init__(
        self,
        name: str = "graph",
        parent: Graph | None = None,
        state_tensors: Mapping[str, Tensor] | None = None,
        domain: Domain | Mapping[Any, Any] | None = None,
        *,
        max_data_dim: int | None = None,
    ) -> None:
        if not isinstance(parent, Graph | None) or not isinstance(state_tensors, Mapping | None):
            raise ModelError(
                f"Graph takes a parent Graph and a dict of state, not {parent!r} and {state_tensors!r}; "
                "give a domain as domain="
            )
        self.root = parent.root if parent else self
        super().__init__(name, parent, domain, max_data_dim)
        self.outputs: Named[Tensor] = Named()
        self.output_values: list[Value] = []
        self.control_edges: list[tuple[Op, Op]] = parent.control_edges if parent else []
        self.initial_state: dict[str, torch.Tensor] = parent.initial_state if parent else {}  # the others start at zero
        self.updated_in_place: frozenset[str] = frozenset()  # of the root
        self.other_uses: list[tuple[str, Tensor]] = []  # of a Loop's body: what it collects and what ends it
        self.unfinished: list[Op] = parent.unfinished if parent else []  # Ifs that wait for their other branch
        self.dim_values: dict[Sym, int] = parent.dim_values if parent else {}  # see `resolve_symbols`
        self.late_constants: dict[Value, Value] = {}  # for each input that became a constant after ops had used it
        self.modules: dict[Any, Module] = {}
        self.quantization: Report | None = None  # of a graph that `nox.quantize` made
        self.is_closed = False
        self.journal: Journal | None = None  # of a Loop's body, until the loop is complete
        self.memory_manager: MemoryManager | None = None  # the last to adopt a plan of this graph
        self.residences: dict[MemoryManager, Residence] = {}
        self._listed: Named[Tensor] = Named()
        for key, tensor in (state_tensors or {}).items():
            self.add_state(key, tensor)

    def __enter__(self) -> Self:
        if self.is_closed:
            raise ModelError(f"the subgraph {self.name!r} is complete, and nothing can be added to it")
        scope.push(self)
        return self

    def __exit__(self, *_: Any) -> None:
        scope.pop()

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {len(self.inputs)} inputs, {len(self.ops)} ops, {len(self.outputs)} outputs>"

    @property
    def domain(self) -> Domain:
        return self.dims.domain

    @property
    def inputs(self) -> Named[Tensor]:
        """Those given to `add_input`, and then the others in the order in which they were made."""
        if self.parent:
            return self._listed
        state = {tensor.serial for tensor in self.state_tensors.values()}
        declared = dict.fromkeys([*self._listed, *sorted(self._declared, key=lambda tensor: tensor.serial)])
        return Named(t for t in declared if t.serial not in state and not self._declared[t].is_literal)

    @property
    def input_ids(self) -> list[str]:
        return self.inputs.keys()

    @property
    def tensors(self) -> Named[Tensor]:
        """Every tensor that has a name."""
        return Named(self._tensors.values())

    @property
    def symbol_map(self) -> Point:
        """The values that `resolve_symbols` and the manual memory API have found for the dims."""
        return Point((self.dims.key(sym), n) for sym, n in self.dim_values.items())

    def add_input(self, tensor: Tensor) -> Tensor:
        """Makes `tensor` the next positional input, even if nothing uses it."""
        if not isinstance(tensor, Tensor) or (self.parent is None and not tensor.is_declared):
            raise ModelError(f"{tensor!r} cannot be an input; give a Tensor that you constructed, not an op's result")
        if tensor.is_declared:
            self.root.declare(tensor)
        if tensor not in self._listed:
            self._listed.append(tensor)
        self.root.revision += 1
        return tensor

    @journaled(lambda self: self)
    def add_output(self, tensor: Any, name: str | None = None, format: str | None = None) -> Tensor:
        """Makes `tensor` the next result, under its own name unless another is given."""
        with self:
            value = self.value_of(tensor)
            if not isinstance(tensor, Tensor) or not tensor.name or name not in (None, tensor.name) or format:
                own = tensor.name if isinstance(tensor, Tensor) else ""
                tensor = Tensor.of(value, name or own or self._namer.unique("output"))
                tensor.format = format
        if self.parent is None and tensor.name in self.outputs:
            if self.output_values[self.outputs.keys().index(tensor.name)] is not value:
                raise ModelError(f"{self.name!r} already has another output named {tensor.name!r}; pass name=")
        else:
            self.outputs.append(tensor)
            self.output_values.append(value)
        self.root.revision += 1
        return tensor  # type: ignore[no-any-return]

    def add_const(self, tensor: Tensor, value: Any) -> Tensor:
        """Gives `tensor` a constant value, which is copied and converted to the tensor's type."""
        root = self.root
        if not isinstance(tensor, Tensor):
            raise ModelError(f"add_const takes a Tensor and then its value, not {tensor!r}")
        if not tensor.is_declared or any(tensor is state for state in root.state_tensors.values()):
            raise ModelError(f"{tensor.name!r} is a result or state, so it cannot be a constant")
        old, data = root.declare(tensor), self._data_for(tensor, value)
        in_use = tensor in root._used
        fits = (n == k or not (in_use or isinstance(n, int)) for n, k in zip(old.shape, data.shape))
        if old.rank != data.ndim or not all(fits):
            raise ShapeError(f"{tensor.name!r} is declared as {old.type}, but its value has shape {list(data.shape)}")
        if in_use and old.is_literal:
            raise ModelError(f"the constant {tensor.name!r} is already in use, so its value cannot change")
        root._declared[tensor] = replace(root.builder.constant(data, tensor.device, tensor.name), name=tensor.name)
        if in_use:
            root.late_constants[old] = root._declared[tensor]
        root.revision += 1
        return tensor

    def add_op(self, op: Op) -> Op:
        """Adds a custom op, inside any If or Loop that is open in this graph. Its `outputs` are then usable."""
        if not isinstance(op, Op):
            raise ModelError(f"add_op takes an instance of a custom op, as in add_op(MyOp([x])), not {op!r}")
        graph = self._innermost()
        if graph is not self and self in graph.ancestry():
            return graph.add_op(op)
        if op in self.ops:
            return op
        with self, self.record(op):
            op.inputs = [x if isinstance(x, Tensor) else Tensor.of(self.value_of(x)) for x in op.inputs]
            operands = [self.value_of(tensor) for tensor in op.inputs]
            op.infer_shape()
            op.infer_dtype()
            device = self.builder.on_one_device(operands)[0].device if operands else self.default_device
            negative = "a result's extent is negative"
            shapes = [[self.builder.extent(self.dims.read(n), negative) for n in out.shape] for out in op.outputs]
            kinds = [TensorType(tuple(shape), out.dtype, device) for shape, out in zip(shapes, op.outputs)]
            values = self.builder.append(Custom(CustomFunction(op)), operands, kinds)
            for output, value in zip(op.outputs, values):
                output.graph, output.value = self, value
        return op

    def add_control_edge(self, before: Op | Tensor | str, after: Op | Tensor | str) -> None:
        """Makes one op run before another, although no data flows between them."""
        self.control_edges.append((self._find_op(before), self._find_op(after)))
        self.root.revision += 1

    def add_state(self, key: str, tensor: Tensor, initial: Any = None) -> None:
        """Declares a tensor that lasts from call to call. It starts at a copy of `initial`, or else at zero."""
        if key in self.state_tensors and self.state_tensors[key] is not tensor:
            raise ModelError(f"the graph already has a state named {key!r}")
        if not isinstance(tensor, Tensor) or not tensor.is_declared:
            raise ModelError(f"the state {key!r} must be a Tensor that you constructed, not {tensor!r}")
        if initial is not None:
            data, declared = self._data_for(tensor, initial), self.root.declare(tensor).type
            if data.shape != declared.shape:
                raise ShapeError(
                    f"the state {key!r} is {declared}, but its initial value has shape {list(data.shape)}; "
                    "a state with an initial value needs that fixed shape"
                )
            self.initial_state[key] = data.clone(memory_format=torch.contiguous_format)
        self.state_tensors[key] = tensor
        for graph in self.ancestry():
            graph.state_values.setdefault(key, self.root.declare(tensor))
        self.root.revision += 1

    @journaled(lambda self: self._innermost())
    def get_state(self, key: str) -> Tensor:
        """The state as it is at this point of the program."""
        graph = self._innermost()
        with graph:
            return Tensor.of(graph._state(key), self.state_tensors[key].name)

    @journaled(lambda self: self._innermost())
    def set_state(self, key: str, value: Any) -> None:
        """Replaces the state from this point of the program on. The module keeps it once the call has succeeded."""
        graph = self._innermost()
        old = graph._state(key)
        with graph:
            graph.require_fit(value, old.dtype)
            new = graph.value_of(value, old.dtype, old.device)
        declared = self.root.declare(self.state_tensors[key]).shape  # an axis with a symbol of its own may move
        differs = any(S.eq(a, b) == 0 for a, b in zip(declared, new.shape) if not isinstance(a, Sym))
        if (new.rank, new.dtype, new.device) != (old.rank, old.dtype, old.device) or differs:
            raise ShapeError(f"the state {key!r} is {old.type}, so it cannot be set to {new.type}")
        graph.state_values[key] = new
        self.root.revision += 1

    def update_state(self, key: str, value: Any) -> None:
        """`set_state` in place: the state gets no second buffer, and only what changes is written.

        All that can fail runs before the first such write. Compiling refuses a graph in which that is impossible.
        """
        self.set_state(key, value)
        self.root.updated_in_place |= {key}

    def plan_memory(self, **options: Any) -> Any:
        """`(buffers, offsets)` for `MemoryManager.initialize`; on a subgraph, its workspace in bytes.

        The options are those of `nox.compile`.
        """
        return late.layout.workspace_bytes(self, options) if self.parent else late.layout.plan_memory(self, options)

    def resolve_symbols(self, shapes: Mapping[Any, Sequence[int]]) -> Point:
        """Fills `symbol_map`, and each tensor's `concrete_shape` and `size`, from the shapes of some inputs."""
        return late.layout.resolve(self.root, shapes)

    def validate_onnx_control_flow(self) -> Any:
        """Checks every If and Loop at every depth. The result has `ok` and `errors`."""
        return late.onnx.validate_control_flow(self)

    def walk(self) -> Iterator[Graph]:
        """This graph and those inside it, at every depth."""
        yield self
        for op in self.ops:
            for subgraph in op.subgraphs.values():
                yield from subgraph.walk()

    def clear(self) -> None:
        """Empties a subgraph, so that it can be built again."""
        self.root.op_count -= sum(len(graph.ops) for graph in self.walk())
        Graph.__init__(self, self.name, self.parent)

    def _data_for(self, tensor: Tensor, value: Any) -> torch.Tensor:
        """A copy of the value on the CPU, in the type of a declared tensor."""
        declared, given = self.root.declare(tensor), self.data_of(value)
        data = own_copy(given, tensor.dtype.torch)
        may_round = tensor.dtype.is_integer and given.dtype is not data.dtype and not given.is_meta
        if may_round and not torch.equal(data.double(), given.cpu().double()):
            raise ShapeError(f"{tensor.name!r} is {tensor.dtype}, which cannot hold its value; round it or widen it")
        return data.reshape((1,) * declared.rank) if data.numel() == 1 == declared.type.numel else data

    def _innermost(self) -> Graph:
        """The open subgraph of this model, if any. State is read and written there, whichever graph is asked."""
        graph = scope.innermost()
        return graph if graph and graph.root is self.root else self

    def _find_op(self, item: Op | Tensor | str) -> Op:
        op = item.producer if isinstance(item, Tensor) else item
        if isinstance(op, str):
            op = next((each for graph in self.ancestry() for each in graph.ops if each.name == op), None)
        if op is None or op.name not in self._namer.taken:
            raise ModelError(f"a control edge joins ops of the graph, or their results; {item!r} is neither")
        return op
