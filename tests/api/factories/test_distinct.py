from tests.api.factories.twins import assert_like_torch, each

CASES = [
    "T.unique(x)",
    "T.unique(i, return_inverse=True, return_counts=True)",
    "T.unique(j[:, :2, 0] % 2, return_inverse=True, return_counts=True, dim=0)",
    "T.unique(b, return_counts=True, dim=-1)",
    "T.unique(void, return_counts=True)",
]


@each(CASES)
def test_unique_matches_torch(case):
    assert_like_torch([case])


def test_generated_code_finds_the_same_groups():
    assert_like_torch(CASES, "c")
