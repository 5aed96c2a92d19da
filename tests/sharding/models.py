"""Small models to split, and the comparison of several ranks with one process."""

import torch
from torch import nn
from torch.nn import functional

import nox


class Block(nn.Module):
    def __init__(self, width, heads, shared):
        super().__init__()
        self.heads, self.shared, self.size = heads, shared, width // heads
        self.q, self.out = nn.Linear(width, width), nn.Linear(width, width)
        self.kv = nn.Linear(width, 2 * shared * self.size)
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        y = self.norms[0](x)
        q, k, v = (z.unflatten(-1, (-1, self.size)).transpose(1, 2) for z in (self.q(y), *self.kv(y).chunk(2, -1)))
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norms[1](x))))


class Transformer(nn.Module):
    def __init__(self, width=96, heads=6, shared=3, layers=2, vocabulary=501):
        super().__init__()
        self.table = nn.Embedding(vocabulary, width)
        self.blocks = nn.Sequential(*(Block(width, heads, shared) for _ in range(layers)))

    def forward(self, ids):
        return self.blocks(self.table(ids)) @ self.table.weight.T / 8


def conv_net():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 16, 3, stride=2), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5)),
    )


TOKENS = {"batch": (1, 4), "length": (1, 32)}


def transformer_graph(**sizes):
    model, example = Transformer(**sizes).eval(), (torch.zeros(2, 5, dtype=torch.int64),)
    return nox.from_torch(model, example, shapes={"ids": ("batch", "length")}, domain=TOKENS)


def conv_graph():
    shapes = {"input": ("batch", 3, 24, 24)}
    return nox.from_torch(conv_net().eval(), (torch.zeros(2, 3, 24, 24),), shapes=shapes, domain={"batch": (1, 8)})


def assert_as_one_process(mesh, graph, calls, tolerance=1e-5, **options):
    """Returns the module of several ranks."""
    split = nox.compile(graph, mesh=mesh, **options)
    whole = nox.compile(graph, backend="reference")
    for inputs in calls:
        torch.testing.assert_close(dict(split(*inputs)), dict(whole(*inputs)), rtol=tolerance, atol=tolerance)
        torch.testing.assert_close(dict(split.state), dict(whole.state), rtol=tolerance, atol=tolerance)
    return split


def kinds(plan):
    return [each.kind for each in plan.collectives]
