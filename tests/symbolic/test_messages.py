import functools

import pytest

from nox import symbolic as S
from nox.symbolic.messages import in_full

N, M = S.symbol("n", 0, 100), S.symbol("m", 0, 100)


def test_conditions_and_choices_read_as_a_person_writes_them():
    expected = {
        S.eq(N, 33): "n == 33",
        S.negate(S.eq(N, 33)): "n != 33",
        S.either(S.either(S.eq(N, 33), S.eq(N, 34)), S.ge(M, 2)): "m >= 2 or n == 33 or n == 34",
        S.either(S.eq(N, 33), S.eq(N, 34)) * S.ge(M, 2): "m >= 2 and (n == 33 or n == 34)",
        S.negate(S.eq(N, 3) * S.ge(M, 2)): "not (n == 3 and m >= 2)",
        S.select(S.eq(N, 1), M, N): "m if n == 1 else n",
        S.ge(N, 1) * S.ge(M, 1) * S.maximum(N, M) // 5 + 1: "(max(m, n) if m >= 1 and n >= 1 else 0) // 5 + 1",
    }
    assert list(map(str, expected)) == list(expected.values())


def test_a_long_row_of_conditions_is_cut_short():
    text = str(functools.reduce(S.either, (S.eq(N, k) for k in range(30, 60))))
    assert text.startswith("n == ") and text.endswith(" or ...") and len(text) < 120


@pytest.mark.parametrize(("finish", "text"), [(lambda n: n, "formula of"), (lambda n: S.eq(n, 9), "condition on")])
def test_a_long_formula_is_named_by_what_it_depends_on(finish, text):
    dim = finish(S.total((N + M) % k for k in range(2, 20)))
    assert f"{dim}" == f"<a {text} m, n>" and "(m + n) % 19" in in_full(dim)


def test_a_name_is_never_shortened():
    assert str(S.symbol("n" * 200)) == "n" * 200
