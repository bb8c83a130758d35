"""What a stream chose, and what other budgets would give."""

from __future__ import annotations

from typing import Any

from .._sizes import format_size
from . import costs
from .choosing import Decision
from .options import Budget, Options

_METHODS = {
    "mapped": "mapped: the tables fit in memory",
    "direct": "direct reads: each batch reads its own rows",
    "scan": "scans: one pass over the tables serves about {window:,} batches, whose rows wait in memory",
    "packing": "rolling packing: one pass over the tables serves about {window:,} batches, whose rows wait in scratch",
}


class Explanation(dict[str, Any]):
    """A dict of types that JSON takes, which prints as a few readable lines. docs/streams.md lists its keys."""

    def __repr__(self) -> str:
        lines = [("method", _METHODS[self["method"]].format(window=self["window"] or 0))]
        lines.append(("memory", f"{format_size(self['memory_bytes'])} of {format_size(self['memory_budget'])}"))
        if self["method"] != "mapped":
            where = f", in {self['scratch']}" if self["scratch_bytes"] else ""
            lines.append(("disk", f"{format_size(self['scratch_bytes'])} of {format_size(self['disk_budget'])}{where}"))
        for name, table in self["tables"].items():
            text = f"{name!r}, {format_size(table['bytes'])}: {table['rows_per_batch']:,.0f} rows a batch"
            if table["hot_rows"] and table["hot_rows"] == table["rows"]:
                text += "; all of it is hot"
            elif table["hot_rows"]:
                text += (
                    f"; {table['hot_rows']:,} hot rows, ranked by {table['ranked_by']}, serve {table['hit_rate']:.0%}"
                )
            lines.append(("table", text))
        if self["method"] != "mapped" or self["bytes_read"]:
            span = f"{self['batches']:,} batches" if self["batches"] != 1 else "a batch"
            lines.append(("cost", f"{span}: {_cost(self)}"))
        for other in self["alternatives"]:
            budgets = f"memory {format_size(other['memory_budget'])}, disk {format_size(other['disk_budget'])}"
            cost = "no reads once they are in memory" if other["method"] == "mapped" else _cost(other)
            lines.append(("with", f"{budgets}: {other['method']}, {cost}"))
        lines += [("note", note) for note in self["notes"]]
        return "\n".join(f"{label:<7} {text}" for label, text in lines)


def _cost(figures: dict[str, Any]) -> str:
    read, written = (format_size(figures[key]) for key in ("bytes_read", "bytes_written"))
    seconds = float(f"{figures['predicted_seconds']:.2g}")
    return f"{read} read, {written} written, about {seconds:,g} s"


def _figures(choice: costs.Choice, budget: Budget, batches: int) -> dict[str, Any]:
    return {
        "method": choice.method,
        "memory_budget": budget.memory,
        "disk_budget": budget.disk,
        "bytes_read": round(choice.bytes_read * batches),
        "bytes_written": round(choice.bytes_written * batches),
        "predicted_seconds": float(choice.seconds * batches),
    }


def _other_budgets(budget: Budget, table_bytes: int) -> list[Budget]:
    memory = min(max(2 * budget.memory, table_bytes // 10), table_bytes)
    others = [budget._replace(memory=memory)] if memory > budget.memory else []
    others.append(budget._replace(disk=max(2 * budget.disk, table_bytes)))
    return [*others, budget._replace(disk=0)] if budget.disk else others


def _notes(decision: Decision, options: Options) -> list[str]:
    load = decision.load
    sources = decision.sources.values()
    reads = f"{format_size(load.device.bandwidth)} and {load.device.iops:,.0f} requests a second"
    rates = f"writes at {format_size(load.speeds.writing)}, and copies at {format_size(load.speeds.copying)}"
    basis = "as measured" if decision.is_measured else "a guess for so small a table"
    which = "" if "requests" in sources else "the first "
    notes = [f"estimated from {which}{decision.probed} batches, for reads at {reads}, {rates}, {basis}"]
    if options.scratch is None:
        notes.append("no folder was both writable and on a disk, so there is no scratch; name one with scratch=")
    is_guessed = is_learning = False
    for source, rows, table in zip(sources, decision.choice.hot_rows, load.tables, strict=True):
        is_guessed |= source == "the first batches" and 0 < rows < table.rows and not table.is_counted
        is_learning |= table.is_counted and rows < table.rows
    if is_guessed and decision.probed < load.expected_batches:
        notes.append("the first batches say little of which rows are hot; hot= may serve more")
    if is_learning:
        notes.append("the hot rows are replaced by those that are asked for most, whenever that would pay")
    return notes


def explanation(decision: Decision, options: Options) -> Explanation:
    load = decision.load
    budget = decision.budget
    choice = decision.choice
    batches = load.batches or load.epoch or 1
    table_bytes = sum(table.nbytes for table in load.tables)
    alternatives = []
    if choice.method == "mapped":
        budget = budget._replace(memory=max(budget.memory, table_bytes))
    else:
        for other in _other_budgets(budget, table_bytes):
            fits = other.memory >= table_bytes and options.io == "auto" and not budget.device
            alternatives.append(_figures(costs.mapped(load) if fits else costs.choose(load, other), other, batches))
    tables = {
        name: {
            "rows": table.rows,
            "bytes": table.nbytes,
            "rows_per_batch": table.asked,
            "hot_rows": hot_rows,
            "hit_rate": table.hits(hot_rows) if hot_rows else 0.0,
            "ranked_by": decision.sources[name] if hot_rows else None,
        }
        for name, table, hot_rows in zip(decision.names, load.tables, choice.hot_rows, strict=True)
    }
    return Explanation(
        _figures(choice, budget, batches),
        batches=batches,
        window=choice.sweep.window if choice.sweep else None,
        memory_bytes=round(choice.memory_bytes),
        scratch_bytes=round(choice.scratch_bytes),
        scratch=str(options.scratch) if options.scratch else None,
        tables=tables,
        alternatives=alternatives,
        notes=[] if choice.method == "mapped" else _notes(decision, options),
    )
