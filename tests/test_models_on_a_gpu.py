"""Models with the dimensions of MiniLM-L6 and ResNet-50, on a GPU, against torch in float32 on the CPU."""

import pytest

import nox
from bench.gpu_measure import TOLERANCES
from bench.gpu_models import Network, cases
from nox.runtime.cuda.graphs import SIGHTINGS

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*CUDA graph")]  # a fallback would hide a fault


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", ["minilm", "resnet50"])
def test_a_model_matches_torch_when_launched_replayed_and_warmed_up(name, dtype, pytestconfig):
    (case,) = (case for case in cases(tiny=pytestconfig.getoption("stand_in")) if case.name == name)
    network = Network(case)
    module = nox.compile(network.graph(), device="cuda", dtype=dtype)
    ragged = {dim: min(high, 3 if dim == "batch" else 37) for dim, (_, high) in case.domain.items()}

    def check(point, how):
        x = case.sample(point)
        found, expected = module(x)["y"].cpu(), network(x)
        error = float((found - expected).norm() / expected.norm())
        assert error < TOLERANCES[dtype], f"{how} at {point}"

    for _ in range(SIGHTINGS):
        check(case.timed, "launched")
    check(case.timed, "replayed")
    check(ragged, "launched")
    module.warm_up([ragged])
    check(ragged, "warmed up")
