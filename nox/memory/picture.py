"""Draws one device's plan as an SVG of offset against time, which needs no other file."""

from __future__ import annotations

import html
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from nox.errors import DeviceError
from nox.memory.units import aligned
from nox.utils.units import human

if TYPE_CHECKING:
    from nox.memory.plan import Plan, PlannedBuffer

_WIDTH, _HEIGHT = 900, 460
_LEFT, _RIGHT, _TOP, _BOTTOM = 84, 880, 56, 412  # the edges of the plot, in pixels
_CHARACTER_WIDTH = 6.7
_FILLS = ("#a6cee3", "#b2df8a", "#fdbf6f", "#cab2d6", "#8dd3c7", "#fccde5", "#d9d9d9", "#ffed9e")
_PEAK = "#c0392b"


def draw(plan: Plan, device: str) -> str:
    """A rectangle for each buffer, as wide as its life and as high as its largest size. Hovering names it."""
    if device not in plan.arena_bytes:
        raise DeviceError(f"the plan has no arena on {device!r}; it has {list(plan.arena_bytes)}")
    buffers = [buffer for buffer in plan.buffers if buffer.device == device]
    arena_bytes = plan.arena_bytes[device]
    plot = _Plot(max((buffer.end_step for buffer in buffers), default=1), max(arena_bytes, 1))
    title = f"{device}: {len(buffers)} buffers in an arena of {human(arena_bytes)}"
    at_peak = plan.at_peak(device)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
            f'viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif" font-size="11" role="img">',
            f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>',
            _text(_LEFT, 22, title, 'font-size="14" font-weight="bold"'),
            *plot.axes(),
            *(plot.buffer(buffer, _FILLS[i % len(_FILLS)]) for i, buffer in enumerate(buffers)),
            *(plot.peak(at_peak) if at_peak else ()),
            "</svg>\n",
        ]
    )


class _Plot:
    def __init__(self, steps: int, size_bytes: int) -> None:
        self.steps, self.size_bytes = steps, size_bytes

    def x(self, step: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * step / self.steps

    def y(self, offset_bytes: int) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * offset_bytes / self.size_bytes

    def axes(self) -> Iterator[str]:
        for offset in range(0, self.size_bytes + 1, 2 ** max(self.size_bytes.bit_length() - 3, 8)):
            yield f'<path d="M{_LEFT - 4} {self.y(offset):.1f}H{_RIGHT}" stroke="#e3e3e3"/>'
            yield _text(_LEFT - 8, self.y(offset) + 4, human(offset), 'text-anchor="end"')
        decade = 10 ** max(math.floor(math.log10(self.steps)) - 1, 0)
        stride = next(decade * n for n in (1, 2, 5, 10) if self.steps <= 12 * decade * n)
        for step in range(0, self.steps, stride):
            yield f'<path d="M{self.x(step + 0.5):.1f} {_BOTTOM}v4" stroke="#333"/>'
            yield _text(self.x(step + 0.5), _BOTTOM + 17, str(step), 'text-anchor="middle"')
        yield f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="#333"/>'
        yield _text((_LEFT + _RIGHT) / 2, _BOTTOM + 36, "step (a kernel or a call)", 'text-anchor="middle"')
        yield _text(-(_TOP + _BOTTOM) / 2, 14, "offset", 'text-anchor="middle" transform="rotate(-90)"')

    def buffer(self, buffer: PlannedBuffer, fill: str) -> str:
        left, top = self.x(buffer.first_step), self.y(buffer.offset + aligned(buffer.max_bytes))
        width, height = self.x(buffer.end_step) - left, self.y(buffer.offset) - top
        formula = f" ({buffer.size} bytes)" if buffer.dims else ""
        title = f"{buffer.name}: {human(buffer.max_bytes)}{formula} at offset {buffer.offset}"
        label = _text(left + width / 2, top + height / 2 + 4, buffer.name, 'text-anchor="middle"')
        fits = height >= 13 and width >= len(buffer.name) * _CHARACTER_WIDTH + 4
        return (
            f"<g><title>{_escaped(title)}</title>"
            f'<rect x="{left:.1f}" y="{top:.1f}" width="{width:.2f}" height="{height:.2f}" fill="{fill}" '
            f'stroke="#555" stroke-width="0.5"/>{label if fits else ""}</g>'
        )

    def peak(self, live: list[PlannedBuffer]) -> Iterator[str]:
        x = self.x(max(buffer.first_step for buffer in live) + 0.5)
        anchor = "start" if x < _LEFT + 80 else "end" if x > _RIGHT - 80 else "middle"
        label = f"peak: {human(sum(aligned(buffer.max_bytes) for buffer in live))} live"
        yield f'<path d="M{x:.1f} {_TOP - 8}V{_BOTTOM}" stroke="{_PEAK}" stroke-dasharray="4 3" opacity="0.8"/>'
        yield _text(x, _TOP - 12, label, f'fill="{_PEAK}" text-anchor="{anchor}"')


def _text(x: float, y: float, text: str, attributes: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{_escaped(text)}</text>'


def _escaped(text: str) -> str:
    """XML has no way to write most control characters."""
    return html.escape("".join(c if c.isprintable() else ascii(c)[1:-1] for c in text))
