"""The cases of the core suite. Each is a function that says who competes in it."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from ..contest import Bench
from . import loaders, plans, tables, whole_graph

_CASES: dict[str, Callable[[Bench], None]] = {
    "stream": tables.stream,
    "gather": tables.gather,
    "update": tables.update,
    "changes": tables.small_commits,
    "codec": tables.codec,
    "remote": tables.push_and_pull,
    "loader": loaders.against_pyg,
    "learning": loaders.learning,
    "gpu": loaders.busy_device,
    "overhead": loaders.python_cost,
    "sage": loaders.sage,
    "peers": loaders.against_peers,
    "topology": loaders.graph_on_disk,
    "sample": loaders.sampler,
    "epoch": plans.epoch,
    "build": plans.build,
    "train": plans.train,
    "propagate": whole_graph.propagate,
    "infer": whole_graph.infer,
    "embedding": whole_graph.trainable_rows,
}


def _described(bench: Bench) -> dict[str, Any]:
    workload = bench.workload
    return {
        "rows": workload.info["shape"][0],
        "row_bytes": workload.row_bytes,
        "batches": len(workload.offsets) - 1,
        "requested_rows": int(workload.offsets[-1]),
    }


def run(args: argparse.Namespace, home: Path, scratch: Path) -> dict[str, Any]:
    with closing(Bench(args, home, scratch)) as bench:
        described = None if set(args.cases) == {"embedding"} else _described(bench)
        for case in args.cases:
            _CASES[case](bench)
    result: dict[str, Any] = {"rows": bench.rows, "skipped": bench.skipped}
    if described:
        result["workload"] = described | {"memory": args.memory, "repeats": args.repeats}
    return result
