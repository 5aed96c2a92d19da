import numpy as np
import pytest

import nox
from tests.onnx.operators.one_node import check, floats, ints, load, model_of, weights
from tests.onnx.support import onnx_runtime

POINTS = [{"t": 1, "b": 1}, {"t": 6, "b": 3}, {"t": 2, "b": 4}]
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
HIDDEN = 5


def operands(op, directions=1, lengths=False, steps="t"):
    rows, state = GATES[op] * HIDDEN, floats(directions, "b", HIDDEN)
    parameters = weights(directions, rows, 3), weights(directions, rows, HIDDEN), weights(directions, 2 * rows)
    common = [floats(steps, "b", 3), *parameters, ints("b", high=steps, dtype=np.int32) if lengths else None, state]
    return [*common, state, weights(directions, 3 * HIDDEN)] if op == "LSTM" else common


def settings(op, **more):
    return {"outputs": 3 if op == "LSTM" else 2, "hidden_size": HIDDEN, **more}


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize(("direction", "lengths"), [("forward", False), ("reverse", False), ("bidirectional", True)])
def test_each_direction_stops_at_each_samples_length(op, direction, lengths):
    inputs = operands(op, 1 + (direction == "bidirectional"), lengths)
    check(op, inputs, POINTS, opset=7, **settings(op, direction=direction))


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"clip": 0.4, "activations": ["HardSigmoid", "Softsign"]}),
        ("LSTM", {"input_forget": 1, "clip": 0.3}),
        (
            "LSTM",
            {
                "activations": ["Sigmoid", "LeakyRelu", "ScaledTanh"],
                "activation_alpha": [0.2, 0.7],
                "activation_beta": [2.0],
            },
        ),
        ("RNN", {"activations": ["Affine"], "activation_alpha": [0.5], "activation_beta": [0.1]}),
    ],
)
def test_attributes_change_the_cell(op, attributes):
    check(op, operands(op), POINTS, **settings(op, **attributes))


def test_batch_first_layout_moves_the_states_too():
    inputs = operands("LSTM", 2)
    time_first = onnx_runtime(model_of("LSTM", inputs, **settings("LSTM", direction="bidirectional")))

    def oracle(x, h, c):
        y, h, c = time_first({"x0": x.swapaxes(0, 1), "x5": h.swapaxes(0, 1), "x6": c.swapaxes(0, 1)})
        return y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)

    moved = [floats("b", "t", 3), *inputs[1:5], floats("b", 2, HIDDEN), floats("b", 2, HIDDEN), inputs[7]]
    check("LSTM", moved, POINTS, oracle=oracle, **settings("LSTM", direction="bidirectional", layout=1))


def test_optional_inputs_and_outputs_can_be_left_out():
    check("LSTM", operands("LSTM")[:3], POINTS, outputs=[0, 1], hidden_size=HIDDEN)


def test_no_steps_leave_the_state_as_it_was():
    def oracle(x, h):
        return np.zeros((0, 1, 2, HIDDEN), np.float32), h

    check("GRU", operands("GRU"), [{"t": 0, "b": 2}], oracle=oracle, **settings("GRU"))


def test_one_step_needs_no_loop():
    inputs = operands("LSTM", steps=1)
    check("LSTM", inputs, POINTS, **settings("LSTM"))
    nodes = load(model_of("LSTM", inputs, **settings("LSTM")), POINTS).builder.nodes
    assert not any(node.op.regions for node in nodes)


def test_weights_for_too_few_directions_are_refused():
    with pytest.raises(nox.ShapeError, match="W does not fit"):
        load(model_of("GRU", operands("GRU"), **settings("GRU", direction="bidirectional")), POINTS)
