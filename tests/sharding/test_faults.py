"""Whatever goes wrong on one rank raises on all, changes no state, and leaves the module usable."""

import datetime
import functools
import os
import signal

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import nox
import nox.training
from nox.compiler import pipeline
from tests.fuzz.workers import Died
from tests.sharding.team import Team, on_ranks
from tests.training.support import ROWS, Classifier, adam, rows

IDS = torch.tensor([1, 2, 3, 4])


class Hook(nox.Op):
    """Copies its input, after doing what a test has set on this rank."""

    action = None

    def execute_(self, input_tensors, output_tensors):
        if Hook.action:
            Hook.action()
        output_tensors[0].copy_(input_tensors[0])


def lookups(scale=1.0, has_hook=False):
    """Each rank looks up its own ids. An output is made between two collectives."""
    with nox.Graph(domain={"n": (1, 8)}, state_tensors={"total": nox.Tensor("total", (4,))}) as graph:
        table = graph.add_const(nox.Tensor("table", (10, 4)), torch.arange(40.0).view(10, 4) * scale)
        found = table[nox.Tensor("ids", ("n",), "int64")]
        total = graph.get_state("total") + found.sum(0)
        graph.set_state("total", graph.add_op(Hook([total])).outputs[0] if has_hook else total)
        graph.add_output(total * 2, "twice")
        graph.add_output((found * total).sum(0), "y")
    return graph


@functools.cache
def split_lookups(mesh, backend="c", has_hook=False):
    return nox.compile(lookups(has_hook=has_hook), mesh=mesh, shard={"ids": 0, "table": None}, backend=backend)


def assert_harmless(module, error, text, call):
    before = module.state["total"]
    with pytest.raises(error, match=text):
        call()
    assert torch.equal(module.state["total"], before)
    assert module(IDS)["twice"].tolist() == ((before + torch.arange(40.0).view(10, 4)[IDS].sum(0)) * 2).tolist()


def look_up_bad_indices(mesh, backend):
    module = split_lookups(mesh, backend)
    for ids in ([10, 1], [1, 10], [1, 2, 3, 4, -11], [77]):
        assert_harmless(module, nox.InputError, "out of range", lambda ids=ids: module(torch.tensor(ids)))


@pytest.mark.parametrize("backend", ["c", "reference"])
def test_a_bad_index_on_one_rank_raises_on_all(backend):
    on_ranks(2, look_up_bad_indices, backend)


def call_differently(mesh):
    module = split_lookups(mesh)
    for error, text, odd in [
        (nox.ShapeError, "different shapes: rank 0 has n = .*, and rank 1 has n = ", lambda: module(IDS[:3])),
        (nox.InputError, "different values", lambda: module(IDS + 1)),
        (nox.DomainError, "9", lambda: module(torch.ones(9, dtype=torch.int64))),
        (nox.ShapeError, "ids", lambda: module(IDS[None])),
        (nox.InputError, "'ids' is missing", module),
        (nox.InputError, "other", lambda: module.run({"ids": IDS, "other": IDS})),
        (nox.InputError, "no output", lambda: module.run([IDS], out={"z": torch.empty(4)})),
        (nox.ShapeError, "out tensor 'twice'", lambda: module.run([IDS], out={"twice": torch.empty(3)})),
        (nox.ShapeError, "out tensor 'y'", lambda: module.run([IDS], out={"y": torch.empty(3)})),
        (nox.InputError, "same calls", lambda: module.state.update(total=torch.ones(4))),
        (nox.NoxError, "no state named", lambda: module.state.update(sum=torch.ones(4))),
        (nox.NoxError, "same calls", module.clone),
    ]:
        for odd_rank in range(2):
            assert_harmless(module, error, text, odd if mesh.get_rank() == odd_rank else lambda: module(IDS))
    own = torch.full((4,), float(mesh.get_rank()))
    assert_harmless(module, nox.InputError, "different values", lambda: module.state.update(total=own))
    if mesh.get_rank():
        module.reset_state()
    with pytest.raises(nox.InputError, match="fresh state"):
        module(IDS)
    module.reset_state()


def test_ranks_that_are_called_differently_all_raise():
    on_ranks(2, call_differently)


