"""Cases that sample: the loaders, and the sampler alone."""

from __future__ import annotations

import itertools
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from .. import overhead, peers, sampling, streams
from ..contest import Bench
from ..measure import apart
from ..workload import summarised


def _budgets_in_bytes(bench: Bench) -> dict[str, Any]:
    """Those of a sampled loader. As shares they would grow with a summary's table."""
    budgets = bench.budgets()
    told = apart(streams.explain_loader, bench.workload, bench.args.fanout, budgets)
    return budgets | {"memory": told["memory_budget"], "disk": told["disk_budget"]}


def _mapped(bench: Bench) -> dict[str, Any]:
    return {"io": "mmap", "threads": bench.args.threads}


def _summarised(bench: Bench, codec: str | None = None) -> Path:
    bench.say("propagating")
    return apart(summarised, bench.workload, bench.scratch / f"summarised-{codec}.fdb", codec)


def _can_run_pyg(bench: Bench, case: str) -> bool:
    return bench.has_modules(f"{case}, PyG in RAM", "pyg_lib") and bench.can_run_in_ram(case)


def against_pyg(bench: Bench) -> None:
    case = "NeighborLoader"
    if not bench.can_sample(case, "torch_geometric"):
        return
    fanout = bench.args.fanout
    budgets = _budgets_in_bytes(bench)
    ours = partial(bench.entry, streams.later_epoch, fanout)
    entries = {
        "sampled": ours(budgets, bench.workload.store),
        "summarised": ours(budgets | {"last_hop": "x1"}, _summarised(bench)),
        "mapped": ours(_mapped(bench), bench.workload.store),
    }
    if _can_run_pyg(bench, case):
        entries["PyG in RAM"] = bench.entry(streams.loader, fanout, None)
        entries["PyG, malloc tuned"] = bench.entry(streams.loader, fanout, None, is_tuned=True)
    bench.compare(case, entries, ["sampled", "PyG in RAM", "PyG, malloc tuned"])


def learning(bench: Bench) -> None:
    case = "the second epoch"
    if bench.can_sample(case, "torch_geometric"):
        entry = partial(bench.entry, streams.learning, bench.args.fanout, bench.budgets())
        entries = {"hot rows learn": entry(learns=True), "hot by degree": entry(learns=False)}
        bench.compare(case, entries, ["hot by degree"])


def busy_device(bench: Bench) -> None:
    """A contender's busy share is the time of the model alone, on such batches, over its own."""
    fanout = bench.args.fanout
    device = bench.args.device
    case = f"GraphSAGE on {device}"
    if not bench.can_sample(case, "torch_geometric"):
        return
    problem = apart(streams.device_problem, device)
    if problem:
        bench.skipped.append(f"{case}: {problem}; --device cpu runs it without a GPU")
        return
    from .. import feeding

    alone = partial(bench.entry, feeding.alone, fanout, device)
    fed = partial(bench.entry, feeding.fed, fanout, device)
    plain = bench.workload.store
    budgets = _budgets_in_bytes(bench)
    sampled = {
        "the model alone": alone(plain, last_hop=None),
        "mapped": fed(plain, _mapped(bench)),
        "from disk": fed(plain, budgets),
    }
    if _can_run_pyg(bench, case):
        sampled["PyG in RAM"] = bench.entry(feeding.fed_by_pyg, fanout, device)
    means = _summarised(bench)
    with_means = {
        "the model alone": alone(means, last_hop="x1"),
        "from disk": fed(means, budgets | {"last_hop": "x1"}),
        "from disk, in int8": fed(_summarised(bench, "int8"), budgets | {"last_hop": "x1"}),
    }
    for title, entries in ((case, sampled), (f"{case}, summarised", with_means)):
        for row in bench.compare(title, entries, ["the model alone"]).values():
            if row["ratios"]:
                row["busy_share"] = 1 / row["ratios"]["the model alone"]


def python_cost(bench: Bench) -> None:
    """What a batch costs the training thread."""
    case = "a loader's batch"
    if not bench.can_sample(case, "torch_geometric"):
        return
    fanout = bench.args.fanout
    typed = bench.scratch / "typed.fdb"
    apart(overhead.write_typed, bench.workload, typed)
    entries = {
        "mapped": bench.entry(overhead.per_batch, fanout, _mapped(bench)),
        "from disk": bench.entry(overhead.per_batch, fanout, bench.budgets()),
        "typed and temporal": bench.entry(overhead.per_batch, fanout, {}, typed),
        "on demand": bench.entry(overhead.on_demand, fanout[:2]),
    }
    bench.compare(case, entries, [])
    shutil.rmtree(typed)
    entries = {
        "excluding targets": bench.entry(overhead.links, fanout, excludes=True),
        "keeping them": bench.entry(overhead.links, fanout, excludes=False),
    }
    bench.compare("LinkNeighborLoader", entries, ["keeping them"])


def sage(bench: Bench) -> None:
    case = "GraphSAGE"
    if not bench.can_sample(case, "torch_geometric", "pyg_lib") or not bench.can_run_in_ram(case):
        return
    for disk, is_tuned in itertools.product(bench.args.disk or ["1x"], (False, True)):
        entry = partial(bench.entry, streams.loader, bench.args.fanout, trains=True, is_tuned=is_tuned)
        title = f"{case}, disk {disk}, malloc tuned" if is_tuned else f"{case}, disk {disk}"
        bench.compare(title, {"featuredb": entry(bench.budgets(disk)), "PyG in RAM": entry(None)}, ["PyG in RAM"])


def graph_on_disk(bench: Bench) -> None:
    case = "NeighborLoader, graph on disk"
    if bench.can_sample(case, "torch_geometric"):
        entry = partial(bench.entry, streams.loader, bench.args.fanout)
        entries = {"on disk": entry(bench.budgets() | {"io": bench.direct_io}), "cached": entry(bench.budgets())}
        bench.compare(case, entries, ["cached"])


def sampler(bench: Bench) -> None:
    case = f"sample_many, memory {sampling.WINDOW_MEMORY}"
    if not bench.can_sample(case):
        return
    fanout = bench.args.fanout
    entry = partial(bench.entry, sampling.epoch, fanout)
    bench.compare(case, {"on disk": entry(bench.direct_io), "cached": entry("mmap")}, ["cached"])

    case = "the sampler against pyg-lib"
    if bench.has_modules(case, "torch_geometric", "pyg_lib"):
        bench.say(case)
        folder = bench.scratch / "samplers"
        bench.rows += apart(sampling.against_pyg_lib, bench.workload, fanout, folder, bench.args.repeats)
        shutil.rmtree(folder)


def against_peers(bench: Bench) -> None:
    case = "peers"
    if not bench.can_sample(case, "torch_geometric"):
        return
    fanout = bench.args.fanout
    seconds = bench.args.seconds
    budgets = bench.budgets()
    memory_bytes = apart(streams.memory_budget, bench.workload, budgets)
    entries = {
        "featuredb": bench.entry(peers.loader, fanout, budgets),
        "memmap": bench.entry(peers.over_memmap, fanout, memory_bytes, seconds),
    }
    if _can_run_pyg(bench, case):
        entries["PyG in RAM"] = bench.entry(peers.loader, fanout, None)
    if bench.has_modules("peers, Lance", "lance"):
        folder = bench.scratch / "rows.lance"
        apart(peers.write_lance, bench.workload, folder)
        entries["Lance"] = bench.entry(peers.over_lance, fanout, memory_bytes, seconds, folder)
    for row in bench.compare(case, entries, ["featuredb"]).values():
        row["projected_seconds"] = peers.projected(row)
