"""Random cases for nox's own parsers. `NOX_FUZZ_CASES` gives their number, and `NOX_FUZZ_SEED` other ones."""

import contextlib
import math
import operator
import os
import random
from fractions import Fraction

import nox

CASES = int(os.environ.get("NOX_FUZZ_CASES", "200"))
SEED = int(os.environ.get("NOX_FUZZ_SEED", "0"))
RANGES = {"a": (0, 4), "b": (1, 3), "past + 1": (2, 3)}
EXACT = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": lambda x, y: Fraction(math.floor(x / y)),
    "%": operator.mod,
    "min": min,
    "max": max,
}
FRAGMENTS = [
    *"()[]{},:=<>!+-*/%.?'\"\\#$; \t\n\r\0",
    *["//", "**", "<=", "==", "/*", "*/", '"""', "??/", "{0}", "%s", "-1", "0", "1", "007", "1e3", "9" * 30],
    *["a", "b", "min", "max", "lambda", "None", "int", "é", "名前", "\u0663", "\u00b2", "\u2028", "\udc80", "x" * 300],
]


def generators(cost=1):
    """One for each case; `cost` makes them that many times fewer."""
    return (random.Random(f"{SEED} {case}") for case in range(max(1, CASES // cost)))


@contextlib.contextmanager
def case(description, may_be_refused=True):
    """Lets a NoxError pass, and names the case in any other failure."""
    try:
        yield
    except BaseException as error:
        if not (may_be_refused and isinstance(error, nox.NoxError)):
            error.add_note(f"the case: {description!a:.2000}")
            raise


def tree(rng, depth):
    """A name, a number or `(operator, left, right)`."""
    if depth == 0 or rng.random() < 0.2:
        return rng.choice([*RANGES, *RANGES, 0, 1, 2, 3, 5, 12])
    return rng.choice([*EXACT, "+", "*", "//"]), tree(rng, depth - 1), tree(rng, depth - 1)


def fold(node, operators, leaf):
    if not isinstance(node, tuple):
        return leaf(node)
    return operators[node[0]](*(fold(each, operators, leaf) for each in node[1:]))


def value(node, point):
    """In exact fractions, without sympy or nox. None where it divides by zero."""
    try:
        return fold(node, EXACT, lambda leaf: Fraction(point.get(leaf, leaf)))
    except ZeroDivisionError:
        return None


def noise(rng, most=6):
    return "".join(rng.choices(FRAGMENTS, k=rng.randint(1, most)))


def mutated(rng, text):
    start = rng.randint(0, len(text))
    return text[:start] + noise(rng, 2) * rng.choice([0, 1, 1, 1, 3000]) + text[start + rng.randint(0, 2) :]
