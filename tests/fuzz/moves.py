"""The ways to add to a draft, apart from control flow. A move may be invalid; the draft then takes it back."""

from tests.fuzz.draft import DTYPES, FLOATS, INTEGERS, spell
from tests.fuzz.oracle import Unfit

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


def some_axes(d, x):
    return sorted(d.rng.sample(range(x.rank), 1 if d.chance(0.7) else d.rng.randint(1, x.rank)))


@move(2)
def new_input(d):
    d.like([d.any_extent() for _ in range(d.rng.randint(0, 4))], None, fresh=True)


@move(10)
def arithmetic(d):
    x = d.pick(dtypes=NUMBERS)
    operands = [x, partner(d, x)]
    d.rng.shuffle(operands)
    op = d.rng.choice(["add", "add", "sub", "mul", "minimum", "maximum"])
    d.let(f"F.{op}({operands[0]}, {operands[1]})", x.dtype)


@move(5)
def unary(d):
    x = d.pick(dtypes=NUMBERS)
    forms = ["{} + 1", "{} * 2", "3 - {}", "F.abs({})", "F.relu({})", "F.clamp({}, 1, 3)", "{} ** 2", "{} * 1"]
    if "float" in x.dtype and d.chance(0.3):
        d.let(f"F.{d.rng.choice(['floor', 'ceil', 'round', 'trunc'])}({x} / 2)", x.dtype, "sharp")
    else:
        d.let(d.rng.choice(forms).format(x), x.dtype)


@move(2)
def smooth(d):
    x = d.pick(dtypes=PRECISE)
    forms = ["F.tanh({})", "F.sigmoid({})", "F.erf({})", "F.sin({})", "F.gelu({})", "F.exp(-F.abs({}))", "{} / 3"]
    d.let(d.rng.choice([*forms, "F.log(F.abs({}) + 1)", "F.sqrt(F.abs({}) + 1)"]).format(x), x.dtype, "smooth")


@move(3)
def integer(d):
    x = d.pick(dtypes=INTEGERS)
    forms = ["F.div({}, {}, rounding_mode='floor')", "F.div({}, {}, rounding_mode='trunc')", "F.remainder({}, {})"]
    forms += ["F.fmod({}, {})", "{} & {}", "{} | {}", "{} ^ {}", "{} << ({} & 3)", "{} >> ({} & 3)"]
    y = partner(d, x) if d.chance(0.6) else d.rng.choice([1, 2, 3, 5, *[-2, -1] * (x.dtype[0] != "u")])
    d.let(d.rng.choice(forms).format(x, y), x.dtype)


@move(3)
def select(d):
    x = d.pick()
    y = partner(d, x)
    holds = d.let(f"F.{d.rng.choice(['lt', 'le', 'eq', 'ne', 'gt'])}({x}, {y})", "bool", "sharp")
    if d.chance(0.3):
        holds = d.let(f"{holds} {d.rng.choice('&|^')} ~{partner(d, holds)}", "bool")
    if d.chance(0.8):
        d.let(f"F.where({holds}, {partner(d, x)}, {d.rng.choice([x, y])})", x.dtype)


@move(2)
def convert(d):
    x = d.pick()
    if "int" in x.dtype and d.chance(0.3):
        other = x.dtype[1:] if x.dtype[0] == "u" else f"u{x.dtype}"
        d.let(f"F.bitcast({x}, {other!r})", other)
    else:
        d.cast(x, d.rng.choice(DTYPES))


@move(3)
def from_dims(d):
    """Integers that the host knows, and tensors that are only index arithmetic."""
    x = d.pick(1)
    axis = d.axis(x)
    if d.chance(0.5):
        d.let(f"F.shape_of({x}){d.rng.choice(['', f'[{axis}]', '.flip(0)', ' - 2'])}", "int64")
    else:
        d.let(f"F.arange({d.shape(x)[axis]}){d.rng.choice(['', ' - 2', ' * 3 % 4', ' // 2'])}", "int64")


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
    if mode != "constant" and -1 in amounts:
        raise Unfit
    d.let(f"F.pad({x}, {spell(amounts)}, {mode!r}{fill})", x.dtype)


