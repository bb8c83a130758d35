"""`featuredb bench`. docs/performance.md gives the method."""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path

import featuredb

from ..display import add_command
from ..upkeep import CODECS
from .printing import print_result
from .workload import INSIDE

_CASES = (
    "stream",
    "loader",
    "learning",
    "gpu",
    "overhead",
    "sage",
    "peers",
    "topology",
    "sample",
    "epoch",
    "gather",
    "build",
    "train",
    "update",
    "changes",
    "codec",
    "propagate",
    "infer",
    "remote",
)


def _positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _share(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share above 0, up to 1")
    return float(text)


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    examples = [
        "featuredb bench                       # the standard workload: over 30 minutes, and 16 GB of disk",
        "featuredb bench --nodes 500000 --batches 96 --cases stream --disk 1x",
        "featuredb bench --inside 0.95 --seed-share 0.08 --cases learning      # the local workload",
        "featuredb bench g.fdb train           # your own plan",
    ]
    parser = add_command(subparsers, "bench", "time streams, plans and gathers against their baselines", examples, run)
    add = parser.add_argument
    add("db", metavar="DB", nargs="?", help="take the graph and the table x from this store, which is only read")
    add("plan", metavar="PLAN", nargs="?", help="measure this plan of DB, and take the batches from it")
    suites = (
        "frameworks times the PyG and torch adapters; loss trains on DB under each lossy codec, and summary with and "
        "without last_hop, a seed a round"
    )
    add("--suite", choices=("core", "frameworks", "loss", "summary"), default="core", help=suites)
    cases = "what to measure (default: all but embedding, which has a workload of its own, of --nodes rows)"
    add("--cases", nargs="+", choices=(*_CASES, "embedding"), default=_CASES, help=cases)
    add("--memory", default="10%", help="the memory budget (default: 10%%)")
    add("--disk", nargs="+", help="disk budgets (default: 1x 0.5x 0 to stream; unlimited 3x 2x 1x 0 to plan)")
    add("--threads", type=_positive, help="for streams, loaders and gathers (default: all cores)")
    add("--device", default="cuda", help="the one that the case gpu trains on (default: cuda)")
    add("--codec", choices=CODECS, default="int8", help="the one that the case codec tries (default: int8)")
    add("--repeats", type=_positive, default=3, help="rounds in which the contenders take turns (default: 3)")
    add("--seconds", type=_positive, default=6, help="time a slower plan or baseline on part of it (default: 6)")
    add("--commits", type=_positive, default=3000, help="small commits that the case changes makes (default: 3000)")
    add(
        "--dir",
        type=Path,
        help="work in this folder, and keep the workload for later runs (default: a temporary one here)",
    )
    add("--url", help="where the case remote pushes, in a folder that it removes (default: a local one)")
    add("--json", action="store_true", help="print one JSON object")
    add("--output", type=Path, metavar="FILE", help="also write the JSON there")
    shape = parser.add_argument_group("the generated workload").add_argument
    shape("--nodes", type=_positive, default=4_000_000)
    shape("--degree", type=_positive, default=16)
    shape("--dim", type=_positive, default=128, help="float32 features for each node")
    shape("--batches", type=_positive, default=768)
    shape("--batch-size", type=_positive, default=128)
    shape("--fanout", type=_positive, nargs="+", default=[10, 10, 10])
    shape("--tiles", type=_positive, default=1, help="copies of the graph, for a table that many times the size")
    shape("--inside", type=_share, default=INSIDE, help=f"the share of edges within a community (default: {INSIDE})")
    shape("--seed-share", type=_share, default=1.0, help="seeds come from the first communities, or DB's first nodes")
    shape("--shuffle-ids", action="store_true", help="renumber DB's nodes at random, so that ids show no locality")
    shape("--seed", type=int, default=0)


def run(args: argparse.Namespace) -> int:
    if not Path("/proc/self/io").exists():
        raise featuredb.StorageError("bench needs Linux, whose /proc/self/io counts the bytes read")
    if args.dir:
        args.dir.mkdir(parents=True, exist_ok=True)
    show = print_result
    # Not the system's temporary folder, which is often in memory.
    with tempfile.TemporaryDirectory(prefix="featuredb-bench-", dir=args.dir or ".") as scratch:
        if args.suite == "frameworks":
            from . import frameworks

            result = frameworks.run(Path(scratch), args.repeats)
        elif args.suite == "loss":
            from . import loss

            result = loss.run(args.db, args.dim, args.repeats, Path(scratch))
            show = loss.print_result
        elif args.suite == "summary":
            from . import summary_loss

            result = summary_loss.run(args.db, args.dim, args.repeats, Path(scratch))
            show = summary_loss.print_result
        else:
            from . import cases

            result = cases.run(args, (args.dir or Path(scratch)).resolve(), Path(scratch).resolve())
    if args.json:
        print(json.dumps(result))
    else:
        show(result)
    if args.output:
        args.output.write_text(json.dumps(result, indent=1) + "\n")
    return 0
