"""Under `dtype=`, a float32 cache that attention reads is stored in 16 bits, and keeps its type for the user."""

import pytest
import torch

import nox
from tests.codegen.test_cached_attention import by_bool_mask, decoder
from tests.support import assert_results


def buffer_bytes(graph, **options):
    short, long = (nox.plan(graph(n), **options).arena_bytes["cpu"] for n in (1024, 2048))
    return long - short


@pytest.mark.parametrize("backend", ["c", "triton"])
@pytest.mark.parametrize(
    ("declared", "dtype"), [("float32", "float16"), ("float32", "bfloat16"), ("float16",) * 2, ("bfloat16", "float16")]
)
def test_only_16_bit_caches_grow_with_the_context(declared, dtype, backend):
    growth = buffer_bytes(lambda n: decoder(by_bool_mask, declared, n), backend=backend, dtype=dtype)
    assert growth == 2 * 1024 * (2 * 2 * 16) * 2


@pytest.mark.parametrize("backend", ["reference", "c", "triton"])
def test_the_state_is_read_assigned_and_saved_in_its_declared_type(backend, tmp_path):
    module = nox.compile(decoder(by_bool_mask, "float32", 30), backend=backend, dtype="float16")
    if backend != "reference":
        module.save(tmp_path / "saved")
        module = nox.load(tmp_path / "saved")
    given = torch.randn(2, 10, 9, 16)
    module.state.update(keys=given[:, 6:8, :6], values=given[:, 8:, :6])
    module.truncate_state(past=5)
    for start, stop in ((5, 8), (8, 9)):
        k, v = given[:, 6:, :stop].half().float().chunk(2, 1)
        x, padding = given[:, :, start:stop], torch.ones(2, stop).long()
        assert_results(module(x, padding), by_bool_mask(torch, x[:, :6], k, v, padding), 5e-3, 5e-3)
        torch.testing.assert_close(dict(module.state), {"keys": k, "values": v}, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["reference", "c"])
def test_caches_are_narrowed_through_loops_and_branches_and_other_growing_state_is_not(backend):
    states = {name: nox.Tensor(name, (f"{name}_past", 8)) for name in ("keys", "log")}
    with nox.Graph(domain={"keys_past": (0, 9), "log_past": (0, 9)}, state_tensors=states) as graph:
        x, branch = nox.Tensor("x", (1, 8)), nox.If(nox.Tensor("flag", (), "bool"))
        graph.set_state("log", nox.cat([graph.get_state("log"), x * 1e6]))
        with branch.then():
            graph.set_state("keys", nox.cat([graph.get_state("keys"), -x]))
        with branch.else_():
            pass
        loop = nox.Loop(2)
        loop.init_inputs = [x, x * 2]
        loop.grow(1, 0, 4)
        loop.grow("keys", 0, up_to=9)
        with loop, loop.body() as body:
            row, own = body.inputs
            graph.set_state("keys", keys := nox.cat([graph.get_state("keys"), row]))
            own = nox.cat([own, row])
            body.add_output(nox.softmax(row @ keys.t()) @ keys + nox.softmax(row @ own.t()) @ own)
            body.add_output(own)
        graph.add_output(loop.outputs[0], "y")
        graph.add_output(loop.outputs[1], "own")
    narrow, exact = nox.compile(graph, backend=backend, dtype="float16"), nox.compile(graph, backend="reference")
    for flag in (True, False):
        inputs = {"x": torch.randn(1, 8) / 4, "flag": flag}
        found = narrow(**inputs)
        torch.testing.assert_close(dict(found), dict(exact(**inputs)), rtol=5e-3, atol=5e-3)
    assert all(torch.equal(x, x.half().float()) for x in (narrow.state["keys"], found["own"]))
    assert torch.equal(narrow.state["log"], exact.state["log"])
