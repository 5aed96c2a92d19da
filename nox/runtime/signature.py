"""What a module takes and gives, and the binding of its dims from the shapes of a call."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import DomainError, ShapeError
from nox.symbolic import Dim, Shape, Sym, search

T = TypeVar("T")


def channels_last_order(items: Sequence[T]) -> tuple[T, ...]:
    """N, C, H, W as N, H, W, C."""
    return (items[0], *items[2:], items[1])


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dims: Shape
    dtype: DataType
    device: str
    channels_last: bool = False

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.dims))}]"


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    state: tuple[TensorSpec, ...]
    values: Mapping[Sym, Sequence[int]]  # of each dim of the domain
    constraints: tuple[tuple[Dim, str], ...]  # each with its text
    indirect: tuple[Dim, ...] = ()  # the model's uses of the dims that appear in no shape on their own

    def bind(self, shapes: Sequence[tuple[TensorSpec, Sequence[int]]], preset: Mapping[Sym, int]) -> dict[Sym, int]:
        """The value of every dim, given some tensors' shapes. Other dims take their `preset` or their least value."""
        bound: dict[Sym, int] = {}
        sources: dict[Sym, tuple[TensorSpec, int]] = {}
        places = []
        for spec, shape in shapes:
            if len(shape) != len(spec.dims):
                raise ShapeError(f"{self._role(spec)} has rank {len(shape)}, shape {list(shape)}; expected {spec}")
            places += [(spec, axis, dim, int(n)) for axis, (dim, n) in enumerate(zip(spec.dims, shape))]
        for spec, axis, dim, n in places:
            if isinstance(dim, Sym) and dim not in bound:
                self.require_allowed(dim, n, f"axis {axis} of {self._role(spec)}")
                bound[dim], sources[dim] = n, (spec, axis)
        equations = [(dim, n) for *_, dim, n in places if not S.symbols(dim) <= bound.keys()]
        bound |= {sym: n for sym, n in preset.items() if sym not in bound and sym not in S.symbols(*dict(equations))}
        if len(bound) < len(self.values):
            bound |= self._solve(bound, equations, shapes)
        for spec, axis, dim, n in places:
            if n != (expected := S.evaluate(dim, bound)):
                why = "".join(
                    f"; {s} is {bound[s]} on axis {sources[s][1]} of {self._role(sources[s][0])}"
                    for s in S.ordered(S.symbols(dim))
                    if s in sources
                )
                is_state = any(spec is each for each in self.state)
                way_out = "; call reset_state() before the dims change" if is_state else ""
                raise ShapeError(f"axis {axis} of {self._role(spec)} is {n}, but {spec} needs {expected}{why}{way_out}")
        for condition, text in self.constraints:
            if not S.evaluate(condition, bound):
                found = ", ".join(f"{sym} = {bound[sym]}" for sym in S.ordered(S.symbols(condition)))
                raise DomainError(f"{found} breaks the domain's constraint {text}; compile with a wider domain")
        return bound

    def facts(self) -> list[tuple[str, str]]:
        """The signature as text, each line with its kind."""
        roles = (("input", self.inputs), ("state", self.state), ("output", self.outputs))
        facts = [(role, str(spec)) for role, specs in roles for spec in specs]
        for sym, values in self.values.items():
            facts.append(("dim", f"{sym}: {f'{sym.lo} to {sym.hi}' if isinstance(values, range) else list(values)}"))
        return [*facts, *(("where", text) for _, text in self.constraints)]

    def points(self, gears: Sequence[Mapping[Any, Any]]) -> list[dict[Sym, int]]:
        """Each gear, or each shape to warm up, as a valid point of the domain."""
        gears = list(gears) if isinstance(gears, Iterator) else gears
        if not (isinstance(gears, Collection) and all(isinstance(gear, Mapping) for gear in gears)):
            raise DomainError(f"expected a list of dicts, such as [{{'batch': 1, 'seq': 128}}], not {gears!r}")
        points: list[dict[Sym, int]] = []
        for gear in gears:
            given = {str(key): n for key, n in gear.items()}
            needed = {sym.name for sym, allowed in self.values.items() if len(allowed) > 1}
            if not needed <= given.keys() <= {sym.name for sym in self.values}:
                raise DomainError(
                    f"the shape {given} must give a value for each of the dims {sorted(needed)}, and no other"
                )
            point = {sym: given.get(sym.name, sym.lo) for sym in self.values}
            for sym, n in point.items():
                self.require_allowed(sym, n, f"in {given}")
            point = self.bind([], {sym: operator.index(n) for sym, n in point.items()})
            if needed and point not in points:
                points.append(point)
        return points

    def named(self, dims: Mapping[str, int], method: str) -> dict[Sym, int]:
        """The dims that a method was given by name."""
        known = {sym.name: sym for sym in self.values}
        for name, n in dims.items():
            if name not in known:
                raise DomainError(f"{method} was given {name!r}, which is no dim; the module has {list(known)}")
            self.require_allowed(known[name], n, f"given to {method}")
        return {known[name]: operator.index(n) for name, n in dims.items()}

    def truncated(
        self, shapes: Sequence[Sequence[int] | None], preset: Mapping[Sym, int], lengths: Mapping[Sym, int]
    ) -> list[tuple[int, ...] | None]:
        """The states' shapes with some dims shortened. A state that has no shape yet goes by the `preset`."""
        held = {dim: n for spec, shape in zip(self.state, shapes) for dim, n in zip(spec.dims, shape or ())}
        for sym, n in lengths.items():
            extents = {dim for spec in self.state for dim in spec.dims if sym in S.symbols(dim)}
            if extents != {sym}:
                found = ", ".join(map(str, self.state)) or "no state"
                raise DomainError(
                    f"truncate_state was given {sym}, which must be an axis of a state, and in no state's formula; "
                    f"the module has {found}"
                )
            if n > (length := held.get(sym, preset.get(sym, sym.lo))):
                raise DomainError(
                    f"truncate_state cannot make {sym} {n}, because the state holds only {length}; "
                    f"pass at most {length}, or start again with reset_state"
                )
        return [
            None if shape is None else tuple(lengths.get(dim, n) for dim, n in zip(spec.dims, shape))  # type: ignore[call-overload]
            for spec, shape in zip(self.state, shapes)
        ]

    def require_allowed(self, sym: Sym, n: int, where: str) -> None:
        values = self.values[sym]
        if not hasattr(n, "__index__") or operator.index(n) not in values:  # a range searches for anything but an int
            allowed = f"{values[0]} to {values[-1]}" if isinstance(values, range) else f"only {list(values)}"
            raise DomainError(
                f"the dim {sym} is {n} ({where}), but the domain allows {allowed}; compile with a wider one"
            )

    def _solve(
        self,
        bound: Mapping[Sym, int],
        equations: Sequence[tuple[Dim, int]],
        shapes: Sequence[tuple[TensorSpec, Sequence[int]]],
    ) -> dict[Sym, int]:
        """Finds the dims that appear only inside formulas such as `H // 2`, or not at all."""
        constraints = [condition for condition, _ in self.constraints if not S.symbols(condition) <= bound.keys()]
        conditions = [S.substitute(c, bound) for c in (*(S.eq(dim, n) for dim, n in equations), *constraints)]
        in_shapes = S.symbols(*(dim for dim, _ in equations))
        box = {sym: values for sym, values in self.values.items() if sym not in bound}
        given = ", ".join(f"{spec.name} {list(shape)}" for spec, shape in shapes)
        first = next(search.points(box, conditions), None)
        if first is None:
            raise DomainError(
                f"no point of the domain gives the shapes {given}; expected {', '.join(str(s) for s, _ in shapes)}"
            )
        others = {**box, **{sym: [n] for sym, n in first.items() if sym not in in_shapes}}
        for other in itertools.islice(search.points(others, conditions), 1, 256):
            for dim in self.indirect:
                if S.evaluate(dim, {**bound, **first}) != S.evaluate(dim, {**bound, **other}):
                    raise DomainError(
                        f"the shapes {given} do not decide {dim}, which the model uses; give it an axis of its own"
                    )
        return first

    def _role(self, spec: TensorSpec) -> str:
        return f"the {'state' if any(spec is each for each in self.state) else 'input'} {spec.name!r}"
