"""What all factories share: their names, their methods, and being tested and documented."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import nox

FACTORIES = [name for name in dir(nox.functional) if hasattr(getattr(nox.functional, name), "is_factory")]


def test_every_factory_is_in_the_reference():
    listed = set(re.findall(r"`(\w+)`", (Path(__file__).parents[2] / "docs" / "factories.md").read_text()))
    assert {re.sub("[123]d$", "", name) for name in FACTORIES} - listed == set()


def test_a_factory_made_of_others_is_one_named_op():
    with nox.Graph() as graph:
        x = nox.Tensor("x", (2, 6))
        y = x.layer_norm([6], eps=0.5, name="norm")
    (op,) = graph.ops
    assert (op.name, op.type, op.attributes["eps"], y.name) == ("norm", "layer_norm", 0.5, "norm_out")


def test_several_results_keep_their_field_names():
    with nox.Graph():
        best = nox.Tensor("x", (2, 6)).topk(3, name="best")
    assert (best.values.name, best.indices.name) == ("best_out", "best_out1")


@pytest.mark.parametrize("data", [[[1, 2, 3]], np.array([[1, 2, 3]]), torch.tensor([[1, 2, 3]])], ids=type)
def test_an_array_may_stand_for_any_tensor_argument(data):
    with nox.Graph():
        results = [nox.transpose(data, 0, 1), nox.amax(input=data, dim=0), nox.cumsum(data, 1), nox.sign(data)]
    assert [result.shape for result in results] == [(3, 1), (3,), (1, 3), (1, 3)]


def test_a_failed_call_names_its_op_and_leaves_no_trace():
    with nox.Graph() as graph:
        x = nox.Tensor("x", (2, 6))
        with pytest.raises(nox.ShapeError, match=r"^mix: cannot multiply"):
            nox.linear(x, torch.ones(3, 5), name="mix")
        assert not graph.ops
        assert nox.linear(x, torch.ones(3, 6), name="mix").shape == (2, 3)
