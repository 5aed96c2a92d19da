"""nox as a standard ONNX backend: `prepare(model, device).run(inputs)`.

That interface gives no domain, so a model is compiled for the shapes that it is run with. Inputs whose elements decide
a rank or a shape are pinned to their values; all other data goes through generated code.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx.backend import base

import nox
from nox.errors import InputError
from nox.onnx.files import Source, read_model
from nox.onnx.loader import input_type, load_onnx
from nox.onnx.narrow import NARROW_TYPES
from nox.onnx.pinning import shaping_inputs

Array = np.ndarray[Any, Any]
MAX_KEPT_MODULES = 16


class PreparedModel(base.BackendRep):
    """A model that is compiled when it is run. `options` are those of `nox.compile`."""

    def __init__(self, source: Source, device: str, max_data_dim: int | None, options: dict[str, Any]) -> None:
        self._source, self._device, self._max_data_dim, self._options = source, device, max_data_dim, options
        model, _ = read_model(source)
        self._types = {each.name: input_type(each) for each in model.graph.input}
        self._outputs = [each.name for each in model.graph.output]
        codes = {each.name: each.type.tensor_type.elem_type for each in (*model.graph.input, *model.graph.output)}
        self._narrow = {n: onnx.helper.tensor_dtype_to_np_dtype(c) for n, c in codes.items() if c in NARROW_TYPES}
        initialized = {each.name for each in model.graph.initializer}
        self._required = [name for name in self._types if name not in initialized]
        self.pinned = shaping_inputs(model)
        self._module: Callable[..., Any] = functools.lru_cache(MAX_KEPT_MODULES)(self._compile)

    def run(self, inputs: Any, **_: Any) -> tuple[Array, ...]:
        """Takes arrays in order or by name. The results can be read by position or by name."""
        arrays = self._named(inputs)
        signature = [(n, x.shape, x.dtype, x.tobytes() if n in self.pinned else None) for n, x in arrays.items()]
        results = self._module(*signature).run({name: x for name, x in arrays.items() if name not in self.pinned})
        found = {name: as_array(result) for name, result in results.items()}
        found |= {name: x.astype(self._narrow[name]) for name, x in found.items() if name in self._narrow}
        return base.namedtupledict("Outputs", self._outputs)(*(found[name] for name in self._outputs))

    def _compile(self, *signature: tuple[str, tuple[int, ...], Any, bytes | None]) -> Any:
        shapes = {name: shape for name, shape, _, _ in signature}
        pins = {n: np.frombuffer(data, dtype).reshape(shape) for n, shape, dtype, data in signature if data is not None}
        graph = load_onnx(self._source, self._device, shapes=shapes, constants=pins, max_data_dim=self._max_data_dim)
        return nox.compile(graph, **self._options)

    def _named(self, inputs: Any) -> dict[str, Array]:
        if not isinstance(inputs, Mapping):
            given = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
            names = list(self._types) if len(given) == len(self._types) else self._required
            if len(given) != len(names):
                raise InputError(f"the model takes the inputs {self._required}, but got {len(given)} values")
            inputs = dict(zip(names, given))
        if not set(self._required) <= set(inputs) <= set(self._types):
            raise InputError(f"the model takes the inputs {self._required}, but got {list(inputs)}")
        arrays = {name: as_array(value) for name, value in inputs.items()}
        return arrays | {n: x.astype(self._types[n].value) for n, x in arrays.items() if n in self._narrow}


def as_array(value: Any) -> Array:
    """An array from a `TensorProto`, a torch tensor or anything that NumPy takes."""
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    if value.dtype is torch.bfloat16:
        bfloat16 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
        return value.detach().cpu().view(torch.int16).numpy().view(bfloat16)
    return value.detach().cpu().numpy()


class Backend(base.Backend):
    """The functions of this module, as the class that ONNX's test runner can also take."""

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", backend: str = "auto", **options: Any) -> PreparedModel:
        """`options` are those of `nox.compile`, and `max_data_dim`."""
        max_data_dim = options.pop("max_data_dim", None)
        options = {key: value for key, value in options.items() if key not in ("rtol", "atol")}  # the runner's own
        return PreparedModel(model, device.lower(), max_data_dim, {"backend": backend, **options})

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Sequence[Any], device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[Array, ...]:
        """Runs one node, in the newest opset unless `opset_version` is given."""
        helper = onnx.helper
        arrays = dict(zip(filter(None, node.input), map(as_array, inputs)))
        typed = [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), None) for n, x in arrays.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", options.pop("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], node.op_type, typed, results), opset_imports=[opset])
        return cls.prepare(model, device, **options).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.upper() == "CPU" or (device.upper().startswith("CUDA") and torch.cuda.is_available())


prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
is_compatible, supports_device = Backend.is_compatible, Backend.supports_device
