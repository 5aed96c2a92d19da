"""Static quantisation: what calibration measures, and the changes that follow from it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from functools import partial

import numpy as np
import torch

from nox.errors import InputError
from nox.ir.graph import Function, Node, Value
from nox.ir.users import Users
from nox.ops.builder import Builder
from nox.ops.conv import Conv
from nox.ops.elementwise import apply, uniform
from nox.passes.patterns import bias_after
from nox.quantisation.activations import Activation, activations_for, with_fixed_range
from nox.quantisation.calibration import Watcher
from nox.quantisation.changes import RESULT, Changes
from nox.quantisation.report import TensorReport
from nox.quantisation.survey import Use
from nox.quantisation.weights import Encoded, Encoder
from nox.utils.collector import return_free_memory


class Calibrator:
    """Run the function with its `watchers`, and then ask it for the changes."""

    def __init__(self, function: Function, uses: Collection[Use], skip: Collection[str]) -> None:
        self._users = Users(function)
        self._matmuls = {use.node: use for use in uses if use.is_matmul}
        self._activations = activations_for(self._users, list(self._matmuls), skip)
        self._totals: dict[Node, tuple[torch.Tensor, int]] = {}  # of each channel of a matmul's input, and the count

    @property
    def watchers(self) -> dict[Node, list[Watcher]]:
        found: dict[Node, list[Watcher]] = defaultdict(list)
        for activation in self._activations:
            for node in activation.watched:
                found[node].append(partial(_note_range, activation))
        for matmul in self._matmuls:
            found[matmul].append(partial(self._note_mean, matmul))
        return found

    @property
    def unreached(self) -> list[Node]:
        return [matmul for matmul in self._matmuls if matmul not in self._totals]

    def change_activations(self, changes: Changes) -> tuple[TensorReport, ...]:
        entries, unreached = [], set(self.unreached)
        for activation in (each for each in self._activations if not unreached.issuperset(each.matmuls)):
            _require_range(activation)
            best = activation.histogram.best_range()
            for user in (node for node in activation.users if node not in unreached):
                places = (i for i, value in enumerate(user.inputs) if value is activation.value)
                changes[user] |= dict.fromkeys(places, partial(with_fixed_range, found=best))
            entries.append(TensorReport(activation.value.name, activation.matmuls[0].name, "uint8", best.error))
        return tuple(entries)

    def correct_biases(self, changes: Changes, encoder: Encoder) -> None:
        """Rounded weights shift each output channel by their errors times the mean input. The bias takes that back."""
        for matmul, (totals, count) in self._totals.items():
            use, axis = self._matmuls[matmul], _channel_axis(matmul)
            if use.user is matmul and (axis == 1 or use.weight.rank == 2):
                adder = bias_after(matmul.output, self._users, axis)
                node, place = (adder[0], 1 - adder[1]) if adder else (matmul, RESULT)
                changes[node].setdefault(place, partial(_shifted, use, encoder.encode(use), totals / count))

    def _note_mean(self, matmul: Node, x: torch.Tensor) -> None:
        if x.numel():
            channel = _channel_axis(matmul) % x.ndim
            others = tuple(axis for axis in range(x.ndim) if axis != channel)
            sums = torch.from_numpy(x.float().numpy().sum(others, np.float64))  # torch would widen all of it first
            totals, count = self._totals.get(matmul, (torch.zeros_like(sums), 0))
            # A K that changes from call to call means a slice of the weight, whose bias is not corrected.
            totals = totals + sums if len(totals) == len(sums) else sums
            self._totals[matmul] = totals, count + x.numel() // len(sums)


def _channel_axis(matmul: Node) -> int:
    return 1 if isinstance(matmul.op, Conv) else -1


def _note_range(activation: Activation, x: torch.Tensor) -> None:
    if x.numel() and not (x.amin().isfinite() and x.amax().isfinite()):
        name = activation.matmuls[0].name
        raise InputError(
            f"the input of {name!r} is not all finite, so it has no range; give other data, or skip=[{name!r}]"
        )
    activation.histogram.add(x)


def _require_range(activation: Activation) -> None:
    """Only a tensor that no input can change may have one value: any other would be clipped to it."""
    seen, name = activation.histogram, activation.matmuls[0].name
    if seen.is_flat and uniform(activation.value) is None:
        found = f"is {seen.low:g}" if seen.low == seen.high else f"lies between {seen.low:g} and {seen.high:g}"
        raise InputError(
            f"the tensor {activation.value.name!r}, which {name!r} reads, {found} in all the calibration data, so it "
            f"has no range; give inputs like those that the model will meet, or skip=[{name!r}]"
        )


def _shifted(use: Use, encoded: Encoded, means: torch.Tensor, b: Builder, value: Value) -> Value:
    return_free_memory()
    errors, op = encoded.errors(use.data, use.weight.dtype.torch), use.node.op
    if isinstance(op, Conv):
        grouped = errors.flatten(2).sum(2).reshape(op.groups, -1, errors.shape[1])
        shift = (grouped @ means.float().reshape(op.groups, -1, 1)).reshape(-1, *[1] * len(op.strides))
    else:
        shift = means.float() @ errors
    return apply(b, "add", value, b.constant(shift.to(value.dtype.torch), value.device))
