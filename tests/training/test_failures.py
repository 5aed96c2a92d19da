"""A step that fails changes nothing, and what cannot be trained is refused."""

import os
import signal

import pytest
import torch
from torch import nn

import nox
from nox.runtime.instance import Instance
from tests.faults.support import ctrl_c_works
from tests.training.support import ROWS, Classifier, Twins, adam, perceptron, rows


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0, "accumulate": 2}])
def test_a_failed_step_changes_nothing(options, target):
    model = Classifier(nn.Linear(12, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 5))
    twins = Twins(model, rows(4), shapes=ROWS["shapes"], domain={"n": (2, 40)}, **options, **target)
    twins.train([rows(5), rows(9), rows(3)])
    before, (x, labels) = dict(twins.step.state), rows(6)
    for batch, error, message in [
        ((x, labels + 5), nox.InputError, "out of range"),
        ((x, labels - 7), nox.InputError, "out of range"),
        (rows(41), nox.DomainError, "41"),
        ((x, labels[:5]), nox.NoxError, "labels"),
        ((x * torch.inf, labels), nox.InputError, "loss: it is not finite"),
        ((x, labels * 0 - 100), nox.InputError, "loss: it is not finite"),
    ]:
        with pytest.raises(error, match=message):
            twins.step(*batch)
        torch.testing.assert_close(dict(twins.step.state), before, rtol=0, atol=0)
    twins.train([rows(7)])


class Root(nn.Linear):
    def forward(self, x):
        return (super().forward(x) * 0).sqrt().sum()


def test_clipping_finds_gradients_that_are_not_finite():
    step = nox.training.compile(model := Root(3, 2), adam(model), torch.ones(3), max_grad_norm=1)
    with pytest.raises(nox.InputError, match="the gradients are not finite"):
        step(torch.ones(3))
    assert step.state["weight"].equal(model.weight)


def test_ctrl_c_leaves_a_whole_step(monkeypatch):
    def interrupted(instance, write, *arguments, real=Instance._commit, **options):
        real(instance, lambda: (os.kill(os.getpid(), signal.SIGINT), write()), *arguments, **options)

    model, batch = perceptron(), rows(4)
    whole = nox.training.compile(model, adam(model), batch, **ROWS)
    whole(*batch)
    monkeypatch.setattr(Instance, "_commit", interrupted)
    step = nox.training.compile(model, adam(model), batch, **ROWS)
    with ctrl_c_works(), pytest.raises(KeyboardInterrupt):
        step(*batch)
    torch.testing.assert_close(dict(step.state), dict(whole.state), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model, optimizer: model.eval(), "mode"),
        (lambda model, optimizer: model.net[0].requires_grad_(False), "set of parameters"),
        (lambda model, optimizer: optimizer.param_groups[0].update(amsgrad=True), "formula"),
    ],
)
def test_a_change_that_the_step_cannot_follow_is_an_error(change, message):
    step = nox.training.compile(model := perceptron(), optimizer := adam(model), rows(4), backend="reference")
    change(model, optimizer)
    with pytest.raises(nox.InputError, match=f"{message}.* has changed"):
        step(*rows(4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accumulate": 0}, "positive int"),
        ({"accumulate": 1.5}, "positive int"),
        ({"max_grad_norm": float("nan")}, "positive number"),
        ({"memory_limit": "2 GB"}, "positive number"),
        ({"quantize": "static-int8"}, "only through"),
        ({"dtype": "float16"}, "bfloat16"),
        ({"defer_index_checks": True}, "bad label"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(nox.NoxError, match=message):
        nox.training.compile(model := perceptron(), adam(model), rows(4), **options)


def test_what_cannot_be_trained_is_refused():
    model, linear = perceptron(), nn.Linear(12, 5)
    for given, optimizer, example, message in [
        (model, torch.optim.RMSprop(model.parameters()), rows(4), "RMSprop"),
        (model, adam(linear), rows(4), "no parameter of the model"),
        (linear, adam(linear), rows(4)[0], r"float32\[4, 5\], but training needs one float"),
        (lambda x: x, adam(model), rows(4), "nn.Module"),
        (frozen := perceptron().requires_grad_(False), adam(frozen), rows(4), "nothing to train"),
    ]:
        with pytest.raises(nox.NoxError, match=message):
            nox.training.compile(given, optimizer, example)
