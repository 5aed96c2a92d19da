"""Moves that reach the templates for matmul, conv and attention."""

from tests.fuzz.case import require
from tests.fuzz.draft import FLOATS
from tests.fuzz.moves.common import epilogue, move


def ragged(d):
    """An extent that ends in the midst of a vector, a tile or a panel, or just at its end."""
    return d.extent(d.rng.choice([1, 4, 5, 7, 8, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 97, 130]))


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


@move(1)
def project(d):
    """Matmuls of one operand with constant weights, which may be merged."""
    x = d.like([*[d.any_extent() for _ in range(d.rng.randint(1, 2))], ragged(d)], d.rng.choice(FLOATS))
    for _ in range(d.rng.randint(1, 3)):
        w = d.like([d.shape(x)[-1], ragged(d)], x.dtype, finite=True, constant=True)
        epilogue(d, d.let(f"{x} @ {w}", x.dtype))


@move(1)
def multiply_by_given(d):
    """Weights that are an input, which the template packs as it goes, by rows or by columns."""
    rows, columns = d.extent(d.rng.choice([3, 8, 17, 33, "N"])), d.extent(d.rng.choice([4, 9, 33, 130, "M"]))
    k_size = d.extent(d.rng.choice([2, 8, 31, 97, 520, "K"]))
    x, is_transposed = d.like([rows, k_size], "float32"), d.chance(0.5)
    w = d.like([columns, k_size] if is_transposed else [k_size, columns], "float32", fresh=True, finite=True)
    epilogue(d, d.let(f"{x} @ {w}{'.transpose(0, 1)' if is_transposed else ''}", "float32"))


@move(1)
def feed_forward(d):
    """Weights with no zeros, for Winograd's inner product, and a hidden layer that may run band by band."""
    rows = d.extent(d.rng.choice([7, 50, 70, "N", "N * 9"]))
    y = d.like([rows, d.extent(d.rng.choice([8, 17, 31, 100]))], "float32")
    for columns in (d.rng.choice([16, 48, 64, 120]), d.rng.choice([5, 16, 64])):
        w = d.like([d.shape(y)[-1], d.extent(columns)], "float32", finite=True, constant=True)
        y = d.let(f"F.relu({y} @ (({w} + 0.5) / 16))", "float32", "smooth")
    epilogue(d, y)


@move(1)
def invert_bottleneck(d):
    """A conv into a depthwise one, whose taps may be enough for its template, and perhaps into a third."""
    rng, one = d.rng, d.extent(1)
    sides = [d.extent(rng.choice(each)) for each in ([9, 23, "N + 4"], [5, 6, 15, "K + 4"])][rng.choice([0, 0, 1]) :]
    x, wide = d.like([d.extent(rng.choice([1, 2, "K"])), d.extent(3), *sides], "float32"), rng.choice([16, 24, 40])
    conv, taps = f"F.conv{len(sides)}d", [d.extent(rng.choice([2, 3, 4, 5] if sides[1:] else [3, 15])) for _ in sides]
    shapes = [d.extent(wide), d.extent(3), *[one] * len(sides)], [d.extent(wide), one, *taps]
    expand, window = (d.like(shape, "float32", finite=True) for shape in shapes)
    steps = f"stride={rng.randint(1, 2)}, padding={rng.choice([0, 1, 2, 7])}, dilation={rng.choice([1, 1, 2])}"
    y = d.let(f"{conv}(F.relu({conv}({x}, {expand})), {window}, {steps}, groups={wide})", "float32")
    if d.chance(0.6):
        project = d.like([d.extent(8), d.extent(wide), *[one] * len(sides)], "float32", finite=True)
        y = d.let(f"{conv}({y}, {project})", "float32")
    epilogue(d, y)


@move(1)
def convolve_narrowly(d):
    """Groups of a few channels, or so few filters that their taps go side by side."""
    rng, n = d.rng, d.rng.randint(1, 2)
    grouped = [(8, 4, 4), (5, 8, 8), (9, 3, 2), (17, 2, 1), (20, 1, 2)]
    groups, channels, filters = rng.choice(grouped if d.chance(0.6) else [(1, 16, 1), (1, 33, 2), (1, 40, 3)])
    sides = [d.extent(rng.choice(each)) for each in ([3, 9, "N + 2"], [6, 15, "K + 4"])][-n:]
    x = d.like([d.extent(rng.choice([1, 2, "K"])), d.extent(groups * channels), *sides], "float32")
    taps = [rng.choice([2, 3, 3, 5]) for _ in sides]
    w = d.like([*map(d.extent, (groups * filters, channels, *taps))], "float32", finite=True)
    steps = f"stride={rng.choice([1, 1, 2])}, padding={rng.randint(0, 3)}, dilation={rng.choice([1, 1, 2])}, {groups=}"
    epilogue(d, d.let(f"F.conv{n}d({x}, {w}, {steps})", "float32"))


def deep(d):
    """Rows, a K and columns for which a GPU's programs share each sum, in tiles or for one row."""
    rows = d.rng.choice([1, 1, 2, 9, 33, "N", "K"])
    k_size, columns = d.rng.choice([(512, 33), (520, 70), (776, 8), (1040, 17), (4104, 3), (8200, 1)])
    return map(d.extent, (rows, k_size, columns))


