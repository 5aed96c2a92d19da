"""The scalar DAG inside a kernel. Nodes are interned, so equal computations are one node and `is` compares them.

Arithmetic is never done in a 16-bit float: only a load, a cast or a stored value has such a type.
"""

from __future__ import annotations

import dataclasses
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np

from nox import symbolic as S
from nox.dtypes import DataType
from nox.ir.graph import Value
from nox.ir.scalar_ops import SCALAR_OPS
from nox.ir.terms import Term
from nox.symbolic import Dim, Shape

_LONGEST_INDEX_OPERAND, _LONGEST_RESULT, _DEEPEST_RESULT = 64, 2000, 32
_interned: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
_interning = threading.RLock()
os.register_at_fork(before=_interning.acquire, after_in_parent=_interning.release, after_in_child=_interning.release)


class _Interned(type):
    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *(repr(field) if isinstance(field, float) else field for field in fields))  # tells 0.0 from -0.0
        if (known := _interned.get(key)) is not None:
            return known
        with _interning:  # or two threads could each keep a node of their own
            return _interned.setdefault(key, super().__call__(*fields))


@dataclass(frozen=True, eq=False)
class Scalar(metaclass=_Interned):
    dtype: DataType

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return ()

    @property
    def dims(self) -> Shape:
        """The index expressions that this node itself holds."""
        return ()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in dataclasses.fields(self))


@dataclass(frozen=True, eq=False)
class Const(Scalar):
    value: float


@dataclass(frozen=True, eq=False)
class Index(Scalar):
    """The value of an index expression, which fits the type. As a bool it is a condition."""

    dim: Dim

    @property
    def dims(self) -> Shape:
        return (self.dim,)


@dataclass(frozen=True, eq=False)
class Apply(Scalar):
    """A scalar op, or a conversion to `dtype`: "cast" keeps the value and "bitcast" the bits."""

    op: str
    args: tuple[Scalar, ...]

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return self.args


@dataclass(frozen=True, eq=False)
class Reduce(Scalar):
    """Combines `body` over all of the kernel's columns with the scalar op `op`."""

    op: str
    body: Scalar

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return (self.body,)


@dataclass(frozen=True, eq=False)
class Load(Scalar):
    """An element of the buffer in a slot. Where the mask is 0, memory is not touched and the value is unspecified."""

    slot: int
    offset: Dim  # in elements
    mask: Dim

    @property
    def dims(self) -> Shape:
        return self.offset, self.mask


@dataclass(frozen=True, eq=False)
class Hole(Scalar):
    """A value that the kernel's template supplies, such as a matmul's accumulator."""

    name: str


@dataclass(frozen=True, eq=False)
class Read(Scalar):
    """An element of a graph value, before fusion has decided whether to load or to compute it."""

    value: Value
    index: Shape
    mask: Dim


def const(value: float, dtype: DataType) -> Scalar:
    return Const(dtype.compute, float(value) if dtype.is_float else int(value))


def index(dim: Dim, dtype: DataType = DataType.INT64) -> Scalar:
    """`dim` as a scalar of the given type."""
    if dtype.is_float or not fits(dim, dtype):
        return cast(index(dim), dtype) if fits(dim, DataType.INT64) else Index(dtype, dim)
    return const(dim, dtype) if isinstance(dim, int) else Index(dtype, dim)


def fits(dim: Dim, dtype: DataType) -> bool:
    """Whether every value of `dim` is one of this integer or boolean type."""
    (low, high), (least, most) = S.bounds(dim), dtype.limits
    if dtype is DataType.INT64 and not isinstance(dim, int) and all(s.hi <= S.UNBOUNDED for s in dim.symbols):
        # A graph with a dim that has no bound is never run. Its shapes must still be inferred, to name all such dims.
        lacks_bound = any(s.hi == S.UNBOUNDED and s.kind == "dim" for s in dim.context)
        return lacks_bound or (least <= low and high <= most)
    return (least <= low and high <= most) or (S.at_most(least, dim) and S.at_most(dim, most))


def is_product(scalar: Scalar) -> TypeGuard[Apply]:
    """Of float32, so that it can be fused with an addition."""
    return isinstance(scalar, Apply) and scalar.op == "mul" and scalar.dtype is DataType.FLOAT32


def as_dim(scalar: Scalar) -> Dim | None:
    """The index expression that an integer or boolean scalar equals, if it is one."""
    if isinstance(scalar, Const) and not scalar.dtype.is_float:
        return int(scalar.value)
    return scalar.dim if isinstance(scalar, Index) else None


