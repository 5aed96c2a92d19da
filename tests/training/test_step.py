"""A compiled step follows eager torch."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW

import nox
from tests.training.support import ROWS, Classifier, Twins, adam, perceptron, rows

SIZES = (4, 1, 40, 7, 23, 2)


def batches(dtype=torch.float32):
    return [rows(n, dtype) for n in SIZES]


def test_a_step_follows_torch_at_changing_shapes(target):
    twins = Twins(perceptron(), rows(4), **ROWS, **target)
    twins.train(batches())
    assert isinstance(twins.step, nox.Module) and twins.step.inputs.keys() == ["x", "labels"]


OPTIMIZERS = {
    "sgd": lambda p: SGD(p, 0.1),
    "momentum": lambda p: SGD(p, 0.1, momentum=0.9, dampening=0.3, weight_decay=0.01),
    "nesterov": lambda p: SGD(p, 0.01, momentum=0.8, nesterov=True, maximize=True),
    "adam": lambda p: Adam(p, 0.01, (0.8, 0.9), weight_decay=0.1),
    "amsgrad": lambda p: AdamW(p, torch.tensor(0.0625), (0.5, 0.5), amsgrad=True, maximize=True),
    "fused": lambda p: AdamW(p, 0.01, fused=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_is_torchs(name):
    twins = Twins(
        perceptron().double(),
        rows(4, torch.float64),
        lambda m: OPTIMIZERS[name](m.parameters()),
        **ROWS,
        backend="reference",
    )
    twins.train(batches(torch.float64), tolerance=1e-6)


@pytest.mark.filterwarnings("error")
def test_groups_have_their_own_settings_which_a_scheduler_changes():
    def grouped(model):
        vectors, matrices = ([x for x in model.parameters() if x.ndim == n] for n in (1, 2))
        return AdamW([{"params": vectors, "weight_decay": 0, "amsgrad": True}, {"params": matrices}], eps=1e-4)

    twins = Twins(perceptron(), rows(4), grouped, **ROWS)
    optimizers = twins.optimizer, twins.eager_optimizer
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(each, [0.02, 0.05], total_steps=9) for each in optimizers]
    for batch in batches():
        twins.train([batch])
        for scheduler in schedulers:
            scheduler.step()


@pytest.mark.parametrize("options", [{"max_grad_norm": 0.5}, {"accumulate": 3}, {"accumulate": 2, "max_grad_norm": 1}])
def test_clipping_and_accumulation(options, target):
    Twins(perceptron(), rows(4), **ROWS, **options, **target).train(batches())


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(30, 16), nn.Linear(16, 30)
        self.frozen, self.unused, self.square = (
            nn.Linear(16, 16).requires_grad_(False),
            nn.Linear(3, 3),
            nn.Linear(16, 16),
        )
        self.head.weight = self.table.weight

    def forward(self, ids):
        logits = self.head(self.square(self.frozen(self.square(self.table(ids)).tanh())))
        penalty = (self.square.weight @ self.square.weight).square().mean() + (
            self.head.bias * self.head.bias.flip(0)
        ).sum()
        return {"logits": logits, "loss": nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten()) + penalty}


def test_tied_frozen_unused_and_repeated_weights(target):
    ids = [(torch.randint(30, (2, n)),) for n in (5, 9, 2)]
    twins = Twins(Tied(), ids[0], shapes={"ids": [2, "n"]}, domain={"n": (2, 9)}, **target)
    twins.train(ids)
    assert "frozen.weight" not in twins.step.state and "unused.weight.exp_avg" not in twins.step.state


def test_batch_norm_keeps_its_running_statistics(target):
    model = Classifier(nn.Linear(12, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 5))
    twins = Twins(model, rows(4), shapes=ROWS["shapes"], domain={"n": (2, 40)}, **target)
    twins.train([rows(n) for n in (4, 40, 9)])
    assert twins.model.net[1].num_batches_tracked == 3


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(6, 8, 2, batch_first=True, bidirectional=True), nn.Linear(16, 3)

    def forward(self, x, tags):
        return nn.functional.cross_entropy(self.head(self.lstm(x)[0]).transpose(1, 2), tags)


def test_a_recurrent_layer_is_trained_through_its_loop():
    data = [(torch.randn(b, t, 6), torch.randint(3, (b, t))) for b, t in ((3, 5), (1, 1), (4, 9), (2, 2))]
    twins = Twins(Tagger(), data[0], shapes={"x": ["b", "t", 6], "tags": ["b", "t"]}, domain={"b": (1, 4), "t": (1, 9)})
    twins.train(data)


class Moody(Classifier):
    def forward(self, x, labels):
        return super().forward(x * 2 if x.shape[0] > 5 else x.sin(), labels)


def test_a_model_that_branches_on_a_shape(target):
    Twins(Moody(*perceptron().net), rows(4), **ROWS, **target).train(batches())


def dropping():
    return Classifier(nn.Linear(12, 40), nn.Dropout(0.3), nn.BatchNorm1d(40), nn.GELU(), nn.Linear(40, 5))


@pytest.mark.parametrize("optimizer", [adam, lambda model: OPTIMIZERS["momentum"](model.parameters())])
def test_a_run_that_is_saved_and_resumed_continues_as_one_that_was_not(optimizer):
    data, model, file = [rows(8) for _ in range(6)], dropping(), io.BytesIO()
    step = nox.training.compile(model, first := optimizer(model), data[0])
    for batch in data[:3]:
        step(*batch)
    step.write_back()
    torch.save((model.state_dict(), first.state_dict(), torch.get_rng_state()), file)
    expected = [step(*batch)["loss"] for batch in data[3:]]

    def restore(model, optimizer):
        file.seek(0)
        for load, saved in zip(
            (model.load_state_dict, optimizer.load_state_dict, torch.set_rng_state), torch.load(file)
        ):
            load(saved)

    restore(other := dropping(), second := optimizer(other))
    resumed = nox.training.compile(other, second, data[0])
    assert [resumed(*batch)["loss"] for batch in data[3:]] == expected
    restore(model, first)
    step.reset_state()
    assert [step(*batch)["loss"] for batch in data[3:]] == expected


class Dropped(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(100_000))

    def forward(self, x):
        return nn.functional.dropout(self.weight * x, 0.5, self.training).sum()


def test_dropout_has_one_mask_for_both_passes_and_a_new_one_each_step_and_stores_none():
    model, x = Dropped(), torch.ones(100_000)
    step, masks = nox.training.compile(model, SGD(model.parameters(), 0.25), x), []
    for _ in range(2):
        before = step.state["weight"]
        loss = step(x)["loss"]
        masks.append(before != step.state["weight"])
        assert loss.item() == pytest.approx(before[masks[-1]].sum().item() * 2)
    assert masks[0].float().mean().item() == pytest.approx(0.5, abs=0.01)
    assert (masks[0] & masks[1]).float().mean().item() == pytest.approx(0.25, abs=0.01)
    assert step.plan.training_bytes["activations"] < 20_000


def test_bfloat16_keeps_float32_master_weights(target):
    model, data = perceptron(), rows(32)
    twin = copy.deepcopy(model)
    step = nox.training.compile(model, SGD(model.parameters(), 1e-3), data, dtype="bfloat16", **target)
    step(*data)
    twin(*data).backward()
    for name, parameter in twin.named_parameters():  # such small steps would vanish in 16 bits
        change = (parameter - step.state[name]) / 1e-3
        assert 0 < (change - parameter.grad).norm() < 0.1 * parameter.grad.norm()


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_frozen_weights_may_be_quantised(scheme):
    model = Classifier(
        nn.Linear(12, 256), nn.Tanh(), nn.Linear(256, 256).requires_grad_(False), nn.Tanh(), nn.Linear(256, 5)
    )
    with torch.no_grad():  # values that both schemes hold almost exactly
        model.net[2].weight.copy_(model.net[2].weight.sign() / 16)
    twins = Twins(model, rows(4), lambda m: SGD(m.parameters(), 0.01), **ROWS, quantize=scheme)
    twins.train(batches(), tolerance=0.02)
    assert twins.step.plan.weight_bytes["cpu"] < 256 * 256 * 4 * 0.6


def test_a_saved_or_copied_step_trains_on_from_where_it_was(tmp_path):
    model, data = perceptron(), batches()
    step = nox.training.compile(model, adam(model), data[0], **ROWS)
    step(*data[0])
    step.save(tmp_path / "step")
    copies = [nox.load(tmp_path / "step"), step.clone(), pickle.loads(pickle.dumps(step))]
    assert "update" in str(step.profile(data[1]))
    for batch in data[1:3]:
        assert [each(*batch)["loss"] for each in copies] == [step(*batch)["loss"]] * 3
    assert copies[0].plan.training_bytes == step.plan.training_bytes


class Choosy(nn.Module):
    """`rounded` gets a gradient of zero, and `rare` none in a small batch."""

    def __init__(self):
        super().__init__()
        self.usual, self.rare, self.rounded = (nn.Parameter(torch.randn(12)) for _ in range(3))

    def forward(self, x, labels):
        y = x * self.usual + self.rounded.round()
        return (y * self.rare if len(x) > 5 else y).square().mean() + labels.float().mean()


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_parameter_is_updated_exactly_when_torch_gives_it_a_gradient(accumulate):
    twins = Twins(Choosy(), rows(7), **ROWS, accumulate=accumulate, backend="reference")
    twins.train(map(rows, [3, 2, 8, 3, 4, 4, 2, 9]))


def test_a_target_of_binary_cross_entropy_must_be_a_probability():
    class Binary(nn.Linear):
        def forward(self, x, targets):
            return nn.functional.binary_cross_entropy(super().forward(x).sigmoid(), targets)

    x, targets = torch.randn(4, 3), torch.tensor([[0], [1], [0.5], [1]])
    step = nox.training.compile(model := Binary(3, 1), adam(model), (x, targets), backend="reference")
    with pytest.raises(nox.InputError, match="between 0 and 1"):
        step(x, targets * -100)
    torch.testing.assert_close(step(x, targets)["loss"], model(x, targets).detach())
