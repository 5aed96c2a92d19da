"""The move that walks decision trees."""

from tests.fuzz.case import require
from tests.fuzz.moves.common import PRECISE, epilogue, move


@move(1)
def walk_trees(d):
    x, rng = d.pick(2, PRECISE), d.rng
    first, *others = d.shape(x)
    x = d.let(f"{x}.reshape([{first}, {' * '.join(map(str, others))}])", x.dtype)
    x = d.let(f"F.detach({x})", x.dtype) if d.case.gradients else x
    rows, features = d.shape(x)
    count, targets = rng.choice([1, 2, 3, 7, 8, 11, 30, 600]), rng.choice([1, 1, 2, 3, 17, 40])
    require(min(features.values) and max(rows.values) * count <= 20_000)  # the oracle takes them one by one
    depth, votes = rng.choice([0, 1, 3, 6, 14] if count < 99 else [1, 2]), rng.choice(["all", "some", "one", "tree's"])
    trees = rng.randrange(1000), count, min(features.values), targets, depth, votes
    op = rng.choice(["add", "add", "min", "max"])
    y = d.let(f"F.walk_trees({x}, {trees}, {targets}, {op!r})", "float64", "sharp")
    epilogue(d, d.cast(y, rng.choice(PRECISE)))