def apply(op: str, *args: Scalar) -> Scalar:
    """A scalar op. Integer arithmetic on index expressions stays an index expression."""
    rule = SCALAR_OPS[op]
    if rule.definition:
        return _expanded(rule.definition, *args)
    dtype = DataType.BOOL if rule.compares else args[-1].dtype
    dims = [as_dim(arg) for arg in args]
    if op == "where" and (isinstance(dims[0], int) or args[1] is args[2]):
        return args[2] if dims[0] == 0 else args[1]
    if op == "pow" and isinstance(args[1], Const) and args[1].value == 0.5:
        return _half_power(args[0])
    if None not in dims:
        symbolic = S.negate if op == "not" and dtype is DataType.BOOL else rule.symbolic
        result = _short_formula(symbolic, [dim for dim in dims if dim is not None]) if symbolic else None
        if result is not None and (dtype is DataType.BOOL or fits(result, dtype)):
            return const(result, dtype) if isinstance(result, int) else Index(dtype, result)
    return Apply(dtype, op, args)


def _expanded(definition: Callable[[Term], Term], x: Scalar) -> Scalar:
    def do(op: str, *operands: Scalar | float) -> Scalar:
        rounded = np.dtype(x.dtype.value).type
        return apply(op, *(each if isinstance(each, Scalar) else const(rounded(each), x.dtype) for each in operands))

    return definition(Term(x, do)).value  # type: ignore[no-any-return]


def _half_power(x: Scalar) -> Scalar:
    """`pow(x, 0.5)`, which unlike a square root is inf at -inf and +0 at -0. gcc's vectoriser forgets that."""
    is_least = apply("eq", x, const(-math.inf, x.dtype))
    return apply("where", is_least, const(math.inf, x.dtype), apply("abs", apply("sqrt", x)))


def _short_formula(symbolic: Callable[..., Dim | None], dims: Sequence[Dim]) -> Dim | None:
    """None for a long one, which is left to scalar ops: they share their parts and need no proofs."""
    if max(map(S.size, dims)) > _LONGEST_INDEX_OPERAND and any(sym.kind == "axis" for sym in S.symbols(*dims)):
        return None  # as of a lookup in a table, which could pass the limit on formulas while it is multiplied out
    result = symbolic(*dims)
    is_short = result is not None and S.size(result) <= _LONGEST_RESULT and S.nesting(result) <= _DEEPEST_RESULT
    return result if is_short else None


def cast(scalar: Scalar, dtype: DataType) -> Scalar:
    """Converts to exactly `dtype`. A float becomes an integer by dropping its fraction."""
    if scalar.dtype is dtype:
        return scalar
    if isinstance(scalar, Apply) and scalar.op == "cast" and scalar.args[0].dtype is dtype is not dtype.compute:
        return scalar.args[0] if scalar.dtype is dtype.compute else Apply(dtype, "cast", (scalar,))
    if (dim := as_dim(scalar)) is not None and not dtype.is_float:
        if dtype is DataType.BOOL:
            return apply("ne", scalar, const(0, scalar.dtype))
        if fits(dim, dtype):
            return index(dim, dtype)
    ends = dtype, scalar.dtype
    if DataType.FLOAT32 not in ends and any(end is not end.compute for end in ends):
        scalar = cast(scalar, DataType.FLOAT32)  # 16-bit floats convert through float32
    return Apply(dtype, "cast", (scalar,))


def walk(roots: Iterable[Scalar]) -> Iterator[Scalar]:
    """Each node once, after its operands."""
    seen: set[Scalar] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        scalar, ready = stack.pop()
        if ready:
            yield scalar
        elif scalar not in seen:
            seen.add(scalar)
            stack += [(scalar, True), *((operand, False) for operand in reversed(scalar.operands))]


def rewriter(leaf: Callable[[Scalar], Scalar]) -> Callable[[Scalar], Scalar]:
    """A memoised function that rebuilds a DAG with `leaf` applied to each node that has no operands."""
    done: dict[Scalar, Scalar] = {}

    def rewrite(root: Scalar) -> Scalar:
        for scalar in () if root in done else walk([root]):
            if scalar not in done:
                args = [done[operand] for operand in scalar.operands]
                if isinstance(scalar, Reduce):
                    done[scalar] = Reduce(scalar.dtype, scalar.op, args[0])
                elif not isinstance(scalar, Apply):
                    done[scalar] = leaf(scalar)
                elif scalar.op not in SCALAR_OPS and scalar.op != "cast":  # a bitcast, or a target's own function
                    done[scalar] = Apply(scalar.dtype, scalar.op, tuple(args))
                else:
                    done[scalar] = cast(args[0], scalar.dtype) if scalar.op == "cast" else apply(scalar.op, *args)
        return done[root]

    return rewrite


def dim_rewriter(change: Callable[[Dim], Dim]) -> Callable[[Scalar], Scalar]:
    """A function that applies `change` to every index expression of a DAG."""

    def leaf(scalar: Scalar) -> Scalar:
        if isinstance(scalar, Load):
            mask = change(scalar.mask)
            return Load(scalar.dtype, scalar.slot, 0 if mask == 0 else change(scalar.offset), mask)
        if isinstance(scalar, Index):
            dim = change(scalar.dim)
            return const(dim, scalar.dtype) if isinstance(dim, int) else Index(scalar.dtype, dim)
        return scalar

    return rewriter(leaf)
