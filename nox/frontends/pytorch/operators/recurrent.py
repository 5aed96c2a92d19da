"""LSTM, GRU and RNN, and their cells. torch would unroll a layer for one length, so it is traced as one operator."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.nn.utils import rnn

from nox import functional as F
from nox import symbolic as S
from nox.frontends.pytorch import packed
from nox.frontends.pytorch.operators.table import ModelRefused, aten, op_map, with_node
from nox.frontends.pytorch.stand_ins import check, define, stands_in_for
from nox.functional.recurrence import Activation, Cell, Parameters, gru_cell, lstm_cell, plain_cell, recur
from nox.functional.support import builder
from nox.graph.tensor import Tensor

_ACTIVATIONS: dict[str, list[Activation]] = {
    "lstm": [F.sigmoid, F.tanh, F.tanh],
    "gru": [F.sigmoid, F.tanh],
    "rnn_tanh": [F.tanh],
    "rnn_relu": [F.relu],
}


def _cell(kind: str, weights: Sequence[Tensor], biases: Sequence[Tensor | None] = (None, None)) -> Cell:
    """The weights are those of the input, of the state, and perhaps of a projection."""
    w, r, *projection = (x.cast(x.dtype.compute) for x in weights)
    shifts = [F.zeros(w.dims[0], dtype=w.dtype, device=w.device) if b is None else b.cast(w.dtype) for b in biases]
    parameters = Parameters(w, r, shifts[0], shifts[1], _ACTIVATIONS[kind])
    if kind == "lstm":
        return lstm_cell(parameters, "ifco", *projection)  # type: ignore[arg-type]
    return gru_cell(parameters, "rz") if kind == "gru" else plain_cell(parameters)


def _step(kind: str, x: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Any:
    x, *states = (each.cast(each.dtype.compute) for each in (x, *_listed(hx)))
    states = list(_cell(kind, (w_ih, w_hh), (b_ih, b_hh)).once(x, states))
    return states if kind == "lstm" else states[0]


@with_node
def _layers(
    node: fx.Node,
    kind: str,
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    bidirectional: bool,
    batch_first: bool,
    lengths: Tensor | None = None,
) -> list[Tensor | None]:
    x = (x.transpose(0, 1) if batch_first else x).cast(x.dtype.compute)
    builder().require(S.ge(x.dims[0], 1), "a recurrent layer needs a sequence of at least one step")
    directions = (False, True) if bidirectional else (False,)
    each, finals = len(weights) // (layers * len(directions)), list[Sequence[Tensor]]()
    is_output_used = any(user.args[1:] == (0,) and user.users for user in node.users)
    for layer in range(layers):
        collects, outputs = layer < layers - 1 or is_output_used, []
        for backwards in directions:
            own = weights[len(finals) * each :][:each]
            cell = _cell(kind, [*own[:2], *own[4:]], own[2:4]) if has_biases else _cell(kind, own)
            output, last = recur(cell, x, [s[len(finals)].cast(x.dtype) for s in states], lengths, backwards, collects)
            outputs.append(output)
            finals.append(last)
        x = F.cat(outputs, 2) if collects else x
    return [(x.transpose(0, 1) if batch_first else x) if is_output_used else None, *map(F.stack, zip(*finals))]


def _exported(kind: str, node: fx.Node, x: Tensor, hx: Any, weights: Any, *settings: Any) -> Any:
    """A layer in a program that the user exported, whose length is fixed."""
    has_biases, layers, dropout, train, *layout = settings
    if _drops_out(layers, dropout, train):
        raise ModelRefused("a recurrent layer with dropout is in training mode; call model.eval()")
    return _layers(node, kind, x, _listed(hx), weights, has_biases, layers, *layout)


def _listed(hx: Any) -> list[Any]:
    return list(hx) if isinstance(hx, list | tuple) else [hx]


def _drops_out(layers: int, dropout: float, train: bool) -> bool:
    return train and layers > 1 and dropout > 0


def _in_torch(kind: str, x: Any, states: Any, weights: Any, *settings: Any) -> list[torch.Tensor]:
    has_biases, layers, bidirectional, batch_first, *lengths = settings
    rest = (states if kind == "lstm" else states[0], weights, has_biases, layers, 0.0, False, bidirectional)
    if not lengths or lengths[0] is None:
        return [result.contiguous() for result in getattr(torch, kind)(x, *rest, batch_first)]
    sequence = rnn.pack_padded_sequence(x, lengths[0].cpu(), batch_first)
    output, *finals = getattr(torch, kind)(sequence.data, sequence.batch_sizes, *rest)
    padded, _ = rnn.pad_packed_sequence(sequence._replace(data=output), batch_first, 0, x.shape[int(batch_first)])
    return [padded.contiguous(), *finals]


def _results(kind: str, x: Any, states: Any, weights: Any, *settings: Any) -> list[torch.Tensor]:
    _, _, bidirectional, batch_first, *_ = settings
    for state in states:
        check(state.shape[1] == x.shape[0 if batch_first else 1], lambda: "a state has another batch size")
    features = states[0].shape[2] * (2 if bidirectional else 1)
    return [x.new_empty(*x.shape[:2], features), *(x.new_empty(state.shape) for state in states)]


_recurrent = define(
    "recurrent(str kind, Tensor input, Tensor[] states, Tensor[] weights, bool has_biases, int layers, "
    "bool bidirectional, bool batch_first, Tensor? lengths=None) -> Tensor[]",
    _in_torch,
    _results,
)
op_map["nox.recurrent"] = _layers


def _with_dropout(
    kind: str, given: Any, hx: Any, weights: Any, has_biases: bool, layers: int, p: float, *rest: Any
) -> Any:
    """One layer at a time, since torch's trace of an LSTM leaves out the dropout between them.

    `given` is the input, and for a packed one its batch sizes too.
    """
    (x, *batch_sizes), each, finals = given, len(weights) // layers, []
    for layer in range(layers):
        states = [state.chunk(layers)[layer] for state in _listed(hx)]
        own = (states if kind == "lstm" else states[0], weights[layer * each :][:each], has_biases, 1, 0.0, *rest)
        x = torch.dropout(x, p, True) if layer else x
        results = _stand_in(kind, x, *batch_sizes, *own)
        x, *last = getattr(torch, kind)(x, *batch_sizes, *own) if results is NotImplemented else results
        finals.append(last)
    return x, *map(torch.cat, zip(*finals))


def _stand_in(kind: str, *args: Any, **kwargs: Any) -> Any:
    if kwargs:
        return NotImplemented
    first = 1 if isinstance(args[3], bool) else 2
    if _drops_out(*args[first + 3 : first + 6]):
        return _with_dropout(kind, args[:first], *args[first:])
    if torch.is_autocast_enabled(args[0].device.type):  # torch's own trace has the casts
        return NotImplemented
    if first == 1:
        x, hx, weights, has_biases, layers, _, _, *layout = args
        return tuple(_recurrent(kind, x, _listed(hx), weights, has_biases, layers, *layout))
    data, batch_sizes, hx, weights, has_biases, layers, _, _, bidirectional = args
    if (packing := packed.packing_of(batch_sizes)) is None:
        return NotImplemented
    settings = (has_biases, layers, bidirectional, False, packing.lengths)
    output, *finals = _recurrent(kind, packing.padded(data, batch_sizes.shape[0]), _listed(hx), weights, *settings)
    return packing.packed(output), *finals


for _kind in _ACTIVATIONS:
    stands_in_for(getattr(torch, _kind), has_gradient=True)(functools.partial(_stand_in, _kind))
    aten(f"{_kind}.input")(with_node(functools.partial(_exported, _kind)))
    aten(f"{_kind}_cell")(functools.partial(_step, _kind))
