"""What a primitive defines: its type rule, its reference evaluation, its gradient, its splits, and its lowering."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeAlias

import numpy as np
import torch

from nox import symbolic as S
from nox.dtypes import as_torch
from nox.errors import UnsupportedError
from nox.ir.graph import Operation, TensorType, Value
from nox.ir.scalar import Scalar
from nox.ops.splits import Factor, Part, common_axes
from nox.symbolic import Dim, Shape
from nox.utils.blanks import computed, is_blank

if TYPE_CHECKING:
    from nox.ops.builder import Builder

Array: TypeAlias = np.ndarray[Any, Any]


class Lowering(Protocol):
    """What a primitive may ask for while it says how one element of its result is computed."""

    @property
    def inputs(self) -> Sequence[TensorType]: ...

    @property
    def result(self) -> TensorType: ...

    def read(self, operand: int, index: Shape, mask: Dim = 1) -> Scalar:
        """An element of an operand, in its compute type. The index need only be in range where the mask holds."""

    def lookup(self, position: Scalar, extent: Dim, report: bool, wrap: bool) -> tuple[Dim, Scalar]:
        """An index from data, made safe, and whether it was in range. With `wrap` a negative one counts from the end.

        Unless `report` is off, one that is out of range fails the call.
        """

    def reduce(self, op: str, axes: Sequence[int], body: Callable[[Shape], Scalar]) -> Scalar:
        """Combines `body` over these axes of the first operand."""


class Storing(Lowering, Protocol):
    def store(self, index: Shape, value: Scalar, guard: Scalar | None = None, combine: str | None = None) -> None:
        """Writes an element of the result where the guard holds, or merges it in with the scalar op `combine`."""


class Writing(Protocol):
    """What a primitive may ask for while it says how its result gets into memory."""

    @property
    def inputs(self) -> Sequence[TensorType]: ...

    @property
    def holds_first_operand(self) -> bool:
        """Whether the result's storage is that of the first operand, as in a key-value cache."""

    @property
    def checks_first(self) -> bool:
        """Whether indices must be checked by a kernel of their own, because the result may overwrite state."""

    def each_element(self) -> None:
        """Adds a kernel that stores the whole result, as `lower` computes it."""

    def kernel(self, shape: Shape, collides: bool = False) -> tuple[Storing, Shape]:
        """Adds a kernel that runs once for each index of a shape. With `collides`, two runs may store to one place."""


class Backward(Protocol):
    """What a primitive may ask for while it says how the gradient of an operand is computed."""

    @property
    def b(self) -> Builder: ...

    @property
    def inputs(self) -> Sequence[Value]: ...

    @property
    def results(self) -> Sequence[Value]: ...

    def sum(self, x: Value, axes: Sequence[int]) -> Value:
        """The sum along these axes, which are kept with extent 1."""

    def pad(self, x: Value, before: Shape, shape: Shape) -> Value:
        """`x` among zeros, in a tensor of this shape."""

    def where(self, condition: Dim, then: Value, otherwise: Value) -> Value:
        """One of two values, which are broadcast together."""

    def scattered(self, grad: Value) -> Value:
        """The gradient of any primitive that only picks elements of one operand, or zeros. It is slow."""


