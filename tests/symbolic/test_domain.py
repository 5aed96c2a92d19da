import itertools

import pytest
import sympy

from nox.errors import DomainError
from nox.symbolic.domain import Domain, expr_min_max

batch, seq, H = sympy.symbols("batch seq H")


def test_ranges_fixed_values_lists_and_constraints_give_the_valid_points():
    domain = Domain({batch: (1, 4), "seq": [8, 2, 4], H: 7}, [batch * seq <= 12])
    expected = [(b, s, 7) for b, s in itertools.product(range(1, 5), (2, 4, 8)) if b * s <= 12]
    assert [(p[batch], p[seq], p["H"]) for p in domain.enumerate_points()] == expected
    assert domain.volume() == len(expected)
    assert domain.max_point() == {batch: 4, "seq": 8, H: 7}


def test_symbols_match_by_name_whatever_their_assumptions():
    domain = Domain({sympy.Symbol("H", integer=True, positive=True): (3, 9)})
    assert expr_min_max(H // 2, domain) == (1, 4)


@pytest.mark.parametrize(
    "expr",
    [
        batch * (20 - batch) - seq,
        (batch * seq) % 7,
        sympy.ceiling(seq / 3) * batch,
        sympy.Max(batch, seq) - seq // batch,
    ],
)
def test_extremes_are_exact_on_a_small_domain_even_away_from_its_corners(expr):
    domain = Domain({batch: (1, 16), seq: (1, 12)}, [batch + seq <= 20, sympy.Ne(seq, 5)])
    values = [expr.subs(dict(point)) for point in domain.enumerate_points()]
    assert expr_min_max(expr, domain) == (min(values), max(values))


def test_a_joint_limit_bounds_a_large_domain_without_enumerating_it():
    domain = Domain({batch: (1, 10**6), seq: (1, 10**6)}, [batch * seq <= 4096])
    assert expr_min_max(batch * seq * 384, domain) == (384, 4096 * 384)
    assert next(Domain({batch: (1, 10**12), seq: (1, 10**12)}).enumerate_points()) == {batch: 1, seq: 1}


@pytest.mark.parametrize(
    ("ranges", "constraints", "message"),
    [
        ({batch: (4, 1)}, [], "holds no value"),
        ({batch: (1, 2, 3)}, [], "tuple"),
        ({batch: 1.5}, [], "an int"),
        ({batch: (-1, 4)}, [], "between 0"),
        ({batch: 1, "batch": 2}, [], "twice"),
        ({batch: (1, 4)}, [batch * seq <= 4], "seq has no range"),
        ({batch: (1, 4)}, [batch > 9], "no point"),
        ({batch: (1, 4)}, [batch == 2], "sympy.Eq"),
    ],
)
def test_a_malformed_domain_is_refused(ranges, constraints, message):
    with pytest.raises(DomainError, match=message):
        Domain(ranges, constraints)
