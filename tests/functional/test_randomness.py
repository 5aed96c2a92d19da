import pickle

import pytest
import torch

import nox
from tests.graph.flow import cond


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


def instances(seed, folder):
    module = compiled(lambda: nox.rand(100, seed=seed))
    module.save(folder / "saved")
    return [module, module.clone(), nox.load(folder / "saved"), pickle.loads(pickle.dumps(module))]


def test_without_a_seed_each_instance_takes_a_key_from_torchs_generator(tmp_path):
    def draws(seed):
        torch.manual_seed(seed)
        return torch.cat([module()["y"] for module in instances(None, tmp_path)])

    assert torch.equal(draws(1), draws(1))
    assert len(torch.cat([draws(1), draws(2)]).unique()) == 800


def test_with_a_seed_every_instance_draws_the_same_and_leaves_torchs_generator_alone(tmp_path):
    before = torch.get_rng_state()
    first, *others = (module()["y"] for module in instances(0, tmp_path))
    assert all(torch.equal(first, other) for other in others)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_first_draw_without_a_seed_may_lie_in_a_growing_loop():
    def build():
        nox.generator()
        loop = nox.Loop(3)
        loop.init_inputs = [nox.zeros(0)]
        with loop, loop.body() as body:
            body.add_output(nox.cat([body.inputs[0], nox.rand(2)]))
        return nox.cat([loop.output, *cond(nox.rand(()) < 2, lambda: nox.rand(2), lambda: nox.zeros(2))])

    module = compiled(build)
    assert len(torch.cat([module()["y"], module.clone()()["y"]]).unique()) == 16


def test_normal_numbers_are_independent_between_ops_and_neighbours():
    y = compiled(lambda: nox.stack([nox.randn(50_000), nox.randn(50_000)]))()["y"]
    torch.testing.assert_close(torch.cat([y[:, 1:], y[:, :-1]]).cov(), torch.eye(4), atol=0.02, rtol=0)
    assert (y**4).mean() == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_floats_never_round_up_to_one(dtype):
    assert 0.99 < compiled(lambda: nox.rand(50_000, dtype=dtype))()["y"].max() < 1


def test_a_loop_draws_anew_on_each_iteration():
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


def test_the_error_of_quantising_leaves_out_the_noise_of_the_model():
    with nox.Graph() as graph:
        graph.add_output(nox.Tensor("x", (4, 64)) @ torch.randn(64, 64) + nox.randn(4, 64) * 100, "y")
    assert nox.quantize(graph, "int8", [torch.randn(4, 64)]).quantization.output_errors["y"] < 0.01
