import pytest
import torch

import nox


def compiled(build, backend="auto"):
    with nox.Graph() as graph:
        graph.add_output(build(), "y")
    return nox.compile(graph, backend=backend)


def test_each_call_draws_anew_until_the_state_is_reset():
    module = compiled(lambda: nox.rand(100))
    first, second = module()["y"], module()["y"]
    module.reset_state()
    assert not torch.isin(first, second).any()
    assert torch.equal(module()["y"], first)


def test_the_seed_alone_decides_the_numbers():
    runs = [("reference", 1), ("c", 1), ("c", 2)]
    a, b, c = (compiled(lambda seed=seed: nox.rand(100, seed=seed), backend)()["y"] for backend, seed in runs)
    assert torch.equal(a, b)
    assert not torch.isin(a, c).any()


def test_normal_numbers_are_independent_between_ops_and_neighbours():
    y = compiled(lambda: nox.stack([nox.randn(50_000), nox.randn(50_000)]))()["y"]
    torch.testing.assert_close(torch.cat([y[:, 1:], y[:, :-1]]).cov(), torch.eye(4), atol=0.02, rtol=0)
    assert (y**4).mean() == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_floats_never_round_up_to_one(dtype):
    assert 0.99 < compiled(lambda: nox.rand(50_000, dtype=dtype))()["y"].max() < 1


def test_a_loop_draws_anew_on_each_trip():
    def build():
        nox.generator()
        loop = nox.Loop(5)
        with loop.body():
            return loop.collect(nox.rand(4))

    assert len(compiled(build)()["y"].unique()) == 20


def test_a_first_draw_inside_a_loop_says_what_to_do():
    with pytest.raises(nox.ModelError, match=r"call nox\.generator"), nox.Graph(), nox.Loop(5) as loop, loop.body():
        loop.collect(nox.rand(4))


def test_dropout_keeps_the_mean():
    y = compiled(lambda: nox.dropout(nox.ones(50_000), 0.2))()["y"]
    assert y.unique().tolist() == [0, 1.25]
    assert y.mean() == pytest.approx(1, abs=0.01)
