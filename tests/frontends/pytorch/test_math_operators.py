import math

import pytest
import torch
from torch.ao import quantization

import nox
from tests.frontends.pytorch.support import assert_matches, imported, model_of

prims = torch.ops.prims


def of_a_scalar(x):
    s = x[0, 0]
    return (
        s.sum(0), s.mean([-1]), s.prod(0), s.amax(0), s.max(0), s.argmin(0, True), s.any(0), s.var(0, False), s.topk(1),
        s.logsumexp(0), s.cumsum(0), s.cumprod(-1), s.sort(), s.softmax(0), s.log_softmax(0), s.cummax(0), s.median(0),
        s.logcumsumexp(0), s.norm(dim=0),
    )  # fmt: skip


def wrapping(x):
    a, b, c = ((x * 50).long().to(dtype) for dtype in (torch.int8, torch.uint8, torch.int32))
    return (
        a & 0xFF, c * 2654435761, b + -1, 300 - a, a // 301, a % 301, torch.add(a, 100, alpha=3), a + x.shape[0] * 100,
        c.long() * 0x9E3779B97F4A7C15, b.masked_fill(x > 0, -1), torch.full_like(b, -1), a.gcd(c[0]),
        c.lcm(b),
    )  # fmt: skip


def fake_quantisation(x):
    scales, zeros = torch.linspace(0.01, 0.1, 6), torch.arange(6, dtype=torch.int32)
    return (
        torch.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 15),
        torch.fake_quantize_per_tensor_affine(x, scales[:1], zeros[2:3], -128, 127),
        torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, 0, 31),
        torch.fake_quantize_per_channel_affine(x, scales, zeros + 0.3, 1, 0, 31),
        torch._fake_quantize_learnable_per_tensor_affine(x, scales[3:4], zeros[3:4] + 0.6, 0, 31),
        torch._fake_quantize_learnable_per_channel_affine(x, scales, zeros - 1.4, 1, 0, 31),
    )


FAMILIES = {
    "of a scalar": of_a_scalar,
    "wrapping": wrapping,
    "pointwise": lambda x: (
        x[0].masked_fill(x > 0, 1), x.erfc(), x.tanh().erfinv(), torch.special.ndtri(x.sigmoid()), x.lgamma(),
        x.hypot(x[0, 0].double()), x.copysign(-0.0), x.fmax(x.log()), x.ldexp(x.int()), x.ldexp(x), x.frexp(),
        x.isclose(x.round(), 0.1, 0.2), x.log().isclose(x.log(), equal_nan=True), x.int().isclose(x.round().int()),
        (torch.add(x.double(), 0.1, alpha=3) - x) * 1e6, x.log().angle(),
    ),
    "ordering": lambda x: (
        x.median(), x.log().nanmedian(), x.median(0), x.kthvalue(2), x.round().mode(), x.cummax(0), x.log().cummin(1),
        (x * 200).logcumsumexp(0), torch.cdist(x, x * 2, 1), torch.pdist(x), x.quantile(0.3, 0),
    ),
    "counting": lambda x: (
        x.round().unique(), x.round().unique(return_counts=True), (x > 0).unique(return_inverse=True, dim=1),
        x.sign().unique_consecutive(return_inverse=True), x.sign().unique_consecutive(dim=1), x.histc(4),
        x.argmax(1).bincount(minlength=3), torch.isin(x.round(), x[0].ceil()), (x > 1).nonzero_static(size=4),
        torch.isin(x.round().log(), x.repeat(1, 9).ceil().log(), invert=True),
    ),
    "foreach": lambda x: (
        torch._foreach_add([x, x.int()], [x, x.int()], alpha=2), torch._foreach_mul([x, x.int()], [2, 0.5]),
        torch._foreach_norm([x, x[0]], 1), torch._foreach_addcdiv([x], [x], [x.exp()], 0.5), torch._foreach_exp([x]),
        torch._foreach_pow(2, [x]), torch._foreach_lerp([x], [x * x], 0.25), torch._foreach_div([x], x[0, 0]),
    ),
    "prims": lambda x: (
        prims.div((x * 9).int(), 2), prims.erf_inv(x.tanh()), prims.sum(x, [0]), prims.var(x, [1], 0), prims.fill(x, 2),
        prims.where(x > 0, x, -x), prims.iota(4, start=1, step=3, dtype=torch.int8, device="cpu", requires_grad=False),
    ),
    "fake quantisation": fake_quantisation,
}  # fmt: skip


