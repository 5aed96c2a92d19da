"""Reads a SavedModel or a GraphDef, and says what a file is instead when it is neither."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nox.errors import InputError, ModelError
from nox.frontends.tensorflow.protos import FunctionLibrary, tensorflow
from nox.frontends.tensorflow.structure import Ref, TFNode
from nox.frontends.tensorflow.variables import Variables

_EXPECTED = "give a SavedModel's folder or a frozen GraphDef"
_FROM_KERAS = "load it in Keras and write a SavedModel with model.export(folder)"
_IMPOSTORS = {
    rb"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    rb"(?i)\s*<(!doctype|html|\?xml)": "an HTML or XML page; download the raw file instead",
    rb"PK\x03\x04": f"a zip archive, such as a .keras file; unpack it, or {_FROM_KERAS}",
    rb"\x89HDF": f"an HDF5 file; {_FROM_KERAS}",
    rb"\x1f\x8b": "a gzip archive; unpack it first",
    rb".{4}TFL3": "a TensorFlow Lite model; give the SavedModel that it was made from",
    rb"\x08[\x03-\x1f][\x12\x3a]": "an ONNX model; read it with nox.load_onnx",
}


@dataclass(frozen=True)
class Model:
    """A graph, with its inputs and outputs by the names that the user knows them by."""

    name: str
    nodes: Mapping[str, TFNode]
    inputs: dict[str, Ref]
    outputs: dict[str, Ref]
    variables: Variables
    has_signature: bool


def read_model(source: Any, signature: str | None) -> Model:
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"a TensorFlow model is a path, not {type(source).__name__}; {_EXPECTED}")
    path = Path(source)
    if path.is_dir():
        found = [file for name in ("saved_model.pb", "saved_model.pbtxt") if (file := path / name).exists()]
        if not found:
            raise ModelError(f"the folder {str(path)!r} holds no saved_model.pb; {_EXPECTED}")
        path = found[0]
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {str(path)!r}: {error.strerror}; {_EXPECTED}") from None
    if not data:
        raise ModelError(f"{str(path)!r} is empty; download or export it again")
    for pattern, description in _IMPOSTORS.items():
        if re.match(pattern, data[:256], re.DOTALL):
            raise ModelError(f"{str(path)!r} is no SavedModel or GraphDef: it is {description}")
    if (graph := _parsed(tensorflow().compat.v1.GraphDef(), data, path)) and graph.node:
        if signature is not None:
            raise InputError(f"{str(path)!r} is a GraphDef, which has no signatures; pick tensors with outputs=[...]")
        return _frozen_graph(graph, path)
    if (saved := _parsed(tensorflow("core.protobuf.saved_model_pb2").SavedModel(), data, path)) and saved.meta_graphs:
        return _saved_model(saved, path.absolute().parent, signature)
    problem = f"{str(path)!r} ({len(data)} bytes) is truncated, damaged or no TensorFlow graph"
    raise ModelError(f"{problem}; {_EXPECTED}")


def _parsed(message: Any, data: bytes, path: Path) -> Any:
    from google.protobuf import text_format
    from google.protobuf.message import DecodeError

    try:
        return text_format.Parse(data, message) if path.suffix == ".pbtxt" else message.FromString(data)
    except (DecodeError, text_format.ParseError, UnicodeDecodeError):
        return None


def _saved_model(saved: Any, folder: Path, signature: str | None) -> Model:
    meta = next((each for each in saved.meta_graphs if list(each.meta_info_def.tags) == ["serve"]), None)
    meta = meta or saved.meta_graphs[0]
    names = sorted(name for name in meta.signature_def if not name.startswith("__"))
    if not names:
        raise ModelError(
            f"{str(folder)!r} has no signature; save it with tf.saved_model.save(..., signatures=function)"
        )
    chosen = signature or (names[0] if len(names) == 1 else "serving_default")
    if chosen not in names:
        raise InputError(f"{str(folder)!r} has no signature {chosen!r}; pick one of {names} with signature=")

    def tensors(infos: Mapping[str, Any]) -> dict[str, Ref]:
        if composite := [key for key, info in infos.items() if not info.name]:
            raise ModelError(f"{composite} of the signature {chosen!r} are sparse or ragged; export dense tensors")
        return {key: Ref.parse(infos[key].name) for key in sorted(infos, key=_natural)}

    nodes = FunctionLibrary(meta.graph_def, meta.meta_info_def.stripped_op_list.op).nodes
    variables = Variables(folder, nodes, meta.saver_def.restore_op_name)
    inputs, outputs = meta.signature_def[chosen].inputs, meta.signature_def[chosen].outputs
    fed = tensors(inputs)
    nodes |= {ref.node: _placeholder(ref.node, inputs[key]) for key, ref in fed.items()}
    return Model(folder.name, nodes, fed, tensors(outputs), variables, has_signature=True)


def _placeholder(name: str, info: Any) -> TFNode:
    """A signature may feed any tensor, not only a placeholder."""
    dtype, shape = tensorflow().as_dtype(info.dtype), tensorflow().TensorShape(info.tensor_shape)
    attributes = {"dtype": dtype.base_dtype.name, "shape": None if shape.rank is None else shape.as_list()}
    return TFNode(name, "Placeholder", attributes=attributes)


def _frozen_graph(graph: Any, path: Path) -> Model:
    nodes = FunctionLibrary(graph).nodes
    inputs = {name: Ref(name) for name, node in nodes.items() if node.op in ("Placeholder", "PlaceholderWithDefault")}
    outputs = {name: Ref(name) for name in _likely_outputs(nodes)}
    return Model(path.stem, nodes, inputs, outputs, Variables(), has_signature=False)


def _likely_outputs(nodes: Mapping[str, TFNode]) -> list[str]:
    """A GraphDef does not name its outputs. They are the nodes with no users, except leftovers of control flow."""
    read = {ref.node for node in nodes.values() for ref in node.inputs}
    ends = [node for name, node in nodes.items() if name not in read]
    if returned := [node.name for node in ends if re.fullmatch(r"Identity(_\d+)?", node.name)]:
        return sorted(returned, key=_natural)  # as tf.function names its results
    awaited = {name for node in nodes.values() for name in node.after}
    switches = {name for name, node in nodes.items() if node.op == "Switch"}
    return [
        node.name
        for node in ends
        if node.op not in ("Assert", "Const", "Exit", "NoOp", "Placeholder", "Switch")
        and node.name not in awaited
        and not switches.intersection(node.sources)
    ]


def _natural(name: str) -> list[Any]:
    """Sorts output_2 before output_10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]
