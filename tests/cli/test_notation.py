import itertools
import math

import numpy as np
import pytest

import nox
from nox.cli import notation
from nox.cli.oracle import difference


def test_dims_are_ranges_lists_or_numbers():
    given = ["batch=1:32", "size = 224, 256", "past + 1=8"]
    assert notation.ranges(given) == {"batch": (1, 32), "size": [224, 256], "past + 1": [8]}


@pytest.mark.parametrize("text", ["n", "n=", "=3", "n=1:2:3", "n=1..4", "n=1.5", "n=-1:4", "n=1,024", "n=1:4,8"])
def test_a_malformed_dim_is_refused(text):
    with pytest.raises(nox.NoxError, match="--dim"):
        notation.ranges([text])


def test_shapes_hold_numbers_names_and_unknowns():
    assert [notation.shape(text) for text in ("n, 3,-1", "[2,?]", "(n,)", "")] == [["n", 3, None], [2, None], ["n"], []]
    with pytest.raises(nox.InputError, match="commas"):
        notation.shape("1x3x224")


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("N*lambda<=12", lambda a, b: a * b <= 12),
        ("2 < N - lambda - 1 <= 5", lambda a, b: 2 < a - b - 1 <= 5),
        ("(2*(N%3))%5 = 4", lambda a, b: 2 * (a % 3) % 5 == 4),
        ("N // 2 * 2 != lambda + -1", lambda a, b: a // 2 * 2 != b - 1),
        ("max(N, 4) / 2 > min(lambda, 3, N)", lambda a, b: max(a, 4) / 2 > min(b, 3, a)),
    ],
)
def test_a_condition_means_what_it_does_in_python(text, holds):
    ranges = {"N": (1, 9), "lambda": (1, 9)}
    found = [tuple(p.values()) for p in nox.Domain(ranges, notation.conditions(text, ranges)).enumerate_points()]
    assert found == [point for point in itertools.product(range(1, 10), repeat=2) if holds(*point)]


def test_the_longest_name_is_taken():
    (relation,) = notation.conditions("past + 1 >= past + 10", ["past", "past + 1"])
    assert (relation.lhs.name, str(relation.rhs)) == ("past + 1", "past + 10")


@pytest.mark.parametrize("text", ["", "n", "n <", "m < 3", "nn < 3", "(n < 3", "n < 3 4", "n / 0 < 3", "abs(n) < 3"])
def test_a_malformed_condition_is_refused(text):
    with pytest.raises(nox.DomainError, match="--where"):
        notation.conditions(text, ["n"])


@pytest.mark.parametrize(
    ("found", "expected", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([np.nan, np.inf, 1e300], [np.nan, np.inf, 1e300], 0),
        ([np.nan, 1.0], [1.0, 1.0], math.inf),
        ([np.inf], [-np.inf], math.inf),
        ([1000001], [1000000], math.inf),
        ([True], [True], 0),
        ([1.0], [1], math.inf),
        ([[1.0]], [1.0], math.inf),
        (0.5, 0.0, 0.5),
        (1, 2, math.inf),
        ([], [], 0),
    ],
)
def test_a_difference_hides_no_nan_and_no_wrong_integer(found, expected, error):
    assert difference(np.array(found), np.array(expected)).error == pytest.approx(error)
