"""Text for the terminal, and the parts of the command line that commands share."""

from __future__ import annotations

import argparse
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from humanize import naturalsize


def add_command(
    subparsers: argparse._SubParsersAction, name: str, summary: str, examples: Sequence[str], run: Callable[..., int]
) -> argparse.ArgumentParser:
    parser = subparsers.add_parser(
        name,
        help=summary,
        description=summary[0].upper() + summary[1:] + ".",
        epilog="\n  ".join(["examples:" if len(examples) > 1 else "example:", *examples]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(run=run)
    return parser


def printable(text: str) -> str:
    """Names come from files and stores, so none of their characters may steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def size(byte_count: float) -> str:
    return naturalsize(byte_count, binary=True)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def print_table(rows: Sequence[Sequence[str]], alignment: str) -> None:
    """`alignment` has a < or > for each column."""
    from tabulate import tabulate

    sides = [{"<": "left", ">": "right"}[side] for side in alignment]
    cells = [[printable(cell) for cell in row] for row in rows]
    if cells:
        print(tabulate(cells, tablefmt="plain", colalign=sides, disable_numparse=True))


@contextmanager
def working(label: str) -> Iterator[None]:
    """Count the seconds on a terminal, for work that cannot say how far it has come."""
    done = threading.Event()
    start = time.monotonic()

    def tick() -> None:
        while not done.wait(0.5):
            print(f"\r{label}: {time.monotonic() - start:.0f} s", end="", file=sys.stderr, flush=True)
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    thread = threading.Thread(target=tick, daemon=True)
    if sys.stderr.isatty():
        thread.start()
    try:
        yield
    finally:
        done.set()
        if thread.is_alive():
            thread.join()
