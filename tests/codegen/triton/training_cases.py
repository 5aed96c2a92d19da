"""Small models whose steps have every kind of update: after a matmul, a reduction, a scatter, a conv and a loop."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from tests.training.support import Classifier, Twins, adam


class Transformer(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.words, self.places = nn.Embedding(80, 32), nn.Parameter(torch.randn(24, 32))
        self.qkv, self.out, self.dropout = nn.Linear(32, 96, bias=False), nn.Linear(32, 32), dropout
        self.mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 72), nn.GELU(), nn.Dropout(dropout), nn.Linear(72, 32))

    def forward(self, ids, labels):
        x = self.words(ids) / 4 + self.places[: ids.shape[1]]
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return F.cross_entropy(F.linear(x + self.mlp(x), self.words.weight / 4).flatten(0, 1), labels.flatten())


class Adapted(nn.Module):
    """A frozen layer with LoRA's two thin matrices beside it."""

    def __init__(self, before, after):
        super().__init__()
        self.base = nn.Linear(before, after).requires_grad_(False)
        self.down, self.up = nn.Linear(before, 4, bias=False), nn.Linear(4, after, bias=False)

    def forward(self, x):
        return self.base(x) + 2 * self.up(self.down(x))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.lstm, self.head = nn.Embedding(80, 8), nn.LSTM(8, 20, batch_first=True), nn.Linear(20, 80)

    def forward(self, ids, labels):
        return F.cross_entropy(self.head(self.lstm(self.words(ids))[0]).flatten(0, 1), labels.flatten())


def conv_net():
    return Classifier(
        *(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(8, 16, 3, 2, 1), nn.Tanh(), nn.Conv2d(16, 8, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    )


def momentum(model):
    """Unlike Adam, it shows the size of each gradient."""
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


@dataclass
class Training:
    model: Callable
    batch: Callable
    shapes: dict
    domain: dict
    sizes: list
    optimizer: Callable = momentum

    def batches(self):
        return [self.batch(*size) for size in self.sizes]

    def twins(self, **options):
        example = self.batches()[0]
        return Twins(self.model(), example, self.optimizer, shapes=self.shapes, domain=self.domain, **options)


def tokens(batch, length):
    return torch.randint(80, (2, batch, length)).unbind()


TOKENS = dict.fromkeys(("ids", "labels"), ("b", "t"))
TRAININGS = {
    "transformer": Training(Transformer, tokens, TOKENS, {"b": (1, 4), "t": (2, 24)}, [(3, 19), (1, 2)], adam),
    "conv net": Training(
        conv_net,
        lambda batch, side: (torch.randn(batch, 3, side, side), torch.randint(8, (batch,))),
        {"x": ["b", 3, "s", "s"], "labels": ["b"]},
        {"b": (2, 4), "s": (8, 16)},
        [(3, 11), (2, 8)],
    ),
    "lstm": Training(Tagger, tokens, TOKENS, {"b": (1, 4), "t": (1, 6)}, [(3, 3), (1, 1)]),
    "lora": Training(
        lambda: Classifier(Adapted(32, 136), nn.SiLU(), Adapted(136, 40)),
        lambda batch: (torch.randn(batch, 32), torch.randint(40, (batch,))),
        {"x": ["b", 32], "labels": ["b"]},
        {"b": (1, 600)},
        [(37,), (1,)],
        adam,
    ),
}
