"""A benchmark's rows, as tables for the terminal."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..display import print_table, size
from .measure import Row

_HEADER = ["case", "contender", "seconds", "CPU s", "peak RSS", "read", "written", "read / cold", "time over theirs"]


def _range(values: list[float]) -> str:
    return f" ({min(values):.3g} to {max(values):.3g})" if len(values) > 1 else ""


def _cells(row: Row) -> list[str]:
    def shown(key: str, form: Callable[[float], str]) -> str:
        return "" if row.get(key) is None else form(row[key])

    ratios = [f"{ratio:.3g} x {name}{_range(row['round_ratios'][name])}" for name, ratio in row["ratios"].items()]
    return [
        row["case"],
        row.get("contender", ""),
        f"{row['seconds']:.3g}{_range([result['seconds'] for result in row['rounds']])}",
        shown("cpu_seconds", "{:.3g}".format),
        shown("peak_rss_bytes", size),
        shown("bytes_read", size),
        shown("bytes_written", size),
        shown("amplification", "{:.2f}".format),
        ", ".join(ratios),
    ]


def _print_projections(rows: list[Row]) -> None:
    if not rows:
        return
    print("\nBy arithmetic, the least seconds that other devices would need:")
    lines = [["contender", "requests", *rows[0]["projected_seconds"]]]
    for row in rows:
        figures = [row["requests"], *row["projected_seconds"].values()]
        lines.append([row["contender"], *(f"{figure:,.0f}" for figure in figures)])
    print_table(lines, "<>>>")


def _print_if_any(header: list[str], lines: list[list[str]], alignment: str) -> None:
    if lines:
        print()
        print_table([header, *lines], alignment)


def print_result(result: dict[str, Any]) -> None:
    def having(key: str) -> list[Row]:
        return [row for row in result["rows"] if key in row]

    load = result.get("workload")
    if load:
        print(
            f"{load['rows']:,} rows of {load['row_bytes']:,} bytes ({size(load['rows'] * load['row_bytes'])}); "
            f"{load['batches']:,} batches ask for {load['requested_rows']:,}; memory {load['memory']}\n"
        )
    print_table([_HEADER, *map(_cells, result["rows"])], "<<>>>>>><")
    _print_projections(having("projected_seconds"))

    lines = [
        [row["contender"], f"{1e3 * row['thread_seconds']:.2f}", f"{row['calls']:,.0f}"]
        for row in having("thread_seconds")
    ]
    _print_if_any(["for each batch", "ms of the training thread's CPU", "calls"], lines, "<>>")
    lines = [
        [row["contender"], f"{row['tables_moved']:.2f}", f"{1e9 * row['seconds_per_id']:,.0f}"]
        for row in having("tables_moved")
    ]
    _print_if_any(["embedding", "bytes moved / rows and state", "ns for each id"], lines, "<>>")
    for key, title in (("busy_share", "the model is busy"), ("missed_share", "rows that miss memory")):
        lines = [[row["case"], row["contender"], f"{row[key]:.0%}"] for row in having(key)]
        _print_if_any(["case", "contender", title], lines, "<<>")
    for reason in result["skipped"]:
        print(f"skipped: {reason}")
