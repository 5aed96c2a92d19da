"""A training step on Triton: in the interpreter with shuffled programs, above the stand-in driver, and on a GPU."""

import copy
from dataclasses import replace

import pytest
import torch
from torch.nn import AdaptiveAvgPool2d, Conv2d, Flatten, Linear

import nox
from bench import cubins
from nox.runtime.cuda.graphs import SIGHTINGS
from tests.autodiff.test_control_flow import stops_by_data
from tests.codegen.triton import races
from tests.codegen.triton.training_cases import TRAININGS, Transformer, momentum
from tests.interpreter import surplus_programs
from tests.runtime.stand_in_torch import without_a_driver
from tests.support import N, trace
from tests.training.support import ROWS, Classifier, rows


def fails_and_changes_nothing(step, batch):
    """With a bad label, and with none that counts, which makes the loss NaN."""
    before, (x, labels) = dict(step.state), batch
    for bad, message in [(labels + 1000, "out of range"), (labels * 0 - 100, "not finite")]:
        with pytest.raises(nox.InputError, match=message):
            step(x, bad)
        torch.testing.assert_close(dict(step.state), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", TRAININGS)
def test_a_step_follows_torch_and_its_updates_do_not_race(name):
    twins, batches = TRAININGS[name].twins(backend="triton"), TRAININGS[name].batches()
    with races.watched() as launches, surplus_programs():
        twins.train(batches)
        fails_and_changes_nothing(twins.step, batches[-1])
    assert sum(len(launch.writes) > 1 for launch in launches) > 3
    assert [launch.raced_bytes() for launch in launches] == [0] * len(launches)


def test_dropout_has_the_masks_of_the_reference_in_both_passes():
    case, model = TRAININGS["transformer"], Transformer(dropout=0.3)
    batch, states = case.batches()[0], []
    for backend in ("reference", "triton"):
        own = copy.deepcopy(model)
        step = nox.training.compile(own, momentum(own), batch, shapes=case.shapes, domain=case.domain, backend=backend)
        torch.manual_seed(1)
        with races.watched() as launches:
            states.append({**step(*batch), **step.state})
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-5)
    assert launches and not any(launch.raced_bytes() for launch in launches)


def test_a_loop_that_is_launched_ahead_gives_one_update_from_the_iterations_that_ran():
    start, h = torch.randn(8, 8), torch.randn(3, 8) / 8
    with nox.Graph(state_tensors={"w": nox.Tensor("w", (8, 8))}) as graph:
        w = graph.get_state("w")
        loss = stops_by_data(None, w, nox.Tensor("h", (3, 8))).square().mean()
        graph.update_state("w", w - nox.grad(loss, [w])[0] / 8)
        graph.add_output(loss)
    module, w = nox.compile(graph, backend="triton"), start.clone().requires_grad_()
    module.state["w"] = start
    assert "launch ahead" in module.source
    for scale in (1, 40):
        with races.watched() as launches:
            module(h * scale)
        w = w - torch.autograd.grad(stops_by_data(None, w, h * scale).square().mean(), w)[0] / 8
        torch.testing.assert_close(module.state["w"], w.detach())
        assert not any(launch.raced_bytes() for launch in launches)


def test_no_thread_updates_a_parameter_before_all_have_loaded_it_and_its_moments():
    model = Classifier(Linear(12, 8))
    step = nox.training.compile(model, momentum(model), rows(4), **ROWS, backend="triton")
    updates = [each.source for each in step.kernels if "linear_grad" in each.ops and ".update" in str(each.ops)]
    assert len(updates) == 2
    for source in updates:
        assert source.rindex("tl.load(") < source.rindex("tl.debug_barrier()") < source.index("tl.store(")


@pytest.mark.slow
def test_the_gradient_of_a_16_bit_gelu_is_an_epilogue_that_does_not_spill():
    def gradient(g, w, x, bias):
        return nox.grad(nox.gelu(x.cast("float32") + bias), [x], (g @ w).cast("float32"))[0]

    halves = ((shape, "bfloat16") for shape in ((N, 384), (384, 1536), (N, 1536)))
    program = cubins.program_of(trace(gradient, *halves, (1536,), domain={N: (2000, 2048)}))
    assert [each.problems for each in cubins.check([program])] == [[], []]


def launched_replayed_and_warmed_up(case):
    twins, (large, small) = case.twins(device="cuda"), case.batches()
    twins.train([large, *[small] * (SIGHTINGS + 1)], tolerance=1e-3)
    fails_and_changes_nothing(twins.step, small)
    twins.step.warm_up([dict(zip(case.domain, case.sizes[1]))])
    twins.train([small], tolerance=1e-3)
    return twins.step


@pytest.mark.slow
@without_a_driver
@pytest.mark.filterwarnings("error:.*CUDA graph")  # a fallback would hide a fault
def test_a_step_calls_cudnn_for_both_gradients_and_is_replayed_above_the_stand_in_driver(driver):
    def model():
        return Classifier(Conv2d(3, 4, 3, bias=False), Conv2d(4, 8, 3, bias=False), AdaptiveAvgPool2d(1), Flatten())

    step = launched_replayed_and_warmed_up(replace(TRAININGS["conv net"], model=model))
    assert {"conv", "conv_input_gradient", "conv_weight_gradient"} == {call.name for call in step.library_calls}
    driver.log.clear()
    step(*TRAININGS["conv net"].batches()[1])
    assert (driver.count("launch"), driver.count("library"), driver.count("host waits")) == (0, 0, 1)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*CUDA graph")
@pytest.mark.parametrize("name", TRAININGS)
def test_a_step_follows_torch_when_launched_replayed_and_warmed_up(name):
    launched_replayed_and_warmed_up(TRAININGS[name])
