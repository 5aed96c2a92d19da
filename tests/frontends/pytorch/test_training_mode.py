"""`from_torch` refuses a model that was left in training mode. One that asks for dropout in eval mode gets it."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as T
from torch.utils import _pytree as pytree

import nox
from tests.frontends.pytorch.support import assert_matches, imported, model_of

LAYERS = {
    "dropout": nn.Dropout,
    "dropout1d": nn.Dropout1d,
    "alpha": nn.AlphaDropout,
    "rrelu": nn.RReLU,
    "batch norm": lambda: nn.BatchNorm1d(4),
    "instance norm": lambda: nn.InstanceNorm1d(4, track_running_stats=True),
    "attention": lambda: model_of(lambda self, x: self.mha(x, x, x)[0], mha=nn.MultiheadAttention(4, 2, 0.5)),
    "lstm": lambda: nn.LSTM(4, 4, 2, dropout=0.5),
}


def run_compiled(model, x):
    torch.compiler.reset()
    with torch.no_grad(), torch._dynamo.config.patch(allow_rnn=True):
        return torch.compile(model, backend="nox", options={"backend": "reference"})(x)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_in_training_mode_is_refused(layer):
    with pytest.raises(Exception, match=r"in training mode.*model\.eval\(\)"):
        nox.from_torch(LAYERS[layer]().train(), torch.ones(2, 4, 4))


@pytest.mark.parametrize("layer", LAYERS)
def test_torch_compile_runs_a_layer_in_training_mode(layer):
    torch.manual_seed(0)
    model, x = LAYERS[layer](), torch.randn(2, 4, 4)
    trained, expected = (pytree.tree_leaves(y)[0] for y in (run_compiled(model.train(), x), model(x)))
    if "norm" in layer:
        torch.testing.assert_close(trained, expected)
    assert trained.shape == expected.shape and not trained.allclose(pytree.tree_leaves(model.eval()(x))[0])


@pytest.mark.parametrize("draw", [lambda: torch.rand(()), np.random.rand])
def test_a_branch_on_a_random_number_in_training_is_refused(draw):
    model = model_of(lambda self, x: x if self.training and draw() < 0.5 else -x)
    with pytest.raises(nox.UnsupportedError, match=r"in training mode.*model\.eval\(\)"):
        nox.from_torch(model.train(), torch.ones(2))


def test_layers_that_work_alike_in_both_modes_are_taken():
    model, x = nn.Sequential(nn.Dropout(0), nn.BatchNorm1d(4, track_running_stats=False)), torch.randn(3, 4)
    assert_matches(imported(model, x), model, x)
    torch.testing.assert_close(run_compiled(model, x), model(x))


def test_a_model_in_eval_mode_may_ask_for_dropout_and_batch_statistics():
    def forward(self, x):
        return T.dropout(x.new_ones(1000), 0.75), T.batch_norm(x, self.mean, self.variance, training=True)

    model, x = model_of(forward, mean=torch.zeros(4), variance=torch.ones(4)), torch.randn(3, 4)
    module = imported(model, x, fallback=False)
    dropped, normalised = module(x).values()
    assert set(dropped.tolist()) == {0, 4} and 200 < dropped.count_nonzero() < 300
    torch.testing.assert_close(normalised, model(x)[1])
    torch.testing.assert_close([module.state["mean"], module.state["variance"]], [model.mean, model.variance])
