"""Reads TensorFlow's protocol buffers into nodes and bodies. Only what a model's outputs need is ever converted."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Mapping
from typing import Any

from nox.errors import ModelError, UnsupportedError
from nox.frontends.tensorflow.dataflow import structured
from nox.frontends.tensorflow.structure import Ref, TFBody, TFNode

_DATA_INPUTS = {"Assert": 1, "PrintV2": 0}
"""How many inputs matter, of the ops whose other inputs only make up a message."""

_PLAIN_OPS = {f"Ref{op}": op for op in ("Enter", "Exit", "Identity", "Merge", "NextIteration", "Switch")}


def tensorflow(part: str = "") -> Any:
    """TensorFlow, or one of its modules."""
    try:
        return importlib.import_module(f"tensorflow.{part}" if part else "tensorflow")
    except ImportError as error:
        raise UnsupportedError(
            f"load_tensorflow needs TensorFlow, which does not import ({error}); "
            "install it with `pip install 'nox-compiler[tensorflow]'`"
        ) from None


class FunctionLibrary:
    """The nodes and functions of one GraphDef. `op_defs` define the ops that the installed TensorFlow may not know."""

    def __init__(self, graph_def: Any, op_defs: Any = ()) -> None:
        self._functions = {each.signature.name: each for each in graph_def.library.function}
        self._op_defs = {each.name: each for each in op_defs}
        self._registry = tensorflow("python.framework.op_def_registry")
        self._bodies: dict[str, TFBody] = {}
        self.nodes = {each.name: self._node(each, Ref.parse) for each in graph_def.node}
        if len(self.nodes) != len(graph_def.node):
            raise ModelError("two nodes of the graph have the same name; export the model again")

    def body(self, name: str) -> TFBody:
        """A function of the library."""
        if name not in self._functions:
            raise ModelError(f"the graph calls the function {name!r}, but does not hold it; export the model again")
        if name not in self._bodies:
            function = self._functions[name]
            protos = {each.name: each for each in function.node_def}

            def ref(text: str) -> Ref:
                node, _, output = text.partition(":")
                return Ref(node, self._port(protos[node], output)) if node in protos else Ref(node)

            nodes = {each.name: self._node(each, ref, is_in_function=True) for each in function.node_def}
            params = [Ref(each.name) for each in function.signature.input_arg]
            results = [ref(function.ret[each.name]) for each in function.signature.output_arg]
            self._bodies[name] = structured(nodes, params, results, sorted(function.control_ret.values()))
        return self._bodies[name]

    def _op_def(self, op: str) -> Any:
        if op not in self._op_defs:
            self._op_defs[op] = self._registry.get(op)
        return self._op_defs[op]

    def _node(self, proto: Any, ref: Any, is_in_function: bool = False) -> TFNode:
        inputs = tuple(ref(text) for text in proto.input if not text.startswith("^"))[: _DATA_INPUTS.get(proto.op)]
        after = tuple(text[1:] for text in proto.input if text.startswith("^"))
        if proto.op in self._functions:
            call = tensorflow().compat.v1.AttrValue(func={"name": proto.op})
            return TFNode(proto.name, "PartitionedCall", inputs, after, _Attributes({"f": call}, self))
        ports_are_known = not is_in_function or self._op_def(proto.op) is not None
        attributes = _Attributes(self._with_defaults(proto), self)
        return TFNode(proto.name, _PLAIN_OPS.get(proto.op, proto.op), inputs, after, attributes, ports_are_known)

    def _with_defaults(self, proto: Any) -> dict[str, Any]:
        """Files leave out the attributes that have their default values."""
        declared = getattr(self._op_def(proto.op), "attr", ())
        return {each.name: each.default_value for each in declared if each.HasField("default_value")} | dict(proto.attr)

    def _port(self, proto: Any, output: str) -> int:
        """A function writes an output as `argument:position`, where an argument may be a list of tensors."""
        argument, _, position = output.partition(":")
        function = self._functions.get(proto.op)
        port = int(position or 0)
        for each in getattr(function.signature if function else self._op_def(proto.op), "output_arg", ()):
            if each.name == argument:
                break
            given = self._with_defaults(proto)
            if each.number_attr:
                port += given[each.number_attr].i
            else:
                port += len(given[each.type_list_attr].list.type) if each.type_list_attr else 1
        return port


class _Attributes(Mapping[str, Any]):
    """Converts each attribute when it is read."""

    def __init__(self, protos: Mapping[str, Any], library: FunctionLibrary) -> None:
        self._protos, self._library = protos, library

    def __iter__(self) -> Iterator[str]:
        return iter(self._protos)

    def __len__(self) -> int:
        return len(self._protos)

    def __contains__(self, name: object) -> bool:
        return name in self._protos

    def __getitem__(self, name: str) -> Any:
        proto = self._protos[name]
        kind = proto.WhichOneof("value") or "list"
        if kind == "list":
            return [self._read(field.name, item) for field, items in proto.list.ListFields() for item in items]
        return self._read(kind, getattr(proto, kind))

    def _read(self, kind: str, item: Any) -> Any:
        match kind:
            case "s":
                return item.decode(errors="backslashreplace")
            case "type":
                return tensorflow().as_dtype(item).base_dtype.name
            case "shape":
                return None if item.unknown_rank else [None if dim.size < 0 else dim.size for dim in item.dim]
            case "tensor":
                return tensorflow().make_ndarray(item)
            case "func":
                return self._library.body(item.name)
        return item
