import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import nox
from tests.frontends.pytorch.support import assert_matches, imported, model_of

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:The tensor attributes")

SHAPES, DOMAIN = {"x": ("a", "b", 3)}, {"a": (1, 64), "b": (1, 64)}
LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True, batch_first=True, dropout=0.5),
    "projected": lambda: nn.LSTM(3, 5, 2, bias=False, proj_size=2),
    "gru": lambda: nn.GRU(3, 4, 2, bidirectional=True),
    "tanh": lambda: nn.RNN(3, 4, bias=False, batch_first=True),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu", bidirectional=True),
}


def twice(self, x):
    """From the default states, and then from given ones."""
    _, states = self.layer(x)
    return self.layer(x * 2, states), self.layer(x[0])


@pytest.mark.parametrize("name", LAYERS)
def test_a_recurrent_layer_takes_every_length_and_batch(name):
    model = model_of(twice, layer=LAYERS[name]())
    module = imported(model, shapes=SHAPES, domain=DOMAIN, fallback=False)
    for size in [(1, 1), (2, 37), (11, 3)]:
        assert_matches(module, model, torch.randn(*size, 3))


@pytest.mark.parametrize("name", ["projected", "gru"])
def test_torch_compile_makes_one_graph_for_all_lengths_with_no_flag(name):
    torch._dynamo.reset()
    counters.clear()
    layer = LAYERS[name]().eval()
    compiled = torch.compile(layer, backend="nox", dynamic=True, fullgraph=True)
    with torch.no_grad():
        for size in [(7, 2), (5, 2), (6, 2)]:
            x = torch.randn(*size, 3)
            torch.testing.assert_close(compiled(x), layer(x))
    assert counters["stats"]["unique_graphs"] == 1


def test_other_back_ends_still_skip_recurrent_layers():
    torch._dynamo.reset()
    torch.compile(nn.Identity(), backend="nox")
    backend = CompileCounter()
    with torch.no_grad():
        torch.compile(nn.GRU(3, 4), backend=backend)(torch.randn(5, 2, 3))
    assert backend.op_count == 0


def test_a_layer_of_an_exported_program_is_not_unrolled():
    layer, x = nn.GRU(3, 4).eval(), torch.randn(50, 2, 3)
    module = imported(torch.export.export(layer, (x,)), backend="c")
    assert_matches(module, layer, x)
    assert len(module.source.splitlines()) < 100


def test_cells_take_every_batch():
    def forward(self, x):
        return self.lstm(x, self.lstm(x)), self.gru(x, self.rnn(x)), self.gru(x[0])

    model = model_of(forward, lstm=nn.LSTMCell(3, 4), gru=nn.GRUCell(3, 4), rnn=nn.RNNCell(3, 4, False, "relu"))
    module = imported(model, shapes={"x": ("a", 3)}, domain={"a": (1, 64)})
    for batch in (1, 23):
        assert_matches(module, model, torch.randn(batch, 3))


def over_lengths(self, x, lengths):
    output, states = self.layer(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    whole, _ = pad_packed_sequence(output, total_length=x.shape[1])
    return pad_packed_sequence(output, batch_first=True, padding_value=-1), whole, states, output.data


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_a_packed_sequence_has_its_lengths_as_data(name):
    model = model_of(over_lengths, layer=LAYERS[name]())
    module = imported(
        model, shapes=SHAPES | {"lengths": ("a",)}, dtypes={"lengths": "int64"}, domain=DOMAIN, fallback=False
    )
    assert_matches(module, model, torch.randn(3, 9, 3), torch.tensor([2, 7, 4]))
    assert_matches(module, model, torch.randn(1, 1, 3), torch.tensor([1]))
    with pytest.raises(nox.InputError, match="lengths from 1"):
        module(torch.randn(2, 4, 3), torch.tensor([0, 4]))


def test_torch_compile_says_that_it_leaves_a_packed_sequence_to_torch():
    torch._dynamo.reset()
    model, inputs = model_of(over_lengths, layer=LAYERS["gru"]()), (torch.randn(2, 3, 3), torch.tensor([2, 3]))
    with torch.no_grad(), pytest.warns(UserWarning, match="PackedSequence in eager torch"):
        compiled = torch.compile(model, backend="nox", options={"backend": "reference"})
        torch.testing.assert_close(compiled(*inputs), model(*inputs))


def test_a_sequence_that_was_packed_outside_the_model_is_refused():
    model = model_of(lambda self, data, sizes: self.layer(PackedSequence(data, sizes))[1], layer=nn.LSTM(3, 4))
    with pytest.raises(nox.UnsupportedError, match="call pack_padded_sequence in forward"):
        nox.from_torch(model, (torch.randn(3, 3), torch.tensor([2, 1])))
