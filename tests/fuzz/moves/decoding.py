"""Moves that reach what saves launches on a GPU: a matmul's prologue, its paired columns, and merged small kernels."""

from tests.fuzz.draft import FLOATS, spell
from tests.fuzz.moves.common import epilogue, move
from tests.fuzz.moves.quantised import dequantised


def _rows(d, dtype):
    rows = d.rng.choice([[1], [3], [8], ["K"], ["N"], [1, 1], [2, "N % 3"], [20]])
    return d.like([*map(d.extent, rows), d.extent(d.rng.choice([8, 16, 24, 40, 72]))], dtype, finite=True)


def _weights(d, x, width, is_quantised):
    shape = [d.shape(x)[-1], d.extent(width)]
    if is_quantised:
        return dequantised(d, shape, x.dtype, [0, 1], True, 0)
    return d.like(shape, x.dtype, constant=True, flavour="small")


def _cut(x, start, stop, step=1):
    return f"F.slice_axis({x}, {x.rank - 1}, {start}, {stop}, {step})"


def _normalised(d, x):
    if x.dtype == "float32" and d.chance(0.4):
        return d.let(f"F.layer_norm({x}, {spell(d.shape(x)[-1:])}, eps=0.5)", x.dtype, "smooth")
    axis = -1 if d.chance(0.8) else d.axis(x)
    statistic = d.let(f"F.{d.rng.choice(['amax', 'amin'])}(F.abs({x}), [{axis}], True)", x.dtype)
    y = d.let(f"{x} {d.rng.choice('-*')} {statistic}", x.dtype)
    return d.let(f"{y} * {d.like(d.shape(x)[-1:], x.dtype, finite=True)}", x.dtype) if d.chance(0.5) else y


@move(1)
def normalise_and_project(d):
    x = _normalised(d, _rows(d, d.rng.choice(FLOATS)))
    epilogue(d, d.let(f"{x} @ {_weights(d, x, d.rng.choice([8, 24, 72]), d.chance(0.4))}", x.dtype))
    d.pool.remove(x)  # or it would be stored for a later user


@move(1)
def gate(d):
    x, width, is_quantised = _rows(d, d.rng.choice(FLOATS)), d.rng.choice([8, 24, 72]), d.chance(0.4)
    x = _normalised(d, x) if d.chance(0.4) else x
    if d.chance(0.6):
        parts = [d.let(f"{x} @ {_weights(d, x, width, is_quantised)}", x.dtype) for _ in range(2)]
        hidden = parts
    else:
        both = d.let(f"{x} @ {_weights(d, x, 2 * width, is_quantised)}", x.dtype)
        hidden = [both, d.let(f"{both} + {d.like(d.shape(both)[-1:], x.dtype, constant=True)}", x.dtype)]
        cuts = d.rng.sample(d.rng.choice([[(None, width), (width, None)], [(0, None, 2), (1, None, 2)]]), 2)
        source = d.rng.choice(hidden)
        parts = [_cut(source, *cut) for cut in cuts]
    epilogue(d, d.let(f"F.relu({parts[0]}) - {parts[1]}", x.dtype))
    d.pool[:] = [each for each in d.pool if each not in hidden]


@move(1)
def rotate(d):
    """Parts of one tensor, each in a kernel that reads its rows at several places."""
    x = _rows(d, d.rng.choice(FLOATS))
    for cut in d.rng.sample([(None, 8), (-8, None), (-4, None), (None, None)], 3):
        part = d.let(_cut(x, *cut), x.dtype)
        part = _normalised(d, part) if d.chance(0.6) else part
        d.let(f"{part} + F.cat([-{_cut(part, 2, None)}, {_cut(part, None, 2)}], {x.rank - 1})", x.dtype)
        d.pool.remove(part)
