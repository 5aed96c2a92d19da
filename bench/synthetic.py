"""Small models whose time goes to overhead and memory traffic, written with `onnx.helper`, and their torch twins."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

CELL_WIDTH = 64
CHAIN_WIDTH = 768
CLASSES = 1000


def _node(op: str, inputs: str, outputs: str, **attributes: Any) -> onnx.NodeProto:
    return helper.make_node(op, inputs.split(), outputs.split(), name=outputs.split()[0], **attributes)


def _value(name: str, *shape: int | str, dtype: int = TensorProto.FLOAT) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, dtype, shape)


def _model(
    name: str,
    nodes: Sequence[onnx.NodeProto],
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
    constants: Mapping[str, Any],
) -> onnx.ModelProto:
    initializers = [numpy_helper.from_array(np.asarray(value), key) for key, value in constants.items()]
    graph = helper.make_graph(nodes, name, inputs, outputs, initializers)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    onnx.checker.check_model(model, full_check=True)
    return model


def _weights(deviation: float, **shapes: tuple[int, ...]) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {name: deviation * rng.standard_normal(shape, dtype=np.float32) for name, shape in shapes.items()}


class _Twin(torch.nn.Module):
    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        for name, value in weights.items():
            self.register_buffer(name, torch.from_numpy(value))


def _cell_weights() -> dict[str, np.ndarray]:
    # Small enough that the cell forgets, so that rounding errors do not pile up over the iterations.
    square = (CELL_WIDTH, CELL_WIDTH)
    return _weights(0.7 / CELL_WIDTH**0.5, w_input=square, w_hidden=square, bias=(CELL_WIDTH,))


def recurrent_loop() -> onnx.ModelProto:
    """One iteration for each step of `x`. The sign of the cell's sum, which only data decides, picks its activation."""
    state = ("batch", CELL_WIDTH)
    squash = helper.make_graph([_node("Tanh", "cell", "squashed")], "squash", [], [_value("squashed", *state)])
    clip = helper.make_graph([_node("Relu", "cell", "clipped")], "clip", [], [_value("clipped", *state)])
    body = helper.make_graph(
        [
            _node("Gather", "x iteration", "x_now"),
            _node("Gemm", "x_now w_input bias", "from_input"),
            _node("MatMul", "h w_hidden", "from_hidden"),
            _node("Add", "from_input from_hidden", "cell"),
            _node("ReduceSum", "cell", "level", keepdims=0),
            _node("Greater", "level zero", "is_high"),
            _node("If", "is_high", "h_next", then_branch=squash, else_branch=clip),
            # The sum makes the result depend on every iteration, and not just on the last few.
            _node("Add", "total h_next", "total_next"),
            _node("Identity", "go", "go_next"),
        ],
        "cell",
        [
            _value("iteration", dtype=TensorProto.INT64),
            _value("go", dtype=TensorProto.BOOL),
            _value("h", *state),
            _value("total", *state),
        ],
        [_value("go_next", dtype=TensorProto.BOOL), _value("h_next", *state), _value("total_next", *state)],
    )
    nodes = [
        _node("Shape", "x", "x_shape"),
        _node("Gather", "x_shape first", "iterations"),
        _node("Loop", "iterations always h0 h0", "h_last h_total", body=body),
    ]
    inputs = [_value("x", "steps", *state), _value("h0", *state)]
    constants = {**_cell_weights(), "zero": np.float32(0), "first": np.int64(0), "always": np.True_}
    return _model("recurrent_loop", nodes, inputs, [_value("h_last", *state), _value("h_total", *state)], constants)


class RecurrentLoop(_Twin):
    def __init__(self) -> None:
        super().__init__(_cell_weights())

    def forward(self, x: torch.Tensor, h: torch.Tensor) -> tuple[torch.Tensor, ...]:
        total = h
        for x_now in x:
            cell = torch.addmm(self.bias, x_now, self.w_input) + h @ self.w_hidden
            h = cell.tanh() if cell.sum() > 0 else cell.relu()
            total = total + h
        return h, total


def _chain_weights() -> dict[str, np.ndarray]:
    return _weights(1.0, **dict.fromkeys(("scale", "shift", "gamma", "beta"), (CHAIN_WIDTH,)))


