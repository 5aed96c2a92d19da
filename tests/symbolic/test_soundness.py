"""Random index expressions, with axes over symbolic and empty extents, against plain integers at every point."""

import itertools
import operator
import random

import pytest
import sympy

from nox import symbolic as S
from nox.symbolic.bridge import from_sympy, to_sympy
from nox.symbolic.messages import in_full
from nox.symbolic.printer import COMPARISON, Printer, Syntax

N, M = S.symbol("N", 0, 4), S.symbol("M", 1, 3)
COUNT = S.symbol("count", 0, N, "bound")
ROW, COLUMN = S.axis("row", N * M), S.axis("column", COUNT + 1)
SYMBOLS = (N, M, COUNT, ROW, COLUMN)
POINTS = [
    dict(zip(SYMBOLS, (n, m, count, row, column)))
    for n, m in itertools.product(range(5), range(1, 4))
    for count in range(n + 1)
    for row, column in itertools.product(range(n * m), range(count + 1))
]
# Without the row, whose range may be empty, there are more points.
ROWLESS_POINTS = [dict(zip(SYMBOLS, (0, m, 0, None, 0))) for m in range(1, 4)]

OPS = [(op, op) for op in (operator.add, operator.add, operator.sub, operator.mul)]
OPS += [(S.minimum, min), (S.maximum, max), (S.ge, operator.ge), (S.eq, operator.eq)]


def leaf(rng, points):
    dim = rng.choice([*(sym for sym in SYMBOLS if points[-1][sym] is not None), rng.randint(-2, 6)])
    return dim, [point.get(dim, dim) for point in points]


def expression(rng, depth, points):
    """A formula, and its values at the points as plain Python gives them."""
    if depth == 0:
        return leaf(rng, points)
    a, left = expression(rng, depth - 1, points)
    if rng.random() < 0.4:
        divisor = rng.choice([2, 3, 4, 6, M, 2 * M, N + 1, COUNT + 1, M * (N + 1)])
        b, right = divisor, [S.evaluate(divisor, point) for point in points]
        build = plain = rng.choice([operator.floordiv, operator.mod])
    else:
        (b, right), (build, plain) = expression(rng, rng.randrange(depth), points), rng.choice(OPS)
    return build(a, b), [int(plain(x, y)) for x, y in zip(left, right)]


@pytest.mark.parametrize("seed", range(3))
def test_simplified_formulas_keep_their_values_and_what_is_proved_holds(seed):
    rng = random.Random(seed)
    for _ in range(100):
        points = rng.sample(POINTS, 40) + ROWLESS_POINTS * (rng.random() < 0.3)
        dim, values = expression(rng, rng.randint(2, 5), points)
        for text in (Printer(lambda sym: sym.name)(dim), in_full(dim)):
            code = compile(text, "formula", "eval")
            assert [eval(code, {sym.name: n for sym, n in point.items()}) for point in points] == values, text
        low, high = S.lt(dim, values[1]), S.ge(dim, values[2]) * S.eq(dim % 2, 0)
        for condition in (either := S.either(low, high), S.negate(high), S.negate(either), either * S.ge(M, 3)):
            text = Printer(lambda sym: sym.name, Syntax(has_words=True)).condition(condition, COMPARISON)
            for point in points[:8]:
                holds = eval(f"not {text}", {sym.name: n for sym, n in point.items()})
                assert holds == (not S.evaluate(condition, point)), text
        assert not S.at_most(min(values) + 1, dim), dim
        assert not S.at_most(dim, max(values) - 1), dim
        top = S.ceiling(dim, lambda sym: sym.kind != "dim")
        assert all(S.evaluate(top, point) >= value for point, value in zip(points, values)), (dim, top)
        fixed = S.substitute(dim, {M: points[0][M]})
        same_names = {sym: points[0][old] for sym in S.symbols(fixed) for old in SYMBOLS if old.name == sym.name}
        assert S.evaluate(fixed, same_names) == values[0], (dim, fixed)


def test_an_axis_is_within_its_extent_even_if_that_may_be_zero():
    inner = S.axis("inner", COUNT)
    assert S.within(inner, COUNT)
    assert (inner // COUNT, inner % COUNT) == (0, inner)


def test_a_condition_on_a_condition_survives_the_way_through_sympy():
    dim = S.ge(S.ge(COUNT, 1) * N, 2) * M
    back = from_sympy(to_sympy(dim, lambda sym: sympy.Symbol(sym.name)), lambda s: {x.name: x for x in SYMBOLS}[s.name])
    assert [S.evaluate(back, point) for point in POINTS] == [S.evaluate(dim, point) for point in POINTS]
