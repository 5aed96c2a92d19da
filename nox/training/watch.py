"""Notices changes to torch's model and optimiser, of which a step has its own copy and would otherwise not know."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from nox.artifact.folder import checksum
from nox.errors import InputError
from nox.training.variables import Variables

_Place = tuple[Mapping[str, Any], str]  # a module's own dict, and a key of it


class Watch:
    """It runs before each step, so it compares torch's counts of writes. A write through `.data` escapes those."""

    def __init__(self, variables: Variables, read: Collection[str]) -> None:
        """`read` names the tensors that the forward pass reads."""
        self._optimizer, places = variables.optimizer, _places(variables.model)
        self._held = {name: places[name] for name in (*variables.parameters, *variables.buffers) if name in places}
        held = {id(owner[key]) for owner, key in self._held.values()}  # a tied weight has other names too
        self._frozen = {
            name: (owner, key) for name, (owner, key) in places.items() if name in read and id(owner[key]) not in held
        }
        self._numbers = {
            name: (owner, key, owner[key])
            for name, (owner, key) in places.items()
            if type(owner[key]) in (int, float) and owner[key] == owner[key]
        }
        self._stamps = {name: _stamp(place) for name, place in self._frozen.items()}
        self._checksums = {name: _checksum(owner[key]) for name, (owner, key) in self._frozen.items()}
        self.accept()

    def accept(self, names: Iterable[str] | None = None) -> None:
        """Notes that the step agrees with the optimiser, and with these tensors of the model, or with all."""
        self._stamps |= {name: _stamp(self._held[name]) for name in names or self._held if name in self._held}
        self._optimizer_state = self._optimizer.state, self._optimizer_stamps()

    def changed(self) -> str | None:
        """The words for something that the step's state has an older copy of."""
        for name, place in self._held.items():
            if _stamp(place) != self._stamps[name]:
                return f"the model's {name!r}"
        state, stamps = self._optimizer_state
        return (
            None if self._optimizer.state is state and self._optimizer_stamps() == stamps else "the optimizer's state"
        )

    def check_constants(self) -> None:
        """Loading a checkpoint writes to the frozen weights too, which is harmless if they keep their values."""
        for name, (owner, key) in self._frozen.items():
            if (stamp := _stamp((owner, key))) != self._stamps[name]:
                if _checksum(owner.get(key)) != self._checksums[name]:
                    raise InputError(
                        f"the model's {name!r} has changed, but it is not trained, so the step holds it as a constant; "
                        "compile again, or if it changes often, pass it to forward as an input"
                    )
                self._stamps[name] = stamp
        for name, (owner, key, old) in list(self._numbers.items()):
            if type(new := owner.get(key)) not in (int, float) or new != old:
                del self._numbers[name]
                # Tracing does not tell whether the forward pass reads a number, so this cannot be an error.
                warnings.warn(
                    f"the model's {name!r} has changed to {new!r}, but the step was compiled with {old!r}; if forward "
                    "reads it, write_back and compile again, or pass it to forward as a tensor",
                    stacklevel=5,
                )

    def _optimizer_stamps(self) -> list[tuple[int, int]]:
        return [_stamp((held, key)) for held in self._optimizer.state.values() for key in held]


def _places(model: torch.nn.Module) -> dict[str, _Place]:
    return {
        f"{path}.{key}" if path else key: (owner, key)
        for path, module in model.named_modules(remove_duplicate=False)
        for owner in (vars(module), module._parameters, module._buffers)
        for key in owner
    }


def _stamp(place: _Place) -> tuple[int, int]:
    owner, key = place
    found = owner.get(key)
    return id(found), found._version if isinstance(found, torch.Tensor) and not found.is_inference() else 0


def _checksum(x: Any) -> tuple[Any, ...] | None:
    if not isinstance(x, torch.Tensor):
        return None
    flat = x.detach().cpu().resolve_conj().resolve_neg().contiguous().flatten()
    return x.shape, x.dtype, checksum(flat.as_strided([len(flat)], [1]).view(torch.uint8).numpy())