def compile_differently(mesh):
    def fail(jobs):
        raise nox.CompileError("no room for the kernels")

    for error, text, graph, options in [
        (nox.DeviceError, "different programs", lookups(scale=2.0), {}),
        (nox.DeviceError, "different programs", lookups(has_hook=True), {}),
        (nox.DeviceError, "different programs", lookups(), {"shard": {"table": 1}}),
        (nox.DeviceError, "different programs", lookups(), {"dtype": "bfloat16"}),
        (nox.NoxError, "int3", lookups(), {"dtype": "int3"}),
        (nox.InputError, "threads", lookups(), {"threads": -1}),
        (nox.NoxError, "arena", lookups(), {"arena": torch.empty(1, dtype=torch.uint8)}),
        (nox.InputError, "arena", lookups(), {"arena": {"cuda:3": torch.empty(1, dtype=torch.uint8)}}),
    ]:
        graph, options = (graph, options) if mesh.get_rank() else (lookups(), {})
        with pytest.raises(error, match=text):
            nox.compile(graph, mesh=mesh, backend="reference", **options)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(nox.CompileError, match="no room for the kernels"):
        if mesh.get_rank():
            patch.setattr(pipeline, "build", fail)
        nox.compile(lookups(), mesh=mesh, backend="reference")
    assert split_lookups(mesh)(IDS)["y"].shape == (4,)


def test_ranks_that_compile_differently_all_raise():
    on_ranks(2, compile_differently)


def disturb_a_custom_op(mesh):
    def fail():
        raise OSError("the sensor is gone")

    def call(action):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Hook, "action", action if mesh.get_rank() else None)
            module(IDS)

    module, handler = split_lookups(mesh, has_hook=True), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert_harmless(module, OSError if mesh.get_rank() else nox.DeviceError, "sensor is gone", lambda: call(fail))
        assert_harmless(module, KeyboardInterrupt, None, lambda: call(lambda: signal.raise_signal(signal.SIGINT)))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)


def test_an_error_in_a_custom_op_or_ctrl_c_on_one_rank_raises_on_all():
    on_ranks(2, disturb_a_custom_op)


def halving():
    """One rank's part alone would take another branch, or leave the loop earlier."""
    with nox.Graph(domain={"n": (1, 8)}) as graph:
        x = nox.Tensor("x", ("n",))
        with nox.If(x.sum() > 0) as branch:
            with branch.then() as g:
                g.add_output(x * 3)
            with branch.else_() as g:
                g.add_output(-x)
        loop = nox.Loop(max_iter=None)
        loop.init_inputs = [branch.output]
        with loop, loop.body() as body:
            (y,) = body.inputs
            loop.continue_if(y.sum() > 1)
            body.add_output(y / 2)
        graph.add_output(loop.outputs[0], "y")
    return graph


def branch_and_loop(mesh):
    module, whole = nox.compile(halving(), mesh=mesh, shard={"x": 0}), nox.compile(halving(), backend="reference")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.setitimer(signal.ITIMER_REAL, 0.3 * mesh.get_rank())
    with pytest.raises(KeyboardInterrupt):
        module(torch.tensor([torch.inf, 1]))  # never ends
    signal.signal(signal.SIGINT, previous)
    for x in ([100.0, -1], [1.0, -100], [-3.0], [0.01, 64, 0.01]):
        torch.testing.assert_close(module(torch.tensor(x))["y"], whole(torch.tensor(x))["y"])
    # Ranks may differ by rounding in what each has computed whole, here on either side of the condition.
    edge = torch.tensor([1, 2**-20 * (1 - 2 * mesh.get_rank()) - 1])
    return nox.compile(halving(), mesh=mesh, shard={"x": None}, backend="reference")(edge)["y"].sign().tolist()


def test_ranks_take_the_same_branches_and_leave_a_loop_together():
    first, second = on_ranks(2, branch_and_loop)
    assert first == second


def train_through_faults(mesh):
    batch = x, labels = rows(6)
    torch.manual_seed(mesh.get_rank())
    model = Classifier(nn.Linear(12, 8), nn.Dropout(0.5), nn.Linear(8, 5))
    step = nox.training.compile(model, optimizer := adam(model), batch, **ROWS, mesh=mesh)
    losses = [step(*batch)["loss"].item()]

    def refused(text, call):
        before = {name: x for name, x in step.state.items() if "net." in name}  # all but the settings
        with pytest.raises(nox.InputError, match=text):
            call()
        torch.testing.assert_close({name: step.state[name] for name in before}, before, rtol=0, atol=0)
        assert len(before) >= 12

    for row in torch.arange(2).split(1):
        refused("out of range", lambda row=row: step(x, labels.index_fill(0, row, 5)))
        refused("not finite", lambda row=row: step(x.index_fill(0, row, torch.nan), labels))
    refused("is missing", lambda: step(*batch[: 1 + mesh.get_rank()]))
    optimizer.param_groups[0]["lr"] = 0.01 * (1 + mesh.get_rank())
    refused("different settings", lambda: step(*batch))
    refused("different settings", step.clone)
    optimizer.param_groups[0]["lr"] = 0.01
    losses += [step(*batch)["loss"].item() for _ in range(2)]
    step.write_back()
    return losses, [each.tolist() for each in model.parameters()], {x["step"].item() for x in optimizer.state.values()}


