"""Cases on a table: streaming, gathering, encoding, changing and copying it."""

from __future__ import annotations

import shutil

import featuredb

from .. import baselines, changes, contenders, remote, streams
from ..contest import Bench, isolated
from ..measure import apart, set_amplification

_STREAM_DISKS = ("1x", "0.5x", "0")
_UPDATES = 100
_UPDATE_ROWS = 1000


def stream(bench: Bench) -> None:
    options = {f"disk {disk}": bench.budgets(disk) for disk in bench.args.disk or _STREAM_DISKS}
    memory_bytes = apart(streams.memory_budget, bench.workload, next(iter(options.values())))
    cold_bytes = apart(baselines.cold_bytes, bench.workload, memory_bytes)
    entries = {name: bench.entry(streams.stream, budgets) for name, budgets in options.items()}
    entries["device"] = bench.entry(baselines.device, cold_bytes, bench.args.seconds)
    entries["scan"] = bench.entry(baselines.scan, memory_bytes, bench.args.seconds)
    for row in bench.compare("stream", entries, ["device", "scan"]).values():
        set_amplification(row, cold_bytes)


def gather(bench: Bench) -> None:
    memmap = bench.entry(baselines.memmap, memory_bytes=0, seconds=bench.args.seconds / 2)
    bench.compare("gather from disk", {"featuredb": bench.gather_entry(None), "memmap": memmap}, ["memmap"])
    case = "gather in RAM"
    if bench.can_run_in_ram(case):
        bench.compare(case, {"featuredb": bench.gather_entry(bench.threads), "ram": bench.ram_entry()}, ["ram"])


def update(bench: Bench) -> None:
    stores = {name: bench.scratch / f"{name}.fdb" for name in ("updated", "plain")}
    for store in stores.values():
        apart(contenders.load, bench.workload, store)
    written = contenders.update(stores["updated"], _UPDATES, _UPDATE_ROWS)
    for where, threads in (("from disk", None), ("in RAM", bench.threads)):
        if not threads or bench.can_run_in_ram("gather in RAM after updates"):
            entries = {name: bench.gather_entry(threads, store) for name, store in stores.items()}
            bench.compare(f"gather {where}, {_UPDATES} updates", entries, ["plain"], bytes_per_update=written)
    for store in stores.values():
        shutil.rmtree(store)


def small_commits(bench: Bench) -> None:
    args = bench.args
    folder = bench.scratch / "changes"
    bench.say("small commits")
    bench.rows += apart(changes.piled_up, folder, args.commits, args.repeats)
    bench.rows.append(apart(changes.among_tables, folder, args.commits, args.repeats))
    if bench.can_sample("add_edges"):
        bench.rows += apart(changes.new_edges, bench.workload, args.fanout, folder, args.commits, args.repeats)
    shutil.rmtree(folder)


def codec(bench: Bench) -> None:
    """The same budgets as the table itself gets, against the same baselines."""
    name = bench.args.codec
    bench.say(f"encoding as {name}")
    try:
        encoded = apart(contenders.encode, bench.workload, bench.scratch / "encoded.fdb", name)
    except featuredb.InvalidInputError as error:
        bench.skipped.append(f"{name}: {error}")
        return
    facts = {key: encoded.info[key] for key in ("stored_bytes", "max_error", "rms_error")}
    budgets = bench.budgets()
    memory_bytes = apart(streams.memory_budget, encoded, budgets)
    cold_bytes = apart(baselines.cold_bytes, bench.workload, memory_bytes)
    entries = {
        name: isolated(streams.stream, encoded, budgets),
        "plain": bench.entry(streams.stream, budgets),
        "device": bench.entry(baselines.device, cold_bytes, bench.args.seconds),
    }
    bench.compare(f"{name} stream, disk {bench.first_disk}", entries, ["device", "plain"], **facts)

    case = f"{name} gather in RAM"
    if bench.can_run_in_ram(case):
        entries = {
            name: bench.gather_entry(bench.threads, encoded.store),
            "plain": bench.gather_entry(bench.threads),
            "ram": bench.ram_entry(),
        }
        bench.compare(case, entries, ["ram", "plain"], **facts)
    shutil.rmtree(encoded.store)


def push_and_pull(bench: Bench) -> None:
    bench.say("pushing and pulling")
    folder = bench.scratch / "remote"
    bench.rows += apart(remote.transfers, bench.workload, bench.args.url, folder, bench.args.repeats)
    shutil.rmtree(folder)
