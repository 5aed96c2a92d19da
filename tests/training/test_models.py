"""What a model tells autograd, a step does too, or else it refuses the model."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, parametrize, rnn
from torch.utils.checkpoint import checkpoint

import nox
import nox.training
from tests.training.support import ROWS, Classifier, Twins, rows


def sgd(model):
    """Unlike Adam, it shows the size of each gradient."""
    return torch.optim.SGD(model.parameters(), lr=0.3)


def follows_eager(model, tolerance=1e-5, **options):
    twins = Twins(
        model, rows(6), sgd, **(ROWS | {"domain": {"n": (2, 9)}, "backend": "reference"} | options), fallback=False
    )
    twins.train([rows(7), rows(3), rows(5)], tolerance)


class Around(nn.Module):
    """A function of the model and its hidden values, between two layers."""

    def __init__(self, function, **members):
        super().__init__()
        self.first, self.middle, self.last, self.function = nn.Linear(12, 8), nn.Linear(8, 8), nn.Linear(8, 5), function
        self.register_buffer("seen", torch.ones(8))
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x, labels):
        return F.cross_entropy(self.last(self.function(self, self.first(x))), labels)


def without_gradients(m, h):
    with torch.no_grad():
        scale, same, flipped = m.middle(h).abs().mean(), h.float(), m.middle.weight.T
        with torch.enable_grad():
            inner = m.middle(h)
        shifted = inner + 1
    return h / scale + same * inner + shifted @ flipped


def with_statistics(m, h):
    with torch.no_grad():
        m.seen.mul_(0.5).add_(h.mean(0))
    return h * m.seen.clone()


def in_inference_mode(m, h):
    with torch.inference_mode():
        target = m.middle(h)
    return h * target.clone()


def with_writes(m, h):
    h = h.clone()
    h[:, :2] = h[:, 2:4].detach() * 2
    h[:, 5].mul_(3)
    return h * h.data


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.strength * grad, None


class Signs(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.sign()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        passed = grad.clone()
        passed[ctx.saved_tensors[0].abs() > 1] = 0
        return passed.clamp(-0.01, 0.01)


class Several(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        ctx.save_for_backward(y := (x + bias).exp())
        ctx.mark_non_differentiable(peak := x.amax())
        return y, x.argmax(1), x.sum(1), peak

    @staticmethod
    def backward(ctx, of_y, of_index, of_sum, of_peak):
        assert ctx.needs_input_grad == (True, True)
        both = of_y * ctx.saved_tensors[0] * 2 + of_sum[:, None] / of_y.shape[0]
        return both, both


def several(m, h):
    y, index, total, peak = Several.apply(h, m.middle.bias)
    return (y + total[:, None] + index[:, None]) * peak / 20


reverse = Reversal.apply


def twice(m, h):
    """The second call of each operator takes its traced result from the first."""
    for _ in range(3):
        h = reverse(m.middle(h).relu_(), 0.5)
    return h


def layer_drop(p, draw=lambda: torch.rand([])):
    return lambda m, h: h if draw() < p else m.middle(h)


def in_autocast(m, h):
    with torch.autocast("cpu", torch.bfloat16):
        with torch.no_grad():
            scale = m.middle(h).abs().mean()
        return (m.middle(h) / scale).float()


def logging(m, h):
    m.latest = h.detach()
    return h


FOLLOWED = {
    "an attribute for a log": logging,
    "no_grad": without_gradients,
    "no_grad and a write": with_statistics,
    "inference_mode": in_inference_mode,
    "a parameter that is read but gets no gradient": lambda m, h: h * m.middle(h).detach(),
    "detach and data": lambda m, h: h * h.detach() + m.middle(h.data) * m.middle.bias.data,
    "detach and writes": with_writes,
    "item": lambda m, h: h * h.mean().item(),
    "tensor": lambda m, h: h * torch.tensor(h) * h.new_tensor(h),
    "len": lambda m, h: m.middle(h) / len(h),
    "reversal": lambda m, h: reverse(h, 2.0) + reverse(h, 0.25) * h,
    "reversal in layers": twice,
    "straight through": lambda m, h: F.linear(Signs.apply(h), Signs.apply(m.middle.weight)),
    "several results": several,
    "checkpoint": lambda m, h: checkpoint(m.middle, h, use_reentrant=False).tanh(),
    "reentrant checkpoint": lambda m, h: checkpoint(m.middle, h, use_reentrant=True).tanh(),
    "no layer drop": layer_drop(0.0),
    "cond": lambda m, h: torch.cond(h.sum() > 0, lambda h: h * h.detach(), lambda h: h.sin(), (h,)),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("name", FOLLOWED)
def test_gradients_flow_as_in_autograd(name):
    follows_eager(Around(FOLLOWED[name]))


def test_a_custom_backward_runs_in_kernels():
    follows_eager(Around(several), 1e-4, backend="c")


def test_autocast():
    follows_eager(Around(in_autocast), 2e-2)


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight + weight.T


def parametrised():
    parametrize.register_parametrization(layer := nn.Linear(12, 12), "weight", Symmetric())
    return layer


def tied():
    first, second = nn.Linear(12, 12), nn.Linear(12, 12)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def by_hook(norm):
    """Its weight is a plain attribute, which could not be copied."""
    layer = norm(nn.Linear(12, 12))
    layer.weight = layer.weight.detach()
    return layer


def after_linear(*layers):
    return lambda: nn.Sequential(nn.Linear(12, 12), *layers)


LAYERS = {
    "batch norm with no momentum": after_linear(nn.BatchNorm1d(12, momentum=None)),
    "instance norm": after_linear(
        nn.Unflatten(1, (3, 4)), nn.InstanceNorm1d(3, affine=True, track_running_stats=True), nn.Flatten()
    ),
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(12, 12)),
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(12, 12)),
    "weight_norm by a hook": lambda: by_hook(nn.utils.weight_norm),
    "spectral_norm by a hook": lambda: by_hook(nn.utils.spectral_norm),
    "parametrize": parametrised,
    "tied": tied,
}


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("name", LAYERS)
def test_layers_that_compute_their_weights_or_keep_statistics(name):
    follows_eager(Classifier(LAYERS[name](), nn.Tanh(), nn.Linear(12, 5)))


def test_quantisation_aware_training():
    observer = quantization.FusedMovingAvgObsFakeQuantize()
    observer(torch.randn(4, 8))
    follows_eager(Around(lambda m, h: m.observer(h), observer=observer))


def test_an_embedding_with_sparse_gradients_and_padding():
    table = nn.Embedding(8, 8, padding_idx=2, sparse=True)
    follows_eager(Around(lambda m, h: h * m.table(h.argmax(1)), table=table))


def packed(m, h):
    lengths = torch.arange(h.shape[0]) % 4 + 1
    sequence = rnn.pack_padded_sequence(h.view(-1, 4, 2), lengths, batch_first=True, enforce_sorted=False)
    return rnn.pad_packed_sequence(m.rnn(sequence)[0], batch_first=True, total_length=4)[0].flatten(1)


def padded(m, h):
    return m.rnn(h.view(-1, 4, 2))[0].flatten(1)


@pytest.mark.parametrize(("kind", "function"), [(nn.LSTM, padded), (nn.GRU, packed), (nn.RNN, padded)])
def test_recurrent_layers(kind, function):
    follows_eager(Around(function, rnn=kind(2, 1, 2, batch_first=True, bidirectional=True)))


class Probe(nn.Module):
    """With a rate of 1, the weight is left with minus the factor that the layer gave each element."""

    def __init__(self, layer):
        super().__init__()
        self.weight, self.layer = nn.Parameter(torch.zeros(40, 10, 2, 2)), layer

    def forward(self, x):
        return (self.layer(self.weight + 1) * x).sum()


def stochastic_depth(x):
    return x * x.new_empty(x.shape[0], 1, 1, 1).bernoulli_(0.7).div_(0.7)


@pytest.mark.parametrize(
    "layer", [nn.Dropout(0.3), nn.Dropout2d(0.3), nn.AlphaDropout(0.3), nn.FeatureAlphaDropout(0.3), stochastic_depth]
)
def test_each_dropout_has_the_gradient_of_its_own_mask(layer):
    model, x = Probe(layer), torch.ones(40, 10, 2, 2)
    model(x).backward()
    step = nox.training.compile(model, torch.optim.SGD([model.weight], 1), (x,), backend="reference", fallback=False)
    loss = step(x)["loss"]
    step.write_back()
    is_kept, ones = model.weight != 0, layer(x)
    torch.testing.assert_close(-model.weight.unique(), model.weight.grad.unique().flip(0))
    torch.testing.assert_close(loss, torch.where(is_kept, ones.max(), ones.min()).sum())
    assert 0.45 < is_kept.float().mean() < 0.95


@pytest.mark.parametrize("function", [padded, packed])
def test_dropout_between_recurrent_layers(function):
    """Only a dropout of everything draws nothing."""
    follows_eager(Around(function, rnn=nn.LSTM(2, 2, 2, batch_first=True, dropout=1.0)))


class Spy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seen):
        ctx.seen = seen
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.seen.copy_(grad.sum(0))
        return grad, None


class Picky(Reversal):
    @staticmethod
    def backward(ctx, grad):
        return (grad if grad.sum() > 0 else -grad), None


def written_without_gradients(m, h):
    with torch.no_grad():
        h[:, 0] = 0
    return h


def cond_without_gradients(m, h):
    def branch(h):
        with torch.no_grad():
            scale = h.sum()
        return h * scale

    return torch.cond(h.sum() > 0, branch, torch.sin, (h,))


def with_lossy_saving(m, h):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.round(), lambda x: x):
        return m.middle(h)


def counting(m, h):
    m.calls += 1
    return h * m.calls


def hooked(register):
    register(model := Around(lambda m, h: m.middle(h)))
    return model


def aliased(alias):
    model = Around(lambda m, h: m.middle(h) @ m.other)
    model.other = alias(model.middle.weight)
    return model


def looked_up(table):
    return Around(lambda m, h: h * m.table(h.argmax(1)), table=table)


REFUSED = {
    "forward calls register_hook": lambda: Around(lambda m, h: (h.register_hook(torch.neg), h)[1]),
    "'middle' has a backward hook": lambda: hooked(lambda m: m.middle.register_full_backward_hook(print)),
    "'last.bias' has a hook": lambda: hooked(lambda m: m.last.bias.register_hook(torch.neg)),
    "'first.bias' has a hook": lambda: hooked(lambda m: m.first.bias.register_post_accumulate_grad_hook(print)),
    "grad_fn.register_prehook": lambda: Around(lambda m, h: (h.grad_fn.register_prehook(print), h)[1]),
    "saved_tensors_hooks": lambda: Around(with_lossy_saving),
    "forward changes .*calls": lambda: Around(counting, calls=0),
    "autograd's grad": lambda: Around(lambda m, h: torch.autograd.grad(h.sin().sum(), h, create_graph=True)[0]),
    "requires_grad off": lambda: Around(lambda m, h: m.middle.requires_grad_(False)(h)),
    "under no_grad": lambda: Around(written_without_gradients),
    r"through detach\(\) or .data": lambda: Around(lambda m, h: (h.data[:, 1:].clamp_(0, 1), h)[1]),
    "parameter 'middle.bias'": lambda: Around(lambda m, h: m.middle(h) + m.middle.bias.data.clamp_(0, 1)),
    "parameter 'table.weight'": lambda: looked_up(nn.Embedding(8, 8, max_norm=1)),
    "shares memory": lambda: aliased(lambda weight: nn.Parameter(weight.T)),
    "'other' shares memory": lambda: aliased(torch.detach),
    "outside forward": lambda: aliased(lambda weight: weight * 2),
    "as LayerDrop does": lambda: Around(layer_drop(0.1)),
    "from Python or NumPy": lambda: Around(layer_drop(0.1, random.random)),
    "stores its gradient": lambda: Around(lambda m, h: Spy.apply(h, m.seen)),
    "the backward of Picky": lambda: Around(lambda m, h: Picky.apply(h, 1)),
    "no_grad in a branch": lambda: Around(cond_without_gradients),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_a_step_cannot_follow_is_refused(message):
    model = REFUSED[message]()
    with pytest.raises(nox.UnsupportedError, match=message):
        nox.training.compile(model, sgd(model), rows(6), backend="reference")
    assert torch.is_grad_enabled() and not torch.overrides._get_current_function_mode_stack()
    assert "apply" not in vars(torch.autograd.function._SingleLevelFunction)
