"""Moves on ragged batches."""

from tests.fuzz.case import require
from tests.fuzz.draft import FLOATS, spell
from tests.fuzz.moves.common import NUMBERS, PRECISE, epilogue, move, tamed
from tests.fuzz.moves.matmuls import ragged


def offsets(d, cuts, total):
    """From data, with empty segments and long ones."""
    require(max(cuts.values) <= 1100)  # the oracle takes them one by one
    places = f"F.remainder({d.like([cuts], 'int64', finite=True)} * 23, {total} + 1)"
    inner = d.let(f"F.sort({places}, dim=0, stable=True)[0]", "int64")
    return d.cast(
        d.let(f"F.cat([F.arange(1), {inner}, F.arange(1) + {total}], 0)", "int64"), d.rng.choice(["int32", "int64"])
    )


@move(1)
def reduce_segments(d):
    how = d.rng.choice(["sum", "sum", "mean", "prod", "max", "min"])
    x = d.pick(1, {"sum": NUMBERS, "mean": PRECISE}.get(how, (*FLOATS, "int64")))
    x = tamed(d, x) if how == "prod" else x
    starts, dtype = offsets(d, d.any_extent(), d.shape(x)[0]), x.dtype if "float" in x.dtype else "int64"
    nature = {"mean": "smooth", "prod": "sharp"}.get(how, "plain")
    y = d.let(f"F.segment_reduce({x}, {starts}, {how!r})", dtype, nature)
    if d.chance(0.3):
        d.let(f"{y}[F.segment_ids({starts}, {d.shape(x)[0]})]", dtype)
    elif d.chance(0.5):
        epilogue(d, y)


@move(1)
def attend_in_segments(d):
    rng, cuts = d.rng, d.extent(d.rng.choice([0, 1, 3, "K"]))
    total, groups = ragged(d) if d.chance(0.4) else d.any_extent(), rng.randint(1, 2)
    is_crossed = d.chance(0.25)
    keys, is_causal = ragged(d) if is_crossed else total, not is_crossed and d.chance(0.5)
    require(max(total.values) <= 1100)
    head_dim, value_dim = (d.extent(rng.choice([1, 4, 16, 17])) for _ in range(2))
    q = d.like([total, d.extent(groups * rng.randint(1, 2)), head_dim], "float32")
    k = d.like([keys, d.extent(groups), head_dim], "float32")
    v = d.like([keys, d.extent(groups), value_dim], "float32")
    # The head dims must be fixed, and `like` may give a symbol that has the same value at every point of the case.
    q, k, v = (f"{x}.reshape({spell([*d.shape(x)[:2], n])})" for x, n in [(q, head_dim), (k, head_dim), (v, value_dim)])
    others = f"{is_causal}, 0.125, key_offsets={offsets(d, cuts, keys) if is_crossed else None}"
    epilogue(d, d.let(f"F.segment_attention({q}, {k}, {v}, {offsets(d, cuts, total)}, {others})", "float32", "smooth"))
