"""One call, made on nox and on ONNX Runtime."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from nox.cli.arrays import Array, as_numpy
from nox.cli.oracle import Oracle
from nox.module.module import Module


@dataclass(frozen=True)
class Trial:
    """The inputs at one point. The state starts at zero."""

    inputs: Mapping[str, torch.Tensor]
    state: Mapping[str, torch.Tensor]

    def on_nox(self, module: Module, next_state: Mapping[str, str]) -> dict[str, Array]:
        module.reset_state()
        module.state = self.state
        results = {**module.run(self.inputs), **{name: module.state[key] for key, name in next_state.items()}}
        return {name: as_numpy(tensor) for name, tensor in results.items()}

    def on_oracle(self, oracle: Oracle) -> dict[str, Array]:
        return oracle({name: as_numpy(tensor) for name, tensor in {**self.inputs, **self.state}.items()})
