"""Moves that go along rows: reductions, scans, sorts and suppression."""

from tests.fuzz.draft import spell
from tests.fuzz.moves.common import NUMBERS, PRECISE, epilogue, move, tamed
from tests.fuzz.oracle import MAX_ROUNDED_TERMS, is_rounded


def some_axes(d, x):
    return sorted(d.rng.sample(range(x.rank), 1 if d.chance(0.7) else d.rng.randint(1, x.rank)))


@move(9)
def reduce(d):
    """A reduction, often with a consumer along the same rows."""
    x = d.pick(1)
    axes, keep = some_axes(d, x), d.chance(0.6)
    if x.dtype == "bool":
        y = d.let(f"F.{d.rng.choice(['any', 'all'])}({x}, {axes}, {keep})", "bool")
    elif d.chance(0.1):
        y = d.let(f"F.prod({tamed(d, x)}, {axes[0]}, {keep}, {x.dtype!r})", x.dtype, "sharp")
    elif d.chance(0.15):
        y = d.let(f"F.{d.rng.choice(['argmax', 'argmin'])}({x}, {axes[0]}, {keep})", "int64", "sharp")
    elif d.chance(0.5):
        y = d.let(f"F.sum({x}, {axes}, {keep}, {x.dtype!r})", x.dtype)
    else:
        y = d.let(f"F.{d.rng.choice(['amax', 'amin'])}({x}, {axes}, {keep})", x.dtype)
    if keep and x.dtype == y.dtype != "bool" and d.chance(0.6):
        d.let(f"{x if d.chance(0.7) else d.like(d.shape(x), x.dtype)} - {y}", x.dtype)


@move(1)
def reduce_groups(d):
    """Groups of channels that lie innermost, as in a group norm behind a conv, perhaps of an enlarged image."""
    rng, dtype = d.rng, d.rng.choice(NUMBERS)
    groups, each = rng.choice([2, 3, 8, "K"]), rng.choice([2, 3, 4, 10])
    batch, height, width = rng.choice([1, 2, "K"]), rng.choice([1, 3, "N"]), rng.choice([4, 9, "M"])
    x = d.like([*map(d.extent, (batch, height, width, groups, each))], dtype)
    x = d.let(f"{x}.permute([0, 3, 4, 1, 2])", dtype)
    if d.chance(0.3):
        repeated = f"{x}.unsqueeze(5).expand([-1, -1, -1, -1, -1, 2])"
        x = d.let(f"{repeated}.reshape([{batch}, {groups}, {each}, {height}, 2 * {width}])", dtype)
    y = d.let(f"F.amax({x}, [2, 3, 4], True)" if d.chance(0.3) else f"F.sum({x}, [2, 3, 4], True, {dtype!r})", dtype)
    epilogue(d, d.let(f"{x} - ({y} + {y})", dtype))


@move(2)
def normalise(d):
    x = d.pick(1, PRECISE)
    forms = [f"F.{name}({x}, {d.axis(x)})" for name in ("softmax", "log_softmax", "mean")]
    # The oracle limits the rounded terms of a sum, but does not see the sum inside a normalisation.
    if not any(is_rounded(scope[x.name]) and scope[x.name].shape[-1] > MAX_ROUNDED_TERMS for scope in d.scopes):
        forms.append(f"F.layer_norm({x}, {spell(d.shape(x)[-1:])}, eps=0.5)")
    d.let(d.rng.choice(forms), x.dtype, "smooth")


@move(2)
def along_rows(d):
    x = d.pick(1, NUMBERS)
    axis = d.axis(x)
    if d.chance(0.4):
        d.let(f"F.cumsum({x}, {axis}, {x.dtype!r})", x.dtype)
    elif d.chance(0.2):
        d.let(f"F.cumprod({tamed(d, x)}, {axis}, {x.dtype!r})", x.dtype, "sharp")
    elif d.chance(0.2):
        which = d.rng.randint(0, 1)
        d.let(f"F.{d.rng.choice(['cummax', 'cummin'])}({x}, {axis})[{which}]", "int64" if which else x.dtype, "sharp")
    elif d.chance(0.3):
        count, which = d.rng.choice([1, 2, 3, "K", f"{d.shape(x)[axis]} // 2"]), d.rng.randint(0, 1)
        d.let(f"F.topk({x}, {count}, {axis}, {d.chance(0.5)})[{which}]", "int64" if which else x.dtype, "sharp")
    elif d.chance(0.5):
        d.let(f"F.argsort({x}, dim={axis}, descending={d.chance(0.5)}, stable=True)", "int64", "sharp")
    else:
        d.let(f"F.sort({x}, dim={axis}, descending={d.chance(0.5)}, stable=True)[0]", x.dtype)


@move(1)
def along_long_rows(d):
    """Few rows, each long enough for a GPU to share it among programs."""
    x, kind = d.pick(1, NUMBERS), d.rng.choice(["order", "scan", "reduce"])
    least = {"order": 2049, "scan": 4097, "reduce": 16385}[kind] + d.rng.choice([0, 127, 1023])
    rows, length = d.rng.choice([1, 1, 2, "1 + N % 2"]), d.rng.choice([least, f"{least} + M", f"1 + K % 2 * {least}"])
    x = d.let(f"{x}.flatten()", x.dtype)
    places = d.let(f"F.remainder(F.arange(({rows}) * ({length})) * 7 // 3, {d.shape(x)[0]})", "int64")
    x, axis = d.let(f"F.index_select({x}, 0, {places}).reshape([{rows}, {length}])", x.dtype), 1
    if d.chance(0.3):
        x, axis = d.let(f"{x}.transpose(0, 1)", x.dtype), 0
    if kind == "order":
        count = d.rng.choice([1, *(f"({d.shape(x)[axis]} + {n - 1}) // {n}" for n in (1, 9, 300))])
        which = d.rng.randint(0, 1)
        y = d.let(f"F.topk({x}, {count}, {axis}, {d.chance(0.5)})[{which}]", "int64" if which else x.dtype, "sharp")
    elif kind == "scan" and d.chance(0.3):
        y = d.let(f"F.cummax({x}, {axis})[1]", "int64", "sharp")
    elif kind == "reduce" and d.chance(0.5):
        y = d.let(f"F.{d.rng.choice(['argmax', 'argmin'])}({x}, {axis})", "int64", "sharp")
    else:
        y = d.let(f"F.{'cumsum' if kind == 'scan' else 'sum'}({x}, {axis}, dtype={x.dtype!r})", x.dtype)
    epilogue(d, y)


@move(1)
def suppress(d):
    scores = d.pick(1, ["float32"])
    scores = d.let(f"F.slice_axis({scores}.flatten(), 0, None, {d.rng.choice([9, 70, 150])}, 1)", "float32")
    (count,) = d.shape(scores)
    corners, sides = (d.like([count, d.extent(2)], "float32", finite=True) for _ in range(2))
    boxes = d.let(f"F.cat([{corners}, {corners} + F.abs({sides}) + 1], 1)", "float32")
    classes = d.like([count], "int8") if d.chance(0.4) else None
    limits = f"{d.rng.choice([None, None, 0.5])}, {d.rng.choice([None, None, 0, 3, 100])}"
    d.let(f"F.nms({boxes}, {scores}, {d.rng.choice([0.0, 0.25, 0.5])}, {limits}, {classes})", "int64", "sharp")
