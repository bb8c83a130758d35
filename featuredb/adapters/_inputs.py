"""What a store gives an inferred model: each node type's rows, and each relation's edges, weights and features."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .. import Database, InvalidInputError, NotFoundError, schema
from .._arrays import among
from ..declarations import destination_type
from ..loader.messages import message_masks
from ..loader.rows import weight_table
from ..loader.view import EdgeType, StoreView
from ..passes.propagation import destination_count
from ..storage.indexes import column_of
from ..storage.meanings import EDGE, NODE, TIME, UNKNOWN
from ._steps import Given, LayerGraph, Missing, ModelStep, States, by_row


def _says(given: Any, word: str) -> bool:
    return isinstance(given, str) and given == word


class Inputs:
    """With a `graph` there is one relation, whose edge type is None. Without, there is one for each edge type."""

    def __init__(self, db: Database, graph: str | None) -> None:
        self._view = StoreView(db, graph or "")
        self._state = self._view.state
        self._graph = graph
        if graph == "graph" and graph not in self._state.graphs and any(self._state.node_types):
            raise NotFoundError(
                'the store has node types and no graph "graph"; give out by node type, as in '
                'out={"user": "user/emb"}, or name one graph with graph='
            )
        if graph is not None:
            self._state.find("graph", graph)
        self._relations = {edge_type: self._stored_relation(edge_type) for edge_type in self._view.graphs}
        self._named: dict[tuple[LayerGraph, str], str] = {}
        """The argument that named a table, by the relation and the keyword that it is for."""
        self.counts: dict[str, int] = {}
        """Of the nodes, by type. `states` fills it in."""
        self.owners: dict[str, str | None] = {}
        """What a result for each of those belongs to in the schema."""

    def _stored_relation(self, edge_type: EdgeType) -> LayerGraph:
        graph = self._view.graph_name(edge_type)
        src, dst = self._state.graphs[graph].meaning.ends or ("", "")
        features = self._view.edge_tables(edge_type).get("edge_attr")
        tables = {"edge_weight": weight_table(self._view, edge_type), "edge_attr": features}
        return LayerGraph(edge_type, graph, src, dst, tables)

    def _find(self, edge_type: Any, who: str) -> LayerGraph:
        if edge_type not in self._relations:
            raise NotFoundError(f"{who} the edge type {edge_type!r}, but the edge types are {list(self._relations)}")
        return self._relations[edge_type]

    def relation(self, edge_type: EdgeType, label: str) -> LayerGraph:
        """That of the layer with this label."""
        if edge_type is None and self._graph is None:
            raise InvalidInputError(f"{label} runs on one edge type; name that with graph=, or put it in a HeteroConv")
        if edge_type is not None and self._graph is not None:
            raise InvalidInputError(
                f"{label} names its own edge types, so leave graph= out, and give out by node type, as in "
                f"out={{{edge_type[-1]!r}: {edge_type[-1] + '/emb'!r}}}"
            )
        return self._find(edge_type, f"{label} needs")

    def choose_tables(self, option: str, keyword: str, given: Any) -> None:
        """Puts what `infer` was given for that option in place of the relations' own tables for that keyword."""
        if not isinstance(given, Mapping):
            if self._graph is None and not (given is None or _says(given, "auto")):
                raise InvalidInputError(f'with node types, {option} must be "auto", None, or a dict by edge type')
            given = dict.fromkeys(self._relations, given)
        for edge_type, name in given.items():
            relation = self._find(edge_type, f"{option} names")
            if not _says(name, "auto"):
                relation.tables[keyword] = name
                self._named[relation, keyword] = f"{option}={name!r}"

    def states(self, table: Any, dtype: torch.dtype) -> States:
        """From `infer`'s `table`, whose callables are ready to run."""
        state = self._state
        graph = self._graph
        ends: tuple[str, ...] = ()
        if graph is not None:
            ends = state.graphs[graph].meaning.ends or ("",)
        node_types = list(dict.fromkeys(ends)) or schema.ranked_node_types(state)
        if graph is not None and state.graphs[graph].bipartite and not state.graphs[graph].meaning.ends:
            raise InvalidInputError(
                f"graph {graph!r} is bipartite, and it is not known which nodes it joins; say so with "
                f'tx.declare({graph!r}, ends=("user", "item"))'
            )
        if graph is not None and len(node_types) == 1 and not isinstance(table, Mapping):
            (node_type,) = node_types
            if table is None:
                table = "x" if "x" in state.tables else self._view.table_of(None, "x")
            if not callable(table) and not state.graphs[graph].bipartite:  # then the types need not be known
                self.counts[node_type] = destination_count(state, table, graph)
                self.owners[node_type] = destination_type(state, table, graph)
                return {node_type: Given(table, node_type, (), table)}
            table = {node_type: table}
        if table is not None and not isinstance(table, Mapping):
            raise InvalidInputError(f"with several node types, table must be a dict by node type, not {table!r:.60}")
        tables = {key or "": given for key, given in (table or {}).items()}
        unknown = [key for key in tables if key not in node_types]
        if unknown:
            raise NotFoundError(f"table names the node type {unknown[0]!r}, but the node types are {node_types}")
        self.counts = {key: schema.find_node_type(state, key).count for key in node_types}
        self.owners = {key: key for key in node_types}
        return {key: self._state_of(key, tables.get(key), dtype) for key in node_types}

    def _state_of(self, node_type: str, given: Any, dtype: torch.dtype) -> ModelStep:
        def made_rows(n_id: Tensor) -> Tensor:
            """An erased node gets zeros, as it has in a table."""
            is_erased = torch.from_numpy(among(n_id.cpu().numpy(), self._view.erased(node_type))).to(n_id.device)
            return given(n_id).to(dtype).index_fill(0, is_erased.nonzero()[:, 0], 0)

        if callable(given):
            label = f"the callable for the {node_type!r} nodes"
            return by_row(label, made_rows, Given(label, node_type, (), None))
        usual = self._view.table_of(node_type or None, "x")
        if given is None and usual not in self._state.tables:
            cure = f"table={{{node_type!r}: ...}} takes a table's name, or a callable of the nodes' numbers"
            return Missing(f"the model needs the {node_type!r} nodes, which have no features; {cure}", node_type, ())
        name = usual if given is None else given
        record = self._state.find("table", name)
        count = self.counts[node_type]
        if record.meaning.per != UNKNOWN and not record.meaning.is_per(NODE, node_type):
            return Missing(f"table {name!r} is not one of the {node_type!r} nodes", node_type, ())
        if record.rows != count or not record.decoded_row_bytes:
            shape = f"table {name!r} has the shape {record.shape}"
            return Missing(f"{shape}, but needs values for each of {count:,} {node_type!r} nodes", node_type, ())
        return Given(name, node_type, (), name)

    def check_tables(self) -> None:
        """Those of the relations, once every layer has said what it takes."""
        for relation in self._relations.values():
            for keyword, name in relation.tables.items():
                if name is not None and keyword in relation.taken:
                    self._check_table(name, keyword, relation.graph)
                elif name is not None and (relation, keyword) in self._named:
                    given = self._named[relation, keyword]
                    raise InvalidInputError(f"{given} would have no effect: no layer takes an argument {keyword} there")

    def _check_table(self, name: str, keyword: str, graph: str) -> None:
        if keyword == "edge_weight":
            column_of(graph, self._state.graphs[graph], self._state.tables, name, "weight")
        table = self._state.find("table", name)
        count = self._state.graphs[graph].num_edge_ids
        if table.rows != count or not (table.meaning.per == UNKNOWN or table.meaning.is_per(EDGE, graph)):
            raise InvalidInputError(
                f"a layer takes {keyword}, but table {name!r}, with {table.rows:,} rows, is not one of the {count:,} "
                f"edge ids of graph {graph!r}"
            )

    def _leak(self, relation: LayerGraph) -> str | None:
        """What a node would learn from all the stored edges, if a loader hides that; and how to prevent it."""
        graphs = self._view.snapshot.schema.graphs
        mask = "message_edges=" + ("mask" if relation.edge_type is None else f"{{{relation.edge_type!r}: mask}}")
        for name in filter(None, (relation.graph, graphs[relation.graph].reverse)):
            if graphs[name].split:
                cure = 'message_edges="train"' if "train" in graphs[relation.graph].split else mask
                return f"the edges that {name!r} holds out; say {cure} for the training edges"
        owners = (EDGE, relation.graph), (NODE, relation.src), (NODE, relation.dst)
        for name, table in self._state.tables.items():
            if table.meaning.role == TIME and (table.meaning.per, table.meaning.owner) in owners:
                return (
                    f"its future, by the times in {name!r}; predict from a loader with time_attr to keep each node "
                    f"to its past, or say {mask} for the edges up to some time"
                )
        return None

    def choose_edges(self, relations: Iterable[LayerGraph], message_edges: Any) -> None:
        """Gives them their masks. Refuses a leak unless `message_edges` limits that relation, or asks for all of it."""
        masks = {} if message_edges is None else message_masks(self._view, message_edges)
        for relation in relations:
            relation.masks = masks.get(relation.edge_type, [])
            said = message_edges.get(relation.edge_type) if isinstance(message_edges, Mapping) else message_edges
            is_chosen = said is not None and (relation.masks or _says(said, "all"))
            leak = None if is_chosen else self._leak(relation)
            if leak:
                raise InvalidInputError(
                    f'over graph {relation.graph!r} a node would see {leak}, or message_edges="all" for every edge'
                )
