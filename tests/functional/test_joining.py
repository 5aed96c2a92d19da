"""Joins, splits and repetitions, against torch."""

from tests.functional.twins import table_tests

CASES = [
    "x.repeat(2, 1, n), v.repeat(z, 2), T.tile(x, (2,)), x.repeat_interleave(2), x.repeat_interleave(n, 1)",
    "mat.repeat_interleave(k, 0), v.repeat_interleave(two)",
    "T.cat([x, y]), T.cat((x, i, b), -1), T.concat([void, x[0, :, :1].T]), T.concatenate([v, W(2)]), T.cat([x])",
    "T.stack([x, y]), T.stack([v, v, v], -1), T.stack([two, two])",
    "*x.split(2, 1), *x.split([1, m - 1], -1), *image.chunk(3, 1), *image.chunk(2, -1), *x.unbind(1), *x[0]",
    "x[:, :0].chunk(2, 1)",
]
REFUSALS = [
    ("x.repeat(-1, 1, 1)", "negative"),
    ("x.repeat_interleave(k - 3, 0)", "negative"),
    ("x.repeat_interleave(-1, 0)", "negative"),
    ("x.roll((1, 2, 3), (0, 1))", "expected 1 or 2 values"),
    ("T.cat([])", "nothing to concatenate"),
    ("T.cat([x, v])", "cannot concatenate"),
    ("T.cat([x, line], 1)", "differ on another axis"),
    ("x.split([1, 1], 1)", "do not add up"),
    ("x.split(2, 2)", "not fixed"),
    ("x.chunk(0)", "chunks is 0"),
    ("x.unbind(0)", "not fixed"),
]

TestJoining = table_tests(CASES, REFUSALS)
