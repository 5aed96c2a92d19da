"""Which keys a block of queries visits.

It visits those that its mask may show to any of them. A finite mask leaves weight to the hidden keys if a query has no
higher score, as when all its own keys are padding. The block then goes on through the hidden ones, zone by zone.
Data that undoes the mask, such as a NaN that `attention_scan` finds, makes it visit all keys from the start.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from nox import symbolic as S
from nox.codegen.attention_masks import LARGEST_ELEMENT, LARGEST_SCORE, VisibleKeys
from nox.codegen.render import indented
from nox.codegen.triton import spelling
from nox.codegen.triton.attention_scan import Scan
from nox.codegen.triton.body import TritonBody
from nox.codegen.triton.frame import Frame, conjunction, defined
from nox.codegen.triton.tile import ACROSS, Side, Tile
from nox.dtypes import DataType
from nox.runtime.program import Launch
from nox.symbolic import Dim

VARIABLES = ("earliest", "end", "huge", "is_unmasked", "zone", "zone_begin", "zone_stop", "is_low", "sees")
_CHECKED_KEYS = 512  # whose biases are loaded at once


class Skipping(NamedTuple):
    """What a kernel may skip, and what it must check to do so."""

    visible: VisibleKeys
    scan: Scan | None  # of the rows that a block passes
    own: tuple[str, DataType] | None  # the variable that holds the block's own rows, if those must be moderate


def with_scan(launch: Launch, skipping: Skipping | None) -> Sequence[Launch]:
    return skipping.scan.before(launch) if skipping and skipping.scan else [launch]


class Visit(NamedTuple):
    narrowing: list[str]  # the lines before the loop over the zones
    zones: int
    choosing: list[str]  # the lines at its top, which may read `zone` and `peak`
    begin: str
    stop: str


def visit(
    body: TritonBody, skipping: Skipping | None, begin: str, stop: str, run: int, knows_peak: bool = False
) -> Visit:
    """Of the keys from `begin` to `stop`. Each zone begins at a multiple of `run`, so no step covers two.

    With `knows_peak`, the variable `peak` has its final value from the start, and there is one zone.
    """
    if skipping is None:
        return Visit([], 1, [], begin, stop)
    m, visible = body.tile.sides[0], skipping.visible
    unmasking = _unmasking(body, skipping, stop, knows_peak)
    least_peak = None if knows_peak else visible.least_peak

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
        if least_peak is not None:
            end = f"(tl.maximum({end}, {first}) + {run - 1}) // {run} * {run}"
        lines.append(f"end = {unless_unmasked(f'tl.minimum({end}, {stop})', stop)}  # the mask hides all later keys")
        last, hidden = "end", [*hidden, ("end", stop)]
    if least_peak is None:
        return Visit(lines, 1, [], first, last)
    begins, stops = zip((first, last), *hidden)
    is_low = _for_any(m, _is_low("peak", least_peak))
    choosing = [
        f"is_low = {is_low}  # at first, and afterwards if hidden keys may have weight",
        f"zone_begin = {_by_zone(begins)}",
        f"zone_stop = tl.where(is_low, {_by_zone(stops)}, zone_begin)",
    ]
    return Visit(lines, len(begins), choosing, "zone_begin", "zone_stop")


def visit_queries(
    body: TritonBody, skipping: Skipping | None, begin: str, stop: str, first_key: str, peak: Callable[[Side], str]
) -> Visit:
    """Of the queries from `begin` to `stop`, the span that may see a block of keys. `peak` loads their peaks."""
    if skipping is None:
        return Visit([], 1, [], begin, stop)
    (n, m), frame, visible = body.tile.sides, body.frame, skipping.visible
    queries = Side(frame, "m", m.axes, _CHECKED_KEYS, ACROSS)
    own, limits = TritonBody(Tile(frame, queries)), []
    lines, unmasking = _extremes(frame, skipping)
    if visible.begin is not None:
        limits.append(f"{frame.dim(visible.begin)} < {first_key} + {n.size}")
    if visible.end is not None:
        limits.append(f"{frame.dim(visible.end)} > {first_key}")
    reasons = [conjunction(limits)]
    if visible.unless:
        reasons.append(f"({own.text(visible.unless[0]).code}) == {visible.unless[1]:d}")
    if visible.least_peak is not None:
        reasons.append(_is_low(peak(queries), visible.least_peak))
    if visible.biases:
        of_keys = TritonBody(Tile(frame, n))
        unmasking.append(_for_any(n, _is_huge(of_keys, visible)))
        lines += of_keys.lines
    if unmasking:
        lines.append(f"is_unmasked = {' | '.join(unmasking)}")
        reasons.append("is_unmasked")
    any_reason = reasons[0] if len(reasons) == 1 else " | ".join(f"({each})" for each in reasons)
    scanning = [
        *own.lines,
        f"sees = {conjunction([any_reason, f'm < {stop}'])}",
        "earliest = tl.minimum(earliest, tl.min(tl.where(sees, m, earliest)))",
        "end = tl.maximum(end, tl.max(tl.where(sees, m + 1, end)))",
    ]
    ends = (f"tl.cast({each}, tl.{frame.index_type})" for each in (stop, begin))
    lines += ["earliest, end = {}, {}  # the mask hides these keys from all other queries".format(*ends)]
    lines += [f"for start in range({begin}, {stop}, {_CHECKED_KEYS}):"]
    lines += indented(defined(queries.enter(frame.widened("start")), scanning))
    # A side that whole steps fill has no mask, so its steps must begin at multiples of their size.
    return Visit(lines, 1, [], "earliest" if m.inside else f"earliest // {m.size} * {m.size}", "end")


def _is_low(peak: str, least: float) -> str:
    return f"{peak} < {spelling.literal(least, DataType.FLOAT32)}"


def _is_huge(body: TritonBody, visible: VisibleKeys) -> str:
    largest = spelling.literal(LARGEST_SCORE, DataType.FLOAT32)
    return " | ".join(f"~({body.text(bias).code} <= {largest})" for bias in visible.biases)


def _extremes(frame: Frame, skipping: Skipping) -> tuple[list[str], list[str]]:
    """The conditions that some operand is not moderate, after the lines that they need."""
    lines, reasons = list[str](), []
    if skipping.scan:
        lines, is_flagged = skipping.scan.is_flagged(frame)
        reasons.append(is_flagged)
    if skipping.own:
        rows = spelling.convert(spelling.Text(skipping.own[0]), skipping.own[1], DataType.FLOAT32).code
        is_moderate = f"tl.abs({rows}) < {spelling.literal(LARGEST_ELEMENT, DataType.FLOAT32)}"
        reasons.append(f"(tl.min(({is_moderate}).to(tl.int32)) == 0)")
    return lines, reasons


def _unmasking(body: TritonBody, skipping: Skipping, stop: str, knows_peak: bool) -> list[str]:
    """The lines that find whether data undoes the mask for any query of the block, if it can."""
    (m, n), frame, visible = body.tile.sides, body.frame, skipping.visible
    lines, reasons = _extremes(frame, skipping)
    if knows_peak and visible.least_peak is not None:
        reasons.append(_for_any(m, _is_low("peak", visible.least_peak)))
    if visible.unless:
        condition = body.text(visible.unless[0]).code
        lines += body.lines
        reasons.append(_for_any(m, f"({condition}) == {visible.unless[1]:d}"))
    if visible.biases:
        keys = Side(frame, "n", n.axes, _CHECKED_KEYS, ACROSS)
        own = TritonBody(Tile(frame, keys))
        is_huge = _is_huge(own, visible)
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
