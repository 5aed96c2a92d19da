import functools

import pytest
import torch
from torch import nn

import nox
from tests.frontends.pytorch.support import model_of


@pytest.fixture(autouse=True)
def domains(monkeypatch):
    """The ranges of each graph that gets compiled."""
    found, compile = [], nox.compile

    @functools.wraps(compile)
    def watched(graph, **options):
        found.append(graph.domain.ranges)
        return compile(graph, **options)

    monkeypatch.setattr(nox, "compile", watched)
    torch.compiler.reset()
    with torch.no_grad():
        yield found


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="nox", dynamic=dynamic, options={"backend": "reference", **options})


def test_a_domain_with_no_bounds_doubles(domains):
    model = nn.Linear(3, 2)
    fast = compiled(model)
    for n in range(1, 20):
        torch.testing.assert_close(fast(x := torch.randn(n, 3)), model(x))
    assert [[high for _, high in each.values()] for each in domains] == [[], [2], [4], [8], [16], [32]]


def test_bounds_come_from_the_options(domains):
    fast = compiled(lambda x: x.cumsum(0), True, shapes={"x": ("n",)}, domain={"n": (1, 9)})
    for n in (2, 9):
        torch.testing.assert_close(fast(x := torch.randn(n)), x.cumsum(0))
    assert domains == [{"n": (1, 9)}]
    with pytest.raises(nox.DomainError, match="n is 10"):
        fast(torch.ones(10))


def test_bounds_come_from_torch(domains):
    torch._dynamo.mark_dynamic(x := torch.randn(3), 0, min=2, max=50)
    torch.testing.assert_close(compiled(lambda x: x.exp())(x), x.exp())
    assert domains == [{"x_dim0": (2, 50)}]


def test_numbers_may_change_from_call_to_call():
    fast, x = compiled(lambda x, n, scale: x * n + scale, True), torch.randn(3)
    for n, scale in ((5, 0.5), (-7, 1.5), (100, -2.0), (0, 3.0)):
        torch.testing.assert_close(fast(x, n, scale), x * n + scale)


@pytest.mark.parametrize("freeze", [False, True])
def test_changed_weights_are_seen(freeze, domains):
    model, x = nn.Linear(3, 2), torch.randn(2, 3)
    fast = compiled(model, freeze=freeze, backend="c")
    for _ in range(3):
        torch.testing.assert_close(fast(x), model(x))
        (model.weight if freeze else model.weight.data).mul_(2)
    assert len(domains) == 1 + freeze


def test_mutations_attention_and_strides_survive_a_graph_break():
    def forward(self, x):
        self.calls += 1
        y = nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True).contiguous().transpose(1, 2) * 2
        torch._dynamo.graph_break()
        return y.transpose(1, 2).view(-1) * self.calls

    model, x = model_of(forward, calls=torch.tensor(0)), torch.randn(2, 2, 3, 4)
    once, fast = model(x), compiled(model)
    torch.testing.assert_close([fast(x), fast(x), model.calls], [2 * once, 3 * once, torch.tensor(3)])


def test_random_numbers_follow_torchs_generator_across_graph_breaks_and_calls():
    @torch.compile(backend="nox")
    def noise(x):
        first = torch.randn_like(x)
        torch._dynamo.graph_break()
        return torch.cat([first, torch.randn_like(x), torch.randn_like(x)])

    def draws(seed):
        torch.manual_seed(seed)
        return torch.cat([noise(torch.ones(20)), noise(torch.ones(20))])

    assert torch.equal(draws(1), draws(1))
    assert len(torch.cat([draws(1), draws(2)]).unique()) == 240
