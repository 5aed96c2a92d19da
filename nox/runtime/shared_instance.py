"""`SharedInstance`: one rank's instance of a module that is split. To its callers, all tensors are whole."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from nox.errors import DeviceError, ShapeError
from nox.runtime import randomness
from nox.runtime.arguments import as_tensor, torch_device
from nox.runtime.executable import Executable
from nox.runtime.instance import Instance
from nox.runtime.ranks import Claim, Ranks
from nox.runtime.results import Results


class SharedInstance(Instance):
    """Making one, calling it, assigning a state and reading one that is split are collective."""

    def __init__(
        self, executable: Executable, ranks: Ranks, threads: int | None, arenas: Mapping[str, torch.Tensor] | None
    ) -> None:
        assert executable.sharding is not None
        self.ranks, self.sharding = ranks, executable.sharding
        self.claims: list[Claim] = []  # what else calls must agree on
        with ranks.together():
            if (self.sharding.rank, self.sharding.ranks) != (ranks.rank, ranks.count):
                raise DeviceError(
                    f"the module is for rank {self.sharding.rank} of {self.sharding.ranks}, "
                    f"but this is rank {ranks.rank} of {ranks.count}; compile it again for this mesh"
                )
            own = set(map(torch_device, executable.binaries))
            if ranks.device.type == "cuda" and own and ranks.device not in own:
                raise DeviceError(
                    f"the module runs on {list(executable.binaries)}, but the mesh exchanges only tensors on "
                    f"{ranks.device}; leave out device=, or give a mesh of that kind of device"
                )
            super().__init__(executable, threads, arenas)
            ranks.agree([ranks.doing("a new instance"), same_program(self.sharding.checksum)], is_last=True)
            if randomness.KEY in self._initial:
                self._initial[randomness.KEY] = ranks.first(self._initial[randomness.KEY])

    def services(self) -> dict[str, Any]:
        return {"ranks": self.ranks}

    def together(self) -> contextlib.AbstractContextManager[None]:
        return self.ranks.together()

    def __call__(self, arguments: Sequence[Any], out: Any = None) -> Sequence[torch.Tensor]:
        with self.ranks.together():
            return super().__call__(arguments, out)

    def _bind(self, key: tuple[Any, ...]) -> tuple[Callable[..., Any], tuple[int, ...]]:
        forward, dims = super()._bind(key)
        bound = ", ".join(f"{sym} = {n}" for sym, n in zip(self.signature.values, dims))
        claims = [
            self.doing(f"a call with {key.count(None)} fresh states" if None in key else "a call"),
            Claim(bound, ShapeError, "the ranks were given different shapes"),
        ]
        count = len(self.signature.inputs)
        agreeing = functools.partial(_agreeing, self.ranks, claims, self.claims, count, self._results, forward)
        self._bindings[key] = agreeing, dims
        return self._bindings[key]

    def read_state(self, index: int) -> torch.Tensor:
        self.ranks.require_alive()  # or a commit may have stopped halfway
        name = self.signature.state[index].name
        if (split := self.sharding.state.get(name)) is None:
            return super().read_state(index)
        with self.ranks.together():
            own = super().read_state(index)
            self.ranks.agree([self.doing(f"a read of {name!r} {split.whole_shape(own.shape)}")], is_last=True)
            return split.joined(self.ranks.gathered(split.padded(own, self.ranks.count)))

    def write_state(self, values: Mapping[int, Any]) -> None:
        with self.ranks.together():
            specs = {index: self.signature.state[index] for index in sorted(values)}
            wholes = {spec.name: as_tensor(spec, values[index], "state") for index, spec in specs.items()}
            for spec, whole in zip(specs.values(), wholes.values()):
                split = self.sharding.state.get(spec.name)
                self.signature.bind(
                    [(replace(spec, dims=split.whole_shape(spec.dims)) if split else spec, whole.shape)], {}
                )
            shapes = {name: list(x.shape) for name, x in wholes.items()}
            self.ranks.agree([self.doing(f"an assignment to {shapes}")], list(wholes.values()), is_last=True)
            super().write_state(dict(zip(specs, self.sharding.parts(wholes).values())))

    def doing(self, what: str) -> Claim:
        return self.ranks.doing(f"{what} of module {self.sharding.checksum[:8]}")


def same_program(checksum: str) -> Claim:
    problem = "the ranks have different programs, but need the same model, weights, domain and options"
    return Claim(f"the checksum {checksum[:16]}", DeviceError, problem)


def _agreeing(
    ranks: Ranks,
    claims: Sequence[Claim],
    more: Sequence[Claim],
    count: int,
    results: Results,
    forward: Any,
    *arguments: Any,
) -> Any:
    ranks.agree([*claims, *more], arguments[:count])
    *given, new_output = arguments
    return forward(*given, functools.partial(_new_output, ranks, results, new_output))


def _new_output(ranks: Ranks, results: Results, new: Any, index: int, shape: Sequence[int]) -> Any:
    """It may be called between two collectives, where a rank must not raise on its own."""
    try:
        try:
            return new(index, shape)
        except ShapeError as error:  # a tensor of `out` does not fit
            ranks.postpone(error)
            return results.new(index, shape)
    except DeviceError as error:
        ranks.leave(error)
        raise
