"""The cases of the core suite: who competes in each, and the medians over their rounds."""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import os
import shutil
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any

from tqdm import tqdm

import featuredb

from . import baselines, changes, contenders, embedding, overhead, passes, peers, remote, sampling, streams, training
from .measure import apart
from .workload import Workload, prepare, summarised

_UNLIMITED = "unlimited"
_UPDATES, _UPDATE_ROWS = 100, 1000


class Bench:
    def __init__(self, args: argparse.Namespace, home: Path, scratch: Path) -> None:
        self.rows: list[dict[str, Any]] = []
        self.skipped: list[str] = []
        self._args, self._scratch, self._plans = args, scratch, scratch / "plans.fdb"
        self._seconds, self._threads = args.seconds, args.threads or len(os.sched_getaffinity(0))
        self._bar = tqdm(desc="preparing the workload", disable=None, leave=False, bar_format="{desc} [{elapsed}]")
        self._home = home
        found = featuredb.probe(scratch)
        self._memory_limit = found["memory_limit"]
        self._direct_io = "pread" if found["io_uring"] or found["o_direct"] else "io_uring"

    @cached_property
    def workload(self) -> Workload:
        workload = apart(prepare, self._args, self._home)
        contenders.scratch_store(workload, self._plans)
        return workload

    def _compare(
        self, case: str, entries: dict[str, tuple], against: list[str], subject: Any = None, **facts: Any
    ) -> dict[str, dict]:
        """The contenders take turns at the `subject`, or else the workload. A ratio is the median of those within each
        round."""
        runs: dict[str, list[dict]] = {name: [] for name in entries}
        for number in range(self._args.repeats):
            for name, (function, *arguments) in entries.items():
                arguments += [number] if function is contenders.replay else []
                self._bar.set_description_str(f"{case}: {name}, round {number + 1}")
                runs[name].append(apart(function, subject or self.workload, *arguments))
        rows = {}
        for name, results in runs.items():
            others = [other for other in against if other in runs and other != name]
            ratios = {
                other: median(own["seconds"] / its["seconds"] for own, its in zip(results, runs[other], strict=True))
                for other in others
            }
            medians = {key: median(result[key] for result in results) for key in results[0]}
            medians["bytes_read"] = max(results, key=lambda result: result["share_measured"])["bytes_read"]
            every = [result["seconds"] for result in results]
            rows[name] = {"case": case, "contender": name, **medians, "ratios": ratios, "all_seconds": every, **facts}
        self.rows += rows.values()
        return rows

    def _can_run_in_ram(self, what: str) -> bool:
        if importlib.util.find_spec("torch") is None:
            self.skipped.append(f"{what}: torch is not installed")
        elif self.workload.info["bytes"] > self._memory_limit // 3:
            self.skipped.append(f"{what}: the table does not fit in memory")
        else:
            return True
        return False

    def _build(self, name: str, disk: str, **options: Any) -> dict[str, Any]:
        self._bar.set_description_str(f"building a plan, disk {disk}")
        options |= {"memory": self._args.memory, "disk": None if disk == _UNLIMITED else disk}
        built = apart(contenders.build, self.workload, self._plans, name, options)
        return featuredb.open(self._plans).plan(name).explain() | {"build_peak_rss_bytes": built["peak_rss_bytes"]}

    def _drop_plans(self) -> None:
        db = featuredb.open(self._plans, "a")
        for name in db.plans():
            db.drop_plan(name)

    def _epoch(self, case: str, store: Path, name: str, disk: str, told: dict[str, Any]) -> None:
        # A window takes memory from the hot rows, so the cold bytes are those of a plan with no window.
        plain = self._build("plain", "0", layout="minhash")
        cold_bytes, seconds = plain["cold_bytes"], self._seconds
        entries: dict[str, tuple] = {"featuredb": (contenders.replay, store, name, seconds)}
        plans = {"featuredb": told}
        entries["device"] = (baselines.device, cold_bytes, seconds)
        if disk != _UNLIMITED and told["copy_bytes"]:
            plans["minhash"] = self._build("minhash", disk, layout="minhash")
            entries["minhash"] = (contenders.replay, self._plans, "minhash", seconds)
        if disk == _UNLIMITED and self._can_run_in_ram(f"{case}, in RAM"):
            entries["ram"] = (baselines.in_ram, seconds, self._threads)
        if not told["copy_bytes"] or store != self._plans:
            entries["memmap"] = (baselines.memmap, plain["hot_bytes"], seconds)
            entries["scan"] = (baselines.scan, plain["hot_bytes"], seconds)
        rows = self._compare(case, entries, ["device", "minhash", "ram", "memmap", "scan"], cold_bytes=cold_bytes)
        for contender, row in rows.items():
            row["amplification"] = row["bytes_read"] / cold_bytes if cold_bytes else None
            row["plan"] = plans.get(contender)
            row["ratios"] = {k: v for k, v in row["ratios"].items() if contender == "featuredb" or k == "device"}
        self._drop_plans()

    def epoch(self) -> None:
        args = self._args
        if args.plan:
            told = featuredb.open(args.db).plan(args.plan).explain()
            args.memory = told["memory"]
            self._epoch(f"epoch, plan {args.plan}", Path(args.db), args.plan, told["disk"] or _UNLIMITED, told)
        for disk in args.disk or ([] if args.plan else [_UNLIMITED, "3x", "2x", "1x", "0"]):
            self._epoch(f"epoch, disk {disk}", self._plans, "auto", disk, self._build("auto", disk))

    def _budgets(self, disk: str) -> dict[str, Any]:
        room = shutil.disk_usage(self._scratch).free // 2 if disk == _UNLIMITED else disk
        return {"memory": self._args.memory, "disk": room, "scratch": self._scratch, "threads": self._args.threads}

    def _same_bytes(self) -> dict[str, Any]:
        """The budgets of a sampled loader, as sizes. As shares they would grow with a summary's table."""
        budgets = self._budgets((self._args.disk or ["1x"])[0])
        told = apart(streams.explain_loader, self.workload, self._args.fanout, budgets)
        return budgets | {"memory": told["memory_budget"], "disk": told["disk_budget"]}

    def _summarised(self, codec: str | None = None) -> Path:
        self._bar.set_description_str("propagating")
        return apart(summarised, self.workload, self._scratch / f"summarised-{codec}.fdb", codec)

    def stream(self) -> None:
        options = {f"disk {disk}": self._budgets(disk) for disk in self._args.disk or ("1x", "0.5x", "0")}
        told = {name: apart(streams.explain, self.workload, each) for name, each in options.items()}
        memory_bytes = next(iter(told.values()))["memory_budget"]
        cold_bytes = apart(baselines.cold_bytes, self.workload, memory_bytes)
        entries: dict[str, tuple] = {name: (streams.stream, each) for name, each in options.items()}
        entries["device"] = (baselines.device, cold_bytes, self._seconds)
        entries["scan"] = (baselines.scan, memory_bytes, self._seconds)
        for name, row in self._compare("stream", entries, ["device", "scan"], cold_bytes=cold_bytes).items():
            row["amplification"] = row["bytes_read"] / cold_bytes if cold_bytes else None
            row["stream"] = told.get(name)

    def loader(self) -> None:
        if not self._can_sample(case := "NeighborLoader", "torch_geometric"):
            return
        fanout, budgets = self._args.fanout, self._same_bytes()
        entries: dict[str, tuple] = {
            "sampled": (streams.later_epoch, fanout, budgets, self.workload.store),
            "summarised": (streams.later_epoch, fanout, budgets | {"last_hop": "x1"}, self._summarised()),
            "mapped": (streams.later_epoch, fanout, {"io": "mmap", "threads": self._args.threads}, self.workload.store),
        }
        if self._can_sample(f"{case}, PyG in RAM", "pyg_lib") and self._can_run_in_ram(case):
            entries["PyG in RAM"] = (streams.loader, fanout, None, False, False)
            entries["PyG, malloc tuned"] = (streams.loader, fanout, None, False, True)
        self._compare(case, entries, ["sampled", "PyG in RAM", "PyG, malloc tuned"])

    def learning(self) -> None:
        if self._can_sample(case := "the second epoch", "torch_geometric"):
            fanout, budgets = self._args.fanout, self._budgets((self._args.disk or ["1x"])[0])
            sides = {"hot rows learn": True, "hot by degree": False}
            entries = {name: (streams.learning, fanout, budgets, learns) for name, learns in sides.items()}
            self._compare(case, entries, ["hot by degree"])

    def gpu(self) -> None:
        """A contender's busy share is the time of the model alone, on such batches, over its own."""
        fanout, device = self._args.fanout, self._args.device
        if not self._can_sample(case := f"GraphSAGE on {device}", "torch_geometric"):
            return
        if problem := apart(streams.device_problem, device):
            self.skipped.append(f"{case}: {problem}; --device cpu runs it without a GPU")
            return
        from . import feeding

        plain, means, narrow = self.workload.store, self._summarised(), self._summarised("int8")
        budgets = self._same_bytes()
        summary = budgets | {"last_hop": "x1"}
        sampled: dict[str, tuple] = {
            "the model alone": (feeding.alone, fanout, device, plain, None),
            "mapped": (feeding.fed, fanout, device, plain, {"io": "mmap", "threads": self._args.threads}),
            "from disk": (feeding.fed, fanout, device, plain, budgets),
        }
        if self._can_sample(f"{case}, PyG in RAM", "pyg_lib") and self._can_run_in_ram(case):
            sampled["PyG in RAM"] = (feeding.fed_by_pyg, fanout, device)
        with_means: dict[str, tuple] = {
            "the model alone": (feeding.alone, fanout, device, means, "x1"),
            "from disk": (feeding.fed, fanout, device, means, summary),
            "from disk, in int8": (feeding.fed, fanout, device, narrow, summary),
        }
        for title, entries in ((case, sampled), (f"{case}, summarised", with_means)):
            for row in self._compare(title, entries, ["the model alone"]).values():
                if row["ratios"]:
                    row["busy_share"] = 1 / row["ratios"]["the model alone"]

    def overhead(self) -> None:
        """What a batch costs the training thread."""
        if not self._can_sample(case := "a loader's batch", "torch_geometric"):
            return
        fanout, budgets = self._args.fanout, self._budgets((self._args.disk or ["1x"])[0])
        apart(overhead.write_typed, self.workload, typed := self._scratch / "typed.fdb")
        entries: dict[str, tuple] = {
            "mapped": (overhead.per_batch, fanout, {"io": "mmap", "threads": self._args.threads}),
            "from disk": (overhead.per_batch, fanout, budgets),
            "typed and temporal": (overhead.per_batch, fanout, {}, typed),
            "on demand": (overhead.on_demand, fanout[:2]),
        }
        self._compare(case, entries, [])
        shutil.rmtree(typed)
        sides = {"excluding targets": True, "keeping them": False}
        self._compare(
            "LinkNeighborLoader", {k: (overhead.links, fanout, v) for k, v in sides.items()}, ["keeping them"]
        )

    def sage(self) -> None:
        if self._can_sample(case := "GraphSAGE", "torch_geometric", "pyg_lib") and self._can_run_in_ram(case):
            for disk, is_tuned in itertools.product(self._args.disk or ["1x"], (False, True)):
                sides = {"featuredb": self._budgets(disk), "PyG in RAM": None}
                entries = {name: (streams.loader, self._args.fanout, o, True, is_tuned) for name, o in sides.items()}
                self._compare(f"{case}, disk {disk}{', malloc tuned' * is_tuned}", entries, ["PyG in RAM"])

    def _can_sample(self, case: str, *modules: str) -> bool:
        if self.workload.seeds is None or "graph" not in featuredb.open(self.workload.store):
            self.skipped.append(f"{case}: the workload has no graph to sample")
        elif not all(map(importlib.util.find_spec, modules)):
            self.skipped.append(f"{case}: it needs {' and '.join(modules)}")
        else:
            return True
        return False

    def topology(self) -> None:
        if self._can_sample(case := "NeighborLoader, graph on disk", "torch_geometric"):
            cached = self._budgets((self._args.disk or ["1x"])[0])
            sides = {"on disk": cached | {"io": self._direct_io}, "cached": cached}
            entries = {name: (streams.loader, self._args.fanout, each, False, False) for name, each in sides.items()}
            self._compare(case, entries, ["cached"])

    def sample(self) -> None:
        fanout, store = self._args.fanout, self.workload.store
        if not self._can_sample(case := f"sample_many, memory {sampling.WINDOW_MEMORY}"):
            return
        sides = {"on disk": self._direct_io, "cached": "mmap"}
        self._compare(case, {name: (sampling.epoch, store, fanout, io) for name, io in sides.items()}, ["cached"])
        if self._can_sample("the sampler against pyg-lib", "torch_geometric", "pyg_lib"):
            self._bar.set_description_str("the sampler against pyg-lib")
            self.rows += apart(sampling.against_pyg_lib, self.workload, fanout, self._scratch / "s", self._args.repeats)
            shutil.rmtree(self._scratch / "s")

    def peers(self) -> None:
        if not self._can_sample(case := "peers", "torch_geometric"):
            return
        fanout, budgets = self._args.fanout, self._budgets((self._args.disk or ["1x"])[0])
        limits = fanout, apart(streams.explain, self.workload, budgets)["memory_budget"], self._seconds
        entries: dict[str, tuple] = {
            "featuredb": (peers.loader, fanout, budgets),
            "memmap": (peers.over_memmap, *limits),
        }
        if self._can_sample("peers, PyG in RAM", "pyg_lib") and self._can_run_in_ram(case):
            entries["PyG in RAM"] = (peers.loader, fanout, None)
        if self._can_sample("peers, Lance", "lance"):
            apart(peers.write_lance, self.workload, folder := self._scratch / "rows.lance")
            entries["Lance"] = (peers.over_lance, *limits, folder)
        for row in self._compare(case, entries, ["featuredb"]).values():
            row["projected_seconds"] = peers.projected(row)

    def _gather(self, threads: int | None, store: Path | None = None) -> tuple:
        place = (store, "x") if store else (self.workload.store, self.workload.table)
        return (contenders.gather, *place, self._seconds / 2, threads)

    def gather(self) -> None:
        entries = {"featuredb": self._gather(None), "memmap": (baselines.memmap, 0, self._seconds / 2)}
        self._compare("gather from disk", entries, ["memmap"])
        if self._can_run_in_ram("gather in RAM"):
            entries = {
                "featuredb": self._gather(self._threads),
                "ram": (baselines.in_ram, self._seconds, self._threads),
            }
            self._compare("gather in RAM", entries, ["ram"])

    def build(self) -> None:
        told, options = self._build("auto", "3x"), {"memory": self._args.memory, "disk": "3x"}
        entries = {
            "featuredb": (contenders.build, self._plans, "auto", options),
            "in order": (baselines.copy_in_order, told["copy_bytes"] + told["index_bytes"], self._scratch),
            "by batch": (contenders.pack_by_batch, told["hot_bytes"], self._scratch, self._seconds / 2),
        }
        self._compare("create_plan, disk 3x", entries, ["in order", "by batch"])
        self._drop_plans()
        copy = (baselines.copy_in_order, self.workload.info["bytes"], self._scratch)
        self._compare(
            "put", {"featuredb": (contenders.load, self._scratch / "copy.fdb"), "in order": copy}, ["in order"]
        )
        shutil.rmtree(self._scratch / "copy.fdb")

    def train(self) -> None:
        if self._can_run_in_ram("training"):
            apart(training.build, self.workload, self._plans, {"memory": self._args.memory, "disk": "3x"})
            entries = {"featuredb": (training.train, self._plans, True), "ram": (training.train, self._plans, False)}
            self._compare("GraphSAGE epoch, disk 3x", entries, ["ram"])
            self._drop_plans()

    def update(self) -> None:
        plain, updated = self._scratch / "plain.fdb", self._scratch / "updated.fdb"
        for store in (plain, updated):
            apart(contenders.load, self.workload, store)
        written = contenders.update(updated, _UPDATES, _UPDATE_ROWS)
        for where, threads in (("from disk", None), ("in RAM", self._threads)):
            if not threads or self._can_run_in_ram("gather in RAM after updates"):
                entries = {"updated": self._gather(threads, updated), "plain": self._gather(threads, plain)}
                self._compare(f"gather {where}, {_UPDATES} updates", entries, ["plain"], bytes_per_update=written)
        for store in (plain, updated):
            shutil.rmtree(store)

    def changes(self) -> None:
        args, folder = self._args, self._scratch / "changes"
        self._bar.set_description_str("small commits")
        self.rows += [*apart(changes.piled_up, folder, args.commits), apart(changes.among_tables, folder, args.commits)]
        if self._can_sample("add_edges"):
            self.rows += apart(changes.new_edges, self.workload, args.fanout, folder, args.commits, args.repeats)
        shutil.rmtree(folder)

    def codec(self) -> None:
        """The same budgets as the table itself gets, against the same baselines."""
        codec, disk = self._args.codec, (self._args.disk or ["1x"])[0]
        self._bar.set_description_str(f"encoding as {codec}")
        try:
            encoded = apart(contenders.encode, self.workload, self._scratch / "encoded.fdb", codec)
        except featuredb.InvalidInputError as error:
            return self.skipped.append(f"{codec}: {error}")
        facts = {key: encoded.info[key] for key in ("stored_bytes", "max_error", "rms_error")}
        told = apart(streams.explain, encoded, budgets := self._budgets(disk))
        cold_bytes = apart(baselines.cold_bytes, self.workload, told["memory_budget"])
        entries: dict[str, tuple] = {codec: (streams.stream, budgets, encoded), "plain": (streams.stream, budgets)}
        entries["device"] = (baselines.device, cold_bytes, self._seconds)
        self._compare(f"{codec} stream, disk {disk}", entries, ["device", "plain"], **facts)[codec]["stream"] = told
        if self._can_run_in_ram(case := f"{codec} gather in RAM"):
            entries = {codec: self._gather(self._threads, encoded.store), "plain": self._gather(self._threads)}
            entries["ram"] = (baselines.in_ram, self._seconds, self._threads)
            self._compare(case, entries, ["ram", "plain"], **facts)
        return shutil.rmtree(encoded.store)

    def _pass(self, case: str, ours: Any, theirs: Any, *modules: str) -> None:
        workload, store = self.workload, self._scratch / "passes.fdb"
        tiles = self._args.tiles if workload.graph_store != workload.store else 1
        is_matrix = workload.info["dtype"] == "float32" and len(workload.info["shape"]) == 2
        if "graph" not in featuredb.open(workload.graph_store) or not is_matrix:
            return self.skipped.append(f"{case}: it needs a graph, and a table of float32 vectors")
        if not store.exists():
            self._bar.set_description_str("copying the graph")
            apart(passes.prepare, workload, store, tiles)
        entries: dict[str, tuple] = {"featuredb": (ours, store, self._args.memory)}
        if tiles > 1 or not all(map(importlib.util.find_spec, modules)):
            self.skipped.append(f"{case}, in RAM: it needs one tile, and {' and '.join(modules)}")
        elif self._can_run_in_ram(f"{case}, in RAM"):
            entries["ram"] = (theirs,)
        row = self._compare(case, entries, ["ram"])["featuredb"]
        row["tables_read"] = row["bytes_read"] / workload.info["bytes"]
        return None

    def propagate(self) -> None:
        self._pass("one hop", passes.hop, passes.csr_product, "torch")

    def infer(self) -> None:
        if importlib.util.find_spec("torch_geometric") is None:
            return self.skipped.append("infer: it needs torch_geometric")
        return self._pass("infer, GraphSAGE", passes.infer, passes.pyg_inference, "pyg_lib")

    def embedding(self) -> None:
        """It has batches of its own, and takes only its number of rows from the workload's options."""
        args = self._args
        if importlib.util.find_spec("torch") is None:
            return self.skipped.append("embedding: torch is not installed")
        schedule = embedding.Schedule(self._scratch / "embedding", args.nodes * args.tiles)
        table_bytes = schedule.rows * embedding.ROW_BYTES
        self._bar.set_description_str("making the embedding")
        apart(embedding.prepare, schedule, args.seed)
        options = self._budgets("2x")
        memory_bytes = apart(embedding.memory_bytes, schedule, options)
        entries: dict[str, tuple] = {"featuredb": (embedding.ours, options)}
        if table_bytes > self._memory_limit // 3:
            self.skipped.append("embedding, its baselines: the table does not fit in memory")
        else:
            entries["featuredb, held"] = (embedding.ours, options | {"memory": "100%"})
            entries |= {f"torch, threads={count}": (embedding.in_ram, count) for count in sorted({1, self._threads})}
            entries["memmap"] = (embedding.over_memmap, memory_bytes, self._seconds)
        against = [name for name in entries if name.startswith("torch")]
        for row in self._compare("embedding", entries, against, schedule, memory_bytes=memory_bytes).values():
            row["tables_moved"] = (row["bytes_read"] + row["bytes_written"]) / table_bytes
            row["seconds_per_id"] = row["seconds"] / schedule.id_count
        return shutil.rmtree(schedule.folder)

    def remote(self) -> None:
        self._bar.set_description_str("pushing and pulling")
        folder = self._scratch / "remote"
        self.rows += apart(remote.transfers, self.workload, self._args.url, folder, self._args.repeats)
        shutil.rmtree(folder)

    def close(self) -> None:
        self._bar.close()


def run(args: argparse.Namespace, home: Path, scratch: Path) -> dict[str, Any]:
    bench = Bench(args, home, scratch)
    try:
        workload = None if set(args.cases) == {"embedding"} else bench.workload
        for case in args.cases:
            getattr(bench, case)()
    finally:
        bench.close()
    if workload is None:
        return {"rows": bench.rows, "skipped": bench.skipped}
    offsets = workload.offsets
    shape = {"rows": workload.info["shape"][0], "row_bytes": workload.row_bytes, "batches": len(offsets) - 1}
    described = shape | {"requested_rows": int(offsets[-1]), "memory": args.memory, "repeats": args.repeats}
    return {"workload": described, "rows": bench.rows, "skipped": bench.skipped}
