"""A model whose weights are meta tensors gets the plan that trained weights would, and nothing else."""

import pytest
import torch
from torch import nn

import nox
from bench import plans
from nox.errors import ModelError


class Tagger(nn.Module):
    """It has tied weights, a fused projection, and siblings with biases."""

    def __init__(self):
        super().__init__()
        self.table, self.norm, self.head = nn.Embedding(301, 96), nn.LayerNorm(96), nn.Linear(96, 301, bias=False)
        self.qkv, self.out = nn.Linear(96, 288), nn.Linear(96, 96)
        self.gate, self.up, self.down = nn.Linear(96, 192), nn.Linear(96, 192), nn.Linear(192, 96)
        self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.table(ids)
        q, k, v = (each.unflatten(-1, (6, 16)).transpose(1, 2) for each in self.qkv(self.norm(x)).chunk(3, -1))
        x = x + self.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return self.head(x + self.down(self.gate(x).sigmoid() * self.up(x)))


def conv_net():
    return nn.Sequential(*(x for _ in range(2) for x in (nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.ReLU())))


def imported(make, shapes, dtypes, device):
    with torch.device(device):
        model = make().eval()
    for weight in (x for x in model.state_dict().values() if x.is_floating_point()):
        weight.uniform_(0.5, 1)
    return nox.from_torch(model, shapes=shapes, dtypes=dtypes, domain={"n": (2, 16)})


@pytest.mark.parametrize(
    ("make", "shapes", "dtypes"),
    [(Tagger, {"ids": (1, "n")}, {"ids": torch.int64}), (conv_net, {"input": ("n", 32, 12, 12)}, None)],
)
def test_meta_weights_give_the_plan_of_real_ones(make, shapes, dtypes):
    graphs = [imported(make, shapes, dtypes, device) for device in ("cpu", "meta")]
    for options in (
        {},
        {"mesh": 2},
        {"mesh": 4, "dtype": "bfloat16"},
        {"mesh": 2, "arch": "sm_90", "dtype": "float16"},
    ):
        real, blank = (nox.plan(graph, **options) for graph in graphs)
        assert (blank.weight_bytes, blank.arena_bytes) == (real.weight_bytes, real.arena_bytes), options
        assert blank.collectives == real.collectives


def chain(*weights):
    with nox.Graph("chain") as graph:
        x = graph.add_input(nox.Tensor("x", (8, 128)))
        for weight in weights:
            x = (x @ nox.constant(weight)).relu()
        graph.add_output(x, "y")
    return graph


def test_only_the_same_meta_tensor_is_stored_once():
    first, second = torch.empty(2, 128, 128, device="meta")
    other, size = torch.empty(128, 128, device="meta"), 128 * 128 * 4
    assert nox.plan(chain(first, second, other)).weight_bytes["cpu"] == 3 * size
    assert nox.plan(chain(first, second, first)).weight_bytes["cpu"] == 2 * size
    with nox.Graph("scaled") as graph:
        graph.add_output(graph.add_input(nox.Tensor("x", (8,))) * nox.constant(other[0, 0]), "y")
    assert nox.plan(graph).weight_bytes["cpu"] > 0  # a number that is known would be in the code


def test_all_but_a_plan_refuse_meta_weights():
    graph = chain(torch.empty(128, 128, device="meta"))
    with torch.device("meta"):
        model = nn.Linear(4, 4)
    for refused in (
        lambda: nox.compile(graph),
        lambda: nox.compile(graph, backend="reference"),
        lambda: nox.compile_together({"only": graph}),
        lambda: nox.quantize(graph, "int8"),
        lambda: nox.execute_graph(graph, {"x": torch.zeros(8, 128)}),
        lambda: nox.training.compile(model, torch.optim.SGD(model.parameters()), (torch.zeros(4),)),
    ):
        with pytest.raises(ModelError, match=r"only nox\.plan takes"):
            refused()


def test_the_sums_of_a_bfloat16_llama_are_counted_as_they_are_sent_in_float32(monkeypatch):
    monkeypatch.setattr(plans, "VOCABULARY", 1024)
    graph, head = plans.step_graph(plans.MODELS["8B"]._replace(layers=2))
    in_layers = [x for x in nox.plan(graph, mesh=2).collectives if x.kind == "all_reduce" and x.tensors[0] not in head]
    assert {(x.max_bytes, x.sent_bytes) for x in in_layers} == {(16 << 20, 32 << 20)}
