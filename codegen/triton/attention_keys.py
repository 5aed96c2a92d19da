"""Which keys a block of queries visits.

It visits those that its mask may show to any of them. A finite mask leaves weight to the hidden keys if a query has no
higher score, as when all its own keys are padding. The block then goes on through the hidden ones, zone by zone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nox import symbolic as S
from nox.codegen.attention_masks import LARGEST_SCORE, VisibleKeys, visible_keys
from nox.codegen.render import indented
from nox.codegen.triton import spelling
from nox.codegen.triton.body import TritonBody
from nox.codegen.triton.frame import defined
from nox.codegen.triton.tile import ACROSS, Side, Tile
from nox.dtypes import DataType
from nox.ir.kernel import ScoreModifier
from nox.symbolic import Dim

VARIABLES = ("earliest", "end", "huge", "is_unmasked", "zone", "zone_begin", "zone_stop", "is_low")
_CHECKED_KEYS = 512  # whose biases are loaded at once


class Visit(NamedTuple):
    narrowing: list[str]  # the lines before the loop over the zones
    zones: int
    choosing: list[str]  # the lines at its top, which may read `zone` and `peak`
    begin: str
    stop: str


def visit(body: TritonBody, modifier: ScoreModifier, begin: str, stop: str, run: int) -> Visit:
    """Of the keys from `begin` to `stop`. Each zone begins at a multiple of `run`, so no step covers two."""
    m = body.tile.sides[0]
    visible = visible_keys(modifier, m.axes, assume_finite=True)
    if visible is None:
        return Visit([], 1, [], begin, stop)
    unmasking = _unmasking(body, visible, stop)

    def extreme(limit: Dim, which: str) -> str:
        text = m.frame.dim(limit)
        return text if S.symbols(limit).isdisjoint(m.axes) else f"tl.{which}({text})"

    def unless_unmasked(limit: str, otherwise: str) -> str:
        return f"tl.where(is_unmasked, {otherwise}, {limit})" if unmasking else limit

    lines, first, last, hidden = list(unmasking), begin, stop, []
    if visible.begin is not None:
        earliest = unless_unmasked(f"tl.maximum({extreme(visible.begin, 'min')}, 0) // {run} * {run}", begin)
        lines.append(f"earliest = {earliest}  # the mask hides all earlier keys")
        first, hidden = "earliest", [(begin, f"tl.minimum(earliest, {stop})")]
    if visible.end is not None:
        end = extreme(visible.end, "max")
        if visible.least_peak is not None:
            end = f"(tl.maximum({end}, {first}) + {run - 1}) // {run} * {run}"
        lines.append(f"end = {unless_unmasked(f'tl.minimum({end}, {stop})', stop)}  # the mask hides all later keys")
        last, hidden = "end", [*hidden, ("end", stop)]
    if visible.least_peak is None:
        return Visit(lines, 1, [], first, last)
    begins, stops = zip((first, last), *hidden)
    is_low = _for_any(m, f"peak < {spelling.literal(visible.least_peak, DataType.FLOAT32)}")
    choosing = [
        f"is_low = {is_low}  # at first, and afterwards if hidden keys may have weight",
        f"zone_begin = {_by_zone(begins)}",
        f"zone_stop = tl.where(is_low, {_by_zone(stops)}, zone_begin)",
    ]
    return Visit(lines, len(begins), choosing, "zone_begin", "zone_stop")


def _unmasking(body: TritonBody, visible: VisibleKeys, stop: str) -> list[str]:
    """The lines that find whether data undoes the mask for any query of the block, if it can."""
    (m, n), frame, lines, reasons = body.tile.sides, body.frame, [], []
    if visible.unless:
        condition = body.text(visible.unless[0]).code
        lines += body.lines
        reasons.append(_for_any(m, f"({condition}) == {visible.unless[1]:d}"))
    if visible.biases:
        keys = Side(frame, "n", n.axes, _CHECKED_KEYS, ACROSS)
        own, largest = TritonBody(Tile(frame, keys)), spelling.literal(LARGEST_SCORE, DataType.FLOAT32)
        is_huge = " | ".join(f"~({own.text(bias).code} <= {largest})" for bias in visible.biases)
        marked = f"({is_huge}) & {keys.inside}" if keys.inside else is_huge
        # A scalar, because with a vector that this loop carries, Triton 3.9 loads the keys 4 bytes at a time.
        marking = f"huge |= tl.max(({marked}).to(tl.int32))"
        lines += ["huge = 0", f"for start in range(0, {stop}, {_CHECKED_KEYS}):"]
        lines += indented(defined(keys.enter(frame.widened("start")), [*own.lines, marking]))
        reasons.append("(huge > 0)")
    return [*lines, f"is_unmasked = {' | '.join(reasons)}"] if reasons else []


def _for_any(m: Side, condition: str) -> str:
    """Whether it holds for any query of the block."""
    rows = f"({condition}) & {m.inside}" if m.inside else f"tl.broadcast_to({condition}, [{m.size}, 1])"
    return f"(tl.max(({rows}).to(tl.int32)) > 0)"


def _by_zone(choices: Sequence[str], zone: int = 0) -> str:
    first, *rest = choices
    return f"tl.where(zone == {zone}, {first}, {_by_zone(rest, zone + 1)})" if rest else first
