"""LSTM, GRU and RNN. The inputs of all steps are projected by one matmul, so a Loop holds only the recurrence."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import nox
from nox import symbolic as S
from nox.errors import ModelError
from nox.functional.support import builder, emit
from nox.graph.tensor import Tensor
from nox.onnx.operator import ONNXNode, operator
from nox.ops import views

Activation = Callable[[Tensor], Tensor]
ONNXStep = Callable[..., Sequence[Tensor]]
"""Takes one step's projected input and the states, and gives the next states. The first state is the step's output."""

# Each function, and the defaults of the alpha and beta that it takes.
ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (lambda x: x.relu(), ()),
    "tanh": (lambda x: x.tanh(), ()),
    "sigmoid": (lambda x: x.sigmoid(), ()),
    "softsign": (lambda x: x / (1 + x.abs()), ()),
    "softplus": (lambda x: x.softplus(), ()),
    "elu": (lambda x, alpha: x.elu(alpha), (1.0,)),
    "leakyrelu": (lambda x, alpha: x.leaky_relu(alpha), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: nox.where(x > alpha, x, 0), (1.0,)),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: (x * beta).tanh() * alpha, (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: (x * alpha + beta).clamp(0, 1), (0.2, 0.5)),
}
_RUNS_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class Operands(NamedTuple):
    """The inputs of an LSTM, in their order. RNN and GRU have those up to `h`."""

    x: Tensor
    w: Tensor
    r: Tensor
    bias: Tensor | None = None
    lengths: Tensor | None = None
    h: Tensor | None = None
    c: Tensor | None = None
    peepholes: Tensor | None = None


@dataclass(frozen=True)
class Cell:
    """The parameters of one direction."""

    recurrence: Tensor  # [hidden, gates * hidden]
    input_bias: Tensor
    hidden_bias: Tensor
    peepholes: Tensor | None
    activations: Sequence[Activation]
    clip: float | None

    def gate(self, activation: int, x: Tensor) -> Tensor:
        return self.activations[activation](x if self.clip is None else x.clamp(-self.clip, self.clip))


@operator("RNN")
def rnn(node: ONNXNode, *operands: Any) -> tuple[Tensor | None, ...]:
    def define(cell: Cell) -> tuple[Tensor, ONNXStep]:
        return cell.input_bias + cell.hidden_bias, lambda x, h: [cell.gate(0, x + h @ cell.recurrence)]

    return _layer(node, Operands(*operands), define, ["tanh"], gates=1, states=1)


@operator("GRU")
def gru(node: ONNXNode, *operands: Any) -> tuple[Tensor | None, ...]:
    def define(cell: Cell) -> tuple[Tensor, ONNXStep]:
        hidden = cell.recurrence.dims[0]
        for_gates, for_candidate = cell.recurrence.split([2 * hidden, hidden], 1)

        def reset_after_matmul(x: Tensor, h: Tensor) -> list[Tensor]:
            given, recalled = x.chunk(3, 1), (h @ cell.recurrence + cell.hidden_bias).chunk(3, 1)
            update, reset = (cell.gate(0, given[i] + recalled[i]) for i in (0, 1))
            return [(1 - update) * cell.gate(1, given[2] + reset * recalled[2]) + update * h]

        def reset_before_matmul(x: Tensor, h: Tensor) -> list[Tensor]:
            gates, candidate = x.split([2 * hidden, hidden], 1)
            update, reset = cell.gate(0, gates + h @ for_gates).chunk(2, 1)
            return [(1 - update) * cell.gate(1, candidate + (reset * h) @ for_candidate) + update * h]

        if node.get("linear_before_reset"):
            return cell.input_bias, reset_after_matmul
        return cell.input_bias + cell.hidden_bias, reset_before_matmul

    return _layer(node, Operands(*operands), define, ["sigmoid", "tanh"], gates=3, states=1)


@operator("LSTM")
def lstm(node: ONNXNode, *operands: Any) -> tuple[Tensor | None, ...]:
    def define(cell: Cell) -> tuple[Tensor, ONNXStep]:
        peeps = None if cell.peepholes is None else cell.peepholes.chunk(3)

        def step(x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
            gates = (x + h @ cell.recurrence).chunk(4, 1)  # input, output, forget and candidate

            def opening(gate: int, c: Tensor) -> Tensor:
                return cell.gate(0, gates[gate] if peeps is None else gates[gate] + peeps[gate] * c)

            admitted = opening(0, c)
            c = (1 - admitted if node.get("input_forget") else opening(2, c)) * c + admitted * cell.gate(1, gates[3])
            return [opening(1, c) * cell.activations[2](c), c]

        return cell.input_bias + cell.hidden_bias, step

    return _layer(node, Operands(*operands), define, ["sigmoid", "tanh", "tanh"], gates=4, states=2)


def _layer(
    node: ONNXNode,
    operands: Operands,
    define: Callable[[Cell], tuple[Tensor, ONNXStep]],
    usual_activations: list[str],
    gates: int,
    states: int,
) -> tuple[Tensor | None, ...]:
    """Runs each direction. `define` gives the bias that joins the projection of the input, and the step."""
    x, w, r, bias, lengths, h, c, peepholes = operands
    directions, batch_first = _RUNS_BACKWARDS.get(node["direction"]), bool(node.get("layout"))
    if directions is None:
        raise ModelError(f"{node.name}: direction is {node['direction']!r}; use one of {list(_RUNS_BACKWARDS)}")
    builder().require(int(x.ndim == r.ndim == 3), f"X and R must have rank 3, not {x.ndim} and {r.ndim}")
    dtype, x = x.dtype, (x.transpose(0, 1) if batch_first else x).cast(x.dtype.compute)
    count, batch, hidden = len(directions), x.dims[1], r.dims[2]

    def operand(name: str, given: Tensor | None, *shape: S.Dim) -> Tensor:
        if given is None:
            return nox.zeros(shape, dtype=x.dtype, device=x.device)
        return emit(views.conform, given, shape, f"{name} does not fit the other operands").cast(x.dtype)

    w, r = operand("W", w, count, gates * hidden, w.dims[-1]), operand("R", r, count, gates * hidden, hidden)
    bias = operand("B", bias, count, 2 * gates * hidden)
    initial = [state.transpose(0, 1) if batch_first and state is not None else state for state in (h, c)[:states]]
    starts = [operand("an initial state", state, count, batch, hidden) for state in initial]
    if lengths is not None:
        lengths = emit(views.conform, lengths, (batch,), "sequence_lens needs one length for each sample").unsqueeze(1)
    activations = _activations(node, usual_activations, count)

    runs = []
    for i, backwards in enumerate(directions):
        input_bias, hidden_bias = bias[i].chunk(2)
        peeps = None if peepholes is None else peepholes[i]
        shift, step = define(Cell(r[i].T, input_bias, hidden_bias, peeps, activations[i], node.get("clip")))
        own = [start[i] for start in starts]
        runs.append(_walk(step, nox.linear(x, w[i], shift), own, lengths, backwards, node.wanted[0]))
    finals = [nox.stack(each, int(batch_first)).cast(dtype) for each in zip(*(last for _, last in runs))]
    if not node.wanted[0]:
        return None, *finals
    outputs = nox.stack([outputs for outputs, _ in runs], 1).cast(dtype)
    return outputs.permute(2, 0, 1, 3) if batch_first else outputs, *finals


def _walk(
    step: ONNXStep, inputs: Tensor, starts: Sequence[Tensor], lengths: Tensor | None, backwards: bool, collect: bool
) -> tuple[Tensor | None, Sequence[Tensor]]:
    """The output of each step, if `collect` asks for them, and the last states."""

    def advance(at: Tensor | int, states: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        new = step(inputs[at], *states)
        if lengths is None:
            return new[0], new
        running = lengths > at  # past its length, a sample keeps its states and puts out zeros
        return nox.where(running, new[0], 0), [nox.where(running, a, b) for a, b in zip(new, states)]

    steps, outputs = inputs.dims[0], None
    if builder().simplify(steps) == 1:
        output, states = advance(0, starts)
        outputs = output.unsqueeze(0)
    else:
        loop = nox.Loop(steps)
        loop.init_inputs = starts
        with loop.body() as body:
            output, states = advance(-loop.iteration + (steps - 1) if backwards else loop.iteration, list(body.inputs))
            for state in states:
                body.add_output(state)
            if collect:
                outputs = loop.collect(output)
        states = loop.outputs[: len(starts)]
        outputs = outputs.flip(0) if backwards and outputs is not None else outputs
    # The standard is silent on a sample of no steps. ONNX Runtime gives it zeros, not its initial states.
    return outputs, states if lengths is None else [nox.where(lengths > 0, state, 0) for state in states]


def _activations(node: ONNXNode, usual: list[str], directions: int) -> list[list[Activation]]:
    """The functions of each direction. Only one that takes an alpha or a beta uses up the next of those listed."""
    names = [name.lower() for name in node.get("activations") or usual * directions]
    if len(names) < len(usual) * directions or not set(names) <= set(ACTIVATIONS):
        expected = f"{len(usual) * directions} of {list(ACTIVATIONS)}"
        raise ModelError(f"{node.name}: the activations are {names}; expected {expected}")
    settings = {key: iter(node.get(f"activation_{key}") or ()) for key in ("alpha", "beta")}
    functions: list[Activation] = [
        functools.partial(function, **{key: next(settings[key], default) for key, default in zip(settings, defaults)})
        for function, defaults in map(ACTIVATIONS.__getitem__, names)
    ]
    return [functions[i * len(usual) : (i + 1) * len(usual)] for i in range(directions)]
