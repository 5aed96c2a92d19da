"""What a step's state holds, and how that moves between the state and torch's model and optimiser."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from nox.errors import InputError, ModelError
from nox.training.optimizers import Rule, rules_of

PENDING = "optimizer.pending"
"""The state that counts the calls whose gradients have been accumulated since the last update."""


@dataclass(frozen=True)
class Cohort:
    """Parameters of one group that have taken equally many steps."""

    name: str
    group: int
    rule: Rule
    parameters: Mapping[str, torch.Tensor]

    @property
    def settings(self) -> str:
        return f"{self.name}.settings"

    @property
    def steps(self) -> str:
        return f"{self.name}.steps"

    @property
    def uses(self) -> str:
        """Counts the accumulated calls that have used the parameters, if not all do."""
        return f"{self.name}.uses"


@dataclass(frozen=True)
class Variables:
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    cohorts: tuple[Cohort, ...]
    buffers: tuple[str, ...] = ()  # those that the forward pass changes
    idle: Mapping[str, torch.Tensor] = field(default_factory=dict)  # parameters that get no gradient, but may be read

    @classmethod
    def of(cls, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Variables:
        names = {parameter: name for name, parameter in model.named_parameters()}
        members: dict[tuple[int, int], dict[str, torch.Tensor]] = defaultdict(dict)
        rules = rules_of(optimizer)
        for i, group in enumerate(optimizer.param_groups):
            for parameter in (each for each in group["params"] if each.requires_grad):
                if parameter not in names:
                    raise ModelError(
                        f"the optimizer has a tensor of shape {list(parameter.shape)} that is no parameter of the "
                        "model; register it in the model, and make the optimizer after any change of the parameters"
                    )
                own = members[i, rules[i].steps_taken(optimizer.state.get(parameter, {}))]
                if names[parameter] in own:
                    raise ModelError(
                        f"the optimizer has {names[parameter]!r} twice, so torch would update it twice; list it once"
                    )
                own[names[parameter]] = parameter
        if not members:
            raise ModelError("none of the optimizer's parameters requires a gradient, so there is nothing to train")
        cohorts = (Cohort(f"optimizer.{n}", i, rules[i], each) for n, ((i, _), each) in enumerate(members.items()))
        return cls(model, optimizer, tuple(cohorts))

    @property
    def parameters(self) -> dict[str, torch.Tensor]:
        return {name: x for cohort in self.cohorts for name, x in cohort.parameters.items()}

    def narrowed(self, uses: Mapping[str, Hashable]) -> Variables:
        """Only the parameters that the loss uses, as in torch. Those that other shapes use count their own steps."""
        members: dict[tuple[int, Hashable], dict[str, torch.Tensor]] = defaultdict(dict)
        for i, cohort in enumerate(self.cohorts):
            for name in (each for each in cohort.parameters if each in uses):
                members[i, uses[name]][name] = cohort.parameters[name]
        cohorts = (
            replace(self.cohorts[i], name=f"optimizer.{n}", parameters=each)
            for n, ((i, _), each) in enumerate(members.items())
        )
        idle = {name: x for name, x in self.parameters.items() if name not in uses}
        return replace(self, cohorts=tuple(cohorts), idle=idle)

    def structure(self) -> Mapping[str, Any]:
        """All that a compiled step has built in, by the words for a change of it."""
        groups = self.optimizer.param_groups
        return {
            "the set of parameters that are trained": [
                [id(x) for x in each["params"] if x.requires_grad] for each in groups
            ],
            "the optimizer's formula (momentum on or off, nesterov, amsgrad, maximize)": rules_of(self.optimizer),
            "the model's mode (train or eval)": [module.training for module in self.model.modules()],
        }

    def settings(self) -> dict[str, tuple[float, ...]]:
        return {x.settings: x.rule.settings(self.optimizer.param_groups[x.group]) for x in self.cohorts}

    def read(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The states that the model and the optimiser have a value for. The others start at zero."""
        for cohort in self.cohorts:
            held = {name: self.optimizer.state.get(x, {}) for name, x in cohort.parameters.items()}
            if len(counts := set(map(cohort.rule.steps_taken, held.values()))) > 1:
                raise InputError("parameters that had taken equally many steps no longer have; compile the step again")
            yield cohort.steps, torch.tensor(counts.pop())
            for name, parameter in cohort.parameters.items():
                yield name, parameter.detach()
                yield from _moments(name, parameter, held[name], cohort.rule)
        yield from ((name, x.detach()) for name, x in self.idle.items())
        yield from ((name, self._buffer(name).detach()) for name in self.buffers)

    @torch.inference_mode(False)  # or torch could not update the moments afterwards
    @torch.no_grad()
    def write(self, state: Mapping[str, torch.Tensor]) -> None:
        for name in self.buffers:
            self._buffer(name).copy_(state[name])
        for cohort in self.cohorts:
            steps, rule, group = int(state[cohort.steps]), cohort.rule, self.optimizer.param_groups[cohort.group]
            for name, parameter in cohort.parameters.items():
                parameter.copy_(state[name])
                held = {key: torch.empty_like(parameter).copy_(state[moment_of(name, key)]) for key in rule.moments}
                if steps and (held := rule.counters(group, parameter, steps) | held):
                    self.optimizer.state[parameter].update(held)

    def _buffer(self, name: str) -> torch.Tensor:
        owner, _, attribute = name.rpartition(".")
        found: torch.Tensor = getattr(self.model.get_submodule(owner), attribute)
        return found


def _moments(
    name: str, parameter: torch.Tensor, held: Mapping[str, Any], rule: Rule
) -> Iterator[tuple[str, torch.Tensor]]:
    for key in (key for key in rule.moments if held.get(key) is not None):
        if held[key].shape != parameter.shape:
            raise InputError(
                f"the optimizer's {key} for {name!r} has the shape {list(held[key].shape)}, but the parameter has "
                f"{list(parameter.shape)}; load a checkpoint of this model, with its parameters in the same order"
            )
        yield moment_of(name, key), held[key]


def moment_of(parameter: str, key: str) -> str:
    return f"{parameter}.{key}"
