"""`replace=True`: what goes with the things that are replaced, and what must not be left on other nodes."""

from __future__ import annotations

from ... import schema
from ...errors import InvalidInputError
from ...storage import meanings
from ...storage.meanings import EDGE, NODE
from ...storage.names import IDS, LONG_IDS, RELATION_NAMES, SPLITS, table_name
from ..base.lazy import are_equal
from ..base.work import Work
from .dataset import Dataset

_ID_ROLES = (meanings.ID_MAP, meanings.ID_ORDER, meanings.LONG_ID_MAP)


def replaced_types(work: Work, dataset: Dataset, written: set[str]) -> dict[str, bool]:
    """The stored node types for which the source alone now says which nodes exist, and whether each is renumbered."""
    found = {}
    for node_type in work.state.node_types if work.replace else ():
        anchors = work.stored_counts(node_type).keys()
        if table_name(node_type, IDS) in written or (anchors <= written and (anchors or node_type in dataset.counts)):
            found[node_type] = _is_renumbered(work, dataset, node_type)
    return found


def _is_renumbered(work: Work, dataset: Dataset, node_type: str) -> bool:
    """Whether a row of the replaced nodes may be another node's than before."""
    for name in (table_name(node_type, IDS), table_name(node_type, LONG_IDS)):
        if (name in dataset.tables) != (name in work.state.tables):
            return True
        if name in dataset.tables and not are_equal(work.stored(name), dataset.tables[name]):
            return True
    count = work.state.node_types[node_type].count
    return dataset.counts.get(node_type, count) != count


def _of_replaced_graphs(work: Work, dataset: Dataset) -> set[str]:
    state = work.state
    stale = {name for graph in dataset.graphs for name in schema.tables_per(state, EDGE, graph)}
    typed = {table_name(graph, "edge_type") for graph in state.graphs} & state.tables.keys()
    return stale | ({RELATION_NAMES} if typed <= stale and dataset.graphs.keys() & state.graphs.keys() else set())


def _of_replaced_labels(work: Work, written: set[str]) -> set[str]:
    """The names of the old classes and categories, and masks that would contradict a new split."""
    stale = set()
    for name, table in work.state.tables.items():
        role = table.meaning.role
        owner = table.meaning.owner
        if role == meanings.NAMES and name != RELATION_NAMES and table_name(owner, "y") in written:
            stale.add(name)
        if role == meanings.VOCABULARY and table_name(owner, "categories") in written:
            stale.add(name)
        has_new_split = any(table_name(owner, leaf) in written for leaf in SPLITS)
        if role in meanings.SUBSETS and table.meaning.per == NODE and has_new_split:
            stale.add(name)
    return stale


def _of_replaced_tasks(work: Work, dataset: Dataset) -> set[str]:
    lists = [name for task in dataset.tasks for name in schema.task_lists(work.state).get(task, {}).values()]
    owners = {*lists, *(f"tasks/{task}" for task in dataset.tasks)}
    return {*lists, *(name for name, table in work.state.tables.items() if table.meaning.owner in owners)}


def outdated(work: Work, dataset: Dataset, written: set[str], replaced: dict[str, bool]) -> list[str]:
    """The tables to drop. `replaced` says of each replaced node type whether it is renumbered. Raises if anything else
    would be left on other nodes than it was made for."""
    if not work.replace:
        return []
    state = work.state
    stale = _of_replaced_graphs(work, dataset) | _of_replaced_labels(work, written) | _of_replaced_tasks(work, dataset)
    for node_type, renumbered in replaced.items():
        for name, table in state.tables.items():
            meaning = table.meaning
            is_derived = meaning.derivation is not None and node_type in meaning.derivation.reach
            if (meaning.role in _ID_ROLES and meaning.owner == node_type) or (renumbered and is_derived):
                stale.add(name)
    for node_type in (name for name, renumbered in replaced.items() if renumbered):
        dependent = {name for name, graph in state.graphs.items() if node_type in graph.meaning.ends}
        for name, table in state.tables.items():
            if table.meaning.is_per(NODE, node_type) or node_type in table.meaning.ids_of:
                dependent.add(name)
        left = sorted(dependent - written - stale)
        if left:
            raise InvalidInputError(
                f"the new {f'{node_type} nodes'.strip()} are not numbered as the stored ones, so {', '.join(left)} "
                "would be left on other nodes; give those too, drop them first with tx.drop, or import into a new "
                "store. `append=True` adds and changes nodes by their ids"
            )
    return sorted((stale - written) & state.tables.keys())