@pytest.mark.parametrize("family", FAMILIES)
def test_operators_match_eager_torch(family):
    model = model_of(lambda self, x: FAMILIES[family](x))
    module = imported(model, shapes={"x": ("n", 6)}, domain={"n": (2, 9)}, max_data_dim=8, fallback=False)
    for n in (2, 9):
        assert_matches(module, model, torch.randn(n, 6, generator=torch.Generator().manual_seed(n)))


def test_histograms_match_eager_torch():
    def histograms(x):
        weighted = x.histogram(3, range=(-1, 1), weight=x * x, density=True)
        return *x.histogram(4), *weighted, *x.histogram(torch.tensor([-9.0, 0, 0.5, 1]))

    x = torch.cat([torch.randn(50), torch.tensor([-1, 0.5, 1])])
    compiled = torch.compile(histograms, backend="nox", fullgraph=True, options={"fallback": False})
    torch.testing.assert_close(compiled(x), histograms(x))


@pytest.mark.parametrize("make", ["default_fused_act_fake_quant", "default_fused_per_channel_wt_fake_quant"])
@pytest.mark.parametrize("observes", [False, True])
def test_a_fused_observer_quantises_and_keeps_its_averages_as_in_torch(make, observes):
    first, *later = torch.randn(4, 3, 8, generator=torch.Generator().manual_seed(0))
    model = getattr(quantization, make)().eval()
    model(first)
    model.enable_observer(observes)
    module = imported(model, (first,), fallback=False)
    for x in later:
        assert_matches(module, model, x * 3)


DRAWS = {  # each with its mean and its standard deviation
    "randint": (lambda x: torch.randint(-2, 4, x.shape), 0.5, math.sqrt(35 / 12)),
    "randint_like": (lambda x: torch.randint_like(x, 2), 0.5, 0.5),
    "random": (lambda x: torch.ops.aten.random(x.to(torch.uint8)), 127.5, 73.9),
    "randperm": (lambda x: torch.randperm(x.shape[0]).diff() > 0, 0.5, 0.5),
    "multinomial": (lambda x: torch.tensor([1.0, 0, 3, 0]).multinomial(x.shape[0], True), 1.5, math.sqrt(0.75)),
    "multinomial of one": (lambda x: (x[:, None] + torch.tensor([1.0, 0, 3])).multinomial(1), 1.5, math.sqrt(0.75)),
    "second without replacement": (
        lambda x: (x[:, None] + torch.tensor([1.0, -0.0, 3])).multinomial(2)[:, 1], 0.5, math.sqrt(0.75),
    ),
    "bernoulli": (lambda x: (x + 0.1).bernoulli(), 0.1, 0.3),
    "bernoulli of a number": (lambda x: x.int().bernoulli_(0.1), 0.1, 0.3),
    "uniform": (lambda x: x.clone().uniform_(1, 3), 2, math.sqrt(1 / 3)),
    "normal": (lambda x: torch.normal(x + 1, 2.0), 1, 2),
    "normal in place": (lambda x: x.clone().normal_(1, 2), 1, 2),
    "log_normal": (lambda x: x.clone().log_normal_(1, 2).log(), 1, 2),
    "exponential": (lambda x: x.clone().exponential_(4), 0.25, 0.25),
    "geometric": (lambda x: x.long().geometric_(0.25), 4, math.sqrt(12)),
    "cauchy": (lambda x: x.clone().cauchy_(1, 2) > 3, 0.25, math.sqrt(3 / 16)),
}  # fmt: skip


@pytest.mark.parametrize("name", DRAWS)
def test_each_call_draws_anew_from_torchs_distribution(name):
    draw, mean, deviation = DRAWS[name]
    x = torch.zeros(20000)
    torch.manual_seed(0)
    compiled = torch.compile(draw, backend="nox", fullgraph=True, options={"backend": "reference", "fallback": False})
    drawn = compiled(x)
    assert (drawn.shape, drawn.dtype) == (draw(x).shape, draw(x).dtype)
    assert drawn.double().mean() == pytest.approx(mean, abs=0.03 * deviation)
    assert drawn.double().std() == pytest.approx(deviation, rel=0.05)
    assert not torch.equal(compiled(x), drawn)
    torch.manual_seed(0)
    assert torch.equal(compiled(x), drawn)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("weights", [[0.0, 0.0], [2.0, -1.0], [1.0, math.nan], [1.0, math.inf]])
def test_multinomial_refuses_the_weights_that_torch_refuses(weights, count):
    module = imported(model_of(lambda self, x: x.multinomial(count)), (torch.ones(2),))
    with pytest.raises(nox.InputError, match="weights of multinomial"):
        module(torch.tensor(weights))
