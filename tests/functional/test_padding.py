"""Padding and triangles, against torch."""

from tests.functional.twins import table_tests

CASES = [
    "T.pad(x, (1, 2)), T.pad(i, (0, n, 2, 0), value=7)",
    "T.pad(image, (-1, 2, 1, -3), value=-inf), T.pad(void, (0, 0, 1, 1))",
    *(
        f"T.pad(image, (2, 3, 0, 4), '{mode}'), T.pad(line, (n, 0), '{mode}'), T.pad(x, (m - 1, n % 2), '{mode}')"
        for mode in ("reflect", "replicate", "circular")
    ),
    *(
        (f"T.pad(v, (11, 20), '{ours}')", f"np.pad(v.numpy(), (11, 20), '{theirs}')")
        for ours, theirs in (("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap"))
    ),
    "T.pad(line, (-1, 2), 'replicate'), T.pad(line, (2, -1), 'reflect')",
    "T.pad(line, (-1, 2), 'circular'), T.pad(image, (2, -1, -2, 1), 'circular'), T.pad(line, (n - 3, 1), 'circular')",
    "x.tril(), x.triu(1), i.tril(-1), b.triu(), mat.tril(n - 2), x.triu(two)",
]
REFUSALS = [
    ("T.pad(x, (1,))", "pairs"),
    ("T.pad(x, (1, 1), 'mirror')", "mode is 'mirror'"),
    ("T.pad(x, (0, 0, -2, -2))", "crops more"),
    ("T.pad(x[..., :0], (1, 1), 'replicate')", "nothing to pad with"),
    ("v.tril()", "out of range"),
]

TestPadding = table_tests(CASES, REFUSALS)
