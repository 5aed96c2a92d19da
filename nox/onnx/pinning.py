"""Finds the inputs of a model whose elements decide a rank or a shape."""

from __future__ import annotations

from collections.abc import Iterable

import onnx

from nox.onnx.definitions import Definitions
from nox.onnx.structure import ONNXBody, ONNXStep, read_graph

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
_SHAPING: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("ConstantOfShape", "BlackmanWindow", "HammingWindow", "HannWindow"), (0,)),
    **dict.fromkeys((f"Reduce{kind}" for kind in _REDUCTIONS), (1,)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Expand", "OneHot", "Reshape", "Split", "Squeeze"), (1,)),
    **dict.fromkeys(("SplitToSequence", "SequenceAt", "SequenceErase", "Tile", "TopK", "Unsqueeze", "Upsample"), (1,)),
    "Col2Im": (1, 2),
    "DFT": (1, 2),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "STFT": (1, 3),
    "SequenceInsert": (2,),
    "Slice": (1, 2, 3, 4),
    "Unpack": (1,),
}
"""The positions of the operands that decide the shape of a result."""

_READ_NO_ELEMENTS = {"Shape": 0, "Size": 0, "EyeLike": 0, "SequenceLength": 0, "CastLike": 1}
"""The position of an operand of which only the shape or the type matters."""

_SELF_BOUNDED = ("Compress", "NonMaxSuppression", "NonZero", "Unique")


def shaping_inputs(model: onnx.ModelProto) -> set[str]:
    """The names of those inputs."""
    body = read_graph(model.graph)
    return _shaping_names(body, (), Definitions(model, {}), ()) & set(body.inputs)


def _shaping_names(
    body: ONNXBody, outputs: Iterable[str], definitions: Definitions, callers: tuple[ONNXBody, ...]
) -> set[str]:
    """The names whose elements decide a shape in `body`, or the elements of `outputs`."""
    names = set(outputs)
    for step in reversed(body.steps):
        function = definitions.local(step)
        if function and function.body not in callers:
            wanted = [own for own, name in zip(function.body.outputs, step.outputs) if name in names]
            inner = _shaping_names(function.body, wanted, definitions, (*callers, function.body))
            names.update(name for own, name in zip(function.body.inputs, step.inputs) if own in inner)
            continue
        op_type, decides = step.proto.op_type, any(name in names for name in step.outputs if name)
        for subgraph in step.bodies.values():
            inner = _shaping_names(subgraph, subgraph.outputs if decides else (), definitions, callers)
            names.update(inner.intersection(subgraph.free))
        names.update(step.inputs[i] for i in _shaping_positions(step) if i < len(step.inputs))
        if decides and op_type not in _SELF_BOUNDED:
            names.update(name for i, name in enumerate(step.inputs) if i != _READ_NO_ELEMENTS.get(op_type))
    return names


def _shaping_positions(step: ONNXStep) -> tuple[int, ...]:
    if step.proto.op_type == "Loop" and "body" in step.bodies:  # the iteration count is the length of what it collects
        body = step.bodies["body"]
        collects = len(body.outputs) >= len(body.inputs) or any("Sequence" in s.proto.op_type for s in body.walk())
        return (0,) if collects else ()
    return () if step.domain else _SHAPING.get(step.proto.op_type, ())
