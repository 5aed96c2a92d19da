"""ONNX Runtime as the second opinion on a model, and the measure of a difference from it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from nox.cli.arrays import Array
from nox.errors import InputError, NoxError, UnsupportedError
from nox.onnx.files import read_model

_BFLOAT16 = "tensor(bfloat16)"


class Refusal(NoxError):
    """ONNX Runtime does not run the model on these inputs."""


class Oracle:
    """Runs the model, and returns the named values of its top level, or with `counts` their numbers of elements.

    It runs the model as it is written, unless `optimises` lets ONNX Runtime rewrite the graph.
    """

    def __init__(
        self,
        path: str,
        values: Sequence[str],
        constants: Mapping[str, Any],
        optimises: bool = False,
        counts: bool = False,
    ) -> None:
        try:
            import onnxruntime
        except ImportError:
            raise UnsupportedError("verify compares with ONNX Runtime; run: pip install onnxruntime") from None
        model, file = read_model(path)
        assert file is not None
        graph, self._values = model.graph, list(dict.fromkeys(values))
        self.op_types = {node.op_type for node in graph.node}
        defined = {*(x.name for x in (*graph.input, *graph.initializer)), *(x for n in graph.node for x in n.output)}
        if unknown := [name for name in values if name not in defined]:
            raise InputError(f"the module gives {unknown}, which {path!r} lacks; give the model that it was made from")
        for node in (node for node in graph.node if (node.domain, node.op_type) == ("ai.onnx.ml", "ZipMap")):
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output, node.name))  # as nox reads it
        del graph.output[:]
        outputs = [f"size of {name}" for name in self._values] if counts else self._values
        if counts:
            graph.node.extend(onnx.helper.make_node("Size", [x], [size]) for x, size in zip(self._values, outputs))
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        del graph.value_info[:]
        self._constants = {x.name: _pinned(x, constants[x.name]) for x in graph.input if x.name in constants}
        for each in graph.input:
            if each.name not in {x.name for x in graph.initializer}:
                each.type.tensor_type.ClearField("shape")  # --shape may have replaced it
        options = onnxruntime.SessionOptions()
        if not optimises:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if counts:  # this order runs each Size at once, so that no value is kept for it
            options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.enable_cpu_mem_arena = False  # which would keep the peak of one run for as long as the session lives
        options.log_severity_level = 4
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(file.parent))
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")

        def session() -> Any:
            try:
                return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
            except Exception as error:  # its errors have no common base
                raise UnsupportedError(
                    f"ONNX Runtime cannot load {path!r}, so there is nothing to compare: {error}"
                ) from None

        self._session = session()
        self.needed = [each.name for each in self._session.get_inputs() if each.name not in self._constants]
        narrow = {x.name for x in (*self._session.get_inputs(), *self._session.get_outputs()) if x.type == _BFLOAT16}
        self._names = {name: f"{name} as float32" for name in narrow}
        if narrow:
            _widen_edges(graph, self._names)
            self._session = session()

    def __call__(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        try:
            given = {self._names.get(name, name): x for name, x in {**feeds, **self._constants}.items()}
            return dict(zip(self._values, self._session.run(None, given)))
        except Exception as error:
            raise Refusal(str(error).strip()) from None


def _widen_edges(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """NumPy has no bfloat16, so such inputs and outputs become float32 ones under new names, behind casts."""
    inputs = {each.name for each in graph.input}
    for each in (x for x in graph.input if x.name in names):
        graph.node.insert(
            0, onnx.helper.make_node("Cast", [names[each.name]], [each.name], to=onnx.TensorProto.BFLOAT16)
        )
        each.name, each.type.tensor_type.elem_type = names[each.name], onnx.TensorProto.FLOAT
    for each in (x for x in graph.output if x.name in names):
        if each.name not in inputs:
            graph.node.append(onnx.helper.make_node("Cast", [each.name], [names[each.name]], to=onnx.TensorProto.FLOAT))
        each.name = names[each.name]


@dataclass(frozen=True)
class Difference:
    error: float  # infinite where the two cannot be compared as numbers
    text: str


def difference(found: Array, expected: Array, is_quantised: bool = False) -> Difference:
    """The relative L2 error of floats. Shapes, types, integers, NaNs and infinities must agree exactly.

    A quantised model may decide otherwise, so there the error of integers is the share of them that differ.
    """
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return Difference(math.inf, f"is {found.dtype}{list(found.shape)}, not {expected.dtype}{list(expected.shape)}")
    is_float = expected.dtype.kind == "f"
    measured = np.isfinite(found) & np.isfinite(expected) & is_float
    unequal = ~measured & (found != expected) & ~(np.isnan(found) & np.isnan(expected))
    if unequal.any():
        at = tuple(map(int, np.argwhere(unequal)[0]))
        count = f"differs in {np.count_nonzero(unequal)} of {unequal.size} elements"
        error = float(unequal.mean()) if is_quantised and not is_float else math.inf
        return Difference(error, f"{count}: at {list(at)} it is {found[at]}, not {expected[at]}")
    ours, theirs = found[measured].astype(np.float64), expected[measured].astype(np.float64)
    scale = max(np.abs(ours).max(initial=0), np.abs(theirs).max(initial=0)) or 1.0  # so that no square overflows
    distance, size = (float(np.linalg.norm(x)) for x in (ours / scale - theirs / scale, theirs / scale))
    error = distance / size if size else distance * float(scale)  # from all zeros, the distance is absolute
    return Difference(error, f"has a relative error of {error:.1e}")


def _pinned(declared: onnx.ValueInfoProto, value: Any) -> Array:
    kind = declared.type.tensor_type
    array = np.asarray(value).astype(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
    array = array.astype(np.float32) if kind.elem_type == onnx.TensorProto.BFLOAT16 else array
    return array.reshape((1,) * len(kind.shape.dim)) if array.size == 1 and kind.HasField("shape") else array
