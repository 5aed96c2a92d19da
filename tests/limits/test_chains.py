"""No walk recurses along a chain. `NOX_CHAIN_NODES=20000` runs every kind at that length, which takes minutes."""

import inspect
import os
import sys

import pytest
import torch
from onnx import TensorProto, helper

import nox
from tests.onnx.support import assert_matches_onnxruntime, floats, parse
from tests.support import N, check, trace

NODES = int(os.environ.get("NOX_CHAIN_NODES", "400"))
SPARE_FRAMES = 300
TURN, ORDER = torch.eye(4).roll(1, 0), torch.tensor([1, 2, 3, 0])


def library(x):
    return nox if isinstance(x, nox.Tensor) else torch


def pad(x, *amounts):
    return (nox if isinstance(x, nox.Tensor) else torch.nn.functional).pad(x, amounts)


ROUNDS = {
    "elementwise": [lambda x: x + 1, lambda x: -x],
    "views": [lambda x: x.reshape(4, -1), lambda x: x.T],
    "views between sums": [lambda x: x.reshape(4, -1), lambda x: x.T, lambda x: x + 1],
    "views before a matmul": [*[lambda x: x.reshape(4, -1), lambda x: x.T] * 49, lambda x: x @ TURN],
    "pads": [lambda x: pad(x, 1, 0), lambda x: x[:, 1:]],
    "crops": [lambda x: x[1:], lambda x: pad(x, 0, 0, 0, 1)],
    "halvings": [lambda x: library(x).cat([x, x[:1]]), lambda x: x[::2]],
    "casts": [lambda x: x.double(), lambda x: x.float()],
    "reductions": [lambda x: x.amax(1, keepdim=True), lambda x: x.expand(-1, 4)],
    "gathers": [*[lambda x: x.index_select(1, ORDER)] * 49, lambda x: x @ TURN],
    "matmuls": [lambda x: x @ TURN],
}

ONNX_ROUNDS = {
    "elementwise": ["Add(#, one)", "Neg(#)"],
    "views": ["Reshape(#, wide)", "Transpose(#)"],
    "pads": ["Pad(#, grow)", "Pad(#, crop)"],
    "casts": ["Cast<to = 11>(#)", "Cast<to = 1>(#)"],
    "reductions": ["ReduceMax(#, last)", "Expand(#, row)"],
    "matmuls": ["MatMul(#, turn)"],
    "shape arithmetic": ["Mul(#, three)", "Add(#, last)", "Mod(#, seven)", "Div(#, two)"],
}
CONSTANTS = """float one = {1}, int64[2] wide = {4, -1}, int64[4] grow = {0, 1, 0, 0}, int64[4] crop = {0, -1, 0, 0},
    int64[1] last = {1}, int64[2] row = {1, 4}, float[4, 4] turn = {0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 1, 0, 0, 0},
    int64 two = {2}, int64 three = {3}, int64 seven = {7}"""


@pytest.fixture
def short_stack():
    check(lambda x: x @ TURN, lambda x: x @ TURN, (3, 4))  # importing takes a deep stack too
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + SPARE_FRAMES)
    yield
    sys.setrecursionlimit(before)


def chain(steps, nodes):
    def function(x):
        for step in steps * (nodes // len(steps)):
            x = step(x)
        return x

    return function


@pytest.mark.parametrize("kind", ROUNDS)
def test_a_chain_of_factories_needs_no_deep_stack(kind, short_stack):
    function = chain(ROUNDS[kind], NODES)
    check(function, function, (N, 4), domain={N: (1, 8)}, points=[{N: 1}, {N: 3}], atol=1e-3)


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_nor_does_it_on_the_other_back_ends(backend, short_stack):
    function = chain([step for kind in ("views", "elementwise", "pads", "casts") for step in ROUNDS[kind] * 50], NODES)
    check(function, function, (N, 4), domain={N: (1, 8)}, points=[{N: 3}], atol=1e-3, backend=backend)


@pytest.mark.parametrize("kind", ONNX_ROUNDS)
def test_an_imported_chain_needs_no_deep_stack(kind, short_stack):
    steps, on_shape = ONNX_ROUNDS[kind], kind == "shape arithmetic"
    lines = [f"v{i + 1} = {steps[i % len(steps)].replace('#', f'v{i}')}" for i in range(NODES)]
    first = "v0 = Shape(x)" if on_shape else "v0 = Identity(x)"
    model = parse(f"chain (float[n, 4] x) => () <{CONSTANTS}> {{ {first} {' '.join(lines)} }}")
    model.graph.output.append(
        helper.make_tensor_value_info(f"v{NODES}", TensorProto.INT64 if on_shape else TensorProto.FLOAT, None)
    )
    backend = "c" if on_shape or "NOX_CHAIN_NODES" in os.environ else "reference"  # the others are built above
    module = nox.compile(nox.load_onnx(model, domain={"n": (1, 8)}), backend=backend)
    assert_matches_onnxruntime(model, module, x=floats(3, 4))


def test_extents_that_data_decides_do_not_pile_up(short_stack):
    graph = trace(chain([lambda x: x[x > 0] - 1], 120), (N,), domain={N: (1, 8)})
    assert nox.compile(graph, backend="reference")(torch.tensor([200.0, 7.0]))["y0"].tolist() == [80]


@pytest.mark.slow
def test_a_chain_of_20000_nodes_compiles_and_runs():
    function = chain(ROUNDS["elementwise"], 20_000)
    check(function, function, (4,), atol=1e-3)
