"""torch's optimisers, as formulas over terms. Their settings are numbers of the running program, not constants."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch

from nox.errors import UnsupportedError
from nox.ir.terms import Term

Group = Mapping[str, Any]


class Rule(Protocol):
    """The update of one group. Its fields are the settings that decide the formula, and so cannot change."""

    @property
    def moments(self) -> tuple[str, ...]:
        """torch's names for what it keeps beside each parameter."""

    def settings(self, group: Group) -> tuple[float, ...]:
        """The numbers that may change from step to step."""

    def steps_taken(self, state: Group) -> int:
        """From what the optimiser holds for one parameter."""

    def coefficients(self, settings: Sequence[Term], steps_taken: Term) -> Sequence[Term]:
        """What `update` needs of the settings. They are computed once, in float64."""

    def update(self, coefficients: Sequence[Term], parameter: Term, grad: Term, *moments: Term) -> Sequence[Term]:
        """The next parameter and the next moments."""

    def counters(self, group: Group, parameter: torch.Tensor, steps_taken: int) -> dict[str, torch.Tensor]:
        """What the optimiser holds for a parameter besides its moments."""


@dataclass(frozen=True)
class Sgd:
    has_momentum: bool
    nesterov: bool
    maximize: bool

    @classmethod
    def of(cls, group: Group) -> Self:
        return cls(bool(group["momentum"] != 0), group["nesterov"], group["maximize"])

    @property
    def moments(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.has_momentum else ()

    def settings(self, group: Group) -> tuple[float, ...]:
        return tuple(float(group[name]) for name in ("lr", "weight_decay", "momentum", "dampening"))

    def steps_taken(self, state: Group) -> int:
        return int(state.get("momentum_buffer") is not None)

    def coefficients(self, settings: Sequence[Term], steps_taken: Term) -> Sequence[Term]:
        *others, dampening = settings
        return [*others, steps_taken.equals(0).where(1, 1 - dampening)]

    def update(self, coefficients: Sequence[Term], parameter: Term, grad: Term, *moments: Term) -> Sequence[Term]:
        rate, decay, momentum, share = coefficients
        grad = _decayed(-grad if self.maximize else grad, decay, parameter)
        if not self.has_momentum:
            return [parameter - rate * grad]
        velocity = momentum * moments[0] + share * grad
        return parameter - rate * (grad + momentum * velocity if self.nesterov else velocity), velocity

    def counters(self, group: Group, parameter: torch.Tensor, steps_taken: int) -> dict[str, torch.Tensor]:
        return {}


@dataclass(frozen=True)
class Adam:
    decoupled_weight_decay: bool
    amsgrad: bool
    maximize: bool

    @classmethod
    def of(cls, group: Group) -> Self:
        return cls(group["decoupled_weight_decay"], group["amsgrad"], group["maximize"])

    @property
    def moments(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if self.amsgrad else 2]

    def settings(self, group: Group) -> tuple[float, ...]:
        return tuple(map(float, (group["lr"], group["weight_decay"], *group["betas"], group["eps"])))

    def steps_taken(self, state: Group) -> int:
        return int(state.get("step", 0))

    def coefficients(self, settings: Sequence[Term], steps_taken: Term) -> Sequence[Term]:
        rate, decay, beta1, beta2, eps = settings
        first, second = (1 - beta ** (steps_taken + 1) for beta in (beta1, beta2))  # the corrections of bias
        decay = 1 - rate * decay if self.decoupled_weight_decay else decay
        return rate / first, decay, 1 - beta1, beta2, 1 - beta2, 1 / second.apply("sqrt"), eps

    def update(self, coefficients: Sequence[Term], parameter: Term, grad: Term, *moments: Term) -> Sequence[Term]:
        rate, decay, share1, beta2, share2, correction, eps = coefficients
        grad = -grad if self.maximize else grad
        if self.decoupled_weight_decay:
            parameter = parameter * decay
        else:
            grad = _decayed(grad, decay, parameter)
        mean = moments[0] + share1 * (grad - moments[0])
        squares = [beta2 * moments[1] + share2 * grad * grad]
        if self.amsgrad:
            squares.append(moments[2].apply("max", squares[0]))
        return parameter - rate * mean / (squares[-1].apply("sqrt") * correction + eps), mean, *squares

    def counters(self, group: Group, parameter: torch.Tensor, steps_taken: int) -> dict[str, torch.Tensor]:
        device = parameter.device if group["capturable"] or group["fused"] else "cpu"
        return {"step": torch.tensor(float(steps_taken), device=device)}


def _decayed(grad: Term, decay: Term, parameter: Term) -> Term:
    """With no decay, an infinite parameter, such as a forbidden transition of a CRF, must not give NaN."""
    return decay.equals(0).where(grad, grad + decay * parameter)


_RULES: dict[type, type[Sgd | Adam]] = {torch.optim.SGD: Sgd, torch.optim.Adam: Adam, torch.optim.AdamW: Adam}


def rules_of(optimizer: torch.optim.Optimizer) -> list[Rule]:
    """One for each group. A subclass or a hook could do anything, so those are refused."""
    if type(optimizer) not in _RULES:
        raise UnsupportedError(
            f"the optimizer is a {type(optimizer).__name__}, but a step can have only torch's SGD, Adam or AdamW; "
            'any other works with torch.compile(model, backend="nox")'
        )
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise UnsupportedError("the optimizer has step hooks, which a compiled step would not call; remove them")
    return [_RULES[type(optimizer)].of(group) for group in optimizer.param_groups]
