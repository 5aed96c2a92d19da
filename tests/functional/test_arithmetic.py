"""The elementwise factories and the Python operators, against torch."""

import pytest
import torch

import nox
from tests.functional.twins import table_tests

UNARY = (
    "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp exp2 expm1 floor isfinite isinf isnan log log10 log1p "
    "log2 logical_not nan_to_num neg negative reciprocal round rsqrt sin sinh sqrt square tan tanh trunc"
)
BINARY = (
    "add div divide eq floor_divide fmod ge greater greater_equal gt le less less_equal logical_and logical_or "
    "logical_xor lt maximum minimum mul multiply ne not_equal remainder sub subtract atan2"
)
NUMBERS = ["float16", "bfloat16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8"]
OPERATORS = ["+", "-", "*", "/", "//", "%", "<", "<=", ">", ">=", "==", "!="]

CASES = [
    *(f"T.{name}(special), T.{name}(x), T.{name}(i)" for name in UNARY.split()),
    *(f"T.{name}(x, v), T.{name}(i, j), T.{name}(x, j)" for name in BINARY.split()),
    *(f"i {op} j, i {op} 4, -7 {op} j, x {op} 0.75, 2 {op} x, i {op} 2.5, i {op} m" for op in OPERATORS),
    *(f"i {op} j, b {op} c, 5 {op} i, b {op} True" for op in "&|^"),
    *(f"T.bitwise_{op}(i, j)" for op in ("and", "or", "xor")),
    *(
        f"(p := (i + 9).to(torch.{t})) + (q := abs(j).to(torch.{t})), p * q, p / q, p // q, p % q, p < q, p.sign()"
        for t in NUMBERS
    ),
    *(f"i.to(torch.{t}) + j.to(torch.int16), b * j.to(torch.{t}), j.to(torch.{t}) + 1.5" for t in NUMBERS),
    *(
        (f"(abs(i).to('{t}') * 3 + 1) // abs(j).to('{t}')", f"((abs(i) * 3 + 1) // abs(j)).to(torch.{t})")
        for t in ("uint16", "uint32", "uint64")
    ),
    "-x, +x, abs(i), ~i, ~b, T.bitwise_not(i), b + c, b * c, T.maximum(b, c), b < c, T.sign(x), T.sign(b)",
    "i << abs(j), i >> abs(j), 1 << abs(j), T.bitwise_left_shift(i, 2), T.bitwise_right_shift(i, 1)",
    "x**2, x**3, abs(x) ** y, 2**x, i**2, i ** abs(j), x**-1, abs(x) ** 0.5, T.pow(x, j)",
    "T.div(i, j, rounding_mode='trunc'), T.div(x, y, rounding_mode='trunc'), T.div(i, 1, rounding_mode='floor')",
    "special // special[:, None], special % special[:, None], special / special[:, None]",
    "T.maximum(special, special[:, None]), T.minimum(special, special[:, None])",
    "T.logaddexp(special, special[:, None]), T.lerp(x, y, 0.3), T.lerp(x, y, v)",
    "T.isinf(special.half() * 3e4), T.isfinite(special.half() * 3e4)",
    "T.lerp(x * 1e8, y, 1), T.lerp(x * 1e8, y, T.ones_like(y)), T.logaddexp(x, y.double() + 40)",
    "T.floor(T.log10(T.arange(1, 1001).double())), T.ceil(T.log2(2.0 ** T.arange(100).double()))",
    "T.where(b, x, y), T.where(b, i, 0.5), T.where(b, 1, 2), T.where(b, c, b), T.where(v > 0, x, -inf)",
    "x.where(b, y), i.where(v > 0, 7), x.where(W(3, 1) > 0, 0.5)",
    ("b.where(x, y), b.where(c, False), i.where(x, y)", "T.where(b, x, y), b & c, T.where(i != 0, x, y)"),
    "x.masked_fill(b, -inf), i.masked_fill(v > 0, 7), b.masked_fill(c, 0), x.masked_fill(b, two)",
    "v.masked_fill(b, 0)",
    "special.fmax(special[:, None]), special.fmin(special[:, None]), i.fmax(x), b.fmin(c)",
    "special.hypot(special[:, None]), (x * 1e30).hypot(y * 1e30), (x.double() * 1e300).hypot(y.double() * 1e300)",
    "(i + 2**53).masked_fill(b, 1.0), x.to(torch.float64).masked_fill(b, 0.1)",
    "T.clamp(special, -1, 1), T.clamp(x, max=y), T.clip(i, 3, -3), T.clamp(i, 0.5), x.clamp_min(0), x.clamp_max(0)",
    "T.nan_to_num(special, 1, 2, 3), x.type_as(i), (x * 9).to(torch.int8)",
    "special.to(torch.bool), x.to('cpu'), i.to(x)",
    "T.floor(T.log2(2.0 ** T.arange(100))), W(3, 1) * x, x + W(3, 1)",
    "(x * 100).to(torch.float16) / 1e5 * 1e3, (x * 1e4).to(torch.float16) * 1e-8 * 1e4",
    ("i.to(torch.int8) < 300, abs(i).to(torch.uint8) > -1", "i < 300, abs(i) > -1"),
    (
        "(i.to('int8') < n * 100), i.to('int8') > np.array([-200]), abs(i).to('uint8') == np.int64(257)",
        "i < n * 100, i > -200, abs(i) == 257",
    ),
    ("(p := (x * 100).half()) / (m * 10**4), p / np.float32(1e5)", "(p := (x * 100).half()) / (m * 10**4), p / 1e5"),
    "(p := T.arange(200).half()) // 0.3, T.div(p, 0.3, rounding_mode='trunc'), p // 1e-2",
    ("T.cast(0.1, 'float64'), np.ones((3, 1)) + x", "torch.tensor(0.1, dtype=torch.float64), 1 + x"),
    ("T.bitcast(x, 'int32'), T.bitcast(i, 'uint64')", "x.view(torch.int32), i.view(torch.uint64)"),
    ("i // (j * 0), T.fmod(i, j * 0)", "i * 0, i * 0"),
    "void + 1, void[:, None] * void",
]
REFUSALS = [
    ("x + W(2, 1)", "cannot broadcast"),
    ("v + line", "cannot broadcast"),
    ("x & y", "cannot take float32"),
    ("b - c", "cannot take bool"),
    ("x + 'one'", "cannot use 'one' as a tensor"),
    ("x + None", "cannot use None as a tensor"),
    ("i.to('uint64') + j", "no common type"),
    ("i.to('uint8').clamp(-1, 300)", "-1 does not fit uint8"),
    ("i.to('uint8').clamp(max=np.int64(300))", "300 does not fit uint8"),
    ("i.to('int8') + [[1], [-200], [3]]", "-200 does not fit int8"),
    ("i.to('int8') // (n * 100)", "400 does not fit int8"),
    ("i.masked_fill(b, -inf)", "-inf does not fit int64"),
    ("void.masked_fill(b, 0)", "cannot broadcast"),
    ("T.div(x, y, 'up')", "rounding_mode is 'up'"),
    ("T.cast(x, 'complex64')", "unknown element type"),
    ("T.bitcast(x, 'int64')", "cannot read float32 as int64"),
    ("1 if x else 0", "nox.If"),
]

TestArithmetic = table_tests(CASES, REFUSALS, in_c=CASES[::3])  # all of them make hundreds of kernels


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_rounded_quotient_of_16_bit_tensors_is_that_of_torch(dtype):
    grid = torch.meshgrid(torch.arange(-1000, 1000) / 10, torch.arange(-10, 10) / 10, indexing="ij")
    a, b = (x.to(dtype).contiguous() for x in grid)
    with nox.Graph("quotients") as graph:
        operands = [nox.Tensor(name, a.shape, dtype) for name in "ab"]
        for mode in ("floor", "trunc"):
            graph.add_output(nox.div(*operands, mode), name=mode)
    for mode, found in nox.compile(graph)(a=a, b=b).items():
        torch.testing.assert_close(found, torch.div(a, b, rounding_mode=mode), rtol=0, atol=0, equal_nan=True)
