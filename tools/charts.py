"""Charts as inline SVG and HTML, styled by report.css. All text passes through `escape` here."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

Point = tuple[float, float]

_WIDTH, _HEIGHT = 440, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 22, 14, 46


@dataclass(frozen=True)
class Axis:
    title: str
    label: Callable[[float], str]
    logarithmic: bool = False

    def ticks(self, values: Sequence[float]) -> list[float]:
        """Round numbers that span the values. A linear axis starts at zero."""
        high = max(values)
        if self.logarithmic:
            first = math.floor(math.log10(min(values)))
            return [10.0**power for power in range(first, max(first + 1, math.ceil(math.log10(high))) + 1)]
        high = high or 1
        unit = 10 ** math.floor(math.log10(high / 6))
        step = next(unit * factor for factor in (1, 2, 5, 10, 20) if 6 * unit * factor >= high)
        return [step * index for index in range(math.ceil(high / step - 1e-9) + 1)]

    def share(self, value: float, ticks: Sequence[float]) -> float:
        if self.logarithmic:
            return math.log(value / ticks[0]) / math.log(ticks[-1] / ticks[0])
        return value / ticks[-1]


def _text(x: float, y: float, text: str, anchor: str = "middle", attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {attributes}>{escape(text)}</text>'


def _svg(width: int, height: int, description: str, parts: Sequence[str]) -> str:
    return f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(description)}">{"".join(parts)}</svg>'


def _legend(entries: Sequence[tuple[str, str]]) -> str:
    items = (f'<li><span class="key {style}"></span>{escape(name)}</li>' for style, name in entries)
    return f'<ul class="legend">{"".join(items)}</ul>'


def line_chart(x: Axis, y: Axis, lines: dict[str, Sequence[Point]], mark: tuple[str, Point] | None = None) -> str:
    points = [point for line in lines.values() for point in line] + ([mark[1]] if mark else [])
    x_ticks, y_ticks = x.ticks([point[0] for point in points]), y.ticks([point[1] for point in points])
    right, bottom = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM

    def across(value: float) -> float:
        return _LEFT + (right - _LEFT) * x.share(value, x_ticks)

    def down(value: float) -> float:
        return bottom - (bottom - _TOP) * y.share(value, y_ticks)

    def dot(point: Point, radius: int, style: str, name: str) -> str:
        tip = escape(f"{name}: {y.label(point[1])} at {x.label(point[0])}")
        place = f'cx="{across(point[0]):.1f}" cy="{down(point[1]):.1f}"'
        return f'<circle class="{style}" {place} r="{radius}"><title>{tip}</title></circle>'

    parts = [_text((_LEFT + right) / 2, _HEIGHT - 6, x.title)]
    parts.append(_text(-(_TOP + bottom) / 2, 12, y.title, attributes='transform="rotate(-90)"'))
    for tick in y_ticks:
        parts.append(f'<path class="grid" d="M{_LEFT} {down(tick):.1f}H{right}"/>')
        parts.append(_text(_LEFT - 7, down(tick) + 4, y.label(tick), "end"))
    for tick in x_ticks:
        parts.append(f'<path class="grid" d="M{across(tick):.1f} {_TOP}V{bottom + 4}"/>')
        parts.append(_text(across(tick), bottom + 18, x.label(tick)))
    for index, (name, line) in reversed(list(enumerate(lines.items()))):
        path = " ".join(f"{across(a):.1f},{down(b):.1f}" for a, b in line)
        parts.append(f'<polyline class="series{index}" points="{path}"/>')
        if len(line) <= 24:
            parts += [dot(point, 3, f"series{index}", name) for point in line]
    entries = [(f"series{index}", name) for index, name in enumerate(lines)]
    if mark:
        parts.append(dot(mark[1], 6, "mark", mark[0]))
        entries.append(("mark", mark[0]))
    return _svg(_WIDTH, _HEIGHT, f"{y.title} against {x.title}", parts) + _legend(entries)


def bars(rows: Sequence[tuple[str, float, str]]) -> str:
    """(name, value, the value as text) for each bar."""
    longest = max(value for _, value, _ in rows) or 1
    cells = (
        f'<tr><th scope="row">{escape(name)}</th><td class="track"><div style="width:{100 * value / longest:.1f}%">'
        f"</div></td><td>{escape(text)}</td></tr>"
        for name, value, text in rows
    )
    return f'<table class="bars">{"".join(cells)}</table>'


def shaded_grid(shares: Sequence[Sequence[float]], description: str, x_title: str, y_title: str) -> str:
    """A cell for each number from 0 to 1, from clear to solid."""
    left, width, height = 20, _WIDTH - 21, min(192, 16 * len(shares))
    cells = (
        f'<rect x="{column}" y="{row}" width="1" height="1" opacity="{share:.2f}"/>'
        for row, line in enumerate(shares)
        for column, share in enumerate(line)
        if share
    )
    scale = f"translate({left} 1) scale({width / len(shares[0]):.4f} {height / len(shares):.4f})"
    parts = [
        f'<g class="cells" transform="{scale}">{"".join(cells)}</g>',
        f'<rect class="frame" x="{left}" y="1" width="{width}" height="{height}"/>',
        _text(left + width / 2, height + 18, x_title),
        _text(-max(height, 50) / 2, 12, y_title, attributes='transform="rotate(-90)"'),
    ]
    return _svg(_WIDTH, height + 24, description, parts)


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A chart's numbers, folded away."""
    head = "".join(f'<th scope="col">{escape(heading)}</th>' for heading in headings)
    body = "".join("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>" for row in rows)
    return f"<details><summary>The numbers</summary><table><tr>{head}</tr>{body}</table></details>"