def test_differently_seeded_ranks_train_one_model_which_a_failed_step_leaves_as_it_is():
    first, second = on_ranks(2, train_through_faults)
    assert first == second
    assert first[2] == {3}


class Counts(nn.Module):
    def forward(self, x):
        return torch.poisson(x) + torch.rand_like(x)


def draw(mesh):
    rates = torch.full((64,), 9.0)
    graph = nox.from_torch(Counts(), (rates,))
    torch.manual_seed(mesh.get_rank())
    module = nox.compile(graph, mesh=mesh)
    assert any("poisson" in call.name for call in module.library_calls)
    return [each(rates)["output"].tolist() for each in (module, module, module.clone())]


def test_differently_seeded_ranks_draw_the_same_numbers():
    first, second = on_ranks(2, draw)
    assert first == second
    assert len(set(map(tuple, first))) == 3


def wait_in_vain(mesh):
    """In a group of its own, which is of no use afterwards."""
    group = torch.distributed.new_group()
    module = nox.compile(lookups(), mesh=DeviceMesh.from_group(group, "cpu"), backend="reference")
    group.set_timeout(datetime.timedelta(seconds=0.5))
    if mesh.get_rank() == 0:
        for call in (lambda: module(IDS), lambda: module(IDS), lambda: module.state["total"], module.clone):
            with pytest.raises(nox.DeviceError, match="lost the other ranks"):
                call()
    torch.distributed.barrier()


def test_a_rank_that_never_calls_gives_the_others_a_device_error():
    on_ranks(2, wait_in_vain)


def die_in_a_call(mesh):
    module = split_lookups(mesh, has_hook=True)
    Hook.action = functools.partial(os._exit, 1) if mesh.get_rank() else None
    module(IDS)


def test_a_rank_that_dies_gives_the_others_a_device_error():
    with Team(2) as team:
        survivor, dead = team.outcomes(die_in_a_call)
    assert (type(survivor), type(dead)) == (nox.DeviceError, Died)
    assert "lost the other ranks" in str(survivor)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"mesh": 2}, "DeviceMesh"),
        ({"mesh": "cpu"}, "DeviceMesh"),
        ({"shard": {"ids": 0}}, "needs mesh="),
    ],
    ids=str,
)
def test_compile_refuses_what_is_no_mesh(options, text):
    with pytest.raises(nox.InputError, match=text):
        nox.compile(lookups(), **options)


@pytest.mark.parametrize(
    ("mesh", "shard", "text"),
    [
        *((mesh, None, "at least one rank") for mesh in (0, -1)),
        *((mesh, None, "DeviceMesh") for mesh in (True, 2.0, [0, 1])),
        *((2, shard, "must be a dict") for shard in (["ids"], 0, "ids")),
        *((2, {"ids": axis}, "it has 1 axes") for axis in (1, -2, True, 0.0, "n")),
        (2, {"tabel": 0}, "no input, state or weight.*'table'"),
        (2, {3: 0}, "no input, state or weight"),
    ],
    ids=str,
)
def test_a_bad_mesh_or_pin_is_refused(mesh, shard, text):
    with pytest.raises(nox.NoxError, match=text):
        nox.plan(lookups(), mesh=mesh, shard=shard)


def use_odd_meshes(mesh):
    with pytest.raises(nox.InputError, match="one-dimensional"):
        nox.compile(lookups(), mesh=init_device_mesh("cpu", (1, 2)))
    with pytest.raises(nox.UnsupportedError, match="defer_index_checks"):
        nox.compile(lookups(), mesh=mesh, defer_index_checks=True)
    own = init_device_mesh("cpu", (2, 1), mesh_dim_names=("apart", "alone"))["alone"]
    assert nox.compile(lookups(), mesh=own, backend="reference")(IDS + mesh.get_rank())["y"].shape == (4,)


def test_a_mesh_has_one_dimension_which_may_be_that_of_a_larger_one():
    on_ranks(2, use_odd_meshes)
