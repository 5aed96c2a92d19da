"""Indexing with brackets, against NumPy."""

from tests.functional.twins import table_tests

KEYS = [
    "0", "-1", "n - 1", "0, 1, -1", ":, two", "None", "..., None", "..., 0", "0, ..., 1", "()",
    "1:", ":-1", "..., 1:-1:2", "..., ::-1", "..., -2::-3", "..., -100:100", "..., 100:-100:-1", "..., -100::-1", "5:1",
    f"..., ::{2**63 - 1}", f"..., ::{-(2**63)}", "..., ::two * 2**61",
    "..., :n", "..., m // 2 :", "..., -z:", "..., ::n", ":, :two", ":, two::-1", ":, ::-two",
    ":, k", ":, [2, -1]", ":, []", ":, k, k % 2", ":, k[:, None], [0, 1]", "k * 0, :, k % 2", "k * 0, None, k",
    "0, :, k % 2", "0, k", ":, 0, k % 2", "None, 0, :, [[1, 0]]",
    ":, k, None, 0", ":, k, ..., 0", "None, :, k, two - 1",
    "b", "b[:, 0, 0]", ":, b[0]", "..., v > 0", "0, :, v > 0", "b[..., 0], 1",
]  # fmt: skip


def in_numpy(key):
    """torch applies an int first, where NumPy counts it among the index arrays beside it."""
    return (
        f"np.array((lambda x, k, b, v, two, n, m, z: x[{key}])(*map(torch.Tensor.numpy, (x, k, b, v, two)), n, m, z))"
    )


CASES = [*((f"x[{key}]", in_numpy(key)) for key in KEYS), ("T.getitem(W(3, 2), k)", "W(3, 2)[k]")]
REFUSALS = [
    ("x[0, 0, 0, 0]", "too many indices"),
    ("x[..., 0, ...]", "too many indices"),
    ("x[:, 3]", "index 3 is out of range"),
    ("x[4]", "index 4 is out of range"),
    ("x[:, k + 3]", "out of range"),
    ("x[::0]", "step of a slice is 0"),
    ("x[1.5]", "indices are integers"),
    ("x[:1.5]", "1.5"),
    ("x[True]", "at least one axis"),
    ("x[:, [True, False]]", "mask does not fit"),
    ("x['a']", "cannot use 'a'"),
    ("x[[0, 0], [0, 1, 2]]", "cannot broadcast"),
]

TestSubscripts = table_tests(CASES, REFUSALS)
