"""The external calls of a module that runs on several ranks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from nox.runtime.external import External


class Exchange(External):
    """An all-reduce with `op`, or with none an all-to-all, of which nox makes its gathers and scatters too."""

    library = "torch.distributed"
    has_effect = can_start = is_collective = True

    def __init__(self, name: str, op: str | None, is_late: bool) -> None:
        self.name, self.op, self.is_late = name, op, is_late

    def load(self, code: Mapping[str, Any]) -> Callable[..., Any]:
        ranks = code["ranks"]
        if self.op is None:
            return lambda inputs, outputs: ranks.all_to_all(*inputs, *outputs)
        return lambda inputs, outputs: ranks.all_reduce(outputs[0].copy_(inputs[0]), self.op)


class Agreement(External):
    """Raises if another rank has an error."""

    name, library, has_effect, is_listed, is_launch = "agree", "ranks", True, False, False
    remark = "If any rank has met an error, all raise it here."

    def __init__(self, is_last: bool = False) -> None:
        self.is_last = is_last

    def load(self, code: Mapping[str, Any]) -> Callable[..., Any]:
        ranks = code["ranks"]
        return lambda inputs, outputs: ranks.agree(is_last=self.is_last)
