"""The command line's ranges, points, shapes and conditions."""

import functools
import itertools
import operator

import pytest

import nox
from nox.cli import notation
from tests.parsers.cases import EXACT, RANGES, case, fold, generators, mutated, noise, tree, value

COMPARISONS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge, ">": operator.gt, "==": operator.eq}
COMPARISONS |= {"=": operator.eq, "!=": operator.ne}
POINTS = [dict(zip(RANGES, values)) for values in itertools.product(*(range(a, b + 1) for a, b in RANGES.values()))]


def spelt(rng, node):
    """With only the brackets that precedence needs, and any spaces."""

    def join(sign, left, right):
        gap = " " * rng.randint(0, 1)
        if sign in ("min", "max"):
            return f"{sign}({left[0]},{gap}{right[0]})", 2
        level = int(sign not in "+-")
        texts = [text if own >= least else f"({text})" for (text, own), least in ((left, level), (right, level + 1))]
        return f"{gap}{sign}{gap}".join(texts), level

    return fold(node, {sign: functools.partial(join, sign) for sign in EXACT}, lambda leaf: (str(leaf), 2))[0]


def domain_where(text):
    return nox.Domain(RANGES, notation.conditions(text, RANGES))


def test_a_condition_keeps_exactly_the_points_at_which_it_holds():
    compared = 0
    for rng in generators(cost=2):
        left, sign, right = tree(rng, 3), rng.choice(list(COMPARISONS)), tree(rng, 1)
        text = f"{spelt(rng, left)} {sign} {spelt(rng, right)}"
        sides = [(point, value(left, point), value(right, point)) for point in POINTS]
        holds = [(point, COMPARISONS[sign](x, y)) for point, x, y in sides if None not in (x, y)]
        with case(text):
            try:
                kept = list(domain_where(text).enumerate_points())
            except nox.DomainError as error:
                if "no point" not in str(error):
                    raise
                kept = []
            assert [(point, point in kept) for point, _ in holds] == holds
            compared += 1
    assert compared > len(list(generators(cost=2))) / 2


def test_ranges_points_and_shapes_come_back_as_they_were_written():
    for rng in generators():
        name = "n" + "".join(c for c in noise(rng) if c not in "=,") + "n"
        low, high = sorted(rng.randrange(10 ** rng.randint(1, 14)) for _ in "ab")
        gap = " " * rng.randint(0, 2)
        with case((name, low, high), may_be_refused=False):
            found = notation.ranges([f"{name}{gap}={low}{gap}:{gap}{high}", f"list={low},{gap}{high}"])
            assert found == {name: (low, high), "list": [low, high]}
            assert nox.Domain({name: found[name]}).volume() == high - low + 1
            assert notation.point("--at", f"{name}={gap}{low},{gap}other={high}") == {name: low, "other": high}
            assert notation.shape(f"[{name},{gap}{low},?,-1{gap}]") == [name, low, None, None]


READERS = {
    "batch=1:32": lambda text: nox.Domain(notation.ranges([text])),
    "size=224,256": lambda text: nox.Domain(notation.ranges([text])),
    "batch=1,seq=128": lambda text: notation.point("--at", text),
    "batch,3,-1": notation.shape,
    "-1.5e3": notation.number,
    "1 < min(a, b) * (past + 1) // 2 <= b % 2 + 9": domain_where,
}


@pytest.mark.parametrize("text", READERS)
def test_a_slip_gives_a_result_or_a_clear_error(text):
    READERS[text](text)
    for rng in generators():
        with case(slipped := mutated(rng, text)):
            READERS[text](slipped)


def test_a_domain_that_narrows_to_one_invalid_point_is_empty():
    with pytest.raises(nox.DomainError, match="no point"):
        domain_where("1+5*past + 1 % min(b,past + 1) < b // 5")


@pytest.mark.parametrize(
    "start", ["(" * 5000 + "a", "-" * 5000 + "a", "a" + "%7" * 60, "9" * 5000, "a" + "+a" * 5000], ids=lambda s: s[:5]
)
def test_an_endless_condition_is_refused(start):
    with pytest.raises(nox.DomainError, match="--where"):
        domain_where(f"{start} <= 4")
