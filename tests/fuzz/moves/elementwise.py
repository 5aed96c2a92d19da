"""Moves that make inputs, or compute each element by itself."""

from tests.fuzz.draft import DTYPES, INTEGERS
from tests.fuzz.moves.common import NUMBERS, PRECISE, move, partner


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
    if "float" in x.dtype and d.chance(0.4):
        forms = ["F.floor({} / 2)", "F.ceil({} / 2)", "F.round({} / 2)", "F.trunc({} / 2)", "F.fmod({}, 1.5)"]
        forms += ["F.remainder({}, -2)", "F.nan_to_num({}, 1, 2, -2)"]
        d.let(d.rng.choice(forms).format(x), x.dtype, "sharp")
    else:
        d.let(d.rng.choice([*forms, "-{}"]).format(x), x.dtype)


@move(3)
def smooth(d):
    """Each function gets operands on which it is well conditioned."""
    x = d.pick(dtypes=PRECISE)
    forms = [f"F.{name}({x})" for name in ("tanh", "sigmoid", "erf", "sin", "cos", "gelu", "silu", "atan", "asinh")]
    forms += [f"F.{name}(F.clamp({x}, -2, 2) / 3)" for name in ("tan", "asin", "acos", "atanh", "sinh", "cosh")]
    forms += [f"F.{name}(F.abs({x}) + 2)" for name in ("log", "log1p", "sqrt", "rsqrt", "acosh")]
    forms += [f"F.exp(-F.abs({x}))", f"F.expm1(-F.abs({x}))", f"{x} / 3", f"F.gelu({x}, approximate='tanh')"]
    if d.chance(0.15):
        y = f"(F.abs({partner(d, x)}) + 1)"
        forms = [f"{x} / {y}", f"F.atan2({x}, {y})", f"F.pow({y}, F.clamp({x}, -1, 1))"]
    d.let(d.rng.choice(forms), x.dtype, "smooth")


@move(1)
def drop_out(d):
    x = d.pick(dtypes=PRECISE)
    d.let(f"F.dropped({x}, {d.rng.getrandbits(63)}, {d.rng.choice([0.5, 0.75])})", x.dtype)


@move(3)
def integer(d):
    x = d.pick(dtypes=INTEGERS)
    forms = ["F.div({}, {}, rounding_mode='floor')", "F.div({}, {}, rounding_mode='trunc')", "F.remainder({}, {})"]
    forms += ["F.fmod({}, {})", "{} & {}", "{} | {}", "{} ^ {}", "~{} & {}", "F.pow({}, {} & 3)"]
    forms += ["{} << {}", "{} >> {}"]
    y = partner(d, x) if d.chance(0.6) else d.rng.choice([1, 2, 3, 5, *([] if x.dtype[0] == "u" else [-2, -1])])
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


@move(1)
def custom(d):
    x = d.pick()
    d.let(f"F.reverse_axes({f'F.detach({x})' if d.case.gradients else x})", x.dtype)