def elementwise_chain() -> onnx.ModelProto:
    """An affine map, a SiLU and a residual, into a layer norm."""
    nodes = [
        _node("Mul", "x scale", "scaled"),
        _node("Add", "scaled shift", "shifted"),
        _node("Sigmoid", "shifted", "gate"),
        _node("Mul", "shifted gate", "gated"),
        _node("Add", "gated residual", "summed"),
        _node("LayerNormalization", "summed gamma beta", "y"),
    ]
    x, residual, y = (_value(name, "rows", CHAIN_WIDTH) for name in ("x", "residual", "y"))
    return _model("elementwise_chain", nodes, [x, residual], [y], _chain_weights())


class ElementwiseChain(_Twin):
    def __init__(self) -> None:
        super().__init__(_chain_weights())

    def forward(self, x: torch.Tensor, residual: torch.Tensor) -> tuple[torch.Tensor, ...]:
        summed = torch.nn.functional.silu(x * self.scale + self.shift) + residual
        return (torch.nn.functional.layer_norm(summed, (CHAIN_WIDTH,), self.gamma, self.beta),)


def tanh_pooling() -> onnx.ModelProto:
    """An affine map and a tanh, into the mean of each column."""
    nodes = [
        _node("Mul", "x scale", "scaled"),
        _node("Add", "scaled shift", "shifted"),
        _node("Tanh", "shifted", "squashed"),
        _node("ReduceMean", "squashed", "y", axes=[0], keepdims=0),
    ]
    weights = {name: weight for name, weight in _chain_weights().items() if name in ("scale", "shift")}
    return _model("tanh_pooling", nodes, [_value("x", "rows", CHAIN_WIDTH)], [_value("y", CHAIN_WIDTH)], weights)


class TanhPooling(ElementwiseChain):
    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return ((x * self.scale + self.shift).tanh().mean(0),)


def gated_softmax() -> onnx.ModelProto:
    """A tanh times a sigmoid, into a softmax."""
    nodes = [
        _node("Tanh", "x", "squashed"),
        _node("Sigmoid", "gate", "opened"),
        _node("Mul", "squashed opened", "gated"),
        _node("Mul", "gated sharpness", "logits"),
        _node("Softmax", "logits", "y"),
    ]
    x, gate, y = (_value(name, "rows", CLASSES) for name in ("x", "gate", "y"))
    return _model("gated_softmax", nodes, [x, gate], [y], {"sharpness": np.float32(4)})


class GatedSoftmax(torch.nn.Module):
    def forward(self, x: torch.Tensor, gate: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return ((x.tanh() * gate.sigmoid() * 4).softmax(-1),)


def box_decoding() -> onnx.ModelProto:
    """A detector's tail: offsets from prior boxes (centre, size) become corners, and NMS keeps at most 100."""
    nodes = [
        _node("Split", "priors", "prior_centre prior_size", axis=1),
        _node("Mul", "deltas variances", "offsets"),
        _node("Split", "offsets", "shift log_stretch", axis=1),
        _node("Mul", "shift prior_size", "moved"),
        _node("Add", "prior_centre moved", "centre"),
        _node("Exp", "log_stretch", "stretch"),
        _node("Mul", "prior_size stretch", "size"),
        _node("Mul", "size half", "radius"),
        _node("Sub", "centre radius", "low"),
        _node("Add", "centre radius", "high"),
        _node("Concat", "low high", "corners", axis=1),
        _node("Sigmoid", "logits", "confidence"),
        _node("Unsqueeze", "corners batch_axis", "nms_boxes"),
        _node("Unsqueeze", "confidence batch_and_class_axes", "nms_scores"),
        _node("NonMaxSuppression", "nms_boxes nms_scores max_kept iou_threshold score_threshold", "selected"),
        _node("Gather", "selected box_column", "indices", axis=1),
        _node("Gather", "corners indices", "boxes"),
        _node("Gather", "confidence indices", "scores"),
    ]
    constants = {
        "variances": np.array([0.1, 0.1, 0.2, 0.2], np.float32),
        "half": np.float32(0.5),
        "batch_axis": np.array([0], np.int64),
        "batch_and_class_axes": np.array([0, 1], np.int64),
        "max_kept": np.array([100], np.int64),
        "iou_threshold": np.array([0.45], np.float32),
        "score_threshold": np.array([0.8], np.float32),
        "box_column": np.int64(2),
    }
    inputs = [_value("deltas", "anchors", 4), _value("logits", "anchors"), _value("priors", "anchors", 4)]
    outputs = [_value("boxes", "kept", 4), _value("scores", "kept"), _value("indices", "kept", dtype=TensorProto.INT64)]
    return _model("box_decoding", nodes, inputs, outputs, constants)
