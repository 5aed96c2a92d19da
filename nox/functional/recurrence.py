"""Recurrent layers. The inputs of all steps are projected by one matmul, so a Loop holds only the recurrence."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nox.functional.arithmetic import where
from nox.functional.matmuls import linear
from nox.functional.support import builder
from nox.graph.control import Loop
from nox.graph.tensor import Tensor

Activation = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Parameters:
    """One direction of one layer."""

    input_weight: Tensor  # [gates * hidden, features]
    hidden_weight: Tensor  # [gates * hidden, the first state's features]
    input_bias: Tensor
    hidden_bias: Tensor
    activations: Sequence[Activation]
    clip: float | None = None

    def gate(self, activation: int, x: Tensor) -> Tensor:
        return self.activations[activation](x if self.clip is None else x.clamp(-self.clip, self.clip))


class Cell(NamedTuple):
    weight: Tensor
    bias: Tensor
    step: Callable[..., Sequence[Tensor]]
    """Takes `linear(x, weight, bias)` and the states, and gives the next states. The first is the step's output."""

    def once(self, x: Tensor, states: Sequence[Tensor]) -> Sequence[Tensor]:
        return self.step(linear(x, self.weight, self.bias), *states)


def plain_cell(p: Parameters) -> Cell:
    recurrence = p.hidden_weight.T
    return Cell(p.input_weight, p.input_bias + p.hidden_bias, lambda x, h: [p.gate(0, x + h @ recurrence)])


def gru_cell(p: Parameters, order: str, resets_after_matmul: bool = True) -> Cell:
    """`order` is that of the reset gate (r) and the update gate (z) in the weights. The candidate comes last."""
    recurrence, hidden = p.hidden_weight.T, p.hidden_weight.dims[1]
    for_gates, for_candidate = recurrence.split([2 * hidden, hidden], 1)

    def reset_after_matmul(x: Tensor, h: Tensor) -> list[Tensor]:
        given, recalled = x.chunk(3, 1), (h @ recurrence + p.hidden_bias).chunk(3, 1)
        reset, update = (p.gate(0, given[i] + recalled[i]) for i in map(order.index, "rz"))
        return [(1 - update) * p.gate(1, given[2] + reset * recalled[2]) + update * h]

    def reset_before_matmul(x: Tensor, h: Tensor) -> list[Tensor]:
        given, candidate = x.split([2 * hidden, hidden], 1)
        gates = dict(zip(order, p.gate(0, given + h @ for_gates).chunk(2, 1)))
        return [(1 - gates["z"]) * p.gate(1, candidate + (gates["r"] * h) @ for_candidate) + gates["z"] * h]

    if resets_after_matmul:
        return Cell(p.input_weight, p.input_bias, reset_after_matmul)
    return Cell(p.input_weight, p.input_bias + p.hidden_bias, reset_before_matmul)


def lstm_cell(
    p: Parameters, order: str, projection: Tensor | None = None, peepholes: Tensor | None = None, coupled: bool = False
) -> Cell:
    """`order` is that of the input (i), forget (f) and output (o) gates and the candidate (c) in weights and peepholes.

    A `coupled` cell forgets as much as it admits.
    """
    recurrence, narrowing = p.hidden_weight.T, None if projection is None else projection.T
    peeps = {} if peepholes is None else dict(zip(order.replace("c", ""), peepholes.chunk(3)))

    def step(x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        gates = dict(zip(order, (x + h @ recurrence).chunk(4, 1)))

        def opening(gate: str, c: Tensor) -> Tensor:
            return p.gate(0, gates[gate] + peeps[gate] * c if peeps else gates[gate])

        admitted = opening("i", c)
        c = (1 - admitted if coupled else opening("f", c)) * c + admitted * p.gate(1, gates["c"])
        h = opening("o", c) * p.activations[2](c)
        return [h if narrowing is None else h @ narrowing, c]

    return Cell(p.input_weight, p.input_bias + p.hidden_bias, step)


def recur(
    cell: Cell, x: Tensor, starts: Sequence[Tensor], lengths: Tensor | None, backwards: bool, collect: bool = True
) -> tuple[Tensor | None, Sequence[Tensor]]:
    """Runs over `[steps, batch, features]`. Gives each step's output, if `collect` asks for them, and the last states.

    Past its own entry in `lengths`, a sample keeps its states and puts out zeros.
    """
    inputs, limits = linear(x, cell.weight, cell.bias), None if lengths is None else lengths.unsqueeze(1)

    def advance(at: Tensor | int, states: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        new = cell.step(inputs[at], *states)
        if limits is None:
            return new[0], new
        running = limits > at
        return where(running, new[0], 0), [where(running, a, b) for a, b in zip(new, states)]

    steps, outputs = inputs.dims[0], None
    if builder().simplify(steps) == 1:
        output, states = advance(0, starts)
        return output.unsqueeze(0), states
    loop = Loop(steps)
    loop.init_inputs = starts
    with loop.body() as body:
        output, states = advance(-loop.iteration + (steps - 1) if backwards else loop.iteration, list(body.inputs))
        for state in states:
            body.add_output(state)
        if collect:
            outputs = loop.collect(output)
    return outputs.flip(0) if backwards and outputs is not None else outputs, loop.outputs[: len(starts)]
