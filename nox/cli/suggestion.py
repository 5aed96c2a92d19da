"""The `compile` command that `inspect` prints. It is tried first: parsed from its own text, imported and sized."""

from __future__ import annotations

import functools
import itertools
import math
import os
import shlex
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import nox
from nox import symbolic as S
from nox.artifact.folder import MANIFEST
from nox.cli import models
from nox.cli.outcome import printable
from nox.cli.parser import make_parser
from nox.errors import DomainError, InputError, NoxError
from nox.graph.freeze import freeze
from nox.graph.graph import Graph
from nox.ir.control import Check
from nox.ir.data_sizes import unbounded_sizes
from nox.ir.graph import Node, Region, Value
from nox.onnx.subgraph import Divergence
from nox.ops.primitive import Decoder, ViewPrimitive
from nox.runtime.signature import TensorSpec
from nox.runtime.storage import host_bytes, require_memory
from nox.symbolic import search

_WIDTHS = (128, 32, 8, 2, 1)
"""Of each dim's range, in the order in which they are tried."""

_DATA_DIM_PER_WIDTH = 8
_LARGEST_LEAST_SIZE = 1 << 20
_HEADROOM = 4  # an arena exceeds the graph's live tensors by padding, packed copies and fragmentation


@dataclass(frozen=True)
class Suggestion:
    command: str
    outputs: list[TensorSpec]
    data_sizes: list[str]  # what `--max-data-dim` bounds


@dataclass(frozen=True)
class _Survey:
    """What an import with no upper bounds shows."""

    low: int  # of every dim; 2 where an extent of 1 would change a rank
    least: dict[str, int]  # a small point that passes the model's checks of shapes
    outputs: list[TensorSpec] | None  # None if it fails
    growth: list[str]  # of a loop's carry, without whose bound nothing imports


def is_a_mistake(error: NoxError) -> bool:
    """Whether the options are at fault, and not the model."""
    return isinstance(error, DomainError | InputError) and not hasattr(error, "node")


def suggest(args: Namespace, dims: Sequence[str]) -> Suggestion:
    """The user's options, with a range for each of `dims` and whatever else is needed. Raises if nothing will do."""
    survey, failures = _survey(args, dims), []
    data_sizes, imported = survey.growth, functools.lru_cache(1)(_imported)
    for width in _WIDTHS if survey.outputs is not None else (_WIDTHS[0], _WIDTHS[-1]):
        try:
            data_sizes = data_sizes or unbounded_sizes(freeze(imported(_command(args, survey, width, False))).body)
            graph = imported(command := _command(args, survey, width, bool(data_sizes)))
            if _live_bytes(freeze(graph).body) * _HEADROOM > host_bytes():
                if width != _WIDTHS[-1]:
                    continue
                require_memory(nox.plan(graph).arena_bytes["cpu"], "cpu", "the arena")
        except NoxError as error:
            failures.append(error)
        else:
            return Suggestion(command, survey.outputs or _outputs(graph), data_sizes)
    raise failures[0]


def _imported(command: str) -> Graph:
    args = make_parser().parse_args(shlex.split(printable(command))[1:])
    return models.bounded_graph(args, models.domain_of(args))


def _survey(args: Namespace, dims: Sequence[str], low: int = 1, growth: Sequence[str] = ()) -> _Survey:
    """Dims start at 1, since allowing for empty tensors would only clutter the outputs' shapes."""
    domain = models.domain_of(args, dict.fromkeys(dims, (low, S.UNBOUNDED - 1)))
    cap = _WIDTHS[0] * _DATA_DIM_PER_WIDTH if growth else args.max_data_dim
    try:
        graph = models.import_graph(Namespace(**vars(args) | {"max_data_dim": cap}), domain)
    except NoxError as error:
        if is_a_mistake(error):
            raise
        if isinstance(error, Divergence) and dims and low == 1:
            return _survey(args, dims, 2, growth)
        if cap is None and (cause := str(error).rpartition(", and nothing bounds it")[0]):
            return _survey(args, dims, low, [cause])
        return _Survey(1, dict.fromkeys(dims, 1), None, list(growth))
    least = _least_point(graph.builder.nodes, domain.values, [domain.symbol(name) for name in dims])
    return _Survey(low, least, _outputs(graph), list(growth))


def _least_point(nodes: Sequence[Node], values: Mapping[S.Sym, Sequence[int]], free: Sequence[S.Sym]) -> dict[str, int]:
    """Each free dim in turn gets the least size that the checks allow: a conv's window may need more than 128."""
    checks = dict.fromkeys(node.op.condition for node in nodes if isinstance(node.op, Check))
    conditions = [each for each in checks if S.symbols(each) <= values.keys()]
    box = {sym: allowed[:_LARGEST_LEAST_SIZE] for sym, allowed in values.items()}
    for sym in free:
        own = [each for each in conditions if sym in S.symbols(each)]
        negated = search.maximise(-sym, {other: box[other] for other in S.ordered(S.symbols(sym, *own))}, own)
        box[sym] = [sym.lo if negated is None else -negated]
    return {sym.name: box[sym][0] for sym in free}


def _command(args: Namespace, survey: _Survey, width: int, bounds_data: bool) -> str:
    words = ["noxc compile", shlex.quote(f"./{args.model}" if args.model.startswith("-") else args.model)]
    for name, least in survey.least.items():
        low, high = (survey.low, width) if least <= width else (least, least + width - 1)
        words.append(models.option("dim", f"{name}={low}:{high}"))
    for name in models.IMPORT_OPTIONS:
        given = getattr(args, name)
        words += [models.option(name, x) for x in (given if isinstance(given, list) else [given]) if x is not None]
    if bounds_data and args.max_data_dim is None:
        words.append(models.option("max_data_dim", width * _DATA_DIM_PER_WIDTH))
    usual = models.default_output(args.model)
    output = next(path for path in _names_like(usual) if not os.path.lexists(path) or Path(path, MANIFEST).exists())
    return " ".join(words if output == usual else [*words, models.option("output", output)])


def _names_like(path: str) -> Iterator[str]:
    yield path
    yield from (f"{Path(path).stem}_{i}.nox" for i in itertools.count(1))


def _outputs(graph: Graph) -> list[TensorSpec]:
    return [TensorSpec(x.name, v.shape, v.dtype, v.device) for x, v in zip(graph.outputs, graph.output_values)]


def _live_bytes(body: Region) -> int:
    """The most that the tensors take at once if nothing is fused. Unlike a plan, this packs no weights."""
    nodes = list(body.walk())
    last_use = {value: i for i, node in enumerate(nodes) for value in (*node.outputs, *node.inputs)}
    last_use |= dict.fromkeys(body.results, len(nodes))
    changes: Counter[int] = Counter()
    for i, node in enumerate(nodes):
        for value in () if isinstance(node.op, ViewPrimitive | Decoder) else node.outputs:
            changes[i] += _max_bytes(value)
            changes[last_use[value] + 1] -= _max_bytes(value)
    peak = max(itertools.accumulate(changes[i] for i in range(len(nodes) + 1)))
    return peak + sum(map(_max_bytes, body.params))


def _max_bytes(value: Value) -> int:
    return math.prod(S.bounds(n)[1] for n in value.shape) * value.dtype.itemsize
