"""Cases on plans: replaying, building and training from them."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

import featuredb

from .. import baselines, contenders, training
from ..contest import UNLIMITED, Bench, Contender
from ..measure import apart, set_amplification

_DISKS = (UNLIMITED, "3x", "2x", "1x", "0")


def _built(bench: Bench, name: str, disk: str, **options: Any) -> dict[str, Any]:
    """Builds a plan, and explains it."""
    bench.say(f"building a plan, disk {disk}")
    options |= {"memory": bench.args.memory, "disk": None if disk == UNLIMITED else disk}
    cost = apart(contenders.build, bench.workload, bench.plans, name, options)
    return featuredb.open(bench.plans).plan(name).explain() | {"build_peak_rss_bytes": cost["peak_rss_bytes"]}


def _drop_plans(bench: Bench) -> None:
    db = featuredb.open(bench.plans, "a")
    for name in db.plans():
        db.drop_plan(name)


def _replaying(bench: Bench, store: Path, name: str) -> Contender:
    return lambda number: apart(contenders.replay, bench.workload, store, name, bench.args.seconds, number)


def _compare_epochs(bench: Bench, case: str, store: Path, name: str, disk: str, told: dict[str, Any]) -> None:
    # A window takes memory from the hot rows, so the cold bytes are those of a plan with no window.
    plain = _built(bench, "plain", "0", layout="minhash")
    seconds = bench.args.seconds
    plans = {"featuredb": told}
    entries = {
        "featuredb": _replaying(bench, store, name),
        "device": bench.entry(baselines.device, plain["cold_bytes"], seconds),
    }
    if disk != UNLIMITED and told["copy_bytes"]:
        plans["minhash"] = _built(bench, "minhash", disk, layout="minhash")
        entries["minhash"] = _replaying(bench, bench.plans, "minhash")
    if disk == UNLIMITED and bench.can_run_in_ram(f"{case}, in RAM"):
        entries["ram"] = bench.ram_entry()
    if not told["copy_bytes"] or store != bench.plans:
        entries["memmap"] = bench.entry(baselines.memmap, plain["hot_bytes"], seconds)
        entries["scan"] = bench.entry(baselines.scan, plain["hot_bytes"], seconds)
    rows = bench.compare(case, entries, ["device", "minhash", "ram", "memmap", "scan"])
    for contender, row in rows.items():
        set_amplification(row, plain["cold_bytes"])
        row["plan"] = plans.get(contender)
        if contender != "featuredb":
            row["ratios"] = {other: ratio for other, ratio in row["ratios"].items() if other == "device"}
    _drop_plans(bench)


def epoch(bench: Bench) -> None:
    args = bench.args
    if args.plan:
        told = featuredb.open(args.db).plan(args.plan).explain()
        args.memory = told["memory"]
        _compare_epochs(bench, f"epoch, plan {args.plan}", Path(args.db), args.plan, told["disk"] or UNLIMITED, told)
    usual_disks = () if args.plan else _DISKS
    for disk in args.disk or usual_disks:
        _compare_epochs(bench, f"epoch, disk {disk}", bench.plans, "auto", disk, _built(bench, "auto", disk))


def build(bench: Bench) -> None:
    told = _built(bench, "auto", "3x")
    entries = {
        "featuredb": bench.entry(contenders.build, bench.plans, "auto", {"memory": bench.args.memory, "disk": "3x"}),
        "in order": bench.entry(baselines.copy_in_order, told["copy_bytes"] + told["index_bytes"], bench.scratch),
        "by batch": bench.entry(contenders.pack_by_batch, told["hot_bytes"], bench.scratch, bench.args.seconds / 2),
    }
    bench.compare("create_plan, disk 3x", entries, ["in order", "by batch"])
    _drop_plans(bench)

    copy = bench.scratch / "copy.fdb"
    entries = {
        "featuredb": bench.entry(contenders.load, copy),
        "in order": bench.entry(baselines.copy_in_order, bench.workload.info["bytes"], bench.scratch),
    }
    bench.compare("put", entries, ["in order"])
    shutil.rmtree(copy)


def train(bench: Bench) -> None:
    if not bench.can_run_in_ram("training"):
        return
    apart(training.build, bench.workload, bench.plans, {"memory": bench.args.memory, "disk": "3x"})
    entries = {
        "featuredb": bench.entry(training.train, bench.plans, from_plan=True),
        "ram": bench.entry(training.train, bench.plans, from_plan=False),
    }
    bench.compare("GraphSAGE epoch, disk 3x", entries, ["ram"])
    _drop_plans(bench)
