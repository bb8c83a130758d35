"""Draws the JSON of the case peers, or of epoch. Usage: python -m featuredb_tools.bench.chart JSON SVG"""

import json
import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.ticker import ScalarFormatter

_PEERS = {
    "PyG in RAM": "PyG, all in RAM",
    "featuredb": "featuredb, from disk",
    "Lance": "Lance's take, rows only",
    "memmap": "a memmap, rows only",
}


def _peers(axes: Any, rows: list[dict[str, Any]]) -> None:
    rows = sorted(rows, key=lambda row: -row["seconds"])
    colors = ["C0" if row["contender"] == "featuredb" else "0.65" for row in rows]
    bars = axes.barh([_PEERS[row["contender"]] for row in rows], [row["seconds"] for row in rows], color=colors)
    axes.bar_label(bars, fmt="{:,.0f} s", padding=3)
    axes.set(xlabel="seconds for one epoch")


def _by_disk(axes: Any, rows: list[dict[str, Any]]) -> None:
    for contender, label, style in [
        ("memmap", "memmap", "s"),
        ("minhash", 'layout="minhash" (DiskGNN)', "^-"),
        ("featuredb", 'layout="auto"', "o-"),
    ]:
        points = sorted(
            (row["plan"]["copy_bytes"] / row["plan"]["table_bytes"] if row["plan"] else 0, row["ratios"]["device"])
            for row in rows
            if row["contender"] == contender
        )
        axes.plot(*zip(*points, strict=True), style, label=label)
    axes.axhline(1, color="gray", linestyle=":", label="the device, in order")
    axes.set(xlabel="row copies on disk, in tables", ylabel="epoch time over the device's", yscale="log")
    axes.yaxis.set_major_formatter(ScalarFormatter())
    axes.legend(frameon=False)


def draw(results: str, picture: str) -> None:
    rows = json.loads(Path(results).read_text())["rows"]
    peers = [row for row in rows if row["case"] == "peers"]
    plt.rcParams.update({"svg.fonttype": "none", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(7, 2.2 if peers else 3.8), layout="constrained")
    _peers(axes, peers) if peers else _by_disk(axes, [row for row in rows if row["case"].startswith("epoch, disk")])
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture)


if __name__ == "__main__":
    draw(*sys.argv[1:])
