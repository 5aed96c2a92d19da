from tests.functional.twins import table_tests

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
MALFORMED = ["i", "ij,j", "ij->k", "ij->ii", "i.j", "ii"]
REFUSALS = [(f"T.einsum({equation!r}, mat)", "equation|differ") for equation in MALFORMED]

TestContraction = table_tests(CASES, REFUSALS)