@dataclass(frozen=True)
class Primitive(Operation):
    """A pure operation. Its rules and its properties stand together, and passes ask it for them."""

    is_elementwise: ClassVar[bool] = False
    """Each element follows from those at the same place, counted in row-major order."""

    is_permutation: ClassVar[bool] = False
    """The result holds each element of the operand once."""

    moves_elements: ClassVar[bool] = False
    """It computes nothing, so it gives the same result in any type that holds its operands."""

    is_rematerialised: ClassVar[bool] = False
    """Every user computes it, whatever that costs, and it is never stored."""

    suits_score_modifier: ClassVar[bool] = True
    """Whether it can be computed in the middle of a template."""

    stays_lazy: ClassVar[bool] = False
    """Cheaper to compute than to load, so never folded into a large constant."""

    folds: ClassVar[bool] = True
    """Whether its result may become a literal."""

    @property
    def recompute_cost(self) -> int | None:
        """In additions, if it is cheap enough for each user to compute it from numbers and indices."""
        return None

    def reads_narrow(self, operand: int) -> bool:
        """Whether a large 16-bit constant that is cast to float32 for this operand stays 16-bit in memory."""
        return False

    def infer(self, *inputs: TensorType) -> TensorType:
        """The type of the first result. The operands fit together: the function that emits the primitive sees to it."""
        raise NotImplementedError

    def infer_all(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        """The types of all results. Only a `Templated` primitive may have several."""
        return (self.infer(*inputs),)

    def evaluate(self, *inputs: Array) -> Array:
        """The result, given that all attributes are constants. 16-bit floats arrive as float32."""
        raise NotImplementedError

    def evaluate_all(self, *inputs: Array) -> Sequence[Array]:
        return (self.evaluate(*inputs),)

    def passes_gradient(self, operand: int) -> bool:
        """Whether a float result counts as a function of this float operand."""
        return True

    def gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        """The gradient of a float operand, from that of the first result. None is zero."""
        raise UnsupportedError(f"{at.b.where}{self.label} has no gradient; detach its operands, or freeze them")

    def factors(self, *tensors: TensorType) -> Iterable[Factor]:
        """How ranks can divide its work, given its operands and then its results. With none, each rank does all."""
        return common_axes(tensors) if self.is_elementwise else ()

    def emit_part(self, at: Part) -> Sequence[Value]:
        """The results of one rank's part, for a way that one of the factors gives."""
        return at.b.emit_all(self, at.inputs, at.results)

    def lower(self, at: Lowering, index: Shape) -> Scalar:
        """The element of the result at `index`."""
        raise NotImplementedError

    def needs_storage(self, inputs: Sequence[TensorType]) -> bool:
        """Whether only `write` can make the result, so that no user can compute it by `lower`."""
        return False

    def write(self, out: Writing) -> None:
        """Fills the result's storage, by default with one kernel that computes each element."""
        out.each_element()

    def simplify(self, b: Builder, *inputs: Value) -> Value | None:
        """A simpler way to the same result, if there is one."""
        return None

    def memory_order(self, inputs: Sequence[TensorType], orders: Sequence[Order | None]) -> Order | None:
        """The layout that suits the result, given those of the operands. None is no preference."""
        rank = len(self.infer(*inputs).shape)
        alike = [order for order in orders if order is not None and len(order) == rank]
        return next((order for order in alike if order != tuple(range(rank))), alike[0] if alike else None)

    def run(self, results: Sequence[TensorType], inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """`evaluate_all` on torch tensors that lie on the CPU."""
        if any(map(is_blank, inputs)):
            return [self.run_blank(kind, place, inputs) for place, kind in enumerate(results)]
        if self.moves_elements and (dtype := results[0].dtype) is not dtype.compute:  # as bits, so a view stays a view
            bits = [(t.view(torch.int16) if t.is_floating_point() else t).numpy() for t in inputs]
            return [as_torch(self.evaluate(*bits)).view(dtype.torch)]
        arrays = [(t.float() if t.is_floating_point() and t.itemsize == 2 else t).numpy() for t in inputs]
        with np.errstate(all="ignore"), torch.autocast("cpu", enabled=False):
            return [as_torch(x).to(kind.dtype.torch) for x, kind in zip(self.evaluate_all(*arrays), results)]

    def run_blank(self, result: TensorType, place: int, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """One result, if an operand has no data. It is a view where that of `evaluate` is, for passes that look."""
        return computed((self, place), inputs, ints(result.shape), result.dtype.torch)


ModifierBody: TypeAlias = Callable[[Lowering, Shape], tuple[Scalar, Scalar | None, Scalar | None]]
"""Gives the scalars of a `ScoreModifier` at an index."""

Order: TypeAlias = tuple[int, ...]
"""A layout: the axes from the outermost in memory to the innermost."""


@dataclass(frozen=True)
class ViewPrimitive(Primitive):
    """Rearranges one operand. It becomes index arithmetic in its users, and never a kernel."""

    moves_elements = True

    @property
    def recompute_cost(self) -> int | None:
        return 0

    def reads_narrow(self, operand: int) -> bool:
        return True

    def source_index(self, index: Shape, source: Shape) -> Shape:
        """Which element of the operand, of shape `source`, appears at `index`."""
        raise NotImplementedError

    def lower(self, at: Lowering, index: Shape) -> Scalar:
        return at.read(0, self.source_index(index, at.inputs[0].shape))


@dataclass(frozen=True)
class Decoder(Primitive):
    """Widens a compact form. Each user computes it, and it is never folded into a matrix, so weights stay small."""

    is_elementwise = is_rematerialised = True


@dataclass(frozen=True)
class Packing:
    """How the weights `[K, N]` of a matmul lie: as `[panels, lines, width, interleaved]`, both axes padded.

    A panel holds `width` of the N columns, and a line holds `interleaved` consecutive elements of each.
    """

    width: int
    interleaved: int = 1
    has_nibbles: bool = False  # an element is a byte that holds two consecutive values


@dataclass(frozen=True)
class Templated(Primitive):
    """Has a hand-scheduled kernel or a library call. Its operands lie in memory, and its results are row-major.

    A template hands each element of its first result to a fused epilogue, and stores any others itself.
    """

    addresses_operands, suits_score_modifier = True, False

    reads_padding: ClassVar[bool] = False
    """Whether the first operand may be a padded view, whose `Operand.mask` then tells the elements that exist."""

    takes_prologue: ClassVar[bool] = False
    """Whether it can compute a first operand of few rows itself, with reductions along them."""

    pairs_columns: ClassVar[bool] = False
    """Whether it can hand its epilogue two neighbours along the last axis together."""

    def padding(self, operand: int) -> float | None:
        """The number with which an operand may be padded and still be read where it lies, if there is one."""
        return 0 if self.reads_padding and operand == 0 else None

    def addressed(self, count: int) -> int:
        """How many of its `count` operands the template addresses itself. Its score modifier reads the others."""
        return count

    def accepts(self, operand: int, shape: Shape, strides: Sequence[Dim | None]) -> bool:
        """Whether an operand can be used where it lies. If not, it is copied into row-major order first."""
        return is_dense(shape, strides)

    def score_modifier(self, inputs: Sequence[TensorType]) -> tuple[Shape, ModifierBody] | None:
        """The extents and the body of the computation that the template splices in."""
        return None

    def packing(self, weights: TensorType) -> Packing | None:
        """How its second operand holds a matrix, if not in row-major order. A lookup in that matrix reads it there."""
        return None

    def multiplications(self, operands: Sequence[Shape], result: Shape) -> Dim:
        """How many the textbook algorithm does, for the profile."""
        return 0

    def scratch_bytes(self, inputs: Sequence[TensorType]) -> Dim:
        """The workspace that the kernel needs in the arena."""
        return 0

    def memory_order(self, inputs: Sequence[TensorType], orders: Sequence[Order | None]) -> Order | None:
        return tuple(range(len(self.infer(*inputs).shape)))


def is_dense(shape: Shape, strides: Sequence[Dim | None]) -> bool:
    """Whether the strides are those of row-major order."""
    return all(n == 1 or stride == dense for n, stride, dense in zip(shape, strides, S.dense_strides(shape)))


def has_dense_rows(shape: Shape, strides: Sequence[Dim | None]) -> bool:
    """Whether the last axis is contiguous and the one before it evenly spaced. The others may be anything."""
    return is_dense(shape[-1:], strides[-1:]) and None not in strides[-2:]


def ints(dims: Sequence[Dim]) -> tuple[int, ...]:
    """Dims that are known to be constants."""
    assert all(isinstance(dim, int) for dim in dims), dims
    return tuple(dims)  # type: ignore[arg-type]
