"""The graph builder. Everything that is emitted is first simplified, folded and looked up among earlier nodes."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from nox import limits
from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import DeviceError, DomainError, NoxError, ShapeError, UnsupportedError
from nox.ir.control import Check, ReadDim
from nox.ir.data_sizes import has_natural_bound
from nox.ir.graph import Node, Operation, Region, TensorType, Value
from nox.ops import float_formulas, float_ranges, folding, widen
from nox.ops.primitive import Primitive
from nox.symbolic import Dim, Shape, Sym
from nox.symbolic.domain import Domain
from nox.utils.blanks import is_blank

SHARED_CONSTANT_BYTES = 4096
_DEEPEST_LIMIT = 16
_LONGEST_EXTENT, _LONGEST_LIMIT = 400, 40  # in parts of a formula


@dataclass
class Context:
    """What the builders of all regions of one graph share."""

    domain: Domain
    max_data_dim: int | None = None
    origin: tuple[str, ...] = ()  # the model's nodes on whose behalf nodes are being emitted
    literals: dict[Any, Value] = field(default_factory=dict)
    serials: Iterator[int] = field(default_factory=itertools.count)
    abbreviations: dict[Sym, Dim] = field(default_factory=dict)  # the formula that each stands for
    broadcasts: dict[Dim, frozenset[Dim]] = field(default_factory=dict)  # the extents that each was made from
    # For a value that a gradient has fused away or computes again, the starts of the paths that go round it.
    skipping: dict[Value, list[Sequence[Value]]] = field(default_factory=dict)
    originals: dict[Value, Value] = field(default_factory=dict)  # of the copies that a gradient computes again
    given_bytes: int = 0  # of constants
    folded_bytes: int = 0

    def spelt_out(self, dim: Dim, symbols: Set[Sym]) -> Dim:
        """`dim` with formulas for the abbreviations among `symbols`, as far as the limit on its length allows."""
        with suppress(UnsupportedError):
            while left := [sym for sym in S.symbols(dim) if sym in symbols and sym in self.abbreviations]:
                dim = S.substitute(dim, {sym: self.abbreviations[sym] for sym in left})
        return dim

    def evaluated(self, shape: Shape, point: Mapping[Sym, int]) -> tuple[int, ...] | None:
        """The shape where the dims have these values, if they decide it."""
        known = dict(point)
        for symbol, formula in () if S.symbols(*shape) <= known.keys() else self.abbreviations.items():
            if S.symbols(formula) <= known.keys():  # it can mention only earlier ones
                known[symbol] = S.evaluate(formula, known)
        return tuple(S.evaluate(dim, known) for dim in shape) if S.symbols(*shape) <= known.keys() else None


class Builder:
    """Collects the nodes of one region. The functions that emit each primitive take a builder first."""

    def __init__(self, context: Context, parent: Builder | None = None) -> None:
        self.context = context
        self.parent = parent
        self.nodes: list[Node] = []
        self.loops: int = parent.loops if parent else 0  # around this region
        self.is_reachable: bool = parent.is_reachable if parent else True  # nothing fails where the program never gets
        self.repeats_checks: bool = parent.repeats_checks if parent else False  # as a backward pass does
        self._known: ChainMap[Any, Any] = parent._known.new_child() if parent else ChainMap()

    def child(self) -> Builder:
        """A builder for a nested region."""
        return Builder(self.context, self)

    def region(self, params: Sequence[Value], results: Sequence[Value]) -> Region:
        return Region(tuple(params), tuple(self.nodes), tuple(results))

    def emit(self, op: Primitive, *inputs: Value, result: TensorType | None = None) -> Value:
        """The value of a primitive that has one. `result` overrides the inferred type with another spelling of it."""
        op = op.unchecked() if self.repeats_checks else op
        key = (op, inputs)
        if key not in self._known:
            if len({value.device for value in inputs}) > 1:
                return self.emit(op, *self.on_one_device(inputs), result=result)
            if (wide := self._widened(op, inputs)) != inputs:
                return self.emit(op, *wide, result=result)
            result = result or op.infer(*(value.type for value in inputs))
            if len(result.shape) > limits.MAX_INNER_RANK:
                limits.require_rank(len(result.shape), f"{self.where}a step of it", limits.MAX_INNER_RANK)
            value = op.simplify(self, *inputs)
            if value is None or value.type != result:
                value = folding.fold(self, op, inputs, result) or self.append(op, inputs, [result])[0]
            self._known[key] = value
        return self._known[key]  # type: ignore[no-any-return]

    def emit_all(
        self, op: Primitive, inputs: Sequence[Value], results: Sequence[TensorType] | None = None
    ) -> tuple[Value, ...]:
        """All the values of a primitive. One with several is merged with its equals, but not simplified or folded."""
        results = results or op.infer_all(*(value.type for value in inputs))
        if len(results) == 1:
            return (self.emit(op, *inputs, result=results[0]),)
        if (key := ("all", op, tuple(inputs))) not in self._known:
            self._known[key] = self.append(op, self.on_one_device(self._widened(op, inputs)), results)
        return self._known[key]  # type: ignore[no-any-return]

    def _widened(self, op: Primitive, inputs: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(x if op.reads_narrow(i) else widen.folded(self, x) for i, x in enumerate(inputs))

    def append(self, op: Operation, inputs: Sequence[Value], results: Sequence[TensorType]) -> tuple[Value, ...]:
        """Adds a node exactly as it is given."""
        name = self.context.origin[-1] if self.context.origin else op.label
        self.nodes.append(Node.new(op, inputs, results, name, self.context.origin))
        return self.nodes[-1].outputs

    def constant(self, data: torch.Tensor, device: str, name: str = "") -> Value:
        """A literal that holds `data`, which must not change afterwards."""
        kind = TensorType(tuple(data.shape), DataType.of(data.dtype), device)
        if data.numel() * data.itemsize > SHARED_CONSTANT_BYTES or is_blank(data):
            self.context.given_bytes += min(data.nbytes, data.untyped_storage().nbytes())
            return Value(kind, name or next(iter(self.context.origin), ""), constant=data)
        flat = data.reshape(-1).clone(memory_format=torch.contiguous_format)
        key = (kind, flat.view(torch.uint8).numpy().tobytes() if len(flat) else b"")
        if key not in self.context.literals:
            known = not kind.dtype.is_float and len(flat) <= folding.MAX_CONTENTS
            contents = tuple(map(int, flat.tolist())) if known else None
            self.context.literals[key] = Value(kind, name, constant=flat.view(data.shape), contents=contents)
        return self.context.literals[key]

    def folded(self, op: Primitive, operands: Sequence[torch.Tensor], result: TensorType, name: str) -> Value:
        """The literal that a primitive makes of constants. The total size of such literals is limited."""
        context, given = self.context, self.context.given_bytes
        (data,) = op.run([result], operands)
        storages = (x.untyped_storage() for x in operands)
        if not is_blank(data) and not any(0 <= data.data_ptr() - own.data_ptr() < own.nbytes() for own in storages):
            context.folded_bytes += data.nbytes  # it is no view
        limits.require_computed(context.folded_bytes, given, self.where)
        value, context.given_bytes = self.constant(data, result.device, name), given
        return value

    def scalar(self, number: float | Dim, dtype: DataType, device: str) -> Value:
        """A literal of rank 0."""
        if isinstance(number, S.Expr):
            return self.dims((number,), TensorType((), dtype, device))
        wide = torch.float64 if dtype.is_float or isinstance(number, float) else dtype.torch
        return self.constant(torch.tensor(number, dtype=wide).to(dtype.torch), device)

    def dims(self, contents: Shape, kind: TensorType) -> Value:
        """A literal whose elements, in row-major order, are host integers."""
        if all(isinstance(dim, int) for dim in contents):
            data = torch.tensor(contents, dtype=torch.uint64 if kind.dtype is DataType.UINT64 else torch.int64)
            return self.constant(data.to(kind.dtype.torch).reshape(kind.shape), kind.device)  # type: ignore[arg-type]
        return self.context.literals.setdefault((kind, contents), Value(kind, contents=contents))

    def fresh(self, stem: str, lo: int, limit: Dim) -> Sym:
        """A new symbol for the program to bind."""
        if any(atom.depth > _DEEPEST_LIMIT for atom in S.atoms(limit)):  # as in a long row of selections by data
            limit = S.ceiling(limit, lambda sym: sym.kind == "bound")
        return S.symbol(f"{stem}_{next(self.context.serials)}", lo, limit, "bound")

    def simplify(self, dim: Dim) -> Dim:
        """The one value that the domain leaves `dim`, or else `dim`."""
        if isinstance(dim, int):
            return dim
        low, high = self.context.domain.min_max(dim)
        return low if low == high else dim

    def require(self, condition: Dim, *message: str | Dim, error: type[NoxError] = ShapeError) -> None:
        """Makes sure of a condition: now if the domain decides it, and otherwise when the program gets here."""
        self.check(Check(condition, error, (self.where, *message)))

    def check(self, check: Check) -> None:
        condition = self.simplify(check.condition)
        if condition == 0 and self.is_reachable and not self.repeats_checks:
            raise check.error("".join(map(str, check.message)))
        if condition != 1 and ("check", condition) not in self._known:
            self._known["check", condition] = True
            self.append(check.unchecked() if self.repeats_checks else check, [], [])

    def extent(self, dim: Dim, *message: str | Dim) -> Dim:
        """`dim` as the extent of a result: checked not to be negative, and capped if only data bounds it."""
        self.require(S.ge(dim, 0), *message)
        dim, cap = S.maximum(dim, 0), self.context.max_data_dim
        if cap is None or has_natural_bound(dim):
            return dim
        problem = ("data asks for an extent of ", dim, f", but max_data_dim is {cap}; compile with a larger one")
        self.require(S.le(dim, cap), *problem, error=DomainError)
        return S.minimum(dim, cap)

    def abbreviated(self, dim: Dim) -> Dim:
        """`dim`, or a symbol for it if its formula is long. Each slice or broadcast repeats an extent several times."""
        if S.size(dim) <= _LONGEST_EXTENT:
            return dim
        if ("abbreviation", dim) not in self._known:
            low, high = self.context.domain.min_max(dim)
            if low == high:
                return low
            limit = top if S.size(top := S.ceiling(dim)) <= _LONGEST_LIMIT and S.bounds(top)[1] <= high else high
            symbol = self.fresh("extent", max(low, 0) if S.nonnegative(dim) else low, limit)
            self.append(ReadDim(symbol), [self.scalar(dim, DataType.INT64, "cpu")], [])
            self._known["abbreviation", dim], self.context.abbreviations[symbol] = symbol, dim
        return self._known["abbreviation", dim]  # type: ignore[no-any-return]

    def read_dim(self, value: Value, within: tuple[int, Dim] | None = None, stem: str = "value") -> Dim:
        """The one integer or bool in `value`, as a host integer. `within` is a range that it is known to lie in."""
        assert value.type.numel == 1 and not value.dtype.is_float
        known = self.known_dim(value)
        if known is None and (scalar := folding.from_dims(value)) is not None:
            if (formula := float_formulas.formula(scalar)) is not None:
                return self.abbreviated(formula)
            within = within or float_ranges.bounds(scalar)
        if known is None:
            self.bind(value, known := self.fresh(stem, *(within or value.dtype.limits)))
        return known

    def known_dim(self, value: Value) -> Dim | None:
        """The one integer in `value`, if the host has it already."""
        return self._known.get(("read", value)) if value.contents is None else value.contents[0]

    def bind(self, value: Value, symbol: Sym) -> None:
        """Reads the one integer in `value` into a given symbol."""
        self._known["read", value] = symbol
        self.append(ReadDim(symbol), [value], [])

    @contextmanager
    def on_behalf_of(self, origin: tuple[str, ...], undo: bool = True) -> Iterator[None]:
        """Attributes the nodes of a block to the model's nodes. With `undo`, takes them back if the block fails."""
        outer, nodes, known = self.context.origin, len(self.nodes), self._known.maps[0]
        entries = len(known)
        self.context.origin = origin
        try:
            yield
        except BaseException:
            if undo:
                del self.nodes[nodes:]
                while len(known) > entries:
                    known.popitem()
            raise
        finally:
            self.context.origin = outer

    def on_one_device(self, inputs: Sequence[Value]) -> list[Value]:
        """Numbers and dims have no device, so they take the other operands'. The user must move the rest."""
        placed = [v for v in inputs if v.contents is None and (v.constant is None or v.rank)] or [inputs[0]]
        if len({value.device for value in placed}) > 1:
            found = " and ".join(dict.fromkeys(f"{v.name or 'an operand'!r} on {v.device}" for v in placed))
            raise DeviceError(f"{self.where}operands lie on different devices: {found}; move one with copy_to")
        device = placed[0].device
        return [v if v.device == device else replace(v, type=replace(v.type, device=device)) for v in inputs]

    @property
    def where(self) -> str:
        """The start of an error message."""
        return f"{self.context.origin[0]}: " if self.context.origin else ""
