"""Prints a generic kernel in C: a thread's share of the rows, one pass for each round of reductions, and the stores."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence

from nox import symbolic as S
from nox.codegen.c import spelling
from nox.codegen.c.body import CBody
from nox.codegen.c.schedule import Schedule, cost_of, cycles, schedule
from nox.codegen.c.toolchain import STEALING_CYCLES
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.kernel import Store, extent, flattened, strides_of
from nox.ir.scalar import Scalar
from nox.ir.scalar_ops import identity
from nox.symbolic import Dim, Sym
from nox.symbolic.printer import PRIMARY, PRODUCT

_KEPT_BYTES, _KEPT_LANE_BYTES = 1 << 18, 1 << 15  # for each thread: of one row, and of rows side by side
_LONGEST_FLOAT_SUM = 512  # terms in one lane; a longer sum runs in double, so that it loses no digits
_USUAL_LANES = 8
_COSTLY = 16  # additions, as an exponential
_PREFETCHED_ROWS = range(64, 4097)  # lengths
_Span = tuple[str, str | None]
_WHOLE = "0", None
_CLAUSES = {"add": "+", "mul": "*", "and": "&", "or": "|", "min": "min", "max": "max"}


def print_loops(body: CBody) -> None:
    kernel = body.kernel
    plan = schedule(kernel)
    with _share_of_rows(body, plan) as lanes:
        if kernel.columns:
            _Passes(body, plan, lanes).print()
            return
        for piece in _pieces(body, *lanes):
            with contextlib.ExitStack() as stack:
                if plan.lane is not None:
                    body.lanes = plan.lane, lanes[0], min(plan.block, plan.lane.hi + 1)
                    stack.enter_context(body.loop(plan.lane, *piece, pragma=None if kernel.collides else "omp simd"))
                for axis in plan.unrolled:
                    stack.enter_context(body.loop(axis, pragma=f"GCC unroll {axis.hi + 1}"))
                body.stores(kernel.stores)


def _pieces(body: CBody, begin: str, end: str) -> list[tuple[str, str]]:
    """A loop over bytes takes 64 at a time, and gcc leaves a rest of less than 32 scalar unless it is a loop itself."""
    has_bytes = any(slot.dtype.is_integer and slot.dtype.itemsize == 1 for slot in body.kernel.slots)
    if has_bytes and begin == "0" and end.isdigit() and int(end) > 32 and int(end) % 32 >= 8:
        middle = str(int(end) - int(end) % 32)
        return [(begin, middle), (middle, end)]
    return [(begin, end)]


@contextlib.contextmanager
def _share_of_rows(body: CBody, plan: Schedule) -> Iterator[tuple[str, str]]:
    """Opens the loop over this thread's rows, and yields where the lanes begin and end."""
    kernel, dim = body.kernel, body.dim
    width = 0 if plan.lane is None else extent(plan.lane)
    names = ["block" if axis is None else axis.name for axis in plan.outer]
    extents = [S.ceildiv(width, plan.block) if axis is None else extent(axis) for axis in plan.outer]
    if (nonempty := S.product(S.ge(extent(axis), 1) for axis in kernel.rows)) != 1:
        body.line(f"if (!{dim.condition(nonempty, PRIMARY)}) return;")
    if not names:
        body.line("if (team.id > 0) return;")
        yield "0", dim(width)
        return
    # Rows that may collide run in order, on one thread.
    work = 0 if kernel.collides else cycles(kernel)
    tasks = f"team, {dim(S.product(extents))}, {dim(work)}"
    with contextlib.ExitStack() as stack:
        if body.banded:
            count, each = "band.end - band.begin", dim(work // S.maximum(S.product(extents), 1) + 1, PRIMARY)
            header = [f"for (nox_tasks share = nox_deal(team, {count}, ({count}) * {each}); nox_next(&share);)"]
            stack.enter_context(body.scope(header))
            body.line("share.begin += band.begin, share.end += band.begin;")
        elif S.at_most(work, 2 * STEALING_CYCLES):
            body.line(f"const nox_range share = nox_share({tasks});")
        else:
            stack.enter_context(body.scope([f"for (nox_tasks share = nox_deal({tasks}); nox_next(&share);)"]))
        if len(names) == 1:
            header = [f"for (int64_t {names[0]} = share.begin; {names[0]} < share.end; {names[0]}++)"]
        else:
            start = S.symbol("share.begin", 0, S.product(extents) - 1, "axis")
            digits = ", ".join(f"{name} = {dim(digit)}" for name, digit in zip(names, S.unflatten(start, extents)))
            header = [f"int64_t {digits};", "for (int64_t row = share.begin; row < share.end; row++)"]
        stack.enter_context(body.scope(header, (axis for axis in plan.outer if axis is not None)))
        if None in plan.outer:
            whole = S.exact_quotient(width, plan.block) is not None
            end = f"begin + {plan.block}" if whole else f"nox_min(begin + {plan.block}, {dim(width)})"
            body.line(f"const int64_t begin = block * {plan.block}, end = {end};")
        yield ("begin", "end") if None in plan.outer else ("0", dim(width))
        if len(names) > 1:
            body.line(*_next_row(names, [dim(n) for n in extents]))


def _next_row(names: Sequence[str], extents: Sequence[str]) -> list[str]:
    """Increments the row's indices with carries, so that no row needs a division."""
    lines = [f"if (++{name} < {n}) continue; else {name} = 0;" for name, n in zip(names[:0:-1], extents[:0:-1])]
    return [*lines, f"{names[0]}++;"]


class _Passes:
    """The sweeps over one row's columns, or over those of a block of rows that lie side by side in the lanes."""

    def __init__(self, body: CBody, plan: Schedule, lanes: tuple[str, str]) -> None:
        self.body, self.kernel, self.plan, self.lanes = body, body.kernel, plan, lanes
        self.columns = frozenset(self.kernel.columns)
        self.in_arrays: dict[Scalar, str] = {}  # what earlier passes left for each lane or column
        self.slot = "" if plan.lane is None else plan.lane.name if lanes[0] == "0" else f"{plan.lane.name} - {lanes[0]}"
        self.round_of = functools.cache(self._round_of)

    def print(self) -> None:
        body, kernel = self.body, self.kernel
        reductions = [scalar for scalar in kernel.scalars if isinstance(scalar, K.Reduce)]
        rounds = [[r for r in reductions if self.round_of(r) == n] for n in sorted(set(map(self.round_of, reductions)))]
        swept = [store for store in kernel.stores if kernel.axes_of(store) & self.columns]
        roots = [[each.body for each in members] for members in rounds]
        roots.append([part for s in swept for part in (s.value, *filter(None, [s.guard]), *body.looked_up(s.offset))])
        for i, members in enumerate(rounds):
            self._prepare_lanes(roots[i])
            self._prefetch(swept if i == 0 else [], i == len(rounds) - 1 and bool(swept))
            self._reduce(members, self._worth_keeping(roots[i], [root for later in roots[i + 1 :] for root in later]))
        if per_row := [store for store in kernel.stores if store not in swept]:
            with self._lane_loop():
                body.stores(per_row)
        if swept:
            self._prepare_lanes(roots[-1])
            with self._sweep():
                body.stores(swept)

    def _prefetch(self, stores: Sequence[Store], next_row: bool) -> None:
        """A pass reads one input while the others are idle, so it first prefetches what later passes need."""
        body, kernel = self.body, self.kernel
        is_plain = self.plan.lane is None and len(kernel.columns) == 1 and kernel.rows
        if not is_plain or self._row_length() not in _PREFETCHED_ROWS:
            return
        (column,), row = kernel.columns, kernel.rows[-1]
        places: list[tuple[int, Dim, dict[Sym, Dim]]] = [(store.slot, store.offset, {column: 0}) for store in stores]
        if next_row:
            loads = (s for s in kernel.scalars if isinstance(s, K.Load) and row in S.symbols(s.offset))
            places += [(load.slot, load.offset, {column: 0, row: row + 1}) for load in loads]
        for slot, offset, start in places:
            if strides_of(offset, [column]) == (1,) and not body.looked_up(offset):
                size = body.dim(extent(column) * kernel.slots[slot].dtype.itemsize)
                first = body.dim(S.substitute(offset, start), PRODUCT)
                body.line(f"nox_prefetch({body.slots[slot]} + {first}, {size});")

    def _round_of(self, scalar: Scalar) -> int:
        return max(map(self.round_of, self.body.needs(scalar)), default=0) + isinstance(scalar, K.Reduce)

    @contextlib.contextmanager
    def _lane_loop(self) -> Iterator[None]:
        if self.plan.lane is None:
            yield
            return
        with self.body.loop(self.plan.lane, *self.lanes, pragma="omp simd") as scope:
            scope.names.update(self.in_arrays.items())
            yield

    @contextlib.contextmanager
    def _sweep(self, clauses: str = "", span: _Span = _WHOLE) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for axis in self.kernel.columns:
                vectorised = self.plan.lane is None and axis is self.kernel.columns[-1]
                pragma = f"omp simd{clauses}" if vectorised else None
                if self.plan.lane is not None and isinstance(axis.limit, int) and axis.limit < 3:
                    pragma = f"GCC unroll {axis.limit + 1}"
                scope = stack.enter_context(self.body.loop(axis, span[0], span[1], pragma=pragma))
            if self.plan.lane is None:
                scope.names.update(self.in_arrays.items())
            stack.enter_context(self._lane_loop())
            yield

    def _reduce(self, members: Sequence[K.Reduce], kept: Sequence[Scalar]) -> None:
        body, in_lanes = self.body, self.plan.lane is not None
        totals = [body.fresh("total") for _ in members]
        starts = [spelling.constant(identity(each.op, each.dtype), each.dtype) for each in members]
        # A vectorised float minimum or maximum skips NaN, so a second reduction records whether there was one.
        watched = [t for t, r in zip(totals, members) if not in_lanes and r.dtype.is_float and r.op in ("min", "max")]
        is_long = self._row_length() > _LONGEST_FLOAT_SUM * (1 if in_lanes else _USUAL_LANES)
        widened = [t for t, r in zip(totals, members) if is_long and r.dtype is DataType.FLOAT32 and r.op == "add"]
        for total, start, member in zip(totals, starts, members):
            kind = "int" if member.dtype is DataType.BOOL else spelling.value_type(member.dtype)
            kind = "double" if total in widened else kind
            body.line(body.array(kind, total, self.plan.block) if in_lanes else f"{kind} {total} = {start};")
        results = [f"{total}[{self.slot}]" if in_lanes else total for total in totals]
        results = [f"((float){result})" if total in widened else result for total, result in zip(totals, results)]
        body.line(*(f"int {total}_nan = 0;" for total in watched))
        if in_lanes:
            totals = [f"{total}[{self.slot}]" for total in totals]
            with self._lane_loop():
                body.line(*(f"{total} = {start};" for total, start in zip(totals, starts)))
        column = body.dim(flattened(self.kernel.columns))
        place = f"({column}) * {self.plan.block} + {self.slot}" if in_lanes else column
        arrays = {scalar: f"{self._array(scalar, self._swept_elements())}[{place}]" for scalar in kept}

        clauses = [f" reduction({_CLAUSES[r.op]}:{total})" for total, r in zip(totals, members)]
        for span in self._spans([each.body for each in members]):
            with self._sweep("".join([*clauses, *(f" reduction(|:{total}_nan)" for total in watched)]), span):
                for scalar, element in arrays.items():
                    body.line(f"{element} = {body.named(scalar)};")
                for total, member in zip(totals, members):
                    body.line(*self._accumulate(total, member, total in watched))
        body.line(*(f"if ({total}_nan) {total} = NOX_NAN;" for total in watched))
        self.in_arrays.update(arrays)
        (self.in_arrays if in_lanes else body.scopes[-1].names).update(zip(members, results))

    def _spans(self, roots: Sequence[Scalar]) -> list[_Span]:
        """gcc leaves the rest of a reduction scalar unless it is a loop itself, which matters for costly steps."""
        length = extent(self.kernel.columns[-1])
        if self.plan.lane is not None or len(self.kernel.columns) > 1 or not isinstance(length, int):
            return [_WHOLE]
        if length < 16 or length % 16 < 4 or sum(map(cost_of, self._frontier(roots)[0])) < _COSTLY:
            return [_WHOLE]
        return [("0", str(length - length % 16)), (str(length - length % 16), None)]

    def _accumulate(self, total: str, member: K.Reduce, is_watched: bool) -> list[str]:
        body, element = self.body, member.body
        if member.op not in ("min", "max"):
            return [f"{total} {_CLAUSES[member.op]}= {body.bare(element)};"]
        value = body.named(element)
        if member.dtype.is_float and not is_watched:
            return [f"{total} = nox_{member.op}{'f' if member.dtype is DataType.FLOAT32 else 'd'}({total}, {value});"]
        lines = [f"{total} = {value} {'<' if member.op == 'min' else '>'} {total} ? {value} : {total};"]
        if is_watched:
            lines.append(f"{total}_nan |= {value} != {value};")
        return lines

    def _array(self, scalar: Scalar, length: int) -> str:
        name = self.body.fresh("kept")
        self.body.line(f"NOX_UNUSED {self.body.array(spelling.value_type(scalar.dtype), name, length)}")
        return name

    def _row_length(self) -> int:
        length: Dim = S.product(axis.hi + 1 for axis in self.kernel.columns)
        return S.bounds(length)[1]

    def _swept_elements(self) -> int:
        return self._row_length() * max(self.plan.block, 1)

    def _varies(self, scalar: Scalar) -> bool:
        return bool(self.kernel.axes_of(scalar) & self.columns)

    def _frontier(self, roots: Sequence[Scalar], stops: set[Scalar] | None = None) -> tuple[list[Scalar], list[Scalar]]:
        """What a sweep over these roots computes for each column, and what it takes from elsewhere."""
        computed: dict[Scalar, None] = {}
        taken: dict[Scalar, None] = {}
        pending = list(roots)
        while pending:
            scalar = pending.pop()
            if not self._varies(scalar) or scalar in self.in_arrays or scalar in (stops or ()):
                taken[scalar] = None
            elif scalar not in computed:
                computed[scalar] = None
                pending += self.body.needs(scalar)
        return list(computed), list(taken)

    def _worth_keeping(self, roots: Sequence[Scalar], later: Sequence[Scalar]) -> list[Scalar]:
        """The values of this pass that later ones need, and that cost more to compute again than to load."""
        now, lane = set(self._frontier(roots)[0]), self.plan.lane
        wanted = {each for each in self._frontier(later, now)[1] if lane in (None, *self.kernel.axes_of(each))} & now
        kept: list[Scalar] = []
        for scalar in (each for each in self.kernel.scalars if each in wanted):  # operands first
            parts = self._frontier([scalar], set(kept))[0]
            size = self._swept_elements() * sum(each.dtype.itemsize for each in (*self.in_arrays, *kept, scalar))
            is_costly = sum(map(cost_of, parts)) > 2 or any(map(self._is_scattered, parts))
            if is_costly and size <= (_KEPT_BYTES if lane is None else _KEPT_LANE_BYTES):
                kept.append(scalar)
        return kept

    def _is_scattered(self, scalar: Scalar) -> bool:
        along = self.kernel.columns[-1] if self.plan.lane is None else self.plan.lane
        return isinstance(scalar, K.Load) and strides_of(scalar.offset, [along])[0] not in (0, 1)

    def _prepare_lanes(self, roots: Sequence[Scalar]) -> None:
        """Computes once for each lane what a sweep would otherwise compute again for each column."""
        lane: Sym | None = self.plan.lane
        taken = [] if lane is None else self._frontier(roots)[1]
        wanted = [
            s for s in taken if isinstance(s, K.Apply) and lane in self.body.axes_of(s) and s not in self.in_arrays
        ]
        arrays: dict[Scalar, str] = {s: f"{self._array(s, self.plan.block)}[{self.slot}]" for s in wanted}
        if arrays:
            with self._lane_loop():
                self.body.line(*[f"{element} = {self.body.bare(scalar)};" for scalar, element in arrays.items()])
        self.in_arrays.update(arrays)
