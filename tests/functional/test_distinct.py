from tests.functional.twins import table_tests

CASES = [
    "*j.unique_consecutive(True, True), *b.unique_consecutive(True, True, 1), void.unique_consecutive()",
    "T.unique(x)",
    "T.unique(i, return_inverse=True, return_counts=True)",
    "T.unique(j[:, :2, 0] % 2, return_inverse=True, return_counts=True, dim=0)",
    "T.unique(b, return_counts=True, dim=-1)",
    "T.unique(void, return_counts=True)",
]

TestDistinct = table_tests(CASES)
