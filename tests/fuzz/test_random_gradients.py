"""A quick seeded slice of `python -m tests.fuzz --gradients`. With `--planted` that shows that it catches faults."""

from dataclasses import replace

import pytest
import torch

from nox.ops import views
from tests.fuzz import autograd, checks, generator, oracle, shrinker
from tests.fuzz.case import Block, Case, Gradients, Input, Let


def generate(seed, moves, graphs, **wishes):
    case = generator.generate(seed, graphs, large=0, only=[moves], steps=(3, 6), gradients=True)
    return replace(case, options={}, gradients=replace(case.gradients, **wishes))


def non_zero_gradients(case, check):
    message, counts = checks.tally(case, check)
    assert message is None, f"\n{case}\n{message}"
    return counts["non-zero gradients"]


@pytest.mark.parametrize(
    ("moves", "graphs"),
    [
        ("arithmetic smooth", 16),
        ("smooth", 24),  # enough to reach every such function
        ("slice_axis rearrange pad concatenate reshape", 6),
        ("gather scatter index_by_ranges sized_by_data", 6),
        ("reduce along_rows normalise reduce_segments", 4),
        ("matmul convolve attend multiply_by_quantised", 4),
        ("loop branch state arithmetic smooth differentiate", 3),
    ],
    ids=["elements", "functions", "views", "indices", "rows", "templates", "control"],
)
def test_the_reference_agrees_with_autograd(moves, graphs):
    assert non_zero_gradients(generate(1, moves, graphs), "reference") >= graphs


def test_generated_c_agrees_with_autograd_under_pressure():
    assert non_zero_gradients(generate(1, "loop branch matmul smooth slice_axis", 2, pressure=1000), "c")


def test_generated_triton_agrees_with_autograd():
    assert non_zero_gradients(generate(1, "reduce gather arithmetic pad", 2), "triton")


def test_second_gradients_agree_with_autograd():
    assert non_zero_gradients(generate(1, "loop smooth reduce gather", 3, order=2), "reference")


def test_the_gradients_of_an_imported_model_agree_with_autograd():
    assert non_zero_gradients(generate(1, "loop unary matmul pad", 3), "onnx on reference")


def test_only_a_kink_that_rounding_decides_is_left_open():
    statements = Let("v1", "F.sin(v0)", "float32", "smooth"), Let("v2", "F.relu(v1)", "float32")
    inputs, body = (Input("v0", (200,), "float32"),), Block(statements, ("v2",))
    case = Case(0, {}, ({"N": 1},), inputs=inputs, body=body, gradients=Gradients(shows_results=False))
    (call,) = autograd.expected(case)
    allowance = autograd.Allowance(case, call, oracle.zero_state(inputs))
    allowance.widen()
    weights = autograd.weights(0, "v2").repeat(4)[:200]
    assert torch.equal(allowance.of[0] > 1e-3, (call.given["v0"] == 0) & (weights != 0))


def test_kinks_whose_effects_cancel_are_left_open():
    statements = (
        Let("v1", "F.sin(v0 - F.detach(v0)).expand([2, -1])", "float32", "smooth"),
        Let("v2", "F.relu(v1[0]) - F.relu(v1[1])", "float32"),
    )
    inputs, body = (Input("v0", (150_000,), "float32"),), Block(statements, ("v2",))
    case = Case(0, {}, ({"N": 1},), inputs=inputs, body=body, gradients=Gradients(shows_results=False))
    (call,) = autograd.expected(case)
    allowance = autograd.Allowance(case, call, oracle.zero_state(inputs))
    has_weight = autograd.weights(0, "v2").repeat(2500)[:150_000] != 0
    while not torch.equal(allowance.of[0] > 1, has_weight):
        assert allowance.rounds < autograd.MOST_ROUNDS
        allowance.widen()


def test_a_subnormal_gradient_is_left_open_by_a_few_of_its_steps():
    statements = Let("v1", "F.cast(v0, 'float64')", "float64"), Let("v2", "v1 / 3e6", "float64", "smooth")
    inputs, body = (Input("v0", (200,), "float16"),), Block(statements, ("v2",))
    case = Case(0, {}, ({"N": 1},), inputs=inputs, body=body, gradients=Gradients(shows_results=False))
    assert checks.examine(case, "reference")[0] is None
    (call,) = autograd.expected(case)
    allowance = autograd.Allowance(case, call, oracle.zero_state(inputs))
    allowance.widen()
    assert allowance.of[0].max() <= 8 * 2**-24


def test_an_inner_gradient_that_cancels_leaves_only_its_rounding_open():
    statements = (
        Let("v1", "F.layer_norm(v0, [8], eps=0.5)", "float32", "smooth"),
        Let("v2", "F.mean(v1, 1)", "float32", "smooth"),
        Let("v3", "F.grad(v2, [v0], v2)[0]", "float32"),
    )
    inputs, body = (Input("v0", (1, 8), "float32"),), Block(statements, ("v3",))
    case = Case(0, {}, ({"N": 1},), inputs=inputs, body=body, gradients=Gradients(shows_results=False))
    (call,) = autograd.expected(case)
    allowance = autograd.Allowance(case, call, oracle.zero_state(inputs))
    allowance.widen()
    assert 2.0**-48 < allowance.of[0].min() <= allowance.of[0].max() < 1e-3  # over a product of two float32 roundings


def test_a_wrong_gradient_is_shrunk_to_a_few_lines(monkeypatch):
    def failure(case):
        return checks.examine(case, "reference")[0]

    monkeypatch.setattr(views.Transpose, "gradient", lambda *_: None)
    case = generate(2, "permute unary", 3)
    small, message = shrinker.shrink(case, failure(case), failure)
    assert message.startswith("mismatch: d")
    assert len(small.body.lines()) <= 5 < len(case.body.lines())
