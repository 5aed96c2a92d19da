import itertools
import operator
import pickle
import random

import pytest

from nox import symbolic as S
from nox.symbolic.printer import Printer

N, M = S.symbol("N", 1, 4), S.symbol("M", 0, 3)
ROW, COLUMN = S.axis("i", N), S.axis("j", M + 2)
POINTS = [
    {N: n, M: m, ROW: i, COLUMN: j}
    for n, m in itertools.product(range(1, 5), range(4))
    for i, j in itertools.product(range(n), range(m + 2))
]
BINARY = [
    (operator.add, operator.add),
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (S.minimum, min),
    (S.maximum, max),
    (S.ge, operator.ge),
    (S.eq, operator.eq),
]


def random_expression(rng, depth):
    """An expression, and its value at each point as plain Python computes it."""
    if depth == 0:
        leaf = rng.choice([N, M, ROW, COLUMN, ROW * (M + 2) + COLUMN, rng.randint(-3, 12)])
        return leaf, [S.evaluate(leaf, point) for point in POINTS]
    a, a_values = random_expression(rng, depth - 1)
    if rng.random() < 0.5:
        b = rng.choice([2, 3, 4, 6, 12, -2, N, M + 2, 2 * N, N * (M + 2)])
        symbolic = plain = rng.choice([operator.floordiv, operator.mod])
        b_values = [S.evaluate(b, point) for point in POINTS]
    else:
        b, b_values = random_expression(rng, rng.randrange(depth))
        symbolic, plain = rng.choice(BINARY)
    return symbolic(a, b), [int(plain(x, y)) for x, y in zip(a_values, b_values)]


@pytest.mark.parametrize("seed", range(4))
def test_simplification_bounds_proofs_and_printing_agree_with_plain_arithmetic(seed):
    rng = random.Random(seed)
    for _ in range(150):
        expr, values = random_expression(rng, 4)
        assert [S.evaluate(expr, point) for point in POINTS] == values, expr
        low, high = S.bounds(expr)
        assert low <= min(values) and max(values) <= high
        assert not S.nonnegative(expr - min(values) - 1) and not S.at_most(expr, max(values) - 1)
        code = compile(Printer(lambda sym: sym.name)(expr), "<expr>", "eval")
        assert [eval(code, {sym.name: v for sym, v in point.items()}) for point in POINTS] == values, expr
        top = S.ceiling(expr, lambda sym: sym.kind == "axis")
        assert all(S.evaluate(top, point) >= value for point, value in zip(POINTS, values))


def test_nested_modulo_is_right_where_sympy_is_wrong():
    i = S.symbol("i", 0, 100)
    assert S.evaluate((2 * (i % 3)) % 5, {i: 2}) == 4


@pytest.mark.parametrize("shape", [(N, 12, M + 1, 32), (N, (M + 5) // 2, (N + 7) // 2, 3), (2, 3, 4), (N, N, N)])
def test_a_reshape_and_its_inverse_cost_nothing(shape):
    index = tuple(S.axis(f"i{k}", extent) for k, extent in enumerate(shape))
    assert S.unflatten(S.flatten(index, shape), shape) == index
    flat = S.axis("flat", S.product(shape))
    assert S.flatten(S.unflatten(flat, shape), shape) == flat


def test_strided_windows_compose_into_one_division():
    size = S.symbol("H", 32, 512)
    assert ((size - 1) // 2 + 1 - 1) // 2 + 1 == (size + 3) // 4


def test_a_symbolic_dim_has_no_truth_value():
    with pytest.raises(TypeError, match="symbolic"):
        bool(N - 1)


def test_expressions_stay_interned_through_pickling():
    expr = S.minimum(N * M + 3, 7) // 2
    assert pickle.loads(pickle.dumps(expr)) is expr
