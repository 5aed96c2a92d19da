"""The block of points that one program works on at a time, and its masked accesses to memory."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from nox import symbolic as S
from nox.codegen.triton.frame import Definition, Frame, conjunction, factors
from nox.ir.kernel import extent, flattened
from nox.symbolic import Dim, Sym
from nox.symbolic.printer import PRODUCT, SUM

DOWN, ACROSS = "[:, None]", "[None, :]"
"""The two ways in which a side can lie in a tile of two."""

SMALLEST_SIDE = 16  # of an operand of `tl.dot`


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def is_multiple(dim: Dim, factor: int) -> bool:
    return S.static_factor(dim) % factor == 0


class Side:
    """Some axes, flattened in row-major order, of which a tile holds `size` consecutive points. One point is a scalar.

    Triton makes an access wide only if it can tell that the address is aligned and that the mask is the same for all
    its elements. Along a side with a `group` of elements, a mask is therefore split: whole groups go at once, and the
    ragged ends one by one. If the side begins at an offset `origin` that is not aligned, its lanes begin early.
    """

    def __init__(
        self, frame: Frame, stem: str, axes: Sequence[Sym], size: int, lie: str = "", group: int = 1, origin: Dim = 0
    ) -> None:
        self.frame, self.axes, self.size, self.lie = frame, tuple(axes), size, lie
        self.extent = S.product(map(extent, axes))
        self.position = axes[0] if len(axes) == 1 else S.axis(stem, self.extent)
        self.group = group if size >= group else 1
        self.origin = 0 if is_multiple(origin, self.group) else origin
        self.skew = self.origin % self.group
        self.reach = self.extent if self.origin == 0 else self.extent + self.group - 1  # the lanes that cover the side
        self.lane = self.position if self.origin == 0 else S.axis(f"{stem}_lane", self.reach)
        self.first = S.symbol(f"{stem}_group", -self.group, self.reach, "axis")  # where the lane's group begins
        self.blocks = S.ceildiv(self.reach, size)
        is_exact = size == 1 or (self.origin == 0 and is_multiple(self.extent, size) and S.at_most(1, self.extent))
        self.inside = None if is_exact else frame.variable(("inside", self.name), f"{self.name}_inside")
        self.start: str | None = None  # of the block that was entered last

    @property
    def name(self) -> str:
        return self.frame.name(self.position)

    def enter(self, start: str | None = None) -> list[Definition]:
        """The variables for the block that begins at `start`, or for the first."""
        frame, self.start = self.frame, start
        lanes = f"tl.arange(0, {self.size}){self.lie}"
        if self.size == 1:
            definitions = [(self.name, start or frame.widened("0"))]
        else:
            definitions = [(frame.name(self.lane), f"{start} + {lanes}" if start else frame.widened(lanes))]
        back = "" if self.origin == 0 else f" - {frame.dim(self.skew, PRODUCT)}"
        if back:
            definitions.append((self.name, frame.name(self.lane) + back))
        if self.inside:
            tests = [f"{self.name} >= 0"] if back else []
            tests.append(f"{self.name} < {frame.dim(self.extent, SUM)}")
            definitions.append((self.inside, conjunction(tests)))
        if self.group > 1:
            definitions.append(
                (frame.name(self.first), f"{frame.name(self.lane)} // {self.group} * {self.group}{back}")
            )
        if len(self.axes) > 1:
            digits = S.unflatten(self.position, [extent(axis) for axis in self.axes])
            for axis, digit in zip(self.axes, digits):  # an axis of at most one point has the digit 0
                value = f"tl.zeros_like({self.name})" if digit == 0 and self.size > 1 else frame.dim(digit)
                definitions.append((frame.name(axis), value))
        return definitions

    def flattened(self, dim: Dim) -> Dim:
        """`dim` in terms of the position, if it depends on the axes only through that."""
        if len(self.axes) < 2:
            return dim
        step, _ = S.split(dim, self.axes[-1])
        rest = dim - step * flattened(self.axes)
        return dim if S.symbols(step, rest) & set(self.axes) else step * self.position + rest

    def start_of(self, offset: Dim) -> Dim | None:
        """Where a run of consecutive elements along this side begins, if the offset is one."""
        step, start = S.split(self.flattened(offset), self.position)
        return start if step == 1 and not self.frame.kernel.axes_of(start) & {*self.axes, self.position} else None


@dataclass(frozen=True)
class Access:
    pointer: str
    mask: str | None
    whole: str | None = None  # the mask of the whole groups, where it must be split

    def load(self, other: str | None = None) -> str:
        if self.whole and other is None:
            return f"nm.load({self.pointer}, {self.mask}, {self.whole})"
        return f"tl.load({', '.join(filter(None, (self.pointer, self.mask, self.mask and other)))})"

    def store(self, value: str) -> str:
        if self.whole:
            return f"nm.store({self.pointer}, {value}, {self.mask}, {self.whole})"
        return f"tl.store({', '.join(filter(None, (self.pointer, value, self.mask)))})"

    def atomic(self, op: str, value: str) -> str:
        return f'tl.atomic_{op}({", ".join(filter(None, (self.pointer, value, self.mask)))}, sem="relaxed")'


class Tile:
    """Axes that are on none of its sides are scalars."""

    def __init__(self, frame: Frame, *sides: Side) -> None:
        self.frame, self.sides = frame, sides
        self.vectors = [side for side in sides if side.size > 1]

    def sides_of(self, axes: Collection[Sym]) -> list[Side]:
        """The sides along which something that depends on these axes varies."""
        return [side for side in self.vectors if any(axis in axes for axis in side.axes)]

    def shape(self, sides: Sequence[Side]) -> str:
        sizes = [side.size if side in sides else 1 for side in self.vectors]
        lie = self.vectors[0].lie if len(sizes) == 1 else ""  # one side of a 2-D tile has two dims, even when alone
        return str([1, *sizes] if lie == ACROSS else [*sizes, 1] if lie == DOWN else sizes)

    def flattened(self, dim: Dim) -> Dim:
        for side in self.sides:
            dim = side.flattened(dim)
        return dim

    def access(
        self, slot: int, offset: Dim, mask: Dim = 1, guard: str | None = None, along: Collection[Sym] = ()
    ) -> Access:
        """The elements at `offset` for which the mask and the guard hold, once for each point of `along` too."""
        frame, axes_of = self.frame, self.frame.kernel.axes_of
        sides = self.sides_of({*axes_of(offset), *axes_of(mask), *along})
        conditions = [side.inside for side in sides if side.inside]
        conditions += [*frame.conditions(self.flattened(mask)), *([guard] if guard else [])]
        is_spread = sides != self.sides_of(axes_of(offset))
        if not (guard or is_spread) and (grouped := self._grouped(sides, offset, mask)):
            offset, whole = grouped
            return Access(
                frame.address(slot, offset), *(frame.mask(slot, offset, each) for each in (conditions, whole))
            )
        offset = self.flattened(offset)
        pointer = frame.address(slot, offset)
        pointer = f"tl.broadcast_to({pointer}, {self.shape(sides)})" if is_spread else pointer
        return Access(pointer, frame.mask(slot, offset, conditions))

    def _grouped(self, sides: Sequence[Side], offset: Dim, mask: Dim) -> tuple[Dim, list[str]] | None:
        """The offset in a form that is plainly aligned, and the conditions for a whole group, if the mask is uneven."""
        side = next((side for side in sides if side.group > 1), None)
        start, parts = side.start_of(offset) if side else None, factors(mask)
        if side is None or start is None or parts is None or not is_multiple(start - side.origin, side.group):
            return None
        frame, first, group = self.frame, side.first, side.group
        whole = [other.inside for other in sides if other is not side and other.inside]
        is_even = side.origin == 0 and is_multiple(side.extent, group)
        if is_even:
            whole += [side.inside] if side.inside else []
        else:
            if side.origin != 0:
                whole.append(f"{frame.name(first)} >= 0")
            whole.append(f"{frame.name(first)} + {group} <= {frame.dim(side.extent, SUM)}")
        for part in parts:
            if not frame.kernel.axes_of(part) & set(side.axes):
                whole += frame.conditions(self.flattened(part))
                continue
            if not isinstance(part, S.CallAtom) or part.kind != "ge":
                return None
            # A condition that is monotonic along the side holds for a group if it holds at the group's worse end.
            sign = 1 if side.start_of(part.args[0]) is not None else -1
            if (rest := side.start_of(part.args[0] * sign)) is None:
                return None
            is_even = is_even and is_multiple(rest - (sign < 0), group)
            worst = first if sign > 0 else first + group - 1
            whole += frame.conditions(S.ge(self.flattened((worst + rest) * sign), 0))
        aligned = start - side.origin + side.origin // group * group
        return None if is_even else (self.flattened(aligned) + side.lane, whole)


def spread(frame: Frame, sides: Sequence[Side], identifier: str | None = None) -> tuple[Dim, list[Definition]]:
    """Assigns each block to a program, with the last side varying fastest. Also returns the number of programs.

    `identifier` is a variable that stands in for the program's number.
    """
    counts = [side.blocks for side in sides]
    program = S.axis("program", S.product(counts))
    identifier = identifier or frame.widened("tl.program_id(0)")
    if sum(count != 1 for count in counts) == 1:
        scaled = [f"{identifier} * {side.size}" if side.size > 1 else identifier for side in sides]
        starts = [None if side.blocks == 1 else start for side, start in zip(sides, scaled)]
    else:
        places = S.unflatten(program, counts)
        starts = [None if at == 0 else frame.dim(at * side.size, SUM) for side, at in zip(sides, places)]
    entered = [definition for side, start in zip(sides, starts) for definition in side.enter(start)]
    return S.product(counts), [(frame.name(program), identifier), *entered]
