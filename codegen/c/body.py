"""Prints the scalars of a kernel into nested C scopes. Each value lands in the outermost scope that has its axes."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from nox import symbolic as S
from nox.codegen.c import spelling
from nox.codegen.render import indented
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.kernel import Kernel, Store, strides_of
from nox.ir.scalar import Scalar
from nox.runtime.program import Argument
from nox.symbolic import Dim, Sym
from nox.symbolic.printer import C_SYNTAX, PRIMARY, PRODUCT, Printer
from nox.utils.named import Namer

_LONGEST_INLINE = 56
_LONGEST_DESCENT = 32
_STACK_ARRAY_BYTES = 16 << 10  # of one kernel, in all
_UNKNOWN_ZERO = S.symbol("unknown_zero", 0, 1, "bound")
_WHERE = {DataType.FLOAT32: "nox_wheref", DataType.INT32: "nox_where"}


@dataclass(eq=False)
class Scope:
    axes: frozenset[Sym]  # those that have a value here
    lines: list[str] = field(default_factory=list)
    names: dict[Scalar | Sym, str] = field(default_factory=dict)
    lane: Sym | None = None  # the axis of its loop, if that is vectorised


class CBody:
    def __init__(self, kernel: Kernel, debug: bool = False, banded: Collection[int] = ()) -> None:
        self.kernel, self.debug = kernel, debug
        self.banded = banded  # the slots of which only a band exists, in a part of a chain
        reads, writes = itertools.count(), itertools.count()
        self.slots = [f"out{next(writes)}" if slot.written else f"in{next(reads)}" for slot in kernel.slots]
        # A dim keeps its user's name behind a prefix, which keeps it apart from everything that C or a template names.
        namer = Namer()
        self._dims = {sym: namer.identifier(f"dim_{sym.name}"[:44]) for sym in kernel.dims}
        self.dim = Printer(lambda sym: self._dims.get(sym, sym.name), C_SYNTAX)
        self.scopes = [Scope(frozenset())]
        self._lookups = {lookup.symbol: lookup.value for lookup in kernel.lookups}
        self.lanes: tuple[Sym, str, int] | None = None  # the vectorised axis, its block's start and longest length
        self._fills: dict[tuple[DataType, Scalar | None], str] = {}
        self._is_narrow = any(slot.dtype.itemsize < 4 for slot in kernel.slots)
        self._serials = itertools.count()
        self.scratch_bytes = self._stack_bytes = 0  # that its arrays take, for each thread
        self._reduced: set[Scalar] = set()  # what depends on a reduction
        self._milestones: dict[Scalar, None] = {}  # printed first, in order, so that `_value` never recurses far
        heights: dict[Scalar, int] = {}
        for scalar in kernel.scalars:
            heights[scalar] = (1 + max((heights[each] for each in self.needs(scalar)), default=0)) % _LONGEST_DESCENT
            if heights[scalar] == 0:
                self._milestones[scalar] = None
            if isinstance(scalar, K.Reduce) or not self._reduced.isdisjoint(self.needs(scalar)):
                self._reduced.add(scalar)
        self._uses = Counter([*kernel.roots(), *(operand for scalar in kernel.scalars for operand in scalar.operands)])

    def axes_of(self, item: Scalar | Store | Dim) -> frozenset[Sym]:
        """The axes that must have values first. A reduction is done for each row, even if it is the same for all."""
        if isinstance(item, Store):
            parts = [item.value, *filter(None, [item.guard]), *self.looked_up(item.offset)]
        else:
            parts = [item] if isinstance(item, Scalar) else self.looked_up(item)
        return self.kernel.axes_of(item).union(() if self._reduced.isdisjoint(parts) else self.kernel.rows)

    def parameters(self) -> Iterator[tuple[str, str, Argument]]:
        """The type and the name of each that may follow the team, and what it is given."""
        for i, (slot, name) in enumerate(zip(self.kernel.slots, self.slots)):
            yield (
                f"{'' if slot.written else 'const '}{spelling.storage_type(slot.dtype)} *",
                name,
                Argument("address", i),
            )
            if self.debug:
                yield "int64_t ", f"{name}_size", Argument("capacity", i)
        for i, name in enumerate(self._dims.values()):
            yield "int64_t ", name, Argument("dim", i)

    def line(self, *lines: str) -> None:
        self.scopes[-1].lines += lines

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._serials)}"

    def array(self, kind: str, name: str, length: int) -> str:
        """The declaration of an array that one thread works in: on its stack if it is small, or else in its scratch."""
        size_bytes, typed = (
            -(-max(length, 1) * spelling.size_bytes(kind) // 64) * 64,
            kind if "*" in kind else f"{kind} ",
        )
        if self._stack_bytes + size_bytes <= _STACK_ARRAY_BYTES:
            self._stack_bytes += size_bytes
            return f"{typed}{name}[{max(length, 1)}] NOX_ALIGNED;"
        offset_bytes, self.scratch_bytes = self.scratch_bytes, self.scratch_bytes + size_bytes
        return f"{typed}*const restrict {name} = nox_scratch(team, {offset_bytes}); /* [{length}] */"

    @contextmanager
    def scope(self, header: Sequence[str], axes: Iterable[Sym] = (), lane: Sym | None = None) -> Iterator[Scope]:
        """A block, such as a loop, in which more axes have values. What it hoists ends up in front of it."""
        scope = Scope(self.scopes[-1].axes.union(axes), lane=lane)
        self.scopes.append(scope)
        yield scope
        self.scopes.pop()
        if scope.lines:
            self.line(*header[:-1], f"{header[-1]} {{", *indented(scope.lines), "}")

    def loop(
        self, axis: Sym, begin: str = "0", end: str | None = None, pragma: str | None = None
    ) -> AbstractContextManager[Scope]:
        header = f"for (int64_t {axis.name} = {begin}; {axis.name} < {end or self.dim(axis.limit + 1)}; {axis.name}++)"
        lane = axis if pragma and pragma.startswith("omp simd") else None
        return self.scope([f"#pragma {pragma}", header] if pragma else [header], [axis], lane)

    def known(self, item: Scalar | Sym) -> str | None:
        return next((scope.names[item] for scope in self.scopes if item in scope.names), None)

    def value(self, scalar: Scalar) -> str:
        """Text for the scalar that needs no brackets. Statements that it depends on are printed first."""
        text, primary = self._value(scalar)
        return text if primary else f"({text})"

    def bare(self, scalar: Scalar) -> str:
        """Like `value`, for a place where brackets would be noise."""
        return self._value(scalar)[0]

    def named(self, scalar: Scalar) -> str:
        """A variable or a constant that holds the scalar."""
        return self._value(scalar, force=True)[0]

    def index(self, dim: Dim) -> str:
        self._define_lookups(dim)
        return self.dim(dim)

    def element(self, slot: int, offset: Dim) -> str:
        name = self.slots[slot]
        return (
            f"{name}[nox_checked({self.index(offset)}, {name}_size)]" if self.debug else f"{name}[{self.index(offset)}]"
        )

    def stores(self, stores: Sequence[Store]) -> None:
        """All values come before the first store, because a written slot may be one that is read."""
        many = len(stores) > 1
        parts = [
            (self.named(s.value) if many or s.combine else self.bare(s.value), s.guard and self.named(s.guard))
            for s in stores
        ]
        for store, (value, guard) in zip(stores, parts):
            target = self.element(store.slot, store.offset)
            if store.combine:
                value = self._combined(store, target)
            scope = self._home(self.axes_of(store)) if guard and not self.kernel.collides else self.scopes[-1]
            scope.lines.append(f"{f'if ({guard}) ' if guard else ''}{target} = {value};")

    def _combined(self, store: Store, target: str) -> str:
        assert store.combine is not None
        dtype = store.value.dtype
        old = K.Hole(dtype, "old")
        self.scopes[-1].names[old] = target
        merged = K.cast(K.apply(store.combine, K.cast(old, dtype.compute), K.cast(store.value, dtype.compute)), dtype)

        def inline(scalar: Scalar) -> str:  # the old value may only be read under the store's guard
            if self.known(scalar) or not isinstance(scalar, K.Apply):
                return self.known(scalar) or self.value(scalar)
            return f"({spelling.application(scalar, [inline(arg) for arg in scalar.args])[0]})"

        return inline(merged)

    def _home(self, axes: frozenset[Sym]) -> Scope:
        return next(scope for scope in self.scopes if axes <= scope.axes)

    def _value(self, scalar: Scalar, force: bool = False) -> tuple[str, bool]:
        if self.known(scalar) is None and (padded := _padded(scalar)) and padded[1] is K.const(0, scalar.dtype):
            return self._value(padded[0], force)  # a masked load gives 0 anyway
        if (name := self.known(scalar)) is not None:
            return name, True
        if isinstance(scalar, K.Const):
            text = spelling.constant(scalar.value, scalar.dtype)
            return (f"({text})" if text.startswith("-") else text), True
        home = self._home(self.axes_of(scalar))
        inner, self.scopes = self.scopes, self.scopes[: self.scopes.index(home) + 1]
        if scalar in self._milestones:
            force = True
            for earlier in self._milestones_before(scalar):
                self.named(earlier)
        text, primary = self._spell(scalar)
        self.scopes = inner
        is_short = self._uses[scalar] <= 1 and len(text) <= _LONGEST_INLINE and not isinstance(scalar, K.Load)
        if text.isidentifier() or (is_short and home is inner[-1] and not force):
            return text, primary
        home.names[scalar] = name = self.fresh("v")
        home.lines.append(f"const {spelling.value_type(scalar.dtype)} {name} = {text};")
        return name, True

    def _milestones_before(self, scalar: Scalar) -> list[Scalar]:
        """Those that the scalar needs and that have no value yet."""
        needed, pending = set(), self.needs(scalar)
        while pending:
            if (each := pending.pop()) not in needed and self.known(each) is None:
                needed.add(each)
                pending += self.needs(each)
        return [each for each in self._milestones if each in needed]

    def _spell(self, scalar: Scalar) -> tuple[str, bool]:
        self._define_lookups(*scalar.dims)
        if isinstance(scalar, K.Index):
            if scalar.dtype is DataType.BOOL:
                return self.dim.condition(scalar.dim), False
            if scalar.dtype is DataType.INT64:
                return self.dim(scalar.dim), isinstance(scalar.dim, Sym)
            return spelling.conversion(self.dim(scalar.dim, PRIMARY), DataType.INT64, scalar.dtype), True
        if isinstance(scalar, K.Load):
            if scalar.mask == 0:
                return "0", True
            if row := self._row_or_fill(scalar, None):
                return row, True
            offset, mask = self._disguised(scalar)
            if mask == 1:
                return self.element(scalar.slot, offset), True
            return f"{self._condition(mask)} ? {self.element(scalar.slot, offset)} : 0", False
        assert isinstance(scalar, K.Apply), f"{scalar} has not been given a value"
        if (padded := _padded(scalar)) and (row := self._row_or_fill(*padded)):
            return row, True
        if scalar.op == "where" and isinstance(scalar.args[0], K.Index) and scalar.dtype in _WHERE and self._is_narrow:
            return f"{_WHERE[scalar.dtype]}({', '.join(map(self.named, scalar.args))})", True
        # Both sides of a selection are computed before it, so that the compiler makes no branch of it.
        repeated = scalar.op == "where" or (scalar.op in ("min", "max", "abs") and not scalar.dtype.is_float)
        is_clamp = scalar.op in ("min", "max") and scalar.dtype is DataType.FLOAT32
        operand = self._bound if is_clamp else self.named if repeated else self.value
        return spelling.application(scalar, [operand(arg) for arg in scalar.args])

    def _bound(self, scalar: Scalar) -> str:
        """An operand of a float minimum or maximum. See `nox_opaque` for why a constant is hidden."""
        if not isinstance(scalar, K.Const):
            return self.value(scalar)
        key, outermost = K.Apply(scalar.dtype, "opaque", (scalar,)), self.scopes[0]
        if key not in outermost.names:
            outermost.names[key] = self.fresh("bound")
            outermost.lines.append(f"const float {outermost.names[key]} = nox_opaque({self.bare(scalar)});")
        return outermost.names[key]

    def _row_or_fill(self, load: K.Load, fill: K.Const | None) -> str | None:
        """Rewrites a contiguous load whose mask is the same in all lanes so that it needs no mask."""
        if self.lanes is None or load.mask == 1 or self.debug:
            return None
        lane, first, most = self.lanes
        start, outside = load.offset - lane, next(scope for scope in reversed(self.scopes) if lane not in scope.axes)
        if not self.axes_of(start) | self.axes_of(load.mask) <= outside.axes:
            return None
        name, kind = self.fresh("row"), spelling.storage_type(load.dtype)
        skip = "" if first == "0" else f" + {first}"
        row = f"{self.slots[load.slot]} + {self.dim(start, PRODUCT)}{skip}"
        if (key := (load.dtype, fill)) not in self._fills:
            self._fills[key] = self.fresh("padding")
            content = "0" if fill is None else f"[0 ... {most - 1}] = {self.value(fill)}"
            self.scopes[0].lines.append(f"static const {kind} {self._fills[key]}[{most}] NOX_ALIGNED = {{{content}}};")
        # gcc would put the known padding into the loop, behind a branch, and then not vectorise it.
        choice = f"{self._condition(load.mask)} ? {row} : {self._fills[key]} + {self._unknown_zero()}"
        outside.lines.append(f"const {kind} *const {name} = {choice};")
        return f"{name}[{lane.name}{skip.replace('+', '-')}]"

    def _disguised(self, load: K.Load) -> tuple[Dim, Dim]:
        """The offset and the mask, with some constants hidden from the compiler. See `nox_unknown_zero` for why."""
        offset, mask = load.offset, load.mask
        for lane in (scope.lane for scope in self.scopes if scope.lane is not None):
            if any(lane in call.symbols and call.symbols.isdisjoint(self._dims) for call in S.calls(mask)):
                mask = S.substitute(mask, {lane: lane + _UNKNOWN_ZERO})
            if isinstance(stride := strides_of(offset, [lane])[0], int) and (stride < -1 or (stride > 1 and mask != 1)):
                offset += lane * _UNKNOWN_ZERO
        if _UNKNOWN_ZERO in S.symbols(offset, mask):
            self._unknown_zero()
        return offset, mask

    def _unknown_zero(self) -> str:
        if _UNKNOWN_ZERO not in self.scopes[0].names:
            self.scopes[0].names[_UNKNOWN_ZERO] = _UNKNOWN_ZERO.name
            self.scopes[0].lines.append(f"const int64_t {_UNKNOWN_ZERO.name} = nox_unknown_zero();")
        return _UNKNOWN_ZERO.name

    def _condition(self, mask: Dim) -> str:
        shared = K.index(mask, DataType.BOOL)
        return self.named(shared) if shared in self._uses else self.dim.condition(mask, PRIMARY)

    def _define_lookups(self, *dims: Dim) -> None:
        for sym in S.ordered(S.symbols(*dims)):
            if sym in self._lookups and self.known(sym) is None:
                home = self._home(self.axes_of(sym))
                inner, self.scopes = self.scopes, self.scopes[: self.scopes.index(home) + 1]
                self.line(f"const int64_t {sym.name} = {self.value(self._lookups[sym])} ^ {self._unknown_zero()};")
                home.names[sym], self.scopes = sym.name, inner

    def needs(self, scalar: Scalar) -> list[Scalar]:
        """The operands of a scalar, and the values of the lookups in its indices."""
        return [*scalar.operands, *self.looked_up(*scalar.dims)]

    def looked_up(self, *dims: Dim) -> list[Scalar]:
        return [self._lookups[sym] for sym in S.ordered(S.symbols(*dims)) if sym in self._lookups]


def _padded(scalar: Scalar) -> tuple[K.Load, K.Const] | None:
    """The load and the constant, if the scalar is a load with a constant where it is masked."""
    match scalar:
        case K.Apply(op="where", args=(K.Index(dim=mask), K.Load() as load, K.Const() as fill)) if load.mask == mask:
            return load, fill
    return None
