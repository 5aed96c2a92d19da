"""What a step does when the model or the optimiser is changed between its calls."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam

import nox
from tests.training.support import ROWS, Classifier, Twins, adam, rows

QUICK = {"backend": "reference", **ROWS}


def small():
    return Classifier(nn.Linear(12, 8).requires_grad_(False), nn.Dropout(0.0), nn.Linear(8, 8), nn.Linear(8, 5))


def clamp(model, optimizer):
    with torch.no_grad():
        model.net[2].weight.clamp_(-0.1, 0.1)


def load(model, optimizer):
    """It also writes to the frozen weights, but what they already hold."""
    model.load_state_dict(model.state_dict() | {"net.3.bias": torch.ones(5)})


def load_optimizer(model, optimizer):
    saved = copy.deepcopy(optimizer.state_dict())
    for held in saved["state"].values():
        held["exp_avg"].neg_()
    optimizer.load_state_dict(saved)


def forget(model, optimizer):
    optimizer.state.clear()


@pytest.mark.parametrize("change", [clamp, load, load_optimizer, forget])
def test_a_change_is_followed_after_write_back_and_an_error_before(change):
    twins = Twins(small(), rows(4), accumulate=2, **QUICK)
    for calls in (2, 1, 3):  # the last change comes in the middle of an accumulation
        change(twins.model, twins.optimizer)
        change(twins.eager, twins.eager_optimizer)
        twins.train([rows(9) for _ in range(calls)])
    twins.step(*rows(4))
    change(twins.model, twins.optimizer)
    with pytest.raises(nox.InputError, match=r"has changed, but the step has trained on.*reset_state"):
        twins.step(*rows(4))
    twins.step.reset_state()
    batch = rows(4)
    torch.testing.assert_close(twins.step(*batch)["loss"], twins.model(*batch))


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_frozen_weight_that_is_read_cannot_change():
    model = small()
    model.average = nn.Buffer(torch.zeros(3))
    step = nox.training.compile(model, adam(model), rows(4), **QUICK)
    model.average += 1
    step(*rows(4))
    model.load_state_dict(small().state_dict(), strict=False)
    for use in (step.reset_state, lambda: step(*rows(4))):
        with pytest.raises(nox.InputError, match=r"'net.0.\w+' has changed.*compile again"):
            use()


def test_a_tied_weight_is_not_taken_for_a_frozen_one():
    model = Classifier(nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 12))
    model.net[2].weight = model.net[0].weight
    twins = Twins(model, rows(4), **QUICK)
    for _ in range(2):
        twins.train([rows(4)])


def test_a_changed_number_gives_one_warning(recwarn):
    step = nox.training.compile(model := small(), adam(model), rows(4), **QUICK)
    recwarn.clear()
    for model.net[1].p in (0.25, 0.5):
        step(*rows(4))
    (warning,) = (each for each in recwarn if each.category is UserWarning)
    assert "'net.1.p' has changed to 0.25" in str(warning.message) and warning.filename == __file__


def test_a_new_group_is_named_as_such():
    step = nox.training.compile(model := small(), optimizer := SGD(model.net[3].parameters()), rows(4), **QUICK)
    optimizer.add_param_group({"params": model.net[2].parameters()})
    with pytest.raises(nox.InputError, match="set of parameters"):
        step(*rows(4))


def test_torch_trains_on_after_a_write_back_in_inference_mode():
    twins = Twins(small(), rows(4), **QUICK)
    twins.train([rows(4)])
    with torch.inference_mode():
        twins.step.write_back()
    batch = rows(5)
    for model, optimizer in ((twins.model, twins.optimizer), (twins.eager, twins.eager_optimizer)):
        model(*batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    twins.train([rows(6)])


@pytest.mark.parametrize("kind", [SGD, Adam])
def test_an_infinite_parameter_stays_so_without_weight_decay(kind):
    model, x, labels = small(), torch.randn(4, 12), torch.tensor([0, 1, 2, 3])
    model.net[3].bias.data[4] = -torch.inf
    Twins(model, (x, labels), lambda model: kind(model.parameters(), 0.01)).train([(x, labels)] * 2)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_an_optimizer_that_does_not_fit_is_refused():
    model = small()
    with pytest.raises(nox.ModelError, match=r"'net.3.bias' twice"):
        nox.training.compile(model, SGD([*model.parameters(), model.net[3].bias]), rows(4), **QUICK)
    optimizer = SGD(model.parameters(), momentum=0.9)
    optimizer.state[model.net[3].bias]["momentum_buffer"] = torch.zeros(7)
    with pytest.raises(nox.InputError, match=r"momentum_buffer for 'net.3.bias' has the shape \[7\]"):
        nox.training.compile(model, optimizer, rows(4), **QUICK)
