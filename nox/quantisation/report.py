"""What `nox.quantize` did to a graph, and the error that it introduced."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

from nox.utils.named import counted, one_line

_SHOWN_TENSORS, _SHOWN_NODES = 8, 3


@dataclass(frozen=True)
class TensorReport:
    """A quantised tensor. Its error is the L2 norm of the change, relative to that of the tensor."""

    name: str
    node: str  # the first matmul or lookup that reads it, as `skip` would name it
    form: str
    error: float
    bytes_before: int = 0  # an activation takes none in the artifact
    bytes_after: int = 0


@dataclass(frozen=True, repr=False)
class Report:
    """`graph.quantization`. Printing it gives a summary, with the tensors that suffered most."""

    scheme: str
    weights: tuple[TensorReport, ...]
    activations: tuple[TensorReport, ...]  # those with a calibrated range
    left_in_float: dict[str, str]  # the reason for each node
    bytes_before: int  # of all the graph's constants
    bytes_after: int
    samples: int
    output_errors: dict[str, float]
    """Against the float graph on the calibration data: relative L2 for floats, or else the share that differs."""

    def __repr__(self) -> str:
        counts = counted(len(self.weights), "weight")
        if self.activations:
            counts += f" and {counted(len(self.activations), 'activation')}"
        sizes = f"constants from {self.bytes_before:,} to {self.bytes_after:,} bytes"
        lines = [f"{self.scheme}: {counts} quantised, {sizes}"]
        for title, entries in (("weights", self.weights), ("activations", self.activations)):
            worst = sorted(entries, key=lambda entry: -entry.error)[:_SHOWN_TENSORS]
            some = f", the largest {len(worst)}" if len(worst) < len(entries) else ""
            if worst:
                lines.append(f"relative error of the {title}{some}:")
            lines += [f"  {each.error:7.2%}  {each.form}, read by {one_line(each.node)}" for each in worst]
        reasons = defaultdict(list)
        for node, reason in self.left_in_float.items():
            reasons[reason].append(one_line(node))
        if reasons:
            lines.append("left as they were:")
        for reason, nodes in reasons.items():
            more = f" and {len(nodes) - _SHOWN_NODES} more" if len(nodes) > _SHOWN_NODES else ""
            lines.append(f"  {', '.join(nodes[:_SHOWN_NODES])}{more}: {reason}")
        if not self.samples:
            return "\n".join([*lines, "the outputs' error is measured only where calibration data is given"])
        lines.append(f"error of the outputs against the float graph, on {counted(self.samples, 'calibration sample')}:")
        for name, error in self.output_errors.items():
            unknown = f"  unknown  {one_line(name)}: these samples make it all zeros, empty or not finite"
            lines.append(unknown if math.isnan(error) else f"  {error:7.2%}  {one_line(name)}")
        return "\n".join(lines)
