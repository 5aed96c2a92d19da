"""TorchScript, by way of torch's TorchScript exporter and the ONNX importer, which both keep its control flow."""

from __future__ import annotations

import inspect
import io
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
import torch
from torch.utils import _pytree as pytree

from nox.errors import UnsupportedError
from nox.frontends.pytorch import script_operators
from nox.frontends.pytorch.programs import calling_torch
from nox.frontends.pytorch.signature import Input, ModelCall, output_names, sample_points, shape_at
from nox.frontends.pytorch.training_mode import is_training, refuse_training
from nox.graph.dims import Dims
from nox.graph.graph import Graph
from nox.onnx import ONNXLoader
from nox.symbolic.domain import Domain
from nox.utils.collector import collector_paused

_OPSET = 20  # the exporter's newest
_MODE_DEPENDENT = ("dropout", "batch_norm", "rrelu")


def signature_of(model: Any) -> inspect.Signature:
    is_module = isinstance(model, torch.jit.ScriptModule)
    kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    arguments = model.forward.schema.arguments[1:] if is_module else model.schema.arguments  # without `self`
    defaults = {each.name: each.default_value if each.has_default_value() else empty for each in arguments}
    return inspect.Signature([inspect.Parameter(name, kind, default=default) for name, default in defaults.items()])


def load(
    model: Any,
    call: ModelCall,
    domain: Domain,
    home: torch.device,
    device: str,
    max_data_dim: int | None,
    state: Mapping[str, str],
) -> Graph:
    _refuse_what_export_drops(model)
    dims = Dims(domain)
    point = next(sample_points(call.inputs, dims))
    examples = [_example(each, shape_at(each, point, dims), home) for each in call.inputs]
    args, kwargs = call.arguments(examples)
    bound = signature_of(model).bind(*args, **kwargs)
    bound.apply_defaults()
    # The exporter makes an input of each number too, which the importer then pins.
    names = {id(x): each.name for each, x in zip(call.inputs, examples)}
    leaves = [leaf for leaf in pytree.tree_leaves(bound.args) if leaf is not None]
    feeds = {names.get(id(leaf), f"argument.{i}"): leaf for i, leaf in enumerate(leaves)}
    varying = {x.name: [i for i, n in enumerate(x.shape) if not isinstance(dims.read(n), int)] for x in call.inputs}
    file, way_out = io.BytesIO(), "check the inputs' shapes and types, or give from_torch the nn.Module"
    with calling_torch("convert the TorchScript model", way_out), torch.no_grad():
        results = model(*bound.args)
        returned = [name for name, x in zip(output_names(results), pytree.tree_leaves(results)) if x is not None]
        options: dict[str, Any] = {"input_names": list(feeds), "dynamic_axes": varying, "opset_version": _OPSET}
        with script_operators.kept_whole(_OPSET) as calls:
            torch.onnx.export(model, bound.args, file, dynamo=False, **options)  # type: ignore[arg-type]
    proto = onnx.load_from_string(file.getvalue())
    _restore_signature(proto.graph, call, returned)
    present = {each.name for each in proto.graph.input}
    numbers = {name: x for name, x in feeds.items() if name in present and not isinstance(x, torch.Tensor)}
    shapes = {each.name: each.shape for each in call.inputs}
    loader = ONNXLoader(proto, device, domain, shapes=shapes, constants=numbers, state=state, max_data_dim=max_data_dim)
    script_operators.register(loader, calls)
    with collector_paused():
        return loader.load()


def _example(each: Input, shape: list[int], home: torch.device) -> torch.Tensor:
    """The model is run once, so the user's own data is best: a loop may not end on zeros."""
    return (
        torch.zeros(shape, dtype=each.dtype, device=home)
        if each.example is None
        else each.example.to(home, each.dtype, copy=True)
    )


def _restore_signature(graph: onnx.GraphProto, call: ModelCall, returned: list[str]) -> None:
    """The exporter drops inputs that nothing reads, and numbers the outputs."""
    if len(graph.output) != len(returned):
        raise UnsupportedError(f"the model returns {returned}, which TorchScript exports as a list; return a tuple")
    present = {each.name: each for each in graph.input}
    inputs = [present.pop(x.name) if x.name in present else _declared(x) for x in call.inputs] + list(present.values())
    graph.ClearField("input")
    graph.input.extend(inputs)
    taken = {each.name for each in inputs} | {name for node in graph.node for name in node.output}
    for output, name in zip(graph.output, returned):
        if output.name != name:
            name = f"{name}_out" if name in taken else name
            graph.node.append(onnx.helper.make_node("Identity", [output.name], [name]))
            output.name = name


def _declared(each: Input) -> onnx.ValueInfoProto:
    kind = onnx.helper.np_dtype_to_tensor_dtype(torch.empty(0, dtype=each.dtype).numpy().dtype)
    return onnx.helper.make_tensor_value_info(each.name, kind, None)


def _refuse_what_export_drops(model: Any) -> None:
    """The exporter switches training off, and forgets writes to attributes and inputs, all silently."""
    graph = model.inlined_graph
    for node in _nodes(graph):
        if any(part in node.kind() for part in _MODE_DEPENDENT) and is_training(model):
            refuse_training(f"the model, which uses {node.kind()},")
        alias = _first_alias(node)
        written = _owner(node.inputsAt(0)) if alias and alias.is_write else None
        is_input = written is not None and any(written.unique() == each.unique() for each in graph.inputs())
        attribute = node if node.kind() == "prim::SetAttr" else written and written.node()
        if is_input:
            raise UnsupportedError(f"the model writes to its input {written.debugName()!r}; clone it in forward first")  # type: ignore[union-attr]
        if attribute and attribute.kind() in ("prim::SetAttr", "prim::GetAttr") and not _counts_batches(attribute):
            raise UnsupportedError(
                f"the TorchScript model writes to its attribute {attribute.s('name')!r}; "
                "give from_torch the nn.Module, whose mutated buffers become state"
            )


def _counts_batches(attribute: Any) -> bool:
    """A scripted batch norm has this write in its branch for training."""
    return bool(attribute.s("name") == "num_batches_tracked")


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _first_alias(node: Any) -> Any:
    """What the schema of an ATen node says about its first operand's memory, if it is written or viewed."""
    if not node.kind().startswith("aten::") or not node.inputsSize() or node.schema() == "(no schema)":
        return None
    return torch._C.parse_schema(node.schema()).arguments[0].alias_info


def _owner(value: Any) -> Any:
    while _first_alias(value.node()):
        value = value.node().inputsAt(0)
    return value
