"""Checks that a generator in float32 gives the greedy tokens that transformers gives."""

import argparse

from bench.cli import Result
from bench.generation import models

MODELS = tuple(models.REPOSITORIES)
TITLE = (
    "Up to {tokens} greedy tokens in float32, for two inputs (same: before the first that differs from transformers')"
)


def measure(model: str, generators: models.Generators, options: argparse.Namespace, result: Result) -> list[dict]:
    found, expected = (
        [models.greedy(runner, source, options.tokens, may_end=True) for source in models.inputs(model)]
        for runner in (generators.get(model, "float32"), models.eager(model))
    )
    result |= {"tokens": found, "expected": expected}
    if found != expected:
        result["failures"]["tokens"] = "they differ from those of transformers"
    same = ", ".join(f"{models.common_start(a, b)} of {len(b)}" for a, b in zip(found, expected))
    return [{"model": model, "same": same, "start": repr(models.tokenizer(model).decode(found[0][:10]))}]