@move(5)
def concatenate(d):
    x = d.pick(1)
    axis, shape, parts = d.axis(x), d.shape(x), [x]
    for _ in range(d.rng.choice([1, 1, 1, 2, 5])):
        parts.append(d.like([*shape[:axis], d.any_extent(), *shape[axis + 1 :]] if d.chance(0.5) else shape, x.dtype))
    d.rng.shuffle(parts)
    d.let(f"F.cat({spell(parts)}, {axis})", x.dtype)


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


@move(2)
def normalise(d):
    x = d.pick(1, PRECISE)
    forms = [f"F.{name}({x}, {d.axis(x)})" for name in ("softmax", "log_softmax", "mean")]
    d.let(d.rng.choice([*forms, f"F.layer_norm({x}, {spell(d.shape(x)[-1:])}, eps=0.5)"]), x.dtype, "smooth")


@move(2)
def along_rows(d):
    x = d.pick(1, NUMBERS)
    axis = d.axis(x)
    if d.chance(0.4):
        d.let(f"F.cumsum({x}, {axis}, {x.dtype!r})", x.dtype)
    elif d.chance(0.2):
        d.let(f"F.cumprod({tamed(d, x)}, {axis}, {x.dtype!r})", x.dtype, "sharp")
    elif d.chance(0.5):
        d.let(f"F.argsort({x}, dim={axis}, descending={d.chance(0.5)}, stable=True)", "int64", "sharp")
    else:
        d.let(f"F.sort({x}, dim={axis}, descending={d.chance(0.5)}, stable=True)[0]", x.dtype)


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


def epilogue(d, y):
    if d.chance(0.6):
        y = d.let(f"{y} + {partner(d, y)}", y.dtype)
    if d.chance(0.4):
        d.let(f"F.relu({y})", y.dtype)


@move(5)
def matmul(d):
    x = d.pick(2, (*FLOATS, "int32"))
    shape = d.shape(x)
    batch = [d.extent(1) if d.chance(0.2) else n for n in shape[:-2]] if d.chance(0.5) else []
    if d.chance(0.3):
        y = d.let(f"{d.like([*batch, d.any_extent(), shape[-1]], x.dtype)}.transpose(-1, -2)", x.dtype)
    else:
        y = d.like([*batch, shape[-1], d.any_extent()], x.dtype)
    epilogue(d, d.let(f"{x} @ {y}", x.dtype))


@move(3)
def convolve(d):
    x = d.pick(3, FLOATS)
    n, channels, rng = x.rank - 2, d.shape(x)[1], d.rng
    if d.chance(0.25):
        size = rng.randint(1, 3)
        d.let(f"F.max_pool{n}d({x}, {size}, {rng.randint(1, 2)}, {rng.randint(0, size // 2)})", x.dtype)
        return
    groups = rng.choice([1, 1, 2, channels.values[0] or 1])
    if any(size % groups or not size for size in channels.values):
        raise Unfit
    taps = [d.extent(rng.randint(1, 3)) for _ in range(n)]
    steps = f"stride={rng.randint(1, 2)}, padding={rng.randint(0, 2)}, dilation={rng.choice([1, 1, 2])}, {groups=}"
    if d.chance(0.2):
        w = d.like([channels, d.extent(rng.randint(1, 3)), *taps], x.dtype, finite=True)
        epilogue(d, d.let(f"F.conv_transpose{n}d({x}, {w}, {steps})", x.dtype))
        return
    filters = d.extent(groups * rng.choice([1, 2, 5, 17]))
    w = d.like([filters, d.extent(f"{channels} // {groups}"), *taps], x.dtype, finite=True)
    epilogue(d, d.let(f"F.conv{n}d({x}, {w}, {steps})", x.dtype))


@move(2)
def attend(d):
    q = d.pick(2, ["float32"])
    *batch, rows, depth = d.shape(q)
    keys = d.any_extent()
    k = d.like([*batch, keys, depth], "float32")
    v = d.like([*batch, keys, d.extent(d.rng.choice([1, 4, 17, 32]))], "float32", finite=True)
    scores = f"{q} @ {k}.transpose(-1, -2) * 0.125"
    if d.chance(0.5):
        scores += f" + {d.like([d.rng.choice([rows, d.extent(1)]), keys], 'float32')}"
    if d.chance(0.5):
        scores = f"({scores}).masked_fill({d.like([rows, keys], 'bool')}, float('-inf'))"
    epilogue(d, d.let(f"F.softmax({scores}, -1) @ {v}", "float32", "smooth"))