@move(1)
def project_deeply(d):
    (rows, k_size, columns), dtype = deep(d), d.rng.choice(FLOATS)
    x = d.like([*([d.extent(2)] if d.chance(0.2) else []), rows, k_size], dtype)
    w = d.like([k_size, columns], dtype, finite=True, constant=d.chance(0.8))
    epilogue(d, d.let(f"{x} @ {w}", dtype))


@move(3)
def convolve(d):
    x = d.pick(3, FLOATS)
    n, channels, rng = x.rank - 2, d.shape(x)[1], d.rng
    require(n <= 3)
    if d.chance(0.25):
        size = rng.randint(1, 3)
        window = f"{x}, {size}, {rng.randint(1, 2)}, {rng.randint(0, size // 2)}, ceil_mode={d.chance(0.3)}"
        if size == 3 and window.endswith("True") and d.chance(0.5):
            window = f"{x}, 40, 40, {rng.randint(0, 3)}, ceil_mode=True"
        if d.chance(0.7):
            d.let(f"F.max_pool{n}d({window})", x.dtype)
        else:
            d.let(f"F.avg_pool{n}d({window}, count_include_pad={d.chance(0.5)})", x.dtype, "smooth")
        return
    groups = rng.choice([1, 1, 2, channels.values[0] or 1])
    require(all(size and not size % groups for size in channels.values))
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
def convolve_pointwise(d):
    """Channels in whole 16-byte words, which make a 1x1 conv a matmul, and perhaps a padded conv behind it."""
    rng, n, groups = d.rng, d.rng.randint(1, 3), d.rng.choice([1, 1, 1, 2, 3])
    batch, *sides = (d.any_extent() for _ in range(n + 1))
    channels, filters, dtype = rng.choice([8, 24, 40]), rng.choice([8, 16, 72]) * groups, rng.choice(FLOATS)
    if d.chance(0.5):
        x = d.like([batch, d.extent(channels * groups), *sides], dtype)
    else:
        x = f"{d.like([batch, *sides, d.extent(channels * groups)], dtype)}.permute({[0, n + 1, *range(1, n + 1)]})"
    w = d.like([d.extent(filters), d.extent(channels), *[d.extent(1)] * n], dtype, finite=True)
    y = d.let(f"F.conv{n}d({x}, {w}, stride={rng.choice([1, 1, 2, 3])}, {groups=})", dtype)
    if d.chance(0.3):
        w = d.like([d.extent(filters), d.extent(1), *[d.extent(2)] * n], dtype, finite=True)
        padded = f"F.pad(F.relu({y}), {[rng.randint(0, 2) for _ in range(2 * n)]}, 'constant')"
        y = d.let(f"F.conv{n}d({padded}, {w}, stride={rng.randint(1, 2)}, groups={filters})", dtype)
    epilogue(d, y)


@move(1)
def convolve_widely(d):
    """Enough channels for Winograd's algorithm, which rounds."""
    sizes = d.rng.choice(
        [
            (48, 50, 14, 21),
            (48, 65, 17, 16),
            (64, 48, 15, 18),
            (64, 130, 9, 11),
            (48, 64, "2 * N", 21),
            (32, 24, 20, 19),
        ]
    )
    channels, filters, *sides = map(d.extent, sizes)
    x = d.like([d.extent(d.rng.choice([1, 2, "K"])), channels, *sides], "float32", fresh=True, finite=True)
    w = d.like([filters, channels, d.extent(3), d.extent(3)], "float32", finite=True, constant=True)
    epilogue(d, d.let(f"F.conv2d({x}, {w} / 32, padding={d.rng.choice([0, 1, 1, 1, 2])})", "float32", "smooth"))


@move(1)
def convolve_by_given(d):
    """Winograd's algorithm on filters that change in each call, as they do in training."""
    sizes = d.rng.choice([(48, 64, 14, 21), (64, 48, 15, 18), (64, 80, 17, 16), (48, 50, "2 * N", 30)])
    channels, filters, *sides = map(d.extent, sizes)
    x = d.like([d.extent(d.rng.choice([2, 3, "K"])), channels, *sides], "float32", fresh=True, finite=True)
    w = d.like([filters, channels, d.extent(3), d.extent(3)], "float32", fresh=True, finite=True)
    epilogue(d, d.let(f"F.conv2d({x}, {w} / 32, padding={d.rng.choice([0, 1, 1, 2])})", "float32", "smooth"))


