"""The limits beyond which a model is refused. They lie far above real models, and end a runaway one early."""

from __future__ import annotations

from collections.abc import Sequence

from nox.errors import UnsupportedError

MAX_NODES = 200_000  # at every depth, with each call of a function expanded
MAX_NESTING = 48  # of If, Loop, subgraphs and functions; Python indents 100 levels at most, and each costs stack here
MAX_NESTED_LOOPS = 20  # all that Python compiles
MAX_RANK = 32
MAX_INNER_RANK = 64  # of the steps inside an op, such as a tile's; all that NumPy and torch hold
MAX_FORMULA_DEPTH = 100  # of //, %, min, max and comparisons in one dim
MAX_FORMULA_SIZE = 100_000  # symbols, numbers and operations in one dim, written out

MAX_FOLD_GROWTH_BYTES = 16 << 20
"""A constant is folded only if it is at most this much larger than twice the constants that it is made from."""

MAX_COMPUTED_BYTES, COMPUTED_PER_GIVEN_BYTE = 1 << 30, 16
"""All the constants that are computed for a model take this much, and so many times the model's own."""


def require(found: int, limit: int, what: str, way_out: str) -> None:
    """`what` has `{}` in the place of the number that was found."""
    if found > limit:
        before, _, after = what.rpartition("{}")
        number = f"{found:,}" if found < 10**18 else "more than 10**18"
        raise UnsupportedError(f"{before}{number}{after}, but nox's limit is {limit:,}; {way_out}")


def require_nodes(count: int, where: str = "") -> None:
    require(count, MAX_NODES, f"{where}the model has at least {{}} nodes", "write what repeats as a Loop")


def require_nesting(depth: int, loops: int = 0, where: str = "") -> None:
    require(depth, MAX_NESTING, f"{where}branches, loops and functions nest {{}} deep", "flatten the model")
    require(loops, MAX_NESTED_LOOPS, f"{where}loops nest {{}} deep", "merge some of them")


def require_rank(rank: int, what: str, limit: int = MAX_RANK) -> None:
    require(rank, limit, f"{what} has {{}} axes", "merge some of them with a reshape")


def require_shape(depths: Sequence[int], what: str) -> None:
    """`depths` are those of the formulas of a tensor's dims."""
    require_rank(len(depths), what)
    require_formula(max(depths, default=0), 0)


def require_formula(depth: int, size: int, spare: int = 0) -> None:
    """`spare` levels are for what the compiler builds on a dim."""
    way_out = "simplify it, or narrow the domain so that its minimums and maximums are decided"
    require(depth, MAX_FORMULA_DEPTH + spare, "the formula of a dim nests {} deep", way_out)
    require(size, MAX_FORMULA_SIZE, "the formula of a dim has {} parts", way_out)


def require_computed(size_bytes: int, given_bytes: int = 0, where: str = "") -> None:
    what = f"{where}constants that are computed while compiling would take {{}} bytes"
    way_out = "compute them from an input, or store them in the model"
    require(size_bytes, MAX_COMPUTED_BYTES + COMPUTED_PER_GIVEN_BYTE * given_bytes, what, way_out)
