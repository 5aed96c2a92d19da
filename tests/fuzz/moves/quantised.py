"""Moves on quantised tensors. Scales are powers of two, so that nothing depends on how a division rounds."""

from tests.fuzz.case import require
from tests.fuzz.draft import FLOATS, spell
from tests.fuzz.moves.common import epilogue, finite, indices, move
from tests.fuzz.moves.matmuls import deep, ragged

_BYTES = ("int8", "uint8")


def parameters(d, shape, storage, result, axes, flavour="small", blocked=None):
    """The text of a scale, a zero point, an axis and a block size. They change along at most one of `axes`.

    Blocks are likely along the axis `blocked`.
    """
    grid, axis, block = [], 0, None
    if axes and d.chance(0.65):
        axis = d.rng.choice(axes)
        grid = [shape[axis]]
        if d.chance(0.6 if axis == blocked else 0.1):
            block = d.rng.choice([2, 3, 8, 16, 16, 32])
            grid = [d.extent(f"({n} + {block - 1}) // {block}") if i == axis else n for i, n in enumerate(shape)]
    known = d.chance(0.85)
    exponent = d.like(grid, "int32", finite=True, constant=known)
    scale = 1
    if result != "int32":
        unit, nature = (1, "plain") if flavour == "small" else (2**-8, "smooth")
        steps = f"F.cast(({exponent} & 1) + 1, {result!r})"
        if d.case.gradients and d.chance(0.3):  # a scale that gets a gradient
            trained = d.like(grid, result, fresh=True)
            steps = f"({steps} + {trained} - F.detach({trained}))"
        scale = d.let(f"{steps} * {unit}", result, nature)
    zero = d.like(grid, storage, flavour=flavour, constant=known) if d.chance(0.6) else d.rng.choice([None, 3])
    return f"{scale}, {zero}, {axis}, {block}"


def dequantised(d, shape, result, axes, constant, blocked=None):
    """A new quantised tensor. Values of the whole range give floats that are too long to be added exactly."""
    storage = d.rng.choice(_BYTES)
    flavour = d.rng.choice(["small", "bytes", "bytes", "nibbles"]) if result in ("float32", "int32") else "small"
    x = d.like(shape, storage, fresh=not constant, flavour=flavour, constant=constant)
    return d.let(
        f"F.dequantize_linear({x}, {parameters(d, shape, storage, result, axes, flavour, blocked)}, {result!r})", result
    )


@move(1)
def requantise(d):
    x = d.pick(dtypes=FLOATS)
    x, storage = finite(d, x), d.rng.choice([*_BYTES, *_BYTES, "int16", "uint16"])
    shared = parameters(d, d.shape(x), storage, x.dtype, range(x.rank))
    q = d.let(f"F.quantize_linear({x}, {shared}, {storage!r}, {d.rng.choice([None, None, 4])})", storage, "sharp")
    y = d.let(f"F.dequantize_linear({q}, {shared}, {x.dtype!r})", x.dtype)
    if y.rank > 1 and d.chance(0.6):
        epilogue(d, d.let(f"{y} @ {_weights(d, d.shape(y)[-1], ragged(d), y.dtype, 0.2)}", y.dtype))


def _weights(d, k_size, columns, result, along_k):
    """Often behind a view, through which the quantisation must be followed. Scales change `along_k` so often."""
    constant, view, axis = d.chance(0.9), d.rng.random(), int(not d.chance(along_k))
    if view < 0.25:
        return d.let(f"{dequantised(d, [columns, k_size], result, [1 - axis], constant, 1)}.transpose(0, 1)", result)
    if view < 0.35:
        whole = dequantised(d, [d.extent(f"{k_size} + 8"), columns], result, [axis], constant, 0)
        return d.let(f"F.slice_axis({whole}, 0, {d.rng.choice(['8, None', 'None, -8', '1, -7'])}, 1)", result)
    if view < 0.45:
        whole = dequantised(d, [k_size, columns, d.extent(2)], result, [axis, 2], constant, 0)
        return d.let(f"{whole}.reshape({spell([k_size, f'{columns} * 2'])})", result)
    return dequantised(d, [k_size, columns], result, [axis], constant, 0)


def _floats(d, shape, result):
    """Small enough for their products with quantised weights to be compared."""
    x = d.like(shape, result, finite=True)
    return d.let(f"{x} / 16", result, "smooth") if result == "float32" else x


def _result_type(d):
    return d.rng.choice(["float32"] * 5 + ["int32", "int32", "float16"])


@move(1)
def multiply_quantised_deeply(d):
    (rows, k_size, columns), result = deep(d), d.rng.choice(["float32", "float32", "int32"])
    if result == "int32":
        x = dequantised(d, [rows, k_size], result, [0], False)
    else:
        x = d.let(f"{_floats(d, [rows, k_size], result)} / 16", result)
    epilogue(d, d.let(f"{x} @ {_weights(d, k_size, columns, result, 0 if result == 'int32' else 0.5)}", result))


