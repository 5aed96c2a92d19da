"""Draws a graph with Graphviz: ops with their symbolic shapes and types, and subgraphs as nested boxes."""

from __future__ import annotations

import itertools
import os
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import graphviz

from nox.errors import InputError, ModelError, UnsupportedError
from nox.graph.custom_op import Op
from nox.graph.graph import Graph
from nox.graph.tensor import Tensor
from nox.ir.graph import Value
from nox.runtime.listing import KernelInfo, LibraryCall

if TYPE_CHECKING:
    from nox.module.module import Module

FORMATS = ("dot", "svg", "png", "pdf")

_FONT = {"fontname": "Helvetica", "fontsize": "10"}
_STYLES = {
    "op": {"shape": "box", "style": "filled,rounded", "fillcolor": "white"},
    "input": {"shape": "box", "fillcolor": "#d6eaf8"},
    "output": {"shape": "box", "fillcolor": "#d5f5e3"},
    "constant": {"shape": "note", "fillcolor": "#eeeeee"},
    "state": {"shape": "cylinder", "fillcolor": "#fdebd0"},
    "control": {"shape": "hexagon", "fillcolor": "#fcf3cf"},
}
_BOXES = ("#f4f6f7", "#e8ecef")  # by depth, in turn
_KERNELS = ("#8dd3c7", "#ffffb3", "#bebada", "#fb9a8f", "#80b1d3", "#fdb462", "#b3de69", "#fccde5", "#c99fca")
_LINE_WIDTH, _MAX_LINES = 48, 4


def visualize_graph(
    graph: Graph,
    filename: str | os.PathLike[str],
    format: str = "dot",
    view: bool = False,
    module: Module | None = None,
) -> Path:
    """Writes a picture of the graph and returns its path. See `GraphVisualizer`."""
    return GraphVisualizer(graph, module).render(filename, format, view)


