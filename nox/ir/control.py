"""The operations that the host carries out: checks, reads of run-time integers, and control flow."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nox.errors import NoxError
from nox.ir.graph import Operation, Region
from nox.symbolic import Dim, Sym


@dataclass(frozen=True)
class Check(Operation):
    """Raises `error` unless the condition holds. The dims in the message are printed with their values."""

    condition: Dim
    error: type[NoxError]
    message: tuple[str | Dim, ...]
    is_known: bool = False  # it holds, and only tells the passes what later nodes rely on
    can_fail = True

    def unchecked(self) -> Check:
        return replace(self, is_known=True)


@dataclass(frozen=True)
class ReadDim(Operation):
    """Binds a symbol to the one integer that its input holds, which is known to lie in the symbol's range."""

    symbol: Sym
    addresses_operands = True

    @property
    def binds(self) -> tuple[Sym, ...]:
        return (self.symbol,)


@dataclass(frozen=True)
class Merge:
    """A symbol that takes one value on each of two paths: the branches of an If, or a Loop's entry and back edge."""

    symbol: Sym
    first: Dim
    second: Dim


@dataclass(frozen=True)
class If(Operation):
    """Runs one region. Where their results differ in length, the output's extent is one of the merged symbols."""

    condition: Dim
    then: Region
    otherwise: Region
    merges: tuple[Merge, ...]

    @property
    def regions(self) -> tuple[Region, ...]:
        return self.then, self.otherwise

    @property
    def binds(self) -> tuple[Sym, ...]:
        return tuple(merge.symbol for merge in self.merges)


@dataclass(frozen=True)
class Loop(Operation):
    """Runs the body while `counter < iterations` and `condition` holds; the test comes before each iteration.

    The first inputs start the carries, which are the body's parameters. The body gives their next values, and then
    the values to collect. The outputs are the last carries, and then the stacks, of extent `length`.
    The merged symbols are host integers that are carried likewise, and keep their last value after the loop.
    """

    counter: Sym
    iterations: Dim | None
    condition: Dim
    body: Region
    merges: tuple[Merge, ...]
    length: Dim

    @property
    def regions(self) -> tuple[Region, ...]:
        return (self.body,)

    @property
    def binds(self) -> tuple[Sym, ...]:
        return tuple(merge.symbol for merge in self.merges)
