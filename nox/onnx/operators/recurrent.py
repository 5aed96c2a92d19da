"""LSTM, GRU and RNN."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import nox
from nox import symbolic as S
from nox.errors import ModelError
from nox.functional.recurrence import Activation, Cell, Parameters, gru_cell, lstm_cell, plain_cell, recur
from nox.functional.support import builder, emit
from nox.graph.tensor import Tensor
from nox.onnx.operator import ONNXNode, operator
from nox.ops import views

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


@operator("RNN")
def rnn(node: ONNXNode, *operands: Any) -> tuple[Tensor | None, ...]:
    return _layer(node, Operands(*operands), lambda p, _: plain_cell(p), ["tanh"], gates=1, states=1)


@operator("GRU")
def gru(node: ONNXNode, *operands: Any) -> tuple[Tensor | None, ...]:
    def define(parameters: Parameters, _: Any) -> Cell:
        return gru_cell(parameters, "zr", resets_after_matmul=bool(node.get("linear_before_reset")))

    return _layer(node, Operands(*operands), define, ["sigmoid", "tanh"], gates=3, states=1)


@operator("LSTM")
def lstm(node: ONNXNode, *operands: Any) -> tuple[Tensor | None, ...]:
    def define(parameters: Parameters, peepholes: Tensor | None) -> Cell:
        return lstm_cell(parameters, "iofc", peepholes=peepholes, coupled=bool(node.get("input_forget")))

    return _layer(node, Operands(*operands), define, ["sigmoid", "tanh", "tanh"], gates=4, states=2)


def _layer(
    node: ONNXNode,
    operands: Operands,
    define: Callable[[Parameters, Tensor | None], Cell],
    usual_activations: list[str],
    gates: int,
    states: int,
) -> tuple[Tensor | None, ...]:
    """Runs each direction. `define` makes a cell of its parameters and its peepholes."""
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
        lengths = emit(views.conform, lengths, (batch,), "sequence_lens needs one length for each sample")
    activations = _activations(node, usual_activations, count)

    runs = []
    for i, backwards in enumerate(directions):
        input_bias, hidden_bias = bias[i].chunk(2)
        parameters = Parameters(w[i], r[i], input_bias, hidden_bias, activations[i], node.get("clip"))
        cell = define(parameters, None if peepholes is None else peepholes[i])
        outputs, last = recur(cell, x, [start[i] for start in starts], lengths, backwards, node.wanted[0])
        # The standard is silent on a sample of no steps. ONNX Runtime gives it zeros, not its initial states.
        runs.append((outputs, last if lengths is None else [nox.where(lengths[:, None] > 0, s, 0) for s in last]))
    finals = [nox.stack(each, int(batch_first)).cast(dtype) for each in zip(*(last for _, last in runs))]
    if not node.wanted[0]:
        return None, *finals
    outputs = nox.stack([outputs for outputs, _ in runs], 1).cast(dtype)
    return outputs.permute(2, 0, 1, 3) if batch_first else outputs, *finals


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
