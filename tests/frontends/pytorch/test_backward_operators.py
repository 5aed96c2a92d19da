"""Under `torch.compile`, the backward pass of each common layer is nox's own, and is traced once for all sizes."""

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.nn import functional as T

import nox
from tests.frontends.pytorch.autograd_support import assert_as_eager, compiled, leaves
from tests.frontends.pytorch.support import model_of


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    counters.clear()


def assert_traced_once(function, *calls):
    fast = compiled(function, True)
    for inputs in calls:
        assert_as_eager(fast, function, *inputs)
    assert counters["stats"]["unique_graphs"] == 1


def several(*layers):
    return model_of(lambda self, x: [layer(x) for layer in self.layers], layers=nn.ModuleList(layers)).train()


IMAGE_LAYERS = {
    "convs": lambda: several(
        nn.Conv2d(4, 6, (3, 2), 2, 1, groups=2, padding_mode="replicate"),
        nn.ConvTranspose2d(4, 2, 3, 2, 1, 1, bias=False),
        nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 3, 2, dilation=2, padding=1, padding_mode="reflect")),
    ),
    "pools": lambda: several(
        nn.MaxPool2d(3, 2, 1),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.AdaptiveAvgPool2d((2, 3)),
        nn.AdaptiveMaxPool2d(2),
    ),
    "norms": lambda: several(nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True)),
    "resizing": lambda: several(
        nn.Upsample(scale_factor=2), nn.Upsample(scale_factor=1.5, mode="bilinear"), nn.Upsample((5, 4), mode="bicubic")
    ),
}


@pytest.mark.parametrize("kind", IMAGE_LAYERS)
def test_image_layers(kind):
    assert_traced_once(IMAGE_LAYERS[kind]().double(), leaves((3, 4, 13, 11)), leaves((2, 4, 9, 10)))


def test_an_empty_batch():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AvgPool2d(2)).double()
    assert_as_eager(compiled(model), model, *leaves((0, 3, 6, 6)))


FUNCTIONS = {
    "windows": lambda x: x.unfold(0, 3, 2),
    "shrinking": lambda x: T.softshrink(x) + T.hardshrink(x),
    "masked scatter": lambda x: x.masked_scatter(x > 0, x.exp()),
    "distances": lambda x: torch.cdist(x, x[1:].cos()),
    "sampling": lambda x: T.grid_sample(x[None, None], x[None, None, :, :2], align_corners=False),
    "a computed factor": lambda x: T.interpolate(x[None], scale_factor=x.shape[0] / 4, mode="linear"),
}


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_functions(kind):
    assert_traced_once(FUNCTIONS[kind], leaves((7, 5)), leaves((9, 4)))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Embedding(5, 3, padding_idx=-2),
        lambda: nn.Embedding(5, 3, scale_grad_by_freq=True),
        lambda: nn.EmbeddingBag(5, 3, mode="mean", padding_idx=1),
    ],
)
def test_embeddings(layer):
    assert_traced_once(layer().double(), [torch.randint(5, (4, 6))], [torch.randint(5, (3, 7))])


@pytest.mark.parametrize("masking", ["causal", "padding", "learnt"])
def test_attention(masking):
    def function(q, k, bias):
        mask = {"causal": None, "padding": bias > -1, "learnt": bias}[masking]
        return T.scaled_dot_product_attention(q, k, k, mask, is_causal=mask is None, enable_gqa=True)

    calls = (leaves((3, 4, n, 8), (3, 2, n, 8), (3, 1, 1, n), dtype=torch.float32) for n in (5, 7))
    assert_traced_once(function, *calls)


RECURRENT = {
    "lstm": lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True),
    "last state": lambda: model_of(lambda self, x: self.gru(x)[1], gru=nn.GRU(3, 4)),
    "all dropped": lambda: nn.LSTM(3, 4, 2, dropout=1.0),
}


@pytest.mark.parametrize("kind", RECURRENT)
def test_recurrent_layers(kind):
    assert_traced_once(RECURRENT[kind]().double(), leaves((5, 2, 3)), leaves((4, 6, 3)))


def test_a_gradient_that_nox_cannot_build_runs_in_torch(monkeypatch):
    def refuse(*_):
        raise nox.UnsupportedError("it has no gradient")

    monkeypatch.setattr("nox.frontends.pytorch.operators.whole_gradients.gradients_of", refuse)
    model = nn.GRU(3, 4).double()
    with pytest.warns(UserWarning, match=r"nox\.gradients.*it has no gradient"):
        assert_as_eager(compiled(model, fallback=True), model, *leaves((5, 2, 3)))


@pytest.mark.parametrize("transform", [torch.func.grad, lambda f: lambda x: torch.func.jvp(f, (x,), (x.cos(),))])
def test_gradients_taken_inside_the_graph(transform):
    def function(x):
        return transform(lambda x: T.interpolate(x.sin(), scale_factor=2.0).square().sum())(x)

    x = torch.randn(2, 3, 4)
    torch.testing.assert_close(compiled(function, fallback=True)(x), function(x))


def test_a_bag_that_scales_by_frequency_keeps_torchs_formula():
    model = nn.EmbeddingBag(5, 3, scale_grad_by_freq=True).double()
    with pytest.warns(UserWarning, match="embedding_bag"):
        assert_as_eager(compiled(model, fallback=True), model, torch.randint(5, (4, 6)))
