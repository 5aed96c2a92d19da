"""Elementwise arithmetic, comparisons and logic."""

import nox
from tests.onnx.operators.expressions import table_tests

CASES = [
    (7, "Add(x, v), Sub(v, x), Mul(x, 2.0), Div(x, y), Pow(Abs(x), y), Neg(x), Reciprocal(x), Floor(x), Ceil(x)"),
    (7, "And(b, c), Or(b, c), Xor(b, c), Not(b), Equal(i, j), Greater(x, v), Less(x, y)"),
    (13, "Div(i, j), Mod(i, j), Mod(i, j, fmod=1), Mod(x, y, fmod=1), Sign(i), Abs(i), Round(special), Erf(x)"),
    (13, "Div(Sub(n, m), 2), Mod(Sub(n, m), 3), Mod(Sub(n, m), 3, fmod=1)"),
    (13, "Div(m, n), Max(n, m), Where(Less(n, m), n, m)"),
    (15, "Pow(x, j), Pow(Abs(i), 0.5), Pow(i, np.int32(3)), Pow(Cast(x, to=DOUBLE), 2.0)"),
    (8, "Max(x, v, y), Min(x), Sum(x, v, y), Mean(x, y, y)"),
    (7, "Clip(x, min=-0.5, max=0.25), Clip(x, max=0.0), Clip(special)"),
    (12, "Clip(x, -0.5), Clip(x, None, 0.5), Clip(i, two, -2), Clip(x)"),
    (10, "IsInf(special), IsInf(special, detect_positive=0), IsInf(special, detect_negative=0), IsNaN(special)"),
    (10, "IsInf(special, detect_negative=0, detect_positive=0)"),
    (11, "BitShift(Cast(i, to=UINT8), Cast(Abs(j), to=UINT8), direction='LEFT')"),
    (28, "BitShift(i, Abs(j), direction='RIGHT'), Mod(x, y)", "i >> abs(j), x % y"),
    (18, "BitwiseAnd(i, j), BitwiseOr(i, j), BitwiseXor(i, j), BitwiseNot(i)"),
    # Each of these dims may be 1, so only the call tells which side is repeated.
    (13, "Add(Slice(v, [0], Max(Mul(Mod(n, [2]), m), [1])), v), Add(Slice(v, [0], z), Slice(v, [0], Min(z, [1])))"),
]
REFUSALS = [
    (13, "Add(x, i)", nox.ModelError, "float32 and int64"),
    (13, "Add(v, line)", nox.ShapeError, "cannot broadcast"),
    (11, "BitShift(i, j, direction='UP')", nox.ModelError, "direction='UP'"),
    (13, "Clip(x, v)", nox.ShapeError, "cannot reshape"),
]

TestElementwise = table_tests(CASES, REFUSALS)