class GraphVisualizer:
    """The picture of a graph. Given the module compiled from it, the ops that one kernel covers get one colour."""

    def __init__(self, graph: Graph, module: Module | None = None) -> None:
        if not isinstance(graph, Graph):
            raise ModelError(f"expected a nox.Graph to draw, not {type(graph).__name__}")
        self.graph = graph
        self.dot = _Drawing(graph, module).dot

    @property
    def source(self) -> str:
        """The picture in the dot language."""
        return str(self.dot.source)

    def render(self, filename: str | os.PathLike[str], format: str = "dot", view: bool = False) -> Path:
        """Writes the file, adding its extension and making its folders. Only "dot" needs no Graphviz program."""
        if format not in FORMATS:
            raise InputError(f"unknown picture format {format!r}; use one of {list(FORMATS)}")
        try:
            data = self.source.encode() if format == "dot" else self.dot.pipe(format=format, quiet=True)
        except graphviz.ExecutableNotFound:
            raise UnsupportedError(
                f"drawing {format} needs Graphviz's program `dot`, which is not on the PATH; "
                "install it (apt install graphviz, or brew install graphviz), or use format='dot'"
            ) from None
        path = Path(f"{os.fspath(filename).removesuffix(f'.{format}')}.{format}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        except OSError as error:
            raise InputError(
                f"cannot write {str(path)!r}: {error.strerror}; give a place that can be written"
            ) from None
        if view:
            graphviz.view(path)
        return path


class _Drawing:
    """Nodes and boxes are numbered, so a user's name is only ever the text of a label."""

    def __init__(self, graph: Graph, module: Module | None) -> None:
        title = {"label": _label(graph.name, *_ranges(graph)), "labelloc": "t", "compound": "true", "ranksep": "0.35"}
        self.dot = graphviz.Digraph(
            graph_attr=_FONT | title,
            node_attr=_FONT | {"style": "filled", "color": "#555555", "height": "0.3", "margin": "0.2,0.06"},
            edge_attr=_FONT | {"color": "#555555", "arrowsize": "0.7"},
        )
        self._serials = itertools.count()
        self._nodes: dict[Tensor | Value | Op, str] = {}
        self._writes: set[tuple[str, str]] = set()
        self._kernels: dict[str, dict[str, None]] = {}
        parts: list[KernelInfo | LibraryCall] = [*module.kernels, *module.library_calls] if module else []
        for part in parts:
            for name in part.ops:
                self._kernels.setdefault(name, {})[part.name] = None
        self._colours: dict[str, str] = {}

        for key, tensor in graph.state_tensors.items():
            self._declare(self.dot, graph, tensor, "state", f"state {key}")
        self._contents(self.dot, graph, 0)
        for tensor, value in zip(graph.outputs, graph.output_values):
            output = self._node(self.dot, "output", f"output {tensor.name}", str(value.type))
            self.dot.edge(self._source(self.dot, graph, tensor, value), output)
        for before, after in graph.control_edges:
            if before in self._nodes and after in self._nodes:
                self.dot.edge(self._nodes[before], self._nodes[after], "before", style="dotted", color="#c0392b")

    def _contents(self, box: Any, graph: Graph, depth: int) -> list[str]:
        """Draws the inputs and ops of one graph, and returns their nodes."""
        role = "carry" if graph.parent else "input"
        nodes = [self._declare(box, graph, tensor, "input", f"{role} {tensor.name}") for tensor in graph.inputs]
        for op in graph.ops:
            sources = dict.fromkeys(self._source(box, graph, tensor, tensor.value) for tensor in op.inputs)
            first, last = self._block(box, op, depth) if op.subgraphs else (self._op(box, op),) * 2
            self.dot.edges((source, first) for source in sources)
            self._nodes[op] = last
            for tensor in op.outputs:
                self._remember(last, tensor, tensor.value)
            nodes.append(first)
        for key, value in graph.state_values.items():
            write = self._nodes.get(value), self._nodes[graph.state_tensors[key]]
            if write[0] and write[0] != write[1] and write not in self._writes:
                self._writes.add((write[0], write[1]))
                self.dot.edge(*write, "set", style="dashed", color="#ca6f1e", constraint="false")
        return nodes

    def _op(self, box: Any, op: Op) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in op.attributes.items())
        kernels = list(self._kernels.get(op.name, ()))
        lines = [f"{op.name}: {op.type}", settings, *map(_type, op.outputs), *(f"in {name}" for name in kernels[:3])]
        if not kernels:
            return self._node(box, "op", *lines)
        colour = self._colours.setdefault(kernels[-1], _KERNELS[len(self._colours) % len(_KERNELS)])
        return self._node(box, "op", *lines, fillcolor=colour)

    def _block(self, box: Any, op: Op, depth: int) -> tuple[str, str]:
        """An If or a Loop is a node that starts it, a box for each subgraph, and a node for its results."""
        settings = (f"{name}: {value}" for name, value in op.attributes.items())
        head = self._node(box, "control", f"{op.name}: {op.type}", *settings)
        tail = self._node(box, "op", f"end of {op.name}", *map(_type, op.outputs), fillcolor="#fcf3cf")
        for role, graph in op.subgraphs.items():
            name = f"cluster_{next(self._serials)}"
            style = {"label": _label(role), "labeljust": "l", "style": "filled,rounded", "color": "#999999"}
            with box.subgraph(name=name, graph_attr=style | {"fillcolor": _BOXES[depth % 2]}) as inner:
                nodes = self._contents(inner, graph, depth + 1)
                nodes = nodes or [self._node(inner, "op", "no ops", style="dashed")]
                results = [self._source(inner, graph, *pair) for pair in zip(graph.outputs, graph.output_values)]
                others = [(self._source(inner, graph, tensor, tensor.value), use) for use, tensor in graph.other_uses]
            carries = nodes[: len(graph.inputs)]
            self.dot.edges((head, carry) for carry in carries)
            if not carries:
                self.dot.edge(head, nodes[0], lhead=name, style="dashed")
            for result, carry in zip(results, carries):
                if result != carry:
                    self.dot.edge(result, carry, "next", style="dashed", constraint="false")
            self.dot.edges((result, tail) for result in dict.fromkeys([*results, *carries[len(results) :]]))
            for source, use in others:
                self.dot.edge(source, tail, use)
            if not results and not others and not carries:
                self.dot.edge(self._nodes[graph.ops[-1]] if graph.ops else nodes[0], tail, ltail=name, style="dashed")
        return head, tail

    def _source(self, box: Any, graph: Graph, tensor: Tensor, value: Value | None) -> str:
        """The node that gives a tensor. Constants and counters, which no op gives, are drawn where first used."""
        known = self._nodes.get(tensor) or (value and self._nodes.get(value))
        state = next((each for each in graph.state_tensors.values() if each.name == tensor.name), None)
        if known or state is not None:
            return known or self._nodes[state]  # type: ignore[index]
        value = value or graph.root.declare(tensor)
        data = value.constant
        is_number = data is not None and not tensor.name and data.numel() == 1 and not data.is_meta
        text = f"{data.item():g}" if data is not None and is_number else tensor.name
        return self._declare(box, graph, tensor, "input" if data is None else "constant", text)

    def _declare(self, box: Any, graph: Graph, tensor: Tensor, style: str, text: str) -> str:
        value = tensor.value or graph.root.declare(tensor)
        node = self._node(box, style, text, str(value.type), tensor.format or "")
        self._remember(node, tensor, value)
        return node

    def _remember(self, node: str, tensor: Tensor, value: Value | None) -> None:
        self._nodes[tensor] = node
        if value:  # an op that changes nothing gives the value of its operand, which keeps its own node
            self._nodes.setdefault(value, node)

    def _node(self, box: Any, kind: str, *lines: str, **style: str) -> str:
        node = f"n{next(self._serials)}"
        box.node(node, _label(*lines), **_STYLES[kind] | style)
        return node


def _type(tensor: Tensor) -> str:
    return str(tensor.value.type) if tensor.value else ""


def _ranges(graph: Graph) -> list[str]:
    ranges = ", ".join(f"{name} in {allowed}" for name, allowed in graph.domain.ranges.items())
    return [ranges, ", ".join(map(str, graph.domain.constraints))]


def _label(*lines: str) -> Any:
    """Graphviz gives a meaning to backslashes, to entities and to text in angle brackets, so all three are escaped."""
    printable = ("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines)
    wrapped = (part for line in printable for part in textwrap.wrap(line, _LINE_WIDTH, max_lines=_MAX_LINES))
    return graphviz.nohtml("\\n".join(part.replace("\\", "\\\\").replace("&", "&amp;") for part in wrapped))
