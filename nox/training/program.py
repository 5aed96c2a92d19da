"""Makes the function of a step from that of the loss: it adds the backward pass and the updates."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from nox.autodiff import add_gradients
from nox.dtypes import DataType
from nox.errors import ModelError
from nox.ir.graph import Function, Node, TensorType, Value
from nox.ir.terms import Term
from nox.ops import views
from nox.ops.builder import Builder, Context
from nox.ops.elementwise import Cast, Map, cast, full, term
from nox.ops.indexing import Gather
from nox.ops.primitive import ViewPrimitive
from nox.ops.reduction import reduce
from nox.passes.dead_code import remove_dead_code
from nox.passes.rewrite import replay
from nox.passes.unused_rows import skip_unused_rows
from nox.symbolic import Dim
from nox.training.usage import conditions_of_use
from nox.training.variables import PENDING, Cohort, Variables, moment_of

_NORM_EPS = 1e-6  # as in torch.nn.utils.clip_grad_norm_


@dataclass(frozen=True)
class Recipe:
    loss: Function
    variables: Variables
    max_grad_norm: float | None
    accumulate: int
    max_data_dim: int | None


@dataclass(frozen=True)
class StepFunction:
    function: Function
    variables: Variables  # those that the loss depends on
    roles: Mapping[str, str]  # of its large states
    moments: Mapping[str, Sequence[str]]  # the states that go with each parameter, its accumulated gradient included


def step_function(recipe: Recipe, pressure: float) -> StepFunction:
    """`pressure` is that of `add_gradients`."""
    return _StepBuilder(recipe).build(pressure)


class _StepBuilder:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, forward = recipe, skip_unused_rows(remove_dead_code(recipe.loss))  # and so their gradients
        self._b = Builder(Context(forward.domain, recipe.max_data_dim))
        params = [Value(x.type, x.name) for x in forward.body.params]
        self._loss, *following = replay(self._b, forward, params)
        self._inputs = params[: len(forward.input_names)]
        self._old = dict(zip(forward.state_names, params[len(self._inputs) :]))
        self._new = dict(zip(forward.state_names, following))
        self._roles: dict[str, str] = {}
        self._moments: dict[str, list[str]] = {name: [] for name in recipe.variables.parameters}

    def build(self, pressure: float) -> StepFunction:
        b, recipe, forward = self._b, self._recipe, self._recipe.loss
        with b.on_behalf_of(("loss",)):
            outputs = {"loss": self._finite(self._loss, "it is not finite, so the step has changed nothing")}
        names = list(recipe.variables.parameters)
        seed = b.scalar(1 / recipe.accumulate, self._loss.dtype, self._loss.device)
        reached = conditions_of_use(b.nodes, {self._loss: 1})
        uses = {name: b.simplify(reached[x]) for name in names if (x := self._old[name]) in reached}
        found = add_gradients(b, self._loss, seed, [self._old[name] for name in uses], pressure)
        grads = {name: grad or self._zeros_like(self._old[name]) for name, grad in zip(uses, found)}
        if not any(found):
            raise ModelError("the loss depends on none of the parameters that the optimizer trains")
        variables, movable = recipe.variables.narrowed(uses), _finishing(b.nodes, grads.values())
        self._roles |= dict.fromkeys(names, "parameters")

        start = len(b.nodes)
        with b.on_behalf_of(("optimizer",)):
            is_due = self._count_calls() if recipe.accumulate > 1 else None
            dues = [self._is_updated(x, uses[next(iter(x.parameters))], is_due) for x in variables.cohorts]
            coefficients = list(map(self._coefficients, variables.cohorts, dues))
        totals = {name: self._accumulated(name, term(b, grad), is_due) for name, grad in grads.items()}
        if recipe.max_grad_norm is not None:
            with b.on_behalf_of(("grad_norm",)):
                outputs["grad_norm"], totals = self._clipped(totals, recipe.max_grad_norm)
        for cohort, own, due in zip(variables.cohorts, coefficients, dues):
            for name in cohort.parameters:
                with b.on_behalf_of((f"{name}.update",)):
                    self._update(cohort, own, name, totals[name], due)

        b.nodes[:] = _as_early_as_possible(b.nodes, {*movable, *b.nodes[start:]})
        function = replace(
            forward,
            body=b.region([*self._inputs, *self._old.values()], [*outputs.values(), *self._new.values()]),
            output_names=tuple(outputs),
            state_names=tuple(self._old),
            declared=(*forward.declared[: len(self._inputs)], *(x.shape for x in self._old.values())),
            updated_in_place=frozenset(self._roles),
            may_copy_updates=True,
        )
        return StepFunction(remove_dead_code(function), variables, self._roles, self._moments)

    def _state(self, name: str, kind: TensorType, role: str | None = None) -> Value:
        self._old[name] = self._new[name] = Value(kind, name)
        if role:
            self._roles[name] = role
        return self._old[name]

    def _counter(self, name: str) -> Term:
        return term(self._b, self._state(name, TensorType((), DataType.INT64, self._loss.device)))

    def _finite(self, number: Value, problem: str) -> Value:
        """The number, which fails the call if it is not finite. The host need not wait for it."""
        b, x = self._b, term(self._b, number)
        index = cast(b, (x - x).apply("ne", 0).value, DataType.INT64)
        return b.emit(Gather((None,), wrap=False, problem=problem), views.reshape(b, number, [1]), index)

    def _count_calls(self) -> Term:
        """Whether this call is the last of those whose gradients are added up."""
        count = self._counter(PENDING) + 1
        is_due = count >= self._recipe.accumulate
        self._new[PENDING] = is_due.where(0, count).value
        return is_due

    def _zeros_like(self, x: Value) -> Value:
        return full(self._b, x.shape, 0, x.dtype, x.device)

    def _is_updated(self, cohort: Cohort, use: Dim, is_due: Term | None) -> Term | None:
        """Whether this call updates a cohort that only some shapes use. None is always."""
        if use == 1:
            return is_due
        calls = term(self._b, self._b.scalar(use, DataType.INT64, self._loss.device))
        if is_due is None:
            return calls > 0
        calls = calls + self._counter(cohort.uses)
        self._new[cohort.uses] = is_due.where(0, calls).value
        return is_due & (calls > 0)

    def _coefficients(self, cohort: Cohort, is_due: Term | None) -> Sequence[Value]:
        b, count = self._b, len(cohort.rule.settings(self._recipe.variables.optimizer.param_groups[cohort.group]))
        vector = self._state(cohort.settings, TensorType((count,), DataType.FLOAT64, self._loss.device))
        settings = [term(b, views.reshape(b, views.narrow(b, vector, 0, i, 1), ())) for i in range(count)]
        steps = self._counter(cohort.steps)
        self._new[cohort.steps] = (is_due.where(steps + 1, steps) if is_due else steps + 1).value
        return [x.value for x in cohort.rule.coefficients(settings, term(b, cast(b, steps.value, DataType.FLOAT64)))]

    def _accumulated(self, name: str, grad: Term, is_due: Term | None) -> Term:
        if is_due is None:
            return grad
        with self._b.on_behalf_of((f"{name}.update",)):
            self._moments[name].append(key := moment_of(name, "grad"))
            total = grad + self._state(key, grad.value.type, "gradients")
            self._new[key] = is_due.where(0, total).value
        return total

    def _clipped(self, grads: Mapping[str, Term], most: float) -> tuple[Value, dict[str, Term]]:
        b = self._b
        sums = (reduce(b, "add", (x * x).value, range(x.value.rank)) for x in grads.values())
        squares = (term(b, cast(b, views.reshape(b, x, ()), DataType.FLOAT64)) for x in sums)
        norm = functools.reduce(operator.add, squares).apply("sqrt")
        scale = (most / (norm + _NORM_EPS)).apply("min", 1).value
        reported = cast(b, norm.value, self._loss.dtype.compute)
        scaled = {name: x * cast(b, scale, x.value.dtype) for name, x in grads.items()}
        return self._finite(reported, "the gradients are not finite, so the step has changed nothing"), scaled

    def _update(
        self, cohort: Cohort, coefficients: Sequence[Value], name: str, grad: Term, is_due: Term | None
    ) -> None:
        b, kind = self._b, self._old[name].type
        keys = [name, *(moment_of(name, key) for key in cohort.rule.moments)]
        self._moments[name] += keys[1:]
        olds = [term(b, x) for x in (self._old[name], *(self._state(key, kind, "moments") for key in keys[1:]))]
        numbers = [term(b, cast(b, x, kind.dtype.compute)) for x in coefficients]
        for key, old, new in zip(keys, olds, cohort.rule.update(numbers, olds[0], grad, *olds[1:]), strict=True):
            self._new[key] = cast(b, (is_due.where(new, old) if is_due else new).value, kind.dtype)


def _finishing(nodes: Sequence[Node], grads: Collection[Value]) -> set[Node]:
    """The nodes that only rearrange or add up parts of these gradients."""
    wanted, found = set(grads), set()
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs) and (isinstance(node.op, ViewPrimitive | Cast) or node.op == Map("add")):
            found.add(node)
            wanted.update(node.inputs)
    return {node for node in found if all(sym.kind == "dim" for sym in node.symbols)}


def _as_early_as_possible(nodes: Sequence[Node], movable: Collection[Node]) -> list[Node]:
    """Each movable node behind the last node that it needs, so a gradient is used up as soon as it is complete."""
    places: dict[Value, int] = {}
    behind: dict[int, list[Node]] = defaultdict(list)
    for i, node in enumerate(nodes):
        place = max((places.get(x, -1) for x in node.inputs), default=-1) if node in movable else i
        places.update(dict.fromkeys(node.outputs, place))
        behind[place].append(node)
    return [node for place in sorted(behind) for node in behind[place]]