@move(1)
def multiply_quantised(d):
    result, k_size = _result_type(d), ragged(d)
    rows = [d.any_extent() for _ in range(d.rng.randint(1, 2))]
    x = dequantised(d, [*rows, k_size], result, [len(rows) - 1] * 6 + [len(rows)], constant=False)
    epilogue(d, d.let(f"{x} @ {_weights(d, k_size, ragged(d), result, 0.1)}", result))


@move(1)
def multiply_by_quantised(d):
    result, k_size = d.rng.choice(["float32"] * 5 + ["float16"]), ragged(d)
    x = _floats(d, [*(d.any_extent() for _ in range(d.rng.randint(1, 2))), k_size], result)
    epilogue(d, d.let(f"{x} @ {_weights(d, k_size, ragged(d), result, 0.5)}", result))


@move(1)
def multiply_by_blocks(d):
    """Each block of a row starts with 127 steps and 0, so quantising it rounds nothing."""
    k_size = ragged(d)
    x, places = d.like([d.any_extent(), k_size], "float32", finite=True), d.let(f"F.arange({k_size}) % 32", "int64")
    x = d.let(
        f"({x} * F.cast({places} > 1, 'float32') + F.cast({places} < 1, 'float32') * 127) / 16", "float32", "smooth"
    )
    epilogue(d, d.let(f"F.matmul_by_blocks({x}, {_weights(d, k_size, ragged(d), 'float32', 0.5)})", "float32"))


def _widened(d, shape):
    """A 16-bit constant, as float32."""
    narrow = d.like(shape, d.rng.choice(["float16", "bfloat16"]), finite=True, constant=True)
    return d.let(f"F.cast({narrow}, 'float32')", "float32")


@move(1)
def multiply_by_widened(d):
    """Only a large constant stays narrow."""
    k_size, columns = (d.extent(d.rng.choice([64, 65, 97, 130])) for _ in range(2))
    x = _floats(d, [*(d.any_extent() for _ in range(d.rng.randint(1, 2))), k_size], "float32")
    if d.chance(0.5):
        epilogue(d, d.let(f"{x} @ {_widened(d, [k_size, columns])}", "float32"))
        return
    table = _widened(d, [columns, k_size])
    epilogue(d, d.let(f"{x} @ {table}.transpose(0, 1)", "float32"))
    if d.chance(0.5):
        d.let(f"F.embedding({indices(d, [d.any_extent()], columns)}, {table})", "float32")


@move(1)
def tied_table(d):
    """A lookup in the weights of a matmul, which it then reads in their packed form."""
    result, shape = d.rng.choice(["float32"] * 3 + ["float16"]), [ragged(d), ragged(d)]
    if d.chance(0.6):
        table = dequantised(d, shape, result, [0, 0, 1], constant=True, blocked=1)
    else:
        table = d.like(shape, result, finite=True, constant=True)
    d.let(f"F.embedding({indices(d, [d.any_extent()], shape[0])}, {table})", result)
    d.let(f"{_floats(d, [d.any_extent(), shape[1]], result)} @ {table}.transpose(0, 1)", result)


@move(1)
def multiply_both_ways(d):
    """Large weights and their transpose, which share one packed copy."""
    result, kind = d.rng.choice(["float32"] * 4 + ["float16"]), d.rng.random()
    shape = [d.extent(n) for n in d.rng.sample(d.rng.choice([(64, 65), (97, 130), (8, 520), (33, 136)]), 2)]
    if kind < 0.5:
        w = dequantised(d, shape, result, [0, 0, 1], constant=True, blocked=1)
    elif kind < 0.7 and result == "float32":
        w = _widened(d, shape)
    else:
        w = d.like(shape, result, finite=True, constant=True)
    for k_size, matrix in d.rng.sample([(shape[1], f"{w}.transpose(0, 1)"), (shape[0], w)], 2):
        rows = d.extent(d.rng.choice([5, 8, 9, 33, "N", "M * 3 + 1"]))
        epilogue(d, d.let(f"{_floats(d, [rows, k_size], result)} @ {matrix}", result))


@move(1)
def quantised_conv(d):
    result, rng = _result_type(d), d.rng
    n, groups, each = rng.randint(1, 2), rng.choice([1, 1, 2, 5]), rng.choice([1, 3, 4, 6, 16, 17])
    sides = [d.extent(rng.choice([3, 5, 8, "M + 1", "N"])) for _ in range(n)]
    require(all(max(side.values) < 100 for side in sides))
    image = [d.extent(rng.choice([1, 2, "K"])), d.extent(groups * each), *sides]
    is_quantised = result == "int32" or d.chance(0.6)
    x = (
        dequantised(d, image, result, rng.choice([[], [0]]), constant=False)
        if is_quantised
        else _floats(d, image, result)
    )
    shape = [groups * rng.choice([1, 2, 5, 17]), each, *(rng.randint(1, 3) for _ in range(n))]
    w = dequantised(d, list(map(d.extent, shape)), result, [0, 0, 0, 1], d.chance(0.85))
    steps = f"stride={rng.randint(1, 2)}, padding={rng.randint(0, 2)}, dilation={rng.choice([1, 1, 2])}, {groups=}"
    epilogue(d, d.let(f"F.conv{n}d({x}, {w}, {steps})", result))
