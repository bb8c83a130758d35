"""Draws the JSON of the case peers, or of epoch. Usage: python -m featuredb_tools.bench.chart JSON SVG"""

import json
import sys
from pathlib import Path
from typing import Any

from .. import charts
from ..charts import Axis, Bar, Point

_PEERS = {
    "PyG in RAM": "PyG, all in RAM",
    "featuredb": "featuredb, from disk",
    "Lance": "Lance's take, rows only",
    "memmap": "a memmap, rows only",
}
_LAYOUTS = {"featuredb": 'layout="auto"', "minhash": 'layout="minhash" (DiskGNN)', "memmap": "memmap"}


def _draw_peers(rows: list[dict[str, Any]], picture: str) -> None:
    bars = [
        Bar(_PEERS[row["contender"]], row["seconds"], f"{row['seconds']:,.0f} s", row["contender"] != "featuredb")
        for row in sorted(rows, key=lambda row: row["seconds"])
    ]
    with charts.canvas(7, 2.2) as figure:
        axes = figure.subplots()
        charts.draw_bars(axes, bars)
        axes.set_xlabel("seconds for one epoch")
        figure.savefig(picture)


def _point(row: dict[str, Any]) -> Point:
    copies = row["plan"]["copy_bytes"] / row["plan"]["table_bytes"] if row["plan"] else 0
    return Point(copies, row["ratios"]["device"])


def _draw_by_disk(rows: list[dict[str, Any]], picture: str) -> None:
    lines = {name: sorted(_point(row) for row in rows if row["contender"] == key) for key, name in _LAYOUTS.items()}
    with charts.canvas(7, 3.8) as figure:
        axes = figure.subplots()
        axes.axhline(1, color="gray", linestyle=":", label="the device, in order")
        time = Axis("epoch time over the device's", is_logarithmic=True)
        charts.draw_lines(axes, Axis("row copies on disk, in tables"), time, lines)
        figure.savefig(picture)


def draw(results: str, picture: str) -> None:
    rows = json.loads(Path(results).read_text())["rows"]
    peers = [row for row in rows if row["case"] == "peers"]
    if peers:
        _draw_peers(peers, picture)
    else:
        _draw_by_disk([row for row in rows if row["case"].startswith("epoch, disk")], picture)


if __name__ == "__main__":
    draw(*sys.argv[1:])