@move(3)
def attend(d):
    shape = [d.any_extent() for _ in range(d.rng.randint(1, 2))]  # the template needs a fixed k_size
    x = d.pick(2, ["float32"]) if d.chance(0.5) else d.like([*shape, ragged(d)], "float32")
    *batch, length, k_size = d.shape(x)
    if d.chance(0.5):  # or else the keys are what is there, such as a cache
        (q, rows), keys = (x, length), ragged(d) if d.chance(0.3) else d.any_extent()
        k = d.like([*batch, keys, k_size], "float32")
    else:
        (k, keys), rows = (x, length), d.rng.choice([d.extent(1), d.extent("K"), length, ragged(d)])
        q = d.like([*batch, rows, k_size], "float32")
    v = d.like([*batch, keys, d.extent(d.rng.choice([1, 4, 17, 32]))], "float32")
    scores = f"{q} @ {k}.transpose(-1, -2) * 0.125"
    if d.chance(0.4):
        scores += f" + {d.like([d.rng.choice([rows, d.extent(1)]), keys], 'float32')}"
    if d.chance(0.6):
        ahead = d.rng.choice([0, 1, -1, f"{keys} - {rows}"])
        causal = f"F.arange({keys}) > F.arange({rows}).unsqueeze(1) + ({ahead})"
        hidden = d.like([rows, keys], "bool") if d.chance(0.5) else d.let(causal, "bool")
        scores = f"({scores}).masked_fill({hidden}, float('-inf'))"
    epilogue(d, d.let(f"{_weights(d, scores)} @ {v}", "float32", "smooth"))


def _weights(d, scores):
    weights = f"F.softmax({scores}, -1)"
    return f"F.dropped({weights}, {d.rng.getrandbits(63)}, 0.25)" if d.chance(0.2) else weights


@move(3)
def attend_to_cache(d):
    """Grouped heads, keys and values in 16 bits, enough of them to split, and a mask that follows from positions."""
    rng = d.rng
    shared, group, width = rng.choice([1, 2, 3]), rng.choice([1, 2, 3, 5]), d.extent(rng.choice([1, 4, 17, 32]))
    rows = d.extent(rng.choice([1, 1, 2, 4, "K", "N", 19, 40]))
    keys = d.extent(rng.choice([1, 97, 200, 270, 530, "M", "N + K", "M * 60 + 1"]))

    def cached():
        x = d.like([keys, d.extent(shared), width], rng.choice(["float32", "float16", "bfloat16"]))
        x = f"{d.cast(x, 'float32')}.reshape([{keys}, {shared}, 1, {width}]).permute([1, 2, 0, 3])"
        return f"{x}.expand([-1, {group}, -1, -1]).reshape([{shared * group}, {keys}, {width}])"

    q = d.like([d.extent(shared * group), rows, width], "float32")
    scores = f"({q} @ {cached()}.transpose(-1, -2) * 0.125)"
    behind = f"(F.arange({rows}).unsqueeze(1) + ({keys}) - ({rows}) - F.arange({keys}))"
    padding = f"({d.like([keys], 'int64')} != 0)[F.arange({keys})]"
    tests = [f"({behind} >= 0)", f"({behind} < {rng.choice([1, 30, 110])})", f"(F.abs({behind}) <= 9)", padding]
    seen = " & ".join(rng.sample(tests, rng.randint(1, 3)))
    low = rng.choice(["float('-inf')", "-3.4028234663852886e38"])
    bias = f"(F.cast({seen}, 'float32') - 1).masked_fill(~({seen}), {low})"
    masked = [scores, f"{scores}.masked_fill(~({seen}), {low})", f"{scores} + {bias}"]
    blind = f"(F.sum(F.cast(({seen}).expand([{rows}, {keys}]), 'int64'), [1], True) == 0)"
    masked += [f"{scores}.masked_fill(~({seen}), -1e4)", f"{scores}.masked_fill(~({seen} | {blind}), {low})"]
    epilogue(d, d.let(f"F.softmax({rng.choice(masked)}, -1) @ {cached()}", "float32", "smooth"))


@move(1)
def attend_in_groups(d):
    """Few queries of heads that share many keys, with a scale, a bias and a mask that may differ between the heads."""
    rng = d.rng
    batch, shared, group = (d.extent(rng.choice(each)) for each in ([1, 1, "K"], [1, 2], [2, 3, 4, 7, 17]))
    rows, width = d.extent(rng.choice([1, 1, 3, "K", 21])), d.extent(rng.choice([4, 17, 32]))
    keys, one = d.extent(rng.choice([65, 129, 200, "M * 60 + 1", "N + 70"])), d.extent(1)
    q = d.like([batch, shared, group, rows, width], "float32")
    k, v = (d.like([batch, shared, one, keys, width], "float32") for _ in range(2))

    def varying(dtype):
        return d.like([rng.choice([n, one]) for n in (batch, shared, group, rows, keys)], dtype)

    scores = f"({q} @ {k}.transpose(-1, -2) {rng.choice(['* 0.125', '/ 8', '* -0.25'])})"
    if d.chance(0.4):
        scores = f"({scores} + {varying('float32')})"
    reach = f"F.arange({rows}).unsqueeze(1) + F.arange({group}).reshape([-1, 1, 1]) * {rng.choice([0, 9])} + 40"
    for hidden in rng.sample([varying("bool"), f"F.arange({keys}) > {reach}", f"F.arange({keys}) < {reach}"], 2):
        if d.chance(0.6):
            scores = f"{scores}.masked_fill({hidden}, float('-inf'))"
    epilogue(d, d.let(f"{_weights(d, scores)} @ {v}", "float32", "smooth"))
