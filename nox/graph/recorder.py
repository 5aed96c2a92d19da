"""`Recorder`: the base class of `Graph`, which factories, control flow and importers use to add ops."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from nox import limits
from nox import symbolic as S
from nox.dtypes import DataType, as_torch
from nox.errors import ModelError, ShapeError
from nox.graph import late
from nox.graph.custom_op import Op
from nox.graph.dims import Dims, is_dim
from nox.graph.tensor import Tensor
from nox.ir.graph import TensorType, Value
from nox.ops import control, views
from nox.ops.builder import Builder, Context
from nox.symbolic import Dim
from nox.symbolic.bridge import condition_from_sympy
from nox.symbolic.domain import Domain
from nox.symbolic.lazy_sympy import is_sympy
from nox.utils.blanks import own_copy
from nox.utils.named import Named, Namer

if TYPE_CHECKING:
    from nox.graph.graph import Graph


class Recorder:
    """Turns tensors, numbers and dims into the builder's values, and records what is built from them as named ops."""

    root: Graph

    def __init__(
        self, name: str, parent: Graph | None, domain: Domain | Mapping[Any, Any] | None, max_data_dim: int | None
    ) -> None:
        limits.require_nesting(len(list(parent.ancestry())) if parent else 0, where=f"{name}: ")
        self.name, self.parent = name, parent
        self.op_count = 0  # of the root: at every depth
        self.dims: Dims = parent.dims if parent else Dims(Domain.of(domain))
        self.builder: Builder = parent.builder.child() if parent else Builder(Context(self.dims.domain, max_data_dim))
        self.ops: Named[Op] = Named()
        self.state_tensors: dict[str, Tensor] = parent.state_tensors if parent else {}
        self.state_values: dict[str, Value] = dict(parent.state_values) if parent else {}
        self.revision = 0  # of the root: changes with every edit, so that kept modules know when they are stale
        self.is_recording = False
        self._tensors: dict[str, Tensor] = {}
        self._declared: dict[Tensor, Value] = {}
        self._used: set[Tensor] = set()
        self._op_names: set[str] = set()
        self._namer: Namer = parent._namer if parent else Namer()

    @property
    def default_device(self) -> str:
        """Where a tensor that is made from nothing lies: with the graph's first declared tensor."""
        return next((tensor.device for tensor in self.root._declared), "cpu")

    def ancestry(self) -> Iterator[Recorder]:
        """This graph and those around it."""
        graph: Recorder | None = self
        while graph:
            yield graph
            graph = graph.parent

    def declare(self, tensor: Tensor) -> Value:
        """The root's value for a tensor that the user constructed."""
        if tensor not in self._declared:
            value = Value(self._declared_type(tensor), tensor.name)
            self.register(tensor)
            self._declared[tensor], tensor.graph = value, self.root
            self.revision += 1
        return self._declared[tensor]

    def register(self, tensor: Tensor) -> None:
        """Lists a tensor under its name."""
        if self._tensors.setdefault(tensor.name, tensor) is not tensor:
            raise ModelError(f"{self.name!r} already has a tensor named {tensor.name!r}; names are unique in a graph")

    def data_of(self, x: Any) -> torch.Tensor:
        """The elements of a number, an array or a torch tensor."""
        try:
            return as_torch(x)
        except (TypeError, ValueError, NotImplementedError):
            raise ModelError(f"{self.builder.where}cannot use {x!r} as a tensor") from None

    def value_of(self, x: Any, dtype: DataType | None = None, device: str | None = None) -> Value:
        """The value of a tensor, or the literal for a number, a dim or an array, of `dtype` if that is given."""
        if isinstance(x, Tensor):
            return self._tensor_value(x)
        device = device or self.default_device
        if is_dim(x):
            return self.value_of(late.functional.full((), x, dtype=dtype or DataType.INT64, device=device))
        data = self.data_of(x)
        plain_floats = data.dtype is torch.float64 and not hasattr(x, "dtype")
        kind = dtype.torch if dtype else torch.float32 if plain_floats else data.dtype
        return self.builder.constant(own_copy(data, kind), device)

    def extremes_of(self, x: Any) -> list[float]:
        """The least and the greatest value of a number, a dim or an array. A tensor has none."""
        if isinstance(x, Tensor):
            return []
        if isinstance(x, int | float):
            return [x]
        if is_dim(x):  # the host computes it as an int64, whatever its bounds
            least, most = DataType.INT64.limits
            return [max(least, min(n, most)) for n in S.bounds(self.dim_of(x))]
        if (data := self.data_of(x)).is_meta:
            return []
        data = data.cpu()
        array = (data.float() if data.dtype is torch.bfloat16 else data).numpy()
        return [array.min().item(), array.max().item()] if array.size else []

    def out_of_range(self, x: Any, dtype: DataType) -> list[float]:
        """The extremes of `x` that an integer type cannot hold."""
        least, most = dtype.limits
        return [n for n in self.extremes_of(x) if not least <= n <= most]

    def require_fit(self, x: Any, dtype: DataType) -> None:
        """Refuses a number or an array that an integer type would wrap. A dim is checked when its value is known."""
        if not dtype.is_integer or not (misfits := self.out_of_range(x, dtype)):
            return
        problem = f" does not fit {dtype}; cast the tensor to a wider type"
        if not is_dim(x):
            raise ShapeError(f"{self.builder.where}the number {misfits[0]}{problem}")
        n, (least, most) = self.dim_of(x), dtype.limits
        self.builder.require(S.ge(n, least) * S.le(n, most), "the number ", n, problem)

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
            return self.builder.simplify(S.negate(S.eq(x, 0)))
        if is_sympy(x):
            return self.builder.simplify(condition_from_sympy(x, self.dims.read))
        return control.truth(self.builder, self.value_of(x))

    @contextmanager
    def attempt(self, origin: tuple[str, ...] | None = None) -> Iterator[None]:
        """If the block fails, takes back its nodes and its writes to the state. `origin` names the nodes."""
        state, in_place = dict(self.state_values), self.root.updated_in_place
        try:
            with self.builder.on_behalf_of(origin or self.builder.context.origin):
                yield
        except BaseException:
            for key in self.state_values:  # a state that the block added stays, as it was declared
                self.state_values[key] = state.get(key) or self.root.declare(self.state_tensors[key])
            self.root.updated_in_place = in_place
            raise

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
            with self.attempt((op.name,)):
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
