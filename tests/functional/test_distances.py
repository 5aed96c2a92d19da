from tests.functional.twins import table_tests

TestDistances = table_tests(
    [
        "T.cdist(x, y), T.cdist(x, mat, 1), T.cdist(x, x, inf), T.cdist(x.round(), y.round(), 0), T.cdist(mat, x, 2.5)",
        "T.cdist(void, void), T.cdist(void.T, void.T, inf)",
        "T.pdist(mat), T.pdist(mat.T, 1), T.pdist(void)",
    ],
    [("T.cdist(mat, mat[:, :1])", "one length"), ("T.cdist(v, v)", "takes matrices"), ("T.pdist(mat, -1)", "p is -1")],
)
