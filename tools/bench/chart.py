"""Draws the JSON of `featuredb bench --cases epoch`. Usage: python -m featuredb_tools.bench.chart RESULTS SVG"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import ScalarFormatter


def draw(results: str, picture: str) -> None:
    rows = [row for row in json.loads(Path(results).read_text())["rows"] if row["case"].startswith("epoch, disk")]
    plt.rcParams.update({"svg.fonttype": "none", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(7, 3.8), layout="constrained")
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
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(picture)


if __name__ == "__main__":
    draw(*sys.argv[1:])
