from tests.functional.twins import table_tests

TestHistograms = table_tests(
    [
        "x.histc(5), x.histc(4, -1, 1), special.histc(5, -2.5, 2.5), void.histc(3), (v * 0).histc(3)",
        "k.bincount(), k.bincount(minlength=m), k.bincount(mat[:, 0]), k.bincount(k), k[:0].bincount(minlength=2)",
    ],
    [
        ("special.histc(3)", "needs a given range"),
        ("x.histc(3, 2, 1)", "must be finite and rise"),
        ("(k - 9).bincount()", "out of range"),
        ("(k + 99).bincount()", "max_data_dim"),
        ("i.bincount()", "takes a vector"),
    ],
)
