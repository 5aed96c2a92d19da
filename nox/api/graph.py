"""`Graph`: the mutable face over the pure graph IR."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

import torch

import nox
from nox import limits
from nox import symbolic as S
from nox.api import scope
from nox.api.dims import Dims, is_dim
from nox.api.journal import Journal, journaled
from nox.api.tensor import Tensor
from nox.dtypes import DataType, as_torch
from nox.errors import ModelError, ShapeError
from nox.ir.graph import TensorType, Value
from nox.ops import control, views
from nox.ops.base import Op
from nox.ops.builder import Builder, Context
from nox.ops.external import Custom
from nox.symbolic import Dim, Sym
from nox.symbolic.bridge import condition_from_sympy
from nox.symbolic.domain import Domain, Point
from nox.utils.named import Named, Namer

if TYPE_CHECKING:
    from nox.api.manual import MemoryManager, Residence
    from nox.api.module import Module
    from nox.quantisation import Report


class Graph:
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
        limits.require_nesting(len(list(parent.ancestry())) if parent else 0, where=f"{name}: ")
        self.name, self.parent = name, parent
        self.op_count = 0  # of the root: at every depth
        self.root: Graph = parent.root if parent else self
        self.dims: Dims = parent.dims if parent else Dims(Domain.of(domain))
        self.builder: Builder = parent.builder.child() if parent else Builder(Context(self.dims.domain, max_data_dim))
        self.ops: Named[Op] = Named()
        self.outputs: Named[Tensor] = Named()
        self.output_values: list[Value] = []
        self.state_tensors: dict[str, Tensor] = parent.state_tensors if parent else {}
        self.state_values: dict[str, Value] = dict(parent.state_values) if parent else {}
        self.control_edges: list[tuple[Op, Op]] = parent.control_edges if parent else []
        self.other_uses: list[tuple[str, Tensor]] = []  # of a Loop's body: what it collects and what ends it
        self.unfinished: list[Op] = parent.unfinished if parent else []  # Ifs that wait for their other branch
        self.dim_values: dict[Sym, int] = parent.dim_values if parent else {}  # see `resolve_symbols`
        self.revision = 0  # of the root: changes with every edit, so that kept modules know when they are stale
        self.modules: dict[Any, Module] = {}
        self.quantization: Report | None = None  # of a graph that `nox.quantize` made
        self.is_recording = False
        self.is_closed = False
        self.journal: Journal | None = None  # of a Loop's body, until the loop is complete
        self.memory_manager: MemoryManager | None = None  # the last to adopt a plan of this graph
        self.residences: dict[MemoryManager, Residence] = {}
        self._tensors: dict[str, Tensor] = {}
        self._declared: dict[Tensor, Value] = {}
        self._listed: Named[Tensor] = Named()
        self._used: set[Tensor] = set()
        self._op_names: set[str] = set()
        self._namer: Namer = parent._namer if parent else Namer()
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

    @domain.setter
    def domain(self, domain: Domain | Mapping[Any, Any]) -> None:
        if self.parent or self.ops:
            raise ModelError("the domain shapes how ops are built, so give it to Graph() or to the importer")
        self.dims.domain = self.builder.context.domain = Domain.of(domain)
        for tensor, value in self._declared.items():
            if not value.is_literal:
                value.type = self._declared_type(tensor)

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
        old, given = root.declare(tensor), self.data_of(value).cpu()
        data = given.to(tensor.dtype.torch, copy=True)
        if tensor.dtype.is_integer and given.dtype is not data.dtype and not torch.equal(data.double(), given.double()):
            raise ShapeError(f"{tensor.name!r} is {tensor.dtype}, which cannot hold its value; round it or widen it")
        if data.numel() == 1 == old.type.numel:
            data = data.reshape((1,) * old.rank)
        in_use = tensor in root._used
        fits = (n == k or not (in_use or isinstance(n, int)) for n, k in zip(old.shape, data.shape))
        if old.rank != data.ndim or not all(fits):
            raise ShapeError(f"{tensor.name!r} is declared as {old.type}, but its value has shape {list(data.shape)}")
        if in_use and old.is_literal:
            raise ModelError(f"the constant {tensor.name!r} is already in use, so its value cannot change")
        new = root.builder.constant(data, tensor.device, tensor.name)
        old.type, old.constant, old.contents = new.type, new.constant, new.contents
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
            values = self.builder.append(Custom(op.name or op.type, op.execute_), operands, kinds)
            for output, value in zip(op.outputs, values):
                output.graph, output.value = self, value
        return op

    def add_control_edge(self, before: Op | Tensor | str, after: Op | Tensor | str) -> None:
        """Makes one op run before another, although no data flows between them."""
        self.control_edges.append((self._find_op(before), self._find_op(after)))
        self.root.revision += 1

    def add_state(self, key: str, tensor: Tensor) -> None:
        """Declares a tensor that starts at zero and lasts from call to call."""
        if key in self.state_tensors and self.state_tensors[key] is not tensor:
            raise ModelError(f"the graph already has a state named {key!r}")
        if not isinstance(tensor, Tensor) or not tensor.is_declared:
            raise ModelError(f"the state {key!r} must be a Tensor that you constructed, not {tensor!r}")
        self.state_tensors[key] = tensor
        for graph in self.ancestry():
            graph.state_values.setdefault(key, self.root.declare(tensor))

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
            new = graph.value_of(value, old.dtype, old.device)
        declared = self.root.declare(self.state_tensors[key]).shape  # an axis with a symbol of its own may move
        differs = any(S.eq(a, b) == 0 for a, b in zip(declared, new.shape) if not isinstance(a, Sym))
        if (new.rank, new.dtype, new.device) != (old.rank, old.dtype, old.device) or differs:
            raise ShapeError(f"the state {key!r} is {old.type}, so it cannot be set to {new.type}")
        graph.state_values[key] = new
        self.root.revision += 1

    def plan_memory(self, **options: Any) -> Any:
        """`(buffers, offsets)` for `MemoryManager.initialize`; on a subgraph, its workspace in bytes.

        The options are those of `nox.compile`.
        """
        from nox.api import sizing

        return sizing.workspace_bytes(self, options) if self.parent else sizing.plan_memory(self, options)

    def resolve_symbols(self, shapes: Mapping[Any, Sequence[int]]) -> Point:
        """Fills `symbol_map`, and each tensor's `concrete_shape` and `size`, from the shapes of some inputs."""
        from nox.api import sizing

        return sizing.resolve(self.root, shapes)

    def validate_onnx_control_flow(self) -> Any:
        """Checks every If and Loop at every depth. The result has `ok` and `errors`."""
        return nox.onnx.validate_control_flow(self)

    # What follows serves factories, control flow and importers.

    @property
    def default_device(self) -> str:
        """Where a tensor that is made from nothing lies: with the graph's first declared tensor."""
        return next((tensor.device for tensor in self.root._declared), "cpu")

    def ancestry(self) -> Iterator[Graph]:
        """This graph and those around it."""
        graph: Graph | None = self
        while graph:
            yield graph
            graph = graph.parent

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

    def declare(self, tensor: Tensor) -> Value:
        """The root's value for a tensor that the user constructed."""
        if tensor not in self._declared:
            value = Value(self._declared_type(tensor), tensor.name)
            self.register(tensor)
            self._declared[tensor], tensor.graph = value, self
            self.revision += 1
        return self._declared[tensor]

    def register(self, tensor: Tensor) -> None:
        """Lists a tensor under its name."""
        if self._tensors.setdefault(tensor.name, tensor) is not tensor:
            raise ModelError(f"{self.name!r} already has a tensor named {tensor.name!r}; names are unique in a graph")

    def value_of(self, x: Any, dtype: DataType | None = None, device: str | None = None) -> Value:
        """The value of a tensor, or the literal for a number, a dim or an array, of `dtype` if that is given."""
        if isinstance(x, Tensor):
            return self._tensor_value(x)
        device = device or self.default_device
        if is_dim(x):
            return self.value_of(nox.full((), x, dtype=dtype or DataType.INT64, device=device))
        data = self.data_of(x)
        plain_floats = data.dtype is torch.float64 and not hasattr(x, "dtype")
        kind = dtype.torch if dtype else torch.float32 if plain_floats else data.dtype
        return self.builder.constant(data.to("cpu", kind, copy=True), device)

    def dim_of(self, x: Any) -> Dim:
        """An int, a dim or one integer element of a tensor, as a host integer."""
        if not isinstance(x, Tensor):
            return self.dims.read(x)
        value, b = self.value_of(x), self.builder
        if value.dtype.is_float:
            raise ShapeError(f"{b.where}a count or a position is one integer, not {value.type}")
        return b.read_dim(views.reshape(b, value, ()))

    def condition_of(self, x: Any) -> Dim:
        """A bool, a relation between dims or one element of a tensor, as a condition for the host."""
        if isinstance(x, S.Expr):
            return self.builder.settle(S.negate(S.eq(x, 0)))
        if hasattr(x, "free_symbols"):
            return self.builder.settle(condition_from_sympy(x, self.dims.read))
        return control.truth(self.builder, self.value_of(x))

    @contextmanager
    def record(self, op: Op) -> Iterator[Op]:
        """Makes all that the block emits the work of one op, which the block gives its `outputs`."""
        if self.is_recording:
            yield op
            return
        limits.require_nodes(self.root.op_count + 1)
        op.name = self.claim_name(op.name, op.type)
        self.is_recording = True
        try:
            with self.builder.on_behalf_of((op.name,)):
                yield op
                for value in filter(None, (output.value for output in op.outputs)):
                    limits.require_shape(list(map(S.nesting, value.shape)), f"{op.name}: its result")
            for i, output in enumerate(op.outputs):
                output.name = output.name or f"{op.name}_out{i or ''}"
                output.producer = op
                self.register(output)
        except BaseException:
            self._op_names.discard(op.name)
            raise
        finally:
            self.is_recording = False
        self.ops.append(op)
        self.root.op_count += 1
        self.root.revision += 1

    def unique_name(self, stem: str) -> str:
        """A name that no op has yet, here or in any other part of the model."""
        while f"{(name := self._namer.unique(stem))}_out" in self._tensors:
            pass
        return name

    def claim_name(self, name: str | None, kind: str) -> str:
        name = name or self.unique_name(kind.lower())
        if name in self._op_names:
            raise ModelError(f"{self.name!r} already has an op named {name!r}; names are unique in a graph")
        self._op_names.add(name)
        self._namer.taken.add(name)
        return name

    def data_of(self, x: Any) -> torch.Tensor:
        """The elements of a number, an array or a torch tensor."""
        try:
            return as_torch(x)
        except (TypeError, ValueError, NotImplementedError):
            raise ModelError(f"{self.builder.where}cannot use {x!r} as a tensor") from None

    def _declared_type(self, tensor: Tensor) -> TensorType:
        shape = tuple(map(self.dims.read, tensor.written_shape))
        limits.require_shape(list(map(S.nesting, shape)), repr(tensor.name))
        if any(S.bounds(dim)[1] < 0 for dim in shape):
            raise ShapeError(f"{tensor.name!r} has a negative dim in {list(shape)}; use a symbol for one that varies")
        return TensorType(tuple(S.maximum(dim, 0) for dim in shape), tensor.dtype, tensor.device)

    def _tensor_value(self, tensor: Tensor) -> Value:
        if tensor.is_declared:
            self.root._used.add(tensor)
            key = next((key for key, state in self.state_tensors.items() if state is tensor), None)
            return self.root.declare(tensor) if key is None else self._state(key)
        if tensor.value is None or tensor.graph is None:
            raise ModelError("a result is used before its op is complete; finish its Loop, or call graph.add_op first")
        if tensor.graph not in self.ancestry():
            way_out = "pass it out with add_output" if tensor.graph.root is self.root else "build it in this one"
            owner = f"{'subgraph' if tensor.graph.parent else 'graph'} {tensor.graph.name!r}"
            raise ModelError(
                f"{self.builder.where}{tensor.name or 'a tensor'!r} belongs to the {owner} "
                f"and cannot be used outside it, in {self.name!r}; {way_out}"
            )
        return tensor.value

    def _state(self, key: str) -> Value:
        if key not in self.state_tensors:
            raise ModelError(f"there is no state named {key!r}; the graph has {list(self.state_tensors)}")
        return next(graph.state_values[key] for graph in self.ancestry() if key in graph.state_values)

    def _innermost(self) -> Graph:
        """State is read and written where the program is, through whichever graph of the model one asks."""
        graph = scope.innermost()
        return graph if graph and graph.root is self.root else self

    def _find_op(self, item: Op | Tensor | str) -> Op:
        op = item.producer if isinstance(item, Tensor) else item
        if isinstance(op, str):
            op = next((each for graph in self.ancestry() for each in graph.ops if each.name == op), None)
        if op is None or op.name not in self._namer.taken:
            raise ModelError(f"a control edge joins ops of the graph, or their results; {item!r} is neither")
        return op
