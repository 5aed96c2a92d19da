"""Moves that rearrange elements: views, pads, joins, and indices from data."""

from tests.fuzz.case import require
from tests.fuzz.draft import spell
from tests.fuzz.moves.common import NUMBERS, finite, indices, mask, move, position


@move(6)
def permute(d):
    x = d.pick(2)
    d.let(f"{x}.permute({d.rng.sample(range(x.rank), x.rank)})", x.dtype)


@move(7)
def reshape(d):
    """Breaks the extents into factors, perhaps shuffles them, and joins neighbours."""
    x = d.pick()
    factors = []
    for n in d.shape(x):
        divisors = [k for k in (d.extent(k) for k in (2, 3, 4, "K", "M")) if min(k.values) > 0]
        divisors = [k for k in divisors if all(a % b == 0 for a, b in zip(n.values, k.values))]
        k = d.rng.choice(divisors) if divisors and d.chance(0.6) else None
        factors += d.rng.sample([f"({n} // {k})", str(k)], 2) if k else [str(n)]
    if d.chance(0.3):
        d.rng.shuffle(factors)
    shape = []
    for factor in factors:
        shape.append(f"{shape.pop()} * {factor}" if shape and d.chance(0.4) else factor)
    if d.chance(0.2):
        shape.insert(d.rng.randint(0, len(shape)), 1)
    d.let(f"{x}.reshape({spell(shape)})", x.dtype)


@move(6)
def slice_axis(d):
    x = d.pick(1)
    axis = d.axis(x)
    start, end = (position(d, x, axis) if d.chance(0.5) else None for _ in range(2))
    d.let(f"F.slice_axis({x}, {axis}, {start}, {end}, {d.rng.choice([1, 1, 1, 2, 3, -1, -2])})", x.dtype)


@move(6)
def rearrange(d):
    x = d.pick(1)
    axis, other, small = d.axis(x), d.axis(x), d.rng.randint(1, 3)
    forms = [
        f"{x}.flip({axis})",
        f"{x}.roll({d.rng.choice([1, -2, 'K'])}, {axis})",
        f"{x}.select({axis}, {position(d, x, axis)})",
        f"{x}.unfold({axis}, {small}, {d.rng.randint(1, 2)})",
        f"{x}.repeat({[small if i == axis else 1 for i in range(x.rank)]})",
        f"{x}.repeat_interleave({small}, {axis})",
        f"{x}.diagonal({small - 2}, {axis}, {other})",
        f"{x}.tril({small - 2})",
        f"{x}.unsqueeze({axis}).expand({spell([*[-1] * axis, d.any_extent(), *[-1] * (x.rank - axis)])})",
    ]
    d.let(d.rng.choice(forms), x.dtype)


@move(3)
def pad(d):
    x = d.pick(1)
    amounts = [d.rng.choice([0, 0, 1, 2, -1, "K"]) for _ in range(2 * d.rng.randint(1, min(x.rank, 2)))]
    mode = d.rng.choice(["constant"] * 5 + ["reflect", "replicate", "circular"])
    fill = f", {d.rng.randint(0, 1)}" * (mode == "constant")
    require(mode == "constant" or -1 not in amounts)
    d.let(f"F.pad({x}, {spell(amounts)}, {mode!r}{fill})", x.dtype)


@move(5)
def concatenate(d):
    x = d.pick(1)
    axis, shape, parts = d.axis(x), d.shape(x), [x]
    for _ in range(d.rng.choice([1, 1, 1, 2, 5])):
        parts.append(d.like([*shape[:axis], d.any_extent(), *shape[axis + 1 :]] if d.chance(0.5) else shape, x.dtype))
    d.rng.shuffle(parts)
    d.let(f"F.cat({spell(parts)}, {axis})", x.dtype)


@move(4)
def gather(d):
    x = d.pick(1)
    axis, shape = d.axis(x), d.shape(x)
    if d.chance(0.5):
        index = indices(d, [*shape[:axis], d.any_extent(), *shape[axis + 1 :]], shape[axis])
        d.let(f"F.gather({x}, {axis}, {index})", x.dtype)
    else:
        index = indices(d, d.shape(d.pick())[-2:], shape[axis])
        d.let(f"{x}[{':, ' * axis}{index}{f' - {shape[axis]}' * d.chance(0.3)}]", x.dtype)


@move(2)
def index_by_ranges(d):
    """Indices that follow from positions, most of which make a view."""
    x = d.pick(1, NUMBERS)
    axis, shape, start, step = d.axis(x), d.shape(x), d.rng.choice([0, 0, 1, 2]), d.rng.choice([1, 1, 2])
    whole = f"F.arange({shape[axis]})"
    index = d.let(f"F.slice_axis({whole}, 0, {start}, {d.rng.choice([None, None, -1, 3])}, {step})", "int64")
    if d.chance(0.5):
        d.let(f"{x}[{':, ' * axis}{index}{d.rng.choice(['', '.unsqueeze(0)', '.unsqueeze(1)'])}]", x.dtype)
        return
    moved = [*shape[:axis], *d.shape(index), *shape[axis + 1 :]]
    lined_up = ", ".join("-1" if i == axis else "1" for i in range(x.rank))
    spread = f"{index}.reshape([{lined_up}]).expand([{', '.join(map(str, moved))}])"
    base = x if d.chance(0.5) else d.like(shape, x.dtype, constant=True)
    d.let(f"F.scatter({base}, {axis}, {spread}, {d.like(moved, x.dtype)})", x.dtype)


@move(3)
def scatter(d):
    x = d.pick(1, NUMBERS)
    axis, shape = d.axis(x), d.shape(x)
    if d.chance(0.3):  # sorting gives positions that cannot collide
        order = d.let(f"F.argsort({d.like(shape, 'int32')}, dim={axis}, stable=True)", "int64")
        index = d.let(f"F.slice_axis({order}, {axis}, None, None, {d.rng.randint(1, 2)})", "int64")
        d.let(f"F.scatter({x}, {axis}, {index}, {d.like(d.shape(index), x.dtype)})", x.dtype)
        return
    moved = [*shape[:axis], d.any_extent(), *shape[axis + 1 :]]
    # A 16-bit float is rounded after each update, so that the order of a sum would matter.
    how = d.rng.choice(["amax", "amin", *["sum"] * 2 * (not x.dtype.endswith("float16"))])
    d.let(
        f"F.scatter_reduce({x}, {axis}, {indices(d, moved, shape[axis])}, {d.like(moved, x.dtype)}, {how!r})", x.dtype
    )


@move(2)
def sized_by_data(d):
    x = d.pick(1)
    axis = d.axis(x)
    if d.chance(0.6):
        d.let(f"F.compress({x}, {mask(d, d.like([d.shape(x)[axis]], 'int32'))}, {axis})", x.dtype)
    elif d.chance(0.5):
        d.let(f"F.masked_select({x}, {mask(d, x)})", x.dtype)
    else:
        d.let(f"F.nonzero({x})", "int64", "sharp")


@move(1)
def resize(d):
    x = d.pick(3, ["float32"])
    require(x.rank <= 5)
    if d.chance(0.5):
        d.let(f"F.interpolate({x}, scale_factor=2)", x.dtype)
    else:
        mode = {3: "linear", 4: "bilinear", 5: "trilinear"}[x.rank]
        d.let(f"F.interpolate({finite(d, x)}, scale_factor=2, mode={mode!r})", x.dtype, "smooth")
