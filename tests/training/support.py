"""Trains two copies of a model side by side: one in eager torch, and one by a compiled step."""

import copy

import torch
from torch import nn

import nox.training


class Classifier(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.net = nn.Sequential(*layers)

    def forward(self, x, labels):
        return nn.functional.cross_entropy(self.net(x), labels)


def perceptron():
    return Classifier(nn.Linear(12, 40), nn.LayerNorm(40), nn.GELU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 5))


def rows(n, dtype=torch.float32):
    return torch.randn(n, 12, dtype=dtype), torch.randint(5, (n,))


ROWS = {"shapes": {"x": ["n", 12], "labels": ["n"]}, "domain": {"n": (1, 40)}}


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)


class Twins:
    def __init__(self, model, example, optimizer=adam, **options):
        self.eager, self.model = model, copy.deepcopy(model)
        self.eager_optimizer, self.optimizer = optimizer(self.eager), optimizer(self.model)
        self.step = nox.training.compile(self.model, self.optimizer, example, **options)
        self.accumulate, self.max_grad_norm, self.calls = options.get("accumulate", 1), options.get("max_grad_norm"), 0

    def train(self, batches, tolerance=1e-4):
        for batch in batches:
            call = (lambda f, batch=batch: f(**batch)) if isinstance(batch, dict) else lambda f, batch=batch: f(*batch)
            result, found = call(self.eager), call(self.step)
            loss = result["loss"] if isinstance(result, dict) else result
            torch.testing.assert_close(found["loss"].cpu(), loss.detach(), rtol=tolerance, atol=tolerance)
            (loss / self.accumulate).backward()
            self.calls += 1
            if self.calls % self.accumulate == 0:
                if self.max_grad_norm:
                    norm = nn.utils.clip_grad_norm_(self.eager.parameters(), self.max_grad_norm)
                    torch.testing.assert_close(found["grad_norm"].cpu(), norm, rtol=tolerance, atol=tolerance)
                self.eager_optimizer.step()
                self.eager_optimizer.zero_grad()
        self.step.write_back()
        close = {"rtol": tolerance, "atol": tolerance}
        torch.testing.assert_close(self.model.state_dict(), self.eager.state_dict(), **close)
        torch.testing.assert_close(
            self.optimizer.state_dict()["state"], self.eager_optimizer.state_dict()["state"], **close
        )
