"""Cases that write a row for every node: passes over the graph, and trainable rows."""

from __future__ import annotations

import shutil
from collections.abc import Callable

import featuredb

from .. import embedding, passes
from ..contest import Bench, isolated
from ..measure import Row, apart


def _compare_passes(bench: Bench, case: str, ours: Callable[..., Row], theirs: Callable[..., Row], module: str) -> None:
    workload = bench.workload
    is_matrix = workload.info["dtype"] == "float32" and len(workload.info["shape"]) == 2
    if "graph" not in featuredb.open(workload.graph_store) or not is_matrix:
        bench.skipped.append(f"{case}: it needs a graph, and a table of float32 vectors")
        return
    tiles = bench.args.tiles if workload.graph_store != workload.store else 1
    store = bench.scratch / "passes.fdb"
    if not store.exists():
        bench.say("copying the graph")
        apart(passes.prepare, workload, store, tiles)
    entries = {"featuredb": bench.entry(ours, store, bench.args.memory)}
    in_ram = f"{case}, in RAM"
    if tiles > 1:
        bench.skipped.append(f"{in_ram}: it needs one tile")
    elif bench.has_modules(in_ram, module) and bench.can_run_in_ram(in_ram):
        entries["ram"] = bench.entry(theirs)
    row = bench.compare(case, entries, ["ram"])["featuredb"]
    row["tables_read"] = row["bytes_read"] / workload.info["bytes"]


def propagate(bench: Bench) -> None:
    _compare_passes(bench, "one hop", passes.hop, passes.csr_product, "torch")


def infer(bench: Bench) -> None:
    if bench.has_modules("infer", "torch_geometric"):
        _compare_passes(bench, "infer, GraphSAGE", passes.infer, passes.pyg_inference, "pyg_lib")


def trainable_rows(bench: Bench) -> None:
    """It has batches of its own, and takes only its number of rows from the workload's options."""
    if not bench.has_modules("embedding", "torch"):
        return
    args = bench.args
    schedule = embedding.Schedule(bench.scratch / "embedding", args.nodes * args.tiles)
    table_bytes = schedule.rows * embedding.ROW_BYTES
    bench.say("making the embedding")
    apart(embedding.prepare, schedule, args.seed)
    options = bench.budgets("2x")
    memory_bytes = apart(embedding.memory_bytes, schedule, options)
    entries = {"featuredb": isolated(embedding.ours, schedule, options)}
    if table_bytes > bench.ram_limit_bytes:
        bench.skipped.append("embedding, its baselines: the table does not fit in memory")
    else:
        entries["featuredb, held"] = isolated(embedding.ours, schedule, options | {"memory": "100%"})
        for count in sorted({1, bench.threads}):
            entries[f"torch, threads={count}"] = isolated(embedding.in_ram, schedule, count)
        entries["memmap"] = isolated(embedding.over_memmap, schedule, memory_bytes, args.seconds)
    against = [name for name in entries if name.startswith("torch")]
    for row in bench.compare("embedding", entries, against, memory_bytes=memory_bytes).values():
        row["tables_moved"] = (row["bytes_read"] + row["bytes_written"]) / table_bytes
        row["seconds_per_id"] = row["seconds"] / schedule.id_count
    shutil.rmtree(schedule.folder)
