"""Brings a node of an opset below 7 to opset 7, with onnx's version converter.

Each node is converted on its own, once the ranks of its inputs are known. The converter never sees the whole model,
because it refuses symbolic dims and unknown operators, and would copy every weight.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx.version_converter
from onnx import GraphProto, NodeProto, TensorProto, helper

from nox.errors import ModelError, UnsupportedError
from nox.graph.tensor import Tensor
from nox.onnx.structure import ONNXBody, ONNXStep, read_graph
from nox.onnx.tensors import ELEMENT_CODES

OLDEST_OPSET = 7
"""The oldest that nox's own operators are written for."""

_BROADCASTING = {"Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor"}


def converted(step: ONNXStep, proto: NodeProto, opset: int, inputs: Sequence[Tensor | None]) -> ONNXBody:
    """A graph of opset 7 that takes the node's inputs and gives its outputs."""
    names = [f"input {i}" for i in range(len(inputs))]
    outputs = [name and f"output {i}" for i, name in enumerate(proto.output)]
    given = [name if x is not None else "" for name, x in zip(names, inputs)]
    node = NodeProto(name=step.label, op_type=proto.op_type, input=given, output=outputs, attribute=proto.attribute)
    declared = [
        helper.make_tensor_value_info(name, *((TensorProto.FLOAT, []) if x is None else _stand_in(x)))
        for name, x in zip(names, inputs)
    ]
    nodes = _beyond_the_converter(step, node, [0 if x is None else x.ndim for x in inputs])
    results = [helper.make_empty_tensor_value_info(name) for name in outputs if name]
    graph = helper.make_graph(nodes or [node], proto.op_type, declared, results)
    return read_graph(graph if nodes else _through_the_converter(step, graph, opset), outputs)


def _stand_in(x: Tensor) -> tuple[int, list[int]]:
    """A type that passes the converter's checks of shapes. nox checks the real one when it builds the node."""
    return ELEMENT_CODES[x.dtype], [1] * x.ndim


def _through_the_converter(step: ONNXStep, graph: GraphProto, opset: int) -> GraphProto:
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
    try:
        return onnx.version_converter.convert_version(model, OLDEST_OPSET).graph
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        reason = str(error).rpartition("failed: ")[2].replace("$", "").strip()
        raise UnsupportedError(
            f"onnx's version converter cannot bring {step} from opset {opset} to {OLDEST_OPSET} ({reason}); "
            "export the model with a newer opset, or define the operator in the op_map of an ONNXLoader"
        ) from None


def _beyond_the_converter(step: ONNXStep, node: NodeProto, ranks: Sequence[int]) -> list[NodeProto] | None:
    """The nodes of opset 7 where the converter has no rule, or a wrong one: it broadcasts along the wrong axis."""
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}

    def restated(inputs: Sequence[str] = node.input, **kept: object) -> NodeProto:
        return helper.make_node(node.op_type, inputs, node.output, node.name, **kept)  # type: ignore[arg-type]

    def aligned_at(axis: int) -> list[NodeProto]:
        """The second operand starts at this axis of the first, instead of ending at its last."""
        if not 0 <= axis <= ranks[0] - ranks[1]:
            raise ModelError(f"{step} cannot broadcast an operand of rank {ranks[1]} from axis {axis} of {ranks[0]}")
        if not (axes := list(range(ranks[1], ranks[0] - axis))):
            return [restated()]
        unsqueeze = helper.make_node("Unsqueeze", node.input[1:], ["aligned"], node.name, axes=axes)
        return [unsqueeze, restated([node.input[0], "aligned"])]

    if node.op_type in _BROADCASTING:
        axis = attributes.get("axis", -1) if attributes.get("broadcast") else -1
        return [restated()] if axis == -1 else aligned_at(axis)
    if node.op_type == "PRelu":  # a vector has a slope for each channel
        return aligned_at(1) if ranks[1] == 1 < ranks[0] else [restated()]
    if node.op_type in ("GRU", "LSTM", "RNN"):
        return [restated(**{name: each for name, each in attributes.items() if name != "output_sequence"})]
    if node.op_type == "Cast" and (name := attributes.get("to", b"").decode().upper()) in TensorProto.DataType.keys():  # noqa: SIM118
        return [restated(to=TensorProto.DataType.Value(name))]
    if node.op_type == "Split" and len(ranks) == 1:
        return [node]
    return None
