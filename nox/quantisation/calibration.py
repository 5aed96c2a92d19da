"""Runs a function on calibration data, with the reference back end, to watch its tensors and compare its results."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from nox.codegen.target import Options
from nox.compiler import pipeline
from nox.compiler.interface import signature_of
from nox.compiler.job import Job
from nox.errors import DomainError, InputError, NoxError, ShapeError
from nox.ir.graph import Function, Node, Value
from nox.module.module import Module
from nox.ops.builder import Builder
from nox.ops.external import Custom
from nox.ops.primitive import Primitive
from nox.passes.rewrite import Match, rewrite, rewrite_nodes
from nox.runtime import randomness
from nox.runtime.arguments import as_tensor, in_order
from nox.runtime.external import External
from nox.runtime.signature import Signature

Sample = list[torch.Tensor]
Watcher = Callable[[torch.Tensor], None]
"""Sees the first operand of a node, each time that it runs."""

EXPECTED = "an iterable of samples, each a dict by input name, a tuple, or one tensor"


def read_samples(calibration: Any, function: Function) -> list[Sample]:
    """Copies of the samples, since a generator may fill the same buffer again."""
    signature = signature_of(function)
    is_one = isinstance(calibration, Mapping) or (
        hasattr(calibration, "ndim") and [len(spec.dims) for spec in signature.inputs] == [calibration.ndim]
    )
    if not is_one and (isinstance(calibration, str | bytes) or not _is_iterable(calibration)):
        raise InputError(f"calibration is a {type(calibration).__name__}; give {EXPECTED}")
    samples = []
    for i, given in enumerate([calibration] if is_one else calibration):
        with _blaming(i):
            samples.append(_checked(given, signature))
    if not samples:
        raise InputError(f"the calibration data is empty, or a generator that was used up; give {EXPECTED}")
    return samples


def require_variety(samples: Sequence[Sample], function: Function) -> None:
    """Refuses zeros, ones and the like. Biases make inner tensors vary even then, but over ranges that mean nothing."""
    found = {}
    for name, tensors in zip(function.input_names, zip(*samples)):
        filled = [x for x in tensors if x.numel()]
        if filled:
            found[name] = filled[0].flatten()[0].item()
            if any((x != found[name]).any() for x in filled):
                return
    if found:
        values = " and ".join(f"the input {name!r} is {value:g}" for name, value in found.items())
        raise InputError(
            f"{values} in all the calibration data, so there is no range; "
            "give inputs like those that the model will meet"
        )


def _is_iterable(x: Any) -> bool:
    return (isinstance(x, Iterable) or hasattr(x, "__getitem__")) and getattr(x, "ndim", 1) > 0


def _checked(given: Any, signature: Signature) -> Sample:
    specs = signature.inputs
    args = () if isinstance(given, Mapping) else given if isinstance(given, list | tuple) else [given]
    ordered = in_order(specs, args, given if isinstance(given, Mapping) else {})
    sample = [as_tensor(spec, x).detach().to("cpu", copy=True) for spec, x in zip(specs, ordered)]
    if sample and not any(x.numel() for x in sample):
        raise InputError(f"it is empty, with the shapes {[list(x.shape) for x in sample]}; give real inputs")
    signature.bind([(spec, tuple(x.shape)) for spec, x in zip(specs, sample)], {})
    for spec, x in zip(specs, sample):
        if x.isnan().any():
            raise InputError(f"the input {spec.name!r} holds NaN; give inputs like those that the model will meet")
    return sample


def run(
    function: Function, samples: Sequence[Sample], watchers: Mapping[Node, Sequence[Watcher]] | None = None
) -> Iterator[Sample]:
    """The outputs for each sample. State lasts from one to the next, and starts afresh where it does not fit."""
    function = rewrite_nodes(function, {node: partial(_watched, each) for node, each in (watchers or {}).items()})
    function = function if torch.cuda.is_available() else rewrite(function, device="cpu")
    # The float graph and the quantised one must draw the same random numbers.
    function = replace(function, initial_state={**function.initial_state, randomness.KEY: torch.tensor(0)})
    module = Module(pipeline.interpret(Job.of(function, Options("reference"))), function.domain, {})
    for i, sample in enumerate(samples):
        with _blaming(i):
            try:
                outputs = module.run(sample)
            except (ShapeError, DomainError):
                if not function.state_names:
                    raise
                module.reset_state()
                outputs = module.run(sample)
        yield [x.cpu() for x in outputs.values()]


class _Watch(External):
    name, has_effect = "watch", True

    def __init__(self, watchers: Sequence[Watcher]) -> None:
        self._watchers = watchers

    def load(self, code: Mapping[str, Any]) -> Callable[..., Any]:
        return lambda inputs, outputs: [watch(inputs[0].cpu()) for watch in self._watchers]


def _watched(watchers: Sequence[Watcher], b: Builder, match: Match) -> Value:
    op, inputs = match.op, match.inputs
    assert isinstance(op, Primitive)
    b.append(Custom(_Watch(watchers)), inputs[:1], [])
    return b.emit(op, *inputs)


def output_errors(found: Iterable[Sample], expected: Sequence[Sample]) -> list[float]:
    """For each output over all samples: the relative L2 error of floats, or the share of other elements that differ.

    It is infinite where the shapes differ, or where only one side is finite or other than zero. Where there is nothing
    to measure, since both are all zeros or empty, it is NaN.
    """
    sums = torch.zeros(len(expected[0]), 2, dtype=torch.float64)
    for ours, theirs in zip(found, expected):
        for total, x, y in zip(sums, ours, theirs):
            total += torch.tensor(_error_and_size(x, y), dtype=torch.float64)
    ratios = (sums[:, 0] / sums[:, 1]).tolist()
    return [math.sqrt(ratio) if y.is_floating_point() else ratio for ratio, y in zip(ratios, expected[0])]


def _error_and_size(x: torch.Tensor, y: torch.Tensor) -> tuple[float, float]:
    if x.shape != y.shape or not torch.equal(finite := y.isfinite(), x.isfinite()):
        return math.inf, 1
    if not y.is_floating_point():
        return int((x != y).sum()), y.numel()
    x, y = x[finite].double(), y[finite].double()
    return float((x - y).square().sum()), float(y.square().sum())


@contextmanager
def _blaming(index: int) -> Iterator[None]:
    try:
        yield
    except NoxError as error:
        error.args = (f"calibration sample {index}: {error}",)
        raise
