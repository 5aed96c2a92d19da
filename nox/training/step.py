"""`Step`: a module whose call trains, and which keeps in touch with torch's model and optimiser."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nox.artifact import archive
from nox.errors import InputError, NoxError
from nox.functional.randomness import DRAWS
from nox.module.module import Module
from nox.runtime import randomness
from nox.runtime.compiled import Compiled
from nox.runtime.instance import Instance
from nox.runtime.ranks import Claim, Ranks
from nox.runtime.results import Outputs
from nox.runtime.shared_instance import SharedInstance
from nox.symbolic.domain import Domain
from nox.training.variables import PENDING, Variables, moment_of
from nox.training.watch import Watch
from nox.utils.interrupts import interrupts_deferred


class Step(Module):
    """Call it with the model's inputs. It gives the `loss`, and with `max_grad_norm` the `grad_norm` before clipping.

    The parameters, the moments and the buffers are its `state`. The model has the old ones until `write_back`.
    """

    def __init__(
        self,
        compiled: Compiled,
        domain: Domain,
        variables: Variables,
        watch: Watch,
        threads: int | None,
        arena: Any,
        eager: bool,
        ranks: Ranks | None,
    ) -> None:
        self._watch, self._is_ahead = watch, False  # whether it has trained since it last agreed with the model
        self._variables, self._structure = variables, variables.structure()
        self._places = {spec.name: i for i, spec in enumerate(compiled.executable.signature.state)}
        self._settings: dict[str, tuple[float, ...]] = {}  # as the state has them
        super().__init__(compiled, domain, {}, threads, arena, eager, ranks)

    def write_back(self) -> None:
        """Copies the parameters, the buffers and the optimiser's state into the model and the optimiser."""
        with self.instance.lock, interrupts_deferred():
            self._variables.write(self.state)
            self._watch.accept([*self._variables.parameters, *self._variables.buffers])
            self._is_ahead = False

    def reset_state(self, /, **dims: int) -> None:
        """Starts again from what the model and the optimiser hold now, as after `load_state_dict`."""
        self._watch.check_constants()
        self._restart({}, dims)

    def clone(self) -> Module:
        """A plain module that trains on from this state, with the optimiser's present settings."""
        return Module(self._snapshot(), self._domain, {}, self._threads, None, self._instance is not None, self._ranks)

    @property
    def contents(self) -> archive.Contents:
        return archive.Contents(self._snapshot(), lambda: self.domain, {})

    def export_c(self, folder: str | os.PathLike[str], name: str = "model") -> Path:
        compiled = self.compiled if self._ranks else self._snapshot()  # a split one is refused, with no exchange
        return Module(compiled, self._domain, {}, eager=False).export_c(folder, name)

    def __reduce__(self) -> tuple[Any, ...]:
        self._require_whole()
        return Module, (replace(self._snapshot(), compilations=0), self._domain, {}, self._threads, None, False)

    def _run(self, arguments: Sequence[Any], out: Any) -> Outputs:
        with self._together():
            return self._train(arguments, out)

    def _train(self, arguments: Sequence[Any], out: Any) -> Outputs:
        if (now := self._variables.structure()) != self._structure:
            changed = next(what for what, value in now.items() if value != self._structure[what])
            raise InputError(
                f"{changed} has changed since the step was compiled; undo that, or write_back and compile again"
            )
        self._watch.check_constants()
        if change := self._watch.changed():
            self._follow(change)
        instance, values = self.instance, self._new_settings()
        if randomness.KEY in self._places:  # so torch's generator decides each step's dropout, as it does in torch
            values |= self._of_first_rank("a step", {randomness.KEY: randomness.draw_key()}) | {DRAWS: torch.tensor(0)}
        if values:  # on its own, as one rank may be alone in having new settings; the call then compares them
            Instance.write_state(instance, {self._places[name]: x for name, x in values.items()})
            self._settings = self._variables.settings()
        if isinstance(instance, SharedInstance):
            instance.claims[:] = [self._same_settings()]
        was_ahead, self._is_ahead = self._is_ahead, True  # Ctrl-C may come when the step is already done
        try:
            outputs = super()._run(arguments, out)
        except NoxError:
            self._is_ahead = was_ahead
            raise
        vars(self._variables.optimizer)["_opt_called"] = True  # or a scheduler warns that it steps first
        return outputs

    def _follow(self, change: str) -> None:
        """Takes over a change of the model or the optimiser, unless that would undo steps."""
        if self._is_ahead:
            raise InputError(
                f"{change} has changed, but the step has trained on since the last write_back; call reset_state() to "
                "go on from what the model and the optimizer hold, or write_back() to overwrite that"
            )
        accumulated = [
            PENDING,
            *(x.uses for x in self._variables.cohorts),
            *(moment_of(name, "grad") for name in self._variables.parameters),
        ]
        self._restart({name: self.state[name] for name in accumulated if name in self._places}, {})

    def _restart(self, kept: Mapping[str, torch.Tensor], dims: Mapping[str, int]) -> None:
        with self._together(), self.instance.lock, interrupts_deferred():
            values = self._of_first_rank("a restart", dict(self._variables.read(), **kept))
            super().reset_state(**dims)
            self._settings = {}
            self.state.update(values | self._new_settings())
            self._watch.accept()
            self._is_ahead = False

    def _same_settings(self) -> Claim:
        problem = "the ranks' optimizers have different settings, but need the same scheduler"
        return Claim(str(self._variables.settings()), InputError, problem)

    def _of_first_rank(self, purpose: str, values: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """As under torch's DistributedDataParallel, ranks that were seeded differently still train one model."""
        if not isinstance(instance := self.instance, SharedInstance):
            return values
        instance.ranks.agree([instance.doing(f"{purpose} with {len(values)} tensors")])
        return {name: instance.ranks.first(x) for name, x in values.items()}

    def _load(self) -> Any:
        with torch.random.fork_rng(devices=[]):  # an instance draws a key, which a step does not use
            instance = super()._load()
        self.reset_state()
        return instance

    def _new_settings(self) -> dict[str, torch.Tensor]:
        now = self._variables.settings()
        return {name: torch.tensor(x, dtype=torch.float64) for name, x in now.items() if self._settings.get(name) != x}

    def _snapshot(self) -> Compiled:
        """The compiled step, with the present state as its initial one."""
        if self._ranks:
            with self._together():
                self._ranks.agree([self._ranks.doing("a copy of a step"), self._same_settings()], is_last=True)
        held = dict(self.state) if self._instance else {name: x.clone() for name, x in self._variables.read()}
        initial = {name: x.cpu().contiguous() for name, x in (held | self._new_settings()).items()}
        executable = self.compiled.executable
        initial = executable.sharding.parts(initial) if executable.sharding else initial
        return replace(self.compiled, executable=replace(executable, initial_state=initial))
