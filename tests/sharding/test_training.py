"""A step on several ranks trains as torch does in one process, on the whole batch."""

import pytest
import torch
from torch import nn

import nox.sharding.partition
from tests.sharding.models import TOKENS, Transformer, conv_net, kinds
from tests.sharding.team import on_ranks
from tests.training.support import ROWS, Classifier, Twins, adam, perceptron, rows


class LanguageModel(Transformer):
    def forward(self, ids, labels):
        return nn.functional.cross_entropy(super().forward(ids).flatten(0, 1), labels.flatten())


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.lstm, self.head = nn.Embedding(101, 8), nn.LSTM(8, 12, batch_first=True), nn.Linear(12, 101)

    def forward(self, ids, labels):
        return nn.functional.cross_entropy(self.head(self.lstm(self.table(ids))[0]).flatten(0, 1), labels.flatten())


def tokens(n):
    labels = torch.randint(101, (n % 4 + 1, n + 3))
    return torch.randint(101, labels.shape), labels.masked_fill(labels > 90, -100)


def images(n):
    return torch.randn(n, 3, 24, 24), torch.randint(5, (n,))


TEXT = {"shapes": dict.fromkeys(("ids", "labels"), ("batch", "length")), "domain": TOKENS}
CASES = {
    "perceptron": (perceptron, rows, ROWS),
    "conv net": (lambda: Classifier(*conv_net()), images, ROWS | {"shapes": {"x": ["n", 3, 24, 24], "labels": ["n"]}}),
    "transformer": (lambda: LanguageModel(24, 6, 3, 1, 101), tokens, TEXT),
    "lstm": (Tagger, tokens, TEXT),
}
OPTIMIZERS = {"adam": adam, "sgd": lambda model: torch.optim.SGD(model.parameters(), lr=0.1)}


def train(mesh, case, optimizer="adam", bucket_bytes=nox.sharding.partition.BUCKET_BYTES, steps=6, **options):
    model, batch, shapes = CASES[case]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nox.sharding.partition, "BUCKET_BYTES", bucket_bytes)
        twins = Twins(model(), batch(5), OPTIMIZERS[optimizer], **shapes, mesh=mesh, **options)
    twins.train([batch([5, 1, 8, 2, 7][i % 5]) for i in range(steps)])
    return twins.step.plan


def test_gradients_are_reduced_in_buckets_and_each_rank_has_half_of_the_moments():
    for plan in on_ranks(2, train, "perceptron", bucket_bytes=2000, steps=20):
        assert 1 < kinds(plan).count("reduce_scatter") < 8
        assert plan.training_bytes["moments"] < 1.35 * plan.training_bytes["parameters"]


@pytest.mark.parametrize(("case", "ranks"), [("conv net", 2), ("transformer", 3), ("lstm", 2)])
def test_a_model_trains_as_in_one_process(case, ranks):
    plan = on_ranks(ranks, train, case)[0]
    assert (plan.splits[0].kind, plan.splits[0].axis) == ("split", 0)


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({"optimizer": "sgd"}, 2),
        ({"max_grad_norm": 0.1}, 5),
        ({"accumulate": 2}, 3),
        ({"shard": {"net.3.weight": 0}}, 12),
    ],
    ids=str,
)
def test_options_train_as_in_one_process(options, most):
    assert len(on_ranks(2, train, "perceptron", **options)[0].collectives) <= most
