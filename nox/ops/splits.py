"""How a tensor lies on several ranks, and the terms in which a primitive says how its work can be divided."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Final, Literal, NamedTuple, TypeAlias

from nox import symbolic as S
from nox.ir.graph import TensorType, Value
from nox.symbolic import Dim, Shape

if TYPE_CHECKING:
    from nox.ops.builder import Builder

WHOLE: Final = "whole"
PARTIAL: Final = "partial"
"""Each rank has a tensor of the whole shape, and the value is their sum."""


@dataclass(frozen=True)
class Split:
    """An axis is seen as `[outer, count, inner]`, and the `count` are dealt to the ranks in turn, like cards.

    So every rank's share is one short formula, and no two differ by more than one. An even split has one block for
    each rank, which is the usual contiguous one.
    """

    axis: int
    outer: Dim
    count: Dim
    inner: Dim

    @classmethod
    def of(cls, axis: int, extent: Dim, ranks: int) -> Split:
        is_even = isinstance(extent, int) and extent % ranks == 0
        return cls(axis, 1, ranks, extent // ranks) if is_even else cls(axis, 1, extent, 1)

    def share(self, rank: int, ranks: int) -> Dim:
        return (self.count + (ranks - 1 - rank)) // ranks

    def part(self, shape: Shape, rank: int, ranks: int) -> Shape:
        """The shape of one rank's part."""
        return (*shape[: self.axis], self.outer * self.share(rank, ranks) * self.inner, *shape[self.axis + 1 :])


Placement: TypeAlias = Split | Literal["whole", "partial"]

Way: TypeAlias = tuple[Placement, ...]
"""One way to divide an operation's work: the placement of each operand, and then of each result."""


class Along(NamedTuple):
    """Where a factor lies in a tensor: its axis is `[outer, the factor, inner]`."""

    axis: int
    outer: Dim = 1
    inner: Dim = 1


Place: TypeAlias = Along | Literal["whole", "partial"]


class Factor(NamedTuple):
    """A range of an operation's work whose parts need nothing of each other, like an index of an einsum."""

    size: Dim
    places: tuple[Place, ...]  # in each operand, and then in each result

    def fits(self, tensors: Sequence[TensorType]) -> bool:
        """Whether the extents are plainly those that it needs. A rule need not test that itself."""
        pairs = zip(self.places, tensors, strict=True)
        return all(x.shape[at.axis] == at.outer * self.size * at.inner for at, x in pairs if isinstance(at, Along))

    def way(self, split: Split) -> Way:
        """For this split of the factor itself."""
        return tuple(
            Split(at.axis, at.outer * split.outer, split.count, at.inner * split.inner) if isinstance(at, Along) else at
            for at in self.places
        )

    def way_with(self, place: int, split: Split) -> Way | None:
        """The way in which one of the tensors has this split, if there is one."""
        at = self.places[place]
        if not isinstance(at, Along) or at.axis != split.axis:
            return None
        outer, inner = S.exact_quotient(split.outer, at.outer), S.exact_quotient(split.inner, at.inner)
        return None if outer is None or inner is None else self.way(Split(0, outer, split.count, inner))


def factor(size: Dim, *places: int | Place | None) -> Factor:
    """An int is a whole axis, and None a tensor that the factor is not in."""
    return Factor(size, tuple(Along(at) if isinstance(at, int) else at or WHOLE for at in places))


def common_axes(tensors: Sequence[TensorType], axes: Sequence[int] | None = None) -> Iterator[Factor]:
    """The axes, by default all, that are at one place in each tensor. A tensor of rank 0 stays whole."""
    shape = tensors[-1].shape
    for axis in range(len(shape)) if axes is None else axes:
        yield factor(shape[axis], *(axis if x.shape else None for x in tensors))


class Part(NamedTuple):
    """What a primitive is given to emit one rank's part of its work."""

    b: Builder
    inputs: Sequence[Value]  # as the way places them
    results: Sequence[TensorType]  # likewise
    wholes: Sequence[TensorType]  # the operands and the results before they were split
    way: Way
    rank: int
    ranks: int
