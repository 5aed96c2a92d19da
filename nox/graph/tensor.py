"""`Tensor`: the user's handle on a value of a graph."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from nox.dtypes import DataType
from nox.errors import ModelError, ShapeError, UnknownLengthError
from nox.graph import late, scope
from nox.graph.dim_name import DimName
from nox.ir.graph import Value
from nox.symbolic import Shape
from nox.symbolic.lazy_sympy import sympy
from nox.utils.devices import device_name

if TYPE_CHECKING:
    from nox.graph.custom_op import Op
    from nox.graph.graph import Graph

FORMATS = {"NCHW": False, "NCW": False, "NCDHW": False, "NHWC": True, "NWC": True, "NDHWC": True}
"""Whether each memory format puts the channels last."""

_serials = itertools.count()


class Tensor(late.TensorMethods):
    """A tensor of a graph. One that you construct is an input, unless you make it a constant or state.

    A dim is an int, a sympy expression or the name of a symbol. `format="NHWC"` says that the channels are the
    innermost axis in memory; the shape is written N, C, H, W all the same. Every factory is also a method.
    """

    __array_ufunc__ = None  # so that `array * tensor` comes here
    format: str | None

    def __init__(
        self,
        name: str,
        shape: Sequence[Any],
        dtype: Any = DataType.FLOAT32,
        device: Any = "cpu",
        format: str | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise ModelError(f"a tensor's name is a string that is not empty, not {name!r}")
        self._start(name, None, None)
        self.format, self._device = format, device_name(device)
        self.set_shape(shape)
        self.set_dtype(dtype)
        if graph := scope.innermost():
            graph.root.declare(self)

    def _start(self, name: str, graph: Graph | None, value: Value | None) -> None:
        late.add_tensor_methods()
        self.name, self.graph, self.value = name, graph, value
        self.serial = next(_serials)
        self.producer: Op | None = None
        self.is_declared = value is None
        self.format = None
        self._shape: tuple[Any, ...] | None = None
        self._dtype, self._device = DataType.FLOAT32, "cpu"
        self._found_shape: tuple[int, ...] | None = None
        self.offset: int | None = None  # in bytes; `Graph.plan_memory` sets it if the tensor has storage of its own

    @classmethod
    def of(cls, value: Value, name: str = "") -> Tensor:
        """The handle on a value of the graph that is being built."""
        tensor = cls.__new__(cls)
        tensor._start(name, scope.current(), value)
        return tensor

    @classmethod
    def pending(cls) -> Tensor:
        """A result whose op is not complete yet."""
        tensor = cls.__new__(cls)
        tensor._start("", None, None)
        tensor.is_declared = False
        return tensor

    def detached(self) -> Tensor:
        """A description of this tensor that belongs to no graph."""
        tensor = Tensor.pending()
        tensor.name, tensor._shape = self.name, self.written_shape
        tensor._dtype, tensor._device = self.dtype, self.device
        return tensor

    def set_shape(self, shape: Sequence[Any]) -> None:
        """Declares the shape of a custom op's result."""
        if isinstance(shape, str) or not hasattr(shape, "__iter__"):
            raise ShapeError(f"the shape of {self.name!r} is {shape!r}; give a tuple of dims, such as (3,) or (N, 3)")
        self._shape = tuple(str(dim) if isinstance(dim, DimName) else dim for dim in shape)

    def set_dtype(self, dtype: Any) -> None:
        """Declares the element type of a custom op's result."""
        self._dtype = DataType.of(dtype)

    @property
    def id(self) -> str:
        """The key of this tensor in its graph, which is its name."""
        return self.name

    @property
    def shape(self) -> tuple[Any, ...]:
        """Ints and sympy expressions. A dim that was given by its name is a `DimName`, which serves as that symbol."""
        return tuple(DimName(self._symbol(dim)) if isinstance(dim, str) else dim for dim in self.written_shape)

    @property
    def written_shape(self) -> tuple[Any, ...]:
        """`shape` with names left as they were given, so that reading it need not import sympy."""
        self._note_shape_read()
        if self._shape is None:
            if self.value is None or self.graph is None:
                raise ModelError("this result has no shape yet: finish its Loop, or add its op to a graph")
            self._shape = tuple(map(self.graph.root.dims.spell, self.value.shape))
        return self._shape

    symbolic_shape = shape

    @property
    def concrete_shape(self) -> tuple[int, ...] | None:
        """The shape as ints, once it is known: see `Graph.resolve_symbols`."""
        self._note_shape_read()
        if self._found_shape is not None:
            return self._found_shape
        if self.graph is None:
            return self._shape if all(isinstance(dim, int) for dim in self._shape or ()) else None
        dims = (self.value or self.graph.declare(self)).shape
        return self.graph.builder.context.evaluated(dims, self.graph.dim_values)

    @concrete_shape.setter
    def concrete_shape(self, shape: tuple[int, ...] | None) -> None:
        self._found_shape = shape

    @property
    def dims(self) -> Shape:
        """The shape in nox's own expressions, which factories also take, and which are far quicker than sympy's."""
        self._note_shape_read()
        return (self.value or scope.current().value_of(self)).shape

    @property
    def ndim(self) -> int:
        return self.value.rank if self.value else len(self.written_shape)

    @property
    def dtype(self) -> DataType:
        return self.value.dtype if self.value else self._dtype

    @property
    def device(self) -> str:
        return self.value.device if self.value else self._device

    @property
    def size(self) -> int | None:
        """The bytes of `concrete_shape`, unpadded, if that is known. For torch's `size(axis)`, read `shape[axis]`."""
        shape = self.concrete_shape
        return None if shape is None else math.prod(shape) * self.dtype.itemsize

    @property
    def max_size(self) -> int | None:
        """The most bytes that the tensor takes anywhere in its graph's domain, unpadded."""
        if self.graph is None:
            return self.size
        self._note_shape_read()
        value = self.value or self.graph.root.declare(self)
        return self.graph.domain.maximum(value.type.numel) * self.dtype.itemsize

    @property
    def T(self) -> Tensor:
        return self.permute(range(self.ndim)[::-1])

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> Any:
        """The number of elements, as an int or a sympy expression."""
        return math.prod(self.shape)

    def where(self, a: Any, b: Any, *, name: str | None = None) -> Tensor:
        """`mask.where(a, b)`, as for every factory; or as in torch, `x.where(mask, b)` for an `x` that is not bool."""
        is_mask = getattr(a, "dtype", None) is not None and DataType.of(a.dtype) is DataType.BOOL
        condition, chosen = (a, self) if is_mask and self.dtype is not DataType.BOOL else (self, a)
        return late.functional.where(condition, chosen, b, name=name)

    def _symbol(self, name: str) -> Any:
        return sympy.Symbol(name) if self.graph is None else self.graph.dims.spell(self.graph.dims.declared(name))

    def _note_shape_read(self) -> None:
        if self.graph is not None and self.graph.journal is not None:
            self.graph.journal.note_shape_read(self)

    def __repr__(self) -> str:
        kind = self.value.type if self.value else f"{self.dtype}{list(self._shape or ())}"
        return f"<Tensor {self.name!r}: {kind}>"

    def __bool__(self) -> bool:
        raise ModelError(f"{self!r} has no value while the graph is being built; branch with nox.If or nox.where")

    def __setitem__(self, index: Any, value: Any) -> None:
        raise ModelError(f"{self!r} cannot be changed in place; make a new tensor with nox.where or nox.scatter")

    def __len__(self) -> int:
        if not self.shape or not isinstance(self.shape[0], int):
            way_out = "use shape[0], which may be symbolic" if self.shape else "it has no axes"
            raise UnknownLengthError(f"len() gives an int, but {self!r} has no fixed length; {way_out}")
        return self.shape[0]

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        """Without it NumPy would take a tensor for a sequence, and add an op for each element."""
        raise ModelError(f"{self!r} has no value while the graph is being built; use nox's factories on it")

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.unbind())

    def __hash__(self) -> int:
        return self.serial

    def __pos__(self) -> Tensor:
        return self
