"""A task, as a list of nodes for each split. The lists' times and labels lie beside them, and in no node's tables."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ... import schema
from ...errors import InvalidInputError
from ...storage.meanings import ITEM, LABELS, NAMES, NOTHING, SUBSETS, TASK, WHOLE_TASK, Meaning
from ...storage.names import CLASS_NAMES, leaf_of
from ...storage.values import in_order
from ..base.lazy import INT64, LazyArray, constant, together, where_true, zipped
from ..base.regroup import Records, regroup
from ..base.work import Work
from ..schema.nodes import propose_nodes
from ..schema.roles import Roles
from ..schema.spec import Task
from . import labels
from .appending import like_stored
from .dataset import Dataset
from .parts import NodePart, read_nodes

_BUCKET_SEEDS = 1 << 20
Split = dict[str, LazyArray]
"""Its nodes, under "", and its other tables by leaf."""


def read_task(dataset: Dataset, spec: Task) -> NodePart:
    sheet = spec.source
    roles = Roles(spec._as_nodes(features=[]))
    propose_nodes(roles, ends=[], leaf="x", labels=None, may_add_time=True)
    for name in (sheet.name(column) for column in roles.unused if sheet.kinds[column] == "time"):
        if "time" not in roles:
            raise roles.ask(f"{name} may hold the seeds' times; say time={name!r}, or skip it")
    dataset.add_entry(roles, spec)
    return replace(read_nodes(dataset, roles, ""), name=spec.name)


def _splits(columns: Split, masks: dict[str, LazyArray]) -> dict[str, Split]:
    if not masks:
        return {WHOLE_TASK: columns}
    row = zipped(lambda *chunks: ~np.any(chunks, 0), *masks.values()).first()
    if row is not None:
        raise InvalidInputError(f"{columns[''].where(row)}: this seed is in none of train, val and test")
    splits = {name: {leaf: where_true(mask, rows) for leaf, rows in columns.items()} for name, mask in masks.items()}
    return {name: split for name, split in splits.items() if len(split[""])}


def _stored_splits(work: Work, task: str) -> dict[str, Split]:
    splits = {}
    for subset, name in schema.task_lists(work.state).get(task, {}).items():
        items = schema.tables_per(work.state, ITEM, name)
        splits[subset] = {"": work.stored(name)} | {leaf_of(item): work.stored(item) for item in items}
    return splits


def _refuse_repeats(work: Work, task: str, splits: dict[str, Split]) -> None:
    """A seed is a node at a time. Those of one node meet in one bucket."""
    bucket_count = sum(len(split[""]) for split in splits.values()) // _BUCKET_SEEDS + 1

    def dealt() -> Iterator[tuple[np.ndarray, Records]]:
        for number, split in enumerate(splits.values()):
            for nodes, times in together(split[""], split.get("time") or constant(0, split[""].shape, INT64)):
                times = times.view(INT64) if times.dtype.kind == "M" else in_order(times)
                yield nodes % bucket_count, (nodes, times, np.full(len(nodes), number, np.uint8))

    for pieces in filter(None, map(list, regroup(work, dealt(), bucket_count))):
        nodes, times, numbers = map(np.concatenate, zip(*pieces, strict=True))
        order = np.lexsort((times, nodes))
        for at in np.flatnonzero((np.diff(nodes[order]) == 0) & (np.diff(times[order]) == 0))[:1]:
            first, second = (list(splits)[number] for number in numbers[order[at : at + 2]])
            raise InvalidInputError(
                f"the task {task!r} would have node {nodes[order[at]]} twice at one time, in {first} and in {second}; "
                "if that is meant, pass `allow_leaks=True`"
            )


def _check_like_stored(work: Work, part: NodePart, splits: dict[str, Split], stored: dict[str, Split]) -> None:
    name = next(iter(schema.task_lists(work.state)[str(part.name)].values()))
    if work.state.tables[name].meaning.ids_of != (part.type,) or (WHOLE_TASK in splits) != (WHOLE_TASK in stored):
        raise InvalidInputError(f"{part.origin} differs from the stored task {part.name!r} in its type or its split")
    usual_leaves = set().union(*stored.values()) & {"", "time", "y"}
    for subset, split in splits.items():
        odd = sorted(set(stored.get(subset, usual_leaves)) ^ set(split))
        if odd:
            raise InvalidInputError(
                f"{part.origin} and the stored task {part.name!r} do not both have {odd[0]}; give it, or drop the table"
            )


def add_task(work: Work, dataset: Dataset, part: NodePart, nodes: LazyArray) -> None:
    """`nodes` are the row numbers of the part's ids."""
    task = str(part.name)
    prefix = f"tasks/{task}"
    if not len(nodes):
        raise InvalidInputError(f"{part.origin} has no seeds for the task {task!r}")
    if task in dataset.tasks:
        raise InvalidInputError(f"{part.origin} and another table would both be the task {task!r}")
    dataset.tasks.add(task)
    lists = schema.task_lists(work.state).get(task, {})
    work.claim(*lists.values())
    stored = _stored_splits(work, task) if work.append else {}
    columns = {"": nodes} | {leaf: part.values[leaf] for leaf in ("time", "y") if leaf in part.values}
    if "y" in columns:
        model = f"{next(iter(lists.values()), prefix)}/y"  # any stored split says how labels are kept
        columns["y"] = labels.settled(work, dataset, model, prefix, columns["y"])
        dataset.meanings[f"{prefix}/{CLASS_NAMES}"] = Meaning(NOTHING, prefix, role=NAMES)
    masks = {subset: part.values[f"{subset}_idx"] for subset in SUBSETS if f"{subset}_idx" in part.values}
    splits = _splits(columns, masks)
    if stored:
        _check_like_stored(work, part, splits, stored)
    for subset, split in splits.items():
        listed = f"{prefix}/{subset}"
        dataset.meanings[listed] = Meaning(NOTHING, ids_of=(part.type,), role=TASK, attribute=f"{task}/{subset}")
        for leaf, rows in split.items():
            name = f"{listed}/{leaf}" if leaf else listed
            if leaf:
                role = LABELS if leaf == "y" else part.meanings[leaf].role
                dataset.meanings[name] = replace(part.meanings[leaf], per=ITEM, owner=listed, role=role)
            if subset in stored:
                dataset.tails[name] = split[leaf] = like_stored(work, dataset, name, rows)
            else:
                dataset.tables[name] = rows
    if not work.allow_leaks:
        _refuse_repeats(work, task, {f"the stored {subset}": split for subset, split in stored.items()} | splits)
