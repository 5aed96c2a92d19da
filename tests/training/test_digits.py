"""A conv net learns real data from scratch through a compiled step."""

import pytest
import torch
from torch import nn

import nox.training
from tests.training.support import Classifier

datasets = pytest.importorskip("sklearn.datasets")  # `make gpu-check` collects this file on machines that lack it


def block(before, after):
    return nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU()


def test_a_conv_net_reaches_97_percent_on_held_out_digits():
    digits = datasets.load_digits()
    images, labels = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, torch.tensor(digits.target)
    held_out, trained = torch.randperm(len(labels)).tensor_split([450])
    model = Classifier(*block(1, 16), *block(16, 32), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 4 * 4, 10))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=5e-4)
    batches = [rows for _ in range(8) for rows in trained[torch.randperm(len(trained))].split(32)]
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, len(batches))

    shapes = {"x": ["n", 1, 8, 8], "labels": ["n"]}
    step = nox.training.compile(model, optimizer, (images[:4], labels[:4]), shapes=shapes, domain={"n": (2, 32)})
    for rows in batches:
        step(images[rows], labels[rows])
        scheduler.step()
    step.write_back()

    accuracy = (model.net.eval()(images[held_out]).argmax(1) == labels[held_out]).float().mean().item()
    print(f"held-out accuracy: {accuracy:.2%}")
    assert accuracy >= 0.97
