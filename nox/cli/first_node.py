"""Finds the first node whose result differs from ONNX Runtime's, while holding only so many results at once.

Each round compiles the model with some values as outputs. If all fit in memory, one round is enough. Otherwise the
rounds bisect the graph, and end at a node that differs although its inputs agree. An If or a Loop counts as one node.
"""

from __future__ import annotations

import functools
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from nox.cli import models
from nox.cli.oracle import Difference, Oracle, difference
from nox.cli.trial import Trial
from nox.dtypes import DataType
from nox.errors import NoxError
from nox.onnx.files import read_model
from nox.onnx.structure import ONNXStep, read_graph
from nox.symbolic.domain import Domain

ROUND_BYTES = 512 << 20
"""Of the results that nox gives in one round; ONNX Runtime gives as many. A node's inputs may add to it."""


def first_node(
    args: Namespace, domain: Domain, trial: Trial, output: str, tolerance: float
) -> tuple[dict[str, Any] | None, str]:
    """The facts about the node, if one of those behind `output` differs, and a sentence."""
    steps = read_graph(read_model(args.model)[0].graph, [output]).steps
    producers = {name: step for step in steps for name in step.outputs if name}
    try:
        dtypes = _tensor_types(args, domain)
        names = [name for name in producers if name in dtypes]
        counts = trial.on_oracle(Oracle(args.model, names, models.constants_of(args), counts=True)) if names else {}
        sizes_bytes = {name: int(counts[name]) * dtypes[name].itemsize for name in names}
        floats = {name for name in names if dtypes[name].is_float}
        found = _search(producers, sizes_bytes, floats, functools.partial(_compare, args, domain, trial), tolerance)
    except NoxError as error:
        return None, f"the nodes could not be compared one by one: {error}"
    if found:
        (name, gap), step = found, producers[found[0]]
        node = {"node": step.label, "op": step.proto.op_type, "value": name, "text": gap.text}
        return node, f"the first to differ is {step}: its result {name!r} {gap.text}"
    causes = "the artifact was edited, or made from another model or with other options; or " if args.artifact else ""
    return None, f"no node differs once results are outputs: {causes}fusing the nodes changes the result"


def _tensor_types(args: Namespace, domain: Domain) -> dict[str, DataType]:
    return {tensor.name: tensor.dtype for op in models.import_graph(args, domain).ops for tensor in op.outputs}


def _compare(args: Namespace, domain: Domain, trial: Trial, names: Sequence[str]) -> dict[str, Difference]:
    found = trial.on_nox(models.compile_graph(args, models.import_graph(args, domain, names)), {})
    expected = trial.on_oracle(Oracle(args.model, names, models.constants_of(args)))
    return {name: difference(found[name], expected[name]) for name in names}


def _search(
    producers: Mapping[str, ONNXStep],
    sizes_bytes: Mapping[str, int],
    floats: set[str],
    compare: Callable[[Sequence[str]], Mapping[str, Difference]],
    tolerance: float,
) -> tuple[str, Difference] | None:
    """`sizes_bytes` has the values that can be compared, in the order of their nodes."""

    def behind(names: Iterable[str], among: Iterable[str]) -> set[str]:
        reached, allowed = set(names), set(among)
        for name in reversed(list(producers)):
            if name in reached and name in allowed:
                reached.update(producers[name].reads)
        return reached

    known: dict[str, Difference] = {}
    wrong, suspects, inputs = None, list(sizes_bytes), list[str]()
    while suspects or inputs:
        known |= compare(list(dict.fromkeys([*inputs, *_spread(suspects, sizes_bytes)])))
        wrong = next((name for name in sizes_bytes if name in known and known[name].error > tolerance), None)
        # A float that agrees vouches for what it is made from. A shape or a flag does not.
        vouched = behind((name for name, gap in known.items() if gap.error <= tolerance), floats)
        sources = behind([wrong], producers) if wrong else producers
        unknown = [name for name in sizes_bytes if name in sources and name not in known]
        suspects = [name for name in unknown if name not in vouched]
        inputs = [name for name in unknown if wrong and name in producers[wrong].reads]
    return (wrong, known[wrong]) if wrong else None


def _spread(names: Sequence[str], sizes_bytes: Mapping[str, int]) -> Sequence[str]:
    """As many of them as fit in a round, evenly spaced, and at least the middle one."""
    for stride in range(1, len(names) + 1):
        if sum(sizes_bytes[name] for name in names[stride // 2 :: stride]) <= ROUND_BYTES:
            return names[stride // 2 :: stride]
    return names[len(names) // 2 :][:1]
