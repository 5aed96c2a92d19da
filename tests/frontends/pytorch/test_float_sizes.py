import math

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

import nox
from nox.frontends.pytorch.dynamo import compile_graph
from tests.frontends.pytorch.support import assert_matches, imported, model_of

SIZES = [(2, 2), (3, 10), (7, 64), (5, 90), (40, 125), (9, 170), (64, 200)]
DOMAIN = {"h": (2, 64), "w": (2, 200)}


def fitted(x):
    scale = 48 / torch.sym_max(*x.shape)
    return x.new_ones([math.floor(n * scale + 0.5) for n in x.shape])


def resized(x):
    """As vision transformers stretch their position embeddings."""
    table, factors = torch.arange(49.0).view(1, 1, 7, 7) / 49, [(n + 0.1) / 7 for n in x.shape]
    stretched = F.interpolate(table, scale_factor=factors, mode="bicubic")
    return x + stretched[0, 0], F.interpolate(x[None], scale_factor=49 / x.shape[1], mode="nearest-exact")


FUNCTIONS = {
    "computed factor": resized,
    "slices": lambda x: (x[:, : round(x.shape[1] / 4)], x[:, math.floor(x.shape[1] * 0.7) :] * 2),
    "int": lambda x: (x[:, : int(x.shape[1] * 0.3)], x.new_ones(int(x.shape[1] ** (1 / 3)), int(math.sqrt(x.numel())))),
    "power of two": lambda x: F.pad(x, (0, 2 ** math.ceil(math.log2(x.shape[1])) - x.shape[1])),
    "two dims": fitted,
    "decimals": lambda x: x.new_ones(math.ceil(round(x.shape[1] * 0.015, 2) * 100)),
    "linspace": lambda x: (
        x * torch.linspace(0, x.shape[0] / 3, x.shape[1]) + torch.logspace(0, 1, steps=x.shape[0])[:, None]
    ),
    "scale factor": lambda x: F.interpolate(F.interpolate(x[None, None], scale_factor=0.7), scale_factor=1.9).flatten(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_sizes_computed_in_floats_are_right_over_the_domain_from_one_trace(name):
    model = model_of(lambda self, x: FUNCTIONS[name](x))
    graph = nox.from_torch(model, shapes={"x": ("h", "w")}, domain=DOMAIN)
    module = nox.compile(graph, backend="reference")
    for size in SIZES:
        assert_matches(module, model, torch.randn(size))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_torch_compile_needs_no_graph_for_each_such_size(name):
    torch._dynamo.reset()
    counters.clear()
    compiled = torch.compile(FUNCTIONS[name], backend=compile_graph, dynamic=True, options={"backend": "reference"})
    for size in SIZES[2:]:
        x = torch.randn(size)
        torch.testing.assert_close(compiled(x), FUNCTIONS[name](x))
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("holds", [lambda h, w: int(w * 0.7) >= 63, lambda h, w: math.floor(h * (48 / w)) > 3])
def test_a_branch_on_a_rounded_size_is_taken_where_python_takes_it(holds):
    model = model_of(lambda self, x: x + 1 if holds(*x.shape) else -x)
    module = imported(model, shapes={"x": ("h", "w")}, domain=DOMAIN)
    for size in [(2, 90), (2, 91), (2, 24), (2, 25), (7, 84), (7, 85)]:
        assert_matches(module, model, torch.ones(size))


@pytest.mark.parametrize(("is_in_place", "sizes"), [(True, (2, 100)), (False, [13, 90])])
def test_a_model_that_needs_dynamo_keeps_its_weights_and_state(is_in_place, sizes):
    def forward(self, x):
        more = self.layer(x[: int(len(x) * 0.7)]).sum(0)
        if is_in_place:
            return self.total.add_(more) * 2
        self.total = self.total + more
        return self.total * 2

    model = model_of(forward, layer=torch.nn.Linear(3, 2), total=torch.zeros(2))
    module = imported(model, shapes={"x": ("n", 3)}, domain={"n": sizes})
    for n in (90, 13):
        assert_matches(module, model, torch.randn(n, 3))


def test_tokens_become_the_largest_square_that_they_fill():
    model = model_of(lambda self, x: x[: int(len(x) ** 0.5) ** 2].view(int(math.sqrt(len(x))), -1).T * 2)
    module = imported(model, shapes={"x": ("n",)}, domain={"n": (4, 1024)})
    for n in (90, 100, 701):
        assert_matches(module, model, torch.randn(n))


def test_modules_that_differ_in_their_scale_factor_share_a_compiled_forward():
    torch._dynamo.reset()
    for factor in (2, 3, 0.7):
        model = torch.nn.Upsample(scale_factor=factor)
        compiled = torch.compile(model, backend=compile_graph, options={"backend": "reference"})
        for size in SIZES[2:4]:
            x = torch.randn(1, 2, *size)
            torch.testing.assert_close(compiled(x), model(x))
