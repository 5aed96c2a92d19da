"""The register of moves, and the operands that many of them need."""

from tests.fuzz.draft import FLOATS, INTEGERS

NUMBERS = FLOATS * 2 + INTEGERS
PRECISE = ("float32", "float32", "float32", "float64")
MOVES = []


def move(weight):
    def register(function):
        MOVES.extend([function] * weight)
        return function

    return register


def partner(d, x, dtype=None):
    """A variable that broadcasts with `x`."""
    shape = d.shape(x)
    if d.chance(0.5):
        shape = [d.extent(1) if d.chance(0.4) else extent for extent in shape][d.rng.randint(0, x.rank) // 2 :]
    if shape and d.chance(0.25):  # an extent that is 1 at only some points
        y, axis = d.like(shape, dtype or x.dtype), d.rng.randrange(len(shape))
        return d.let(f"F.slice_axis({y}, {axis}, None, 1 + (N + M + K) % 2 * {shape[axis]}, 1)", y.dtype)
    return d.like(shape, dtype or x.dtype) if d.chance(0.7) else d.cast(d.pick(), dtype or x.dtype)


def mask(d, x):
    if x.dtype == "bool":
        return x
    return d.let(f"{x} {d.rng.choice(['>', '<=', '!='])} {d.rng.randint(0, 2)}", "bool", "sharp")


def position(d, x, axis):
    """The text of a place on an axis: a number, a formula of extents, or a scalar from data."""
    n, scalars = d.shape(x)[axis], [v for v in d.pool if v.dtype == "int64" and not v.rank]
    if scalars and d.chance(0.4):
        return d.let(f"F.clamp({d.rng.choice(scalars)}, -9, 9)", "int64")
    return d.rng.choice([0, 1, 2, -1, -2, f"{n} // 2", f"{n} - 1", f"{n} % 3", "K", "N", f"({n} + 2) // 3"])


def indices(d, shape, extent):
    return d.let(f"F.remainder({d.like(shape, 'int64')}, {extent})", "int64")


def tamed(d, x):
    """Factors whose partial products are exact in any order."""
    return d.let(f"F.round(F.clamp({x}, -1, 1))", x.dtype, "sharp") if "float" in x.dtype else x


def epilogue(d, y):
    if y.rank > 1 and "float" in y.dtype and d.chance(0.2):  # a scale that can be folded into the weights
        axis = d.rng.choice([1, y.rank - 1])
        scale = d.like([d.shape(y)[axis], *[d.extent(1)] * (y.rank - 1 - axis)], y.dtype, finite=True, constant=True)
        y = d.let(f"{y} * (F.abs({scale}) + 1)", y.dtype)
    if d.chance(0.6):
        y = d.let(f"{y} + {partner(d, y)}", y.dtype)
    if d.chance(0.4):
        d.let(f"F.relu({y})", y.dtype)


def finite(d, x):
    """For ops that may spread a NaN further than torch does, as by a weight of 0."""
    return d.let(f"F.nan_to_num({x}, 1, 2, -2)", x.dtype)
