"""Finds the saved value of each variable of a SavedModel, by following its restore op without running it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nox.errors import ModelError
from nox.frontends.tensorflow.dataflow import structured
from nox.frontends.tensorflow.protos import tensorflow
from nox.frontends.tensorflow.structure import Ref, TFBody, TFNode

VARIABLE_OPS = ("VarHandleOp", "VariableV2", "Variable")


class Variables:
    """The checkpoint in a SavedModel's folder. A GraphDef has none."""

    def __init__(
        self, folder: Path | None = None, nodes: Mapping[str, TFNode] | None = None, restore: str = ""
    ) -> None:
        self._folder = folder
        self._keys: dict[str, str] = {}
        self._reader: Any = None
        if nodes and restore:
            self._trace(structured(nodes, [], [], [Ref.parse(restore).node]), [])

    def read(self, variable: TFNode) -> Any:
        """The value of a variable, as a NumPy array."""
        if self._folder is None:
            raise ModelError(f"{variable} has no value, so the graph is not frozen; freeze it, or give a SavedModel")
        if variable.name not in self._keys:
            raise ModelError(f"the SavedModel does not restore {variable} in one piece; export it without partitions")
        tf, place = tensorflow(), self._folder / "variables"
        try:
            self._reader = self._reader or tf.train.load_checkpoint(str(place / "variables"))
            return self._reader.get_tensor(self._keys[variable.name])
        except (tf.errors.OpError, RuntimeError, ValueError, IndexError) as error:
            problem = f"cannot read the weights in {str(place)!r} ({error})"
            raise ModelError(f"{problem}; copy the whole SavedModel again") from None

    def _trace(self, body: TFBody, arguments: Sequence[Any]) -> None:
        """Here a tensor stands for a variable's node, a constant's node or a key of the checkpoint."""
        meanings: dict[Ref, Any] = dict(zip(body.params, arguments))
        for node in body.nodes:
            inputs = [meanings.get(ref) for ref in node.inputs]
            if node.op in (*VARIABLE_OPS, "Const"):
                meanings[Ref(node.name)] = node
            elif node.op == "Identity":
                meanings[Ref(node.name)] = inputs[0]
            elif node.op == "RestoreV2" and inputs[1] and inputs[2]:
                for port, (key, part) in enumerate(zip(inputs[1]["value"], inputs[2]["value"])):
                    meanings[Ref(node.name, port)] = None if part else key.decode()
            elif node.op in ("Assign", "AssignVariableOp") and inputs[0] and isinstance(inputs[1], str):
                self._keys[inputs[0].name] = inputs[1]
            elif node.op.endswith("PartitionedCall"):
                self._trace(node["f"], inputs)
