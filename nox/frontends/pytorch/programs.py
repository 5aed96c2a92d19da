"""An `ExportedProgram` without writes, and the condition on the dims under which it is the model."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx
from torch._dynamo.convert_frame import compile_lock
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from nox import symbolic as S
from nox.errors import DomainError, NoxError, ShapeError, UnsupportedError
from nox.frontends.pytorch.decompositions import decompose
from nox.frontends.pytorch.operators import kept_whole
from nox.frontends.pytorch.signature import Input, check_keys, shape_given
from nox.frontends.pytorch.sizes import TracedSizes, formula, limits
from nox.graph.dims import Dims
from nox.symbolic import Dim
from nox.symbolic.domain import Domain

MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


@dataclass(frozen=True)
class Trace:
    """One path through a model's Python code. It is the model only where all its `conditions` hold."""

    program: ExportedProgram
    sizes: TracedSizes
    conditions: tuple[Dim, ...]

    @property
    def holds(self) -> Dim:
        return S.product(self.conditions)


@contextlib.contextmanager
def calling_torch(task: str, way_out: str) -> Iterator[None]:
    """Makes torch's failures NoxErrors, and keeps its notes about its own internals from the user.

    Tracing changes global state, so threads take turns, with each other and with `torch.compile`.
    """
    try:
        with compile_lock, warnings.catch_warnings(action="ignore"):
            yield
    except (NoxError, MemoryError):
        raise
    except Exception as error:
        summary = " ".join(str(error).strip().splitlines()[:3])
        raise UnsupportedError(f"torch cannot {task} ({type(error).__name__}: {summary}); {way_out}") from error


def functionalised(program: ExportedProgram) -> ExportedProgram:
    """A copy without writes, whose signature lists the buffers that a call changes."""
    way_out = "register each tensor that forward writes as a buffer of its own, and export with this torch version"
    with calling_torch("decompose the model", way_out), torch.no_grad():
        _replay_saved_guards(program)
        with kept_whole():
            pure: ExportedProgram = program.run_decompositions({})
    for spec in pure.graph_signature.output_specs:
        if spec.kind is OutputKind.USER_INPUT_MUTATION:
            raise UnsupportedError(
                f"the model writes to its input {spec.target!r}, and a nox module never changes its inputs; "
                "clone it in forward and return the result, or make it a buffer, which becomes state"
            )
    return pure


def trace_of(
    program: ExportedProgram, core: ExportedProgram, inputs: Sequence[Input], dims: Dims, least: int = 0
) -> Trace:
    """Decomposes what `op_map` lacks in `core`, the pure form of `program`, and reads the guards of both.

    `least` is the smallest value of a symbolic size for which the trace is trusted.
    """
    ranges = {expr: limits(allowed) for expr, allowed in program.range_constraints.items()}
    decompose(core.graph_module)
    sizes = TracedSizes()
    conditions = [*_guards(program, inputs, dims, sizes), *_guards(core, inputs, dims, sizes)]
    for expr, (low, high) in ranges.items():
        if (size := sizes.read(sympy.S(expr))) is not None:
            conditions += [S.ge(size, max(low or 0, least)), 1 if high is None else S.le(size, high)]
    undecided = (each for each in dict.fromkeys(conditions) if dims.domain.min_max(each)[0] == 0)
    return Trace(core, sizes, tuple(undecided))


def stored(program: ExportedProgram, name: str) -> torch.Tensor:
    found = program.state_dict.get(name, program.constants.get(name))
    if not isinstance(found, torch.Tensor):
        raise UnsupportedError(
            f"the model holds {name!r}, which is not a tensor; nox takes no script objects or effects"
        )
    return found


def read_by(program: ExportedProgram) -> list[str]:
    """The names of the parameters, buffers and other tensors of the model that a call reads."""
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)
    return [spec.target for node, spec in pairs if spec.target and node.users]


def mutated_by(program: ExportedProgram) -> dict[str, torch.Tensor]:
    """The buffers and parameters that a call changes, as they were at export."""
    names = (str(spec.target) for spec in program.graph_signature.output_specs if spec.kind in MUTATIONS)
    return {name: stored(program, name) for name in names}


def remembered_by(program: ExportedProgram) -> list[str]:
    """Those that a call also reads as the last one left them."""
    pairs, mutated = (
        zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs),
        mutated_by(program),
    )

    def is_read(node: fx.Node) -> bool:
        overwrites = (user.target is torch.ops.aten.copy.default and user.args[1] is not node for user in node.users)
        return not all(overwrites)

    return [str(spec.target) for node, spec in pairs if spec.target in mutated and is_read(node)]


def user_inputs(program: ExportedProgram) -> list[fx.Node]:
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)
    return [node for node, spec in pairs if spec.kind is InputKind.USER_INPUT]


