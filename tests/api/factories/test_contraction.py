import pytest

from tests.api.factories.twins import assert_like_torch, assert_refused, each

CASES = [
    "T.einsum('ab,cd,bc', mat, W(3, 2), x[0].T)",
    "T.einsum('...ij, ...kj -> ...ki', x[:, None], y)",
    "T.einsum('iij,j->', x[:, None, 0] * mat, v)",
    "T.einsum('i,j->ji', v, mat[:, 0])",
    "T.einsum('ij,ij->i', mat[:, :1], mat)",
    "T.einsum('bA', mat)",
    "T.einsum(',...i->i', v[0], x)",
    "T.einsum('ij,ik', [void, void])",
    "T.einsum('bij,bkj->bik', i, j)",
]


@each(CASES)
def test_einsum_matches_torch(case):
    assert_like_torch([case])


def test_generated_code_contracts_alike():
    assert_like_torch(CASES, "c")


@pytest.mark.parametrize("equation", ["i", "ij,j", "ij->k", "ij->ii", "i.j", "ii"])
def test_a_malformed_equation_is_refused(equation):
    assert_refused(f"T.einsum({equation!r}, mat)", "equation|differ")
