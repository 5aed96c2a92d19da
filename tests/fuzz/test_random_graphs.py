"""A quick seeded slice of `python -m tests.fuzz`, and proof that it notices faults."""

import functools

import pytest

from nox.ops import views
from tests.fuzz import generator, shrinker, subject


def check(seed, backend, **generation):
    case = generator.generate(seed, **generation)
    case, message = shrinker.shrink(case, functools.partial(subject.failure, backend=backend))
    assert message is None, f"\n{case}\n{message}"


@pytest.mark.parametrize("seed", range(18))
def test_generated_c_agrees_with_torch(seed):
    check(seed, "c")


@pytest.mark.parametrize("seed", range(100, 104))
def test_generated_triton_agrees_with_torch(seed):
    check(seed, "triton", graphs=2, large=False)


@pytest.mark.parametrize("seed", range(200, 202))
def test_the_reference_agrees_with_torch(seed):
    check(seed, "reference", graphs=12)


def test_a_seed_always_gives_the_same_case():
    assert str(generator.generate(7)) == str(generator.generate(7)) != str(generator.generate(8))


def test_a_planted_fault_is_found_and_shrunk_to_a_few_lines(monkeypatch):
    right = views.Slice.evaluate
    monkeypatch.setattr(views.Slice, "evaluate", lambda op, x: right(op, x)[::-1].copy() if x.ndim else x)
    failure = functools.partial(subject.failure, backend="reference")
    case = next(case for case in map(generator.generate, range(50)) if failure(case))
    small, message = shrinker.shrink(case, failure)
    assert message.startswith("mismatch")
    assert len(small.body.lines()) <= 8 < len(case.body.lines())