def tensor_inputs(program: ExportedProgram) -> list[fx.Node]:
    return [node for node in user_inputs(program) if isinstance(node.meta.get("val"), torch.Tensor)]


def _guards(program: ExportedProgram, inputs: Sequence[Input], dims: Dims, sizes: TracedSizes) -> list[Dim]:
    """The conditions that the inputs have the traced shapes and pass torch's guards. `sizes` learns their symbols."""
    traced = [n for node in tensor_inputs(program) for n in node.meta["val"].shape]
    axes = list(zip(map(formula, traced), (dims.read(n) for each in inputs for n in each.shape), strict=True))
    for expr, dim in sorted(axes, key=lambda axis: not axis[0].is_Symbol):
        sizes.learn(expr, dim)
    conditions = []
    for expr, dim in axes:
        if (expected := sizes.read(expr)) is None:
            raise UnsupportedError(f"torch gives the dim {dim} the size {expr}, which nox cannot solve; fix that dim")
        conditions.append(S.eq(dim, expected))
    shape_env = next((n.node.shape_env for n in traced if isinstance(n, torch.SymInt)), None)
    if shape_env is not None:
        asserted = shape_env.deferred_runtime_asserts.get(None, ())
        for guard in (shape_env.replace(each.expr) for each in (*shape_env.guards, *asserted)):
            if (condition := sizes.read(guard)) is not None:
                conditions.append(condition)
            elif guard.free_symbols <= sizes.known.keys():  # not a formula of dims, but true at the traced sizes
                conditions += [S.eq(sizes.known[s], int(shape_env.backed_var_to_val[s])) for s in guard.free_symbols]
    return conditions


def _replay_saved_guards(program: ExportedProgram) -> None:
    """A program from a file has its guards only as Python code. Running it on the traced inputs records them anew."""
    traced = [node.meta.get("val") for node in user_inputs(program)]
    sizes: Iterator[Any] = (
        n for x in traced if isinstance(x, torch.Tensor) for n in x.shape if isinstance(n, torch.SymInt)
    )
    if program._guards_code and not any(n.node.shape_env.guards for n in sizes):
        program.module().get_submodule("_guards_fn")(*traced)


def signature_of(program: ExportedProgram, shapes: Mapping[str, Any], domain: Domain) -> tuple[list[Input], Domain]:
    """The inputs of a program that the user exported, and `domain` with the program's ranges for the dims it lacks."""
    nodes = user_inputs(program)
    if integers := [node.name for node in nodes if isinstance(node.meta.get("val"), torch.SymInt)]:
        raise UnsupportedError(f"the inputs {integers} are dynamic ints; pass them as tensors, or export them as fixed")
    written = getattr(program.module_call_graph[0].signature, "forward_arg_names", None) or []
    spelled = {name.lower(): name for name in written}  # placeholders are in lower case
    traced = {spelled.get(node.name, node.name): node.meta["val"] for node in tensor_inputs(program)}
    check_keys({"shapes": shapes}, list(traced))
    given = {name: shape_given(name, shapes, x.ndim) for name, x in traced.items()}
    named = {formula(n): dim for name, x in traced.items() for n, dim in zip(x.shape, given[name] or ())}
    inputs, ranges = [], dict(domain.ranges)
    for name, x in traced.items():
        exprs = list(map(formula, x.shape))
        own = (int(n) if n.is_Integer else named.setdefault(n, f"{name}_dim{axis}") for axis, n in enumerate(exprs))
        inputs.append(Input(name, given[name] or tuple(own), x.dtype))
        for axis, (expr, dim) in enumerate(zip(exprs, inputs[-1].shape)):
            if not isinstance(dim, str | sympy.Symbol):
                continue
            if expr.is_Integer and str(dim) not in domain:
                raise ShapeError(
                    f"axis {axis} of {name!r} was exported as the constant {expr}, so it cannot be {dim!r}"
                )
            allowed = program.range_constraints.get(expr)
            low, high = (int(expr),) * 2 if expr.is_Integer else limits(allowed) if allowed else (None, None)
            if str(dim) in domain:
                _require_within(domain.symbol(dim), low or 0, S.UNBOUNDED if high is None else high)
            elif high is not None:
                ranges.setdefault(str(dim), (low or 0, high))
    return inputs, Domain(ranges, domain.constraints)


def _require_within(dim: S.Sym, low: int, high: int) -> None:
    if dim.lo < low or dim.hi > high:
        raise DomainError(
            f"the domain lets {dim} be {dim.lo} to {dim.hi}, but the program was exported for "
            f"{low} {'or more' if high == S.UNBOUNDED else f'to {high}'}; narrow the domain, export with "
            f"Dim(..., min={dim.lo}, max={dim.hi}), or give from_torch the module itself"
        )
