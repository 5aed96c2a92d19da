"""What the targets' tuners share: where in the domain they time a kernel, and when a variant wins."""

from __future__ import annotations

from collections.abc import Mapping

from nox import symbolic as S
from nox.runtime import program as P
from nox.runtime.signature import Signature

_WORTHWHILE = 0.97  # the default stays unless another takes less than this share of its time
Point = Mapping[S.Sym, int]


def typical_point(version: P.Version, signature: Signature) -> Point | None:
    """The middle of the domain, or else the first point below it that meets the constraints and the checks."""
    conditions = [condition for condition, _ in signature.constraints]
    conditions += [step.condition for step in version.steps if isinstance(step, P.Require)]
    for share in (1 / 2, 1 / 4, 1 / 8, 1 / 16, 0):
        point = {sym: values[int(len(values) * share)] for sym, values in signature.values.items()}
        if all(S.evaluate(condition, point) for condition in conditions if S.symbols(condition) <= point.keys()):
            return point
    return None


def safe_launches(version: P.Version, device: str, point: Point) -> list[P.Launch]:
    """Those that are sure to be in bounds at the point: outside control flow, and with no extent from data."""
    launches = (step for step in version.steps if isinstance(step, P.Launch) and step.device == device)
    return [x for x in launches if S.symbols(*x.dims, *(buffer.numel for buffer in x.buffers)) <= point.keys()]


def winner(times: Mapping[int, float]) -> int:
    """The place of the variant to keep. That of the default is 0."""
    best = min(times, key=times.__getitem__)
    return best if times[best] < _WORTHWHILE * times[0] else 0
