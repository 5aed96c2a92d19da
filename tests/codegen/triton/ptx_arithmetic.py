"""What PTX's arithmetic means. A register holds 32 lanes of raw bits, as uint64."""

import operator
import re

import numpy as np

TYPE = re.compile(r"pred|[bsuf]\d+(x2)?|bf16(x2)?|tf32")
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_COMPARISONS |= {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}
_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def bits_of(kind):
    return 1 if kind == "pred" else int(re.search(r"\d+", kind)[0]) * (2 if kind.endswith("x2") else 1)


def decode(raw, kind):
    if kind == "pred":
        return raw != 0
    if kind in ("bf16", "tf32"):
        return decode(raw << 16 if kind == "bf16" else raw & 0xFFFFE000, "f32")
    size = int(kind[1:]) // 8
    return raw.astype(f"u{size}").view({"f": "f", "s": "i"}.get(kind[0], "u") + str(size))


def encode(value, kind, mode="rn"):
    if kind == "pred":
        return value.astype(bool).astype(np.uint64)
    if kind in ("bf16", "tf32"):
        raw = encode(value, "f32")
        rounded = (raw + 0x7FFF + (raw >> 16 & 1)) >> 16 if kind == "bf16" else (raw + 0x1000) & 0xFFFFE000
        return np.where(np.isnan(value), 0x7FFF if kind == "bf16" else 0x7FFFE000, rounded)
    size = int(kind[1:]) // 8
    if kind[0] != "f":
        return value.astype(f"i{size}" if kind[0] == "s" else f"u{size}").astype(np.uint64)
    near = value.astype(f"f{size}")
    if mode != "rn":
        towards = {"rz": 0, "rm": -np.inf, "rp": np.inf}[mode]
        is_beyond = {"rz": abs(near) > abs(value), "rm": near > value, "rp": near < value}[mode]
        near = np.where(is_beyond, np.nextafter(near, near.dtype.type(towards)), near)
    return near.view(f"u{size}").astype(np.uint64)


def compute(op, options, kinds, raws):
    """The result of an instruction that touches only its own lane's registers."""
    kind = kinds[-1]
    if op == "cvt":
        return _convert(options, *kinds, raws)
    if kind.endswith("x2"):
        low, high = (compute(op, options, [kind[:-2]], [x >> shift & 0xFFFF for x in raws]) for shift in (0, 16))
        return low & 0xFFFF | high << (1 if op == "setp" else 16)
    if op == "selp":
        return np.where(raws[2] != 0, raws[0], raws[1])
    if op == "setp":
        return _compare(options[0], *(decode(x, kind) for x in raws)).astype(np.uint64)
    if "f" in kind:
        return _float(op, options, kind, [decode(x, kind).astype(np.longdouble) for x in raws])
    return _integer(op, options, kind, raws)


def _compare(test, a, b):
    unordered = (a != a) | (b != b)
    if test in ("nan", "num"):
        return unordered == (test == "nan")
    return np.where(unordered, len(test) == 3, _COMPARISONS[test[:2]](a, b))


def _mode(options):
    return next((each for each in options if each in ("rz", "rm", "rp")), "rn")


def _convert(options, target, source, raws):
    if target.endswith("x2"):
        return _convert(options, target[:-2], source, raws[:1]) << 16 | _convert(options, target[:-2], source, raws[1:])
    value = decode(raws[0], source)
    if "f" in source or "f" in target:
        value = _TO_INTEGER.get(next(iter(options), ""), np.positive)(value.astype(np.longdouble))
        if "f" not in target:
            limits = np.iinfo(decode(raws[0], target).dtype)
            value = np.clip(np.nan_to_num(value), limits.min, limits.max)
        elif "sat" in options:
            value = np.clip(np.nan_to_num(value), 0, 1)
    return encode(value, target, _mode(options))


_FLOAT = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": lambda a, b, c: a * b + c,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "copysign": lambda a, b: np.copysign(b, a),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
}


def _float(op, options, kind, values):
    function = {"min": np.minimum, "max": np.maximum}[op] if "NaN" in options else _FLOAT[op]
    return encode(function(*values), kind, _mode(options))


def _integer(op, options, kind, raws):
    bits, values = bits_of(kind), [decode(x, kind) for x in raws]
    if op in ("mul", "mad"):
        wide = object if "hi" in options else np.uint64
        product = values[0].astype(wide) * values[1].astype(wide)
        product = ((product >> bits) % 2**64).astype(np.uint64) if "hi" in options else product
        return product + raws[2] if op == "mad" else product
    if op in ("shl", "shr"):  # NumPy too shifts everything out
        count = np.minimum(decode(raws[1], "u32"), bits).astype(values[0].dtype)
        return encode(values[0] << count if op == "shl" else values[0] >> count, kind)
    if op == "shf":
        both, count = (raws[1] << 32 | raws[0] & 0xFFFFFFFF), values[2]
        count = count & 31 if "wrap" in options else np.minimum(count, 32)
        return both << count >> 32 if "l" in options else both >> count
    if op == "prmt":
        both, picks = (raws[1] << 32 | raws[0] & 0xFFFFFFFF), [raws[2] >> 4 * i & 15 for i in range(4)]
        picked = [both >> 8 * (pick & 7) & 255 for pick in picks]
        return sum(np.where(pick > 7, (x >> 7) * 255, x) << 8 * i for i, (pick, x) in enumerate(zip(picks, picked)))
    if op == "bfe":
        start, count = (decode(x, "u8").astype(values[0].dtype) for x in raws[1:])
        return encode(values[0] >> start << (bits - count) >> (bits - count), kind)
    if op == "bfi":
        field = ((1 << (raws[3] & 255)) - 1) << (raws[2] & 255)
        return raws[1] & ~field | raws[0] << (raws[2] & 255) & field
    result = _INTEGER[op](*values)
    return encode(np.maximum(result, 0) if "relu" in options else result, kind)


_INTEGER = {
    "add": np.add,
    "sub": np.subtract,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "popc": np.bitwise_count,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}
