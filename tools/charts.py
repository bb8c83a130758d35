"""Every chart of the project is drawn on a `canvas`, with matplotlib. Import this late: it takes half a second."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import XAxis, YAxis
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

_GREY = "#757f8f"  # legible on a light page and on a dark one
_STYLE: dict[Any, Any] = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], _GREY),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": _GREY,
    "grid.alpha": 0.2,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "featuredb",  # the same data gives the same file
    "text.parse_math": False,  # a name may hold a $
}
_LINE_STYLES = ("o-", "s--", "^-.")
_MOST_MARKED_POINTS = 24


class Axis(NamedTuple):
    title: str
    tick_text: Callable[[float], str] = "{:g}".format
    is_logarithmic: bool = False


class Point(NamedTuple):
    x: float
    y: float


class Bar(NamedTuple):
    name: str
    length: float
    text: str
    is_muted: bool = False


@contextmanager
def canvas(width_inches: float, height_inches: float) -> Iterator[Figure]:
    """The style holds only within the block, so save the figure there."""
    with matplotlib.rc_context(_STYLE):
        yield Figure(figsize=(width_inches, height_inches), layout="constrained")


def data_url(figure: Figure) -> str:
    """For the `src` of an image that lies within its page."""
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", transparent=True, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _label(side: XAxis | YAxis, axis: Axis) -> None:
    side.set_label_text(axis.title)
    side.set_major_formatter(lambda value, _: axis.tick_text(value))
    side.set_minor_formatter(NullFormatter())
    if not axis.is_logarithmic:
        side.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))


def draw_lines(
    axes: Axes, x: Axis, y: Axis, lines: Mapping[str, Sequence[Point]], rings: Mapping[str, Point] | None = None
) -> None:
    """Up to three named lines, and a named ring round each point of `rings`. A linear axis starts at zero."""
    for (name, points), style in zip(lines.items(), _LINE_STYLES[: len(lines)], strict=True):
        marker_size = 4 if len(points) <= _MOST_MARKED_POINTS else 0
        xs = [point.x for point in points]
        ys = [point.y for point in points]
        axes.plot(xs, ys, style, label=name, markersize=marker_size, clip_on=False)
    for name, point in (rings or {}).items():
        axes.plot(*point, "o", label=name, color=_GREY, fillstyle="none", markersize=11, mew=2, clip_on=False)

    axes.set_xscale("log" if x.is_logarithmic else "linear")
    axes.set_yscale("log" if y.is_logarithmic else "linear")
    axes.set_xlim(left=None if x.is_logarithmic else 0)
    axes.set_ylim(bottom=None if y.is_logarithmic else 0)
    _label(axes.xaxis, x)
    _label(axes.yaxis, y)
    axes.grid()
    axes.legend()


def draw_bars(axes: Axes, bars: Sequence[Bar]) -> None:
    """From the top down. Each has its text at its end, so there is no scale."""
    colors = ["0.65" if bar.is_muted else "C0" for bar in bars]
    drawn = axes.barh([bar.name for bar in bars], [bar.length for bar in bars], color=colors)
    axes.bar_label(drawn, [bar.text for bar in bars], padding=3)
    longest = max(bar.length for bar in bars) or 1
    axes.set(xlim=(0, 1.25 * longest), xticks=[])
    axes.spines["bottom"].set_visible(False)
    axes.invert_yaxis()


def draw_shares(axes: Axes, shares: Sequence[Sequence[float]], x_title: str, y_title: str) -> None:
    """A cell for each number from 0 to 1, from clear to solid."""
    fading = LinearSegmentedColormap.from_list("fading", ["#1f77b400", "#1f77b4ff"])
    axes.imshow(shares, cmap=fading, vmin=0, vmax=1, aspect="auto", interpolation="none")
    axes.set(xlabel=x_title, ylabel=y_title, xticks=[], yticks=[])
    axes.spines[:].set_visible(True)
