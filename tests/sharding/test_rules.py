"""Splits that once gave a wrong result, an error or a hang."""

from unittest import mock

import pytest
import torch

import nox
from nox.compiler import passes
from nox.graph.custom_op import Op
from tests.sharding.models import assert_as_one_process, kinds
from tests.sharding.team import on_ranks


class Counted(Op):
    calls = 0

    def infer_shape(self):
        self.outputs[0].set_shape(self.inputs[0].shape)

    def execute_(self, input_tensors, output_tensors):
        self.calls += 1
        output_tensors[0].copy_(input_tensors[0])


def given(graph, name, shape, dtype="float32"):
    return graph.add_input(nox.Tensor(name, shape, dtype))


def sum_in_16_bits(mesh):
    with nox.Graph("sum") as graph:
        graph.add_output(given(graph, "x", [4], "float16").sum(), "y")
    x = torch.tensor([60000, 60000, -60000, -59904], dtype=torch.float16)
    return nox.compile(graph, backend="reference", mesh=mesh, shard={"x": 0})(x)["y"].item()


def test_a_sum_in_16_bits_does_not_overflow_in_its_parts():
    assert on_ranks(2, sum_in_16_bits) == [96, 96]


def look_up_before_a_custom_op(mesh):
    with nox.Graph("effects", state_tensors={"s": nox.Tensor("s", [1], "float32")}) as graph:
        x = given(graph, "x", [4])
        graph.set_state("s", given(graph, "table", [3])[x.sum(0, True).cast("int64")])
        graph.add_op(op := Counted([x]))
        graph.add_output(op.outputs[0], "y")
    table = torch.tensor([5.0, 6, 7])
    module = assert_as_one_process(mesh, graph, [(torch.full([4], 0.5), table)], backend="reference", shard={"x": 0})
    calls = op.calls
    with pytest.raises(nox.InputError, match="out of range"):
        module(torch.ones(4), table)
    return kinds(module.plan), op.calls - calls, module.state["s"].item()


def test_a_custom_op_does_not_run_after_a_bad_index_that_a_partial_sum_gives():
    assert on_ranks(2, look_up_before_a_custom_op) == [(["all_reduce"], 0, 7)] * 2


def compile_with_another_pass_on_one_rank(mesh):
    with nox.Graph("sum") as graph:
        graph.add_output(given(graph, "x", [4]).sum(), "y")
    agreeing = (lambda version: version) if mesh.get_rank() else passes.add_agreements
    with mock.patch.object(passes, "add_agreements", agreeing), pytest.raises(nox.UnsupportedError) as error:
        nox.compile(graph, mesh=mesh, shard={"x": 0})
    return str(error.value)


def test_ranks_whose_passes_leave_different_collectives_get_an_error():
    assert all("would not make the same exchanges" in x for x in on_ranks(2, compile_with_another_pass_on_one_rank))


def test_the_plan_lists_an_input_that_is_the_scale_of_split_weights():
    with nox.Graph("scaled") as graph:
        weights = nox.dequantize_linear(nox.constant(torch.ones(6, 8, dtype=torch.int8)), given(graph, "scale", [8]))
        graph.add_output(given(graph, "x", [2, 6]) @ weights, "y")
    splits = nox.plan(graph, backend="reference", mesh=2, shard={"scale": 0}).splits
    assert [(x.name, x.axis) for x in splits if x.role == "input"] == [("scale", 0), ("x", None)]
