"""What a store gives an inferred model: each node type's rows, and each relation's edges, weights and features."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import Database, InvalidInputError, NotFoundError, schema
from .._arrays import among
from ..declarations import destination_type
from ..loader.messages import Masks, message_masks
from ..loader.rows import weight_table
from ..loader.view import EdgeType, StoreView
from ..passes.edges import Inflow
from ..passes.propagation import destination_count
from ..storage.indexes import column_of
from ..storage.meanings import EDGE, NODE, TIME, UNKNOWN
from ._steps import ByNeighbourhood, Given, LayerGraph, Missing, ModelStep, States, Summed, by_row


def _is_auto(given: Any) -> bool:
    return isinstance(given, str) and given == "auto"


class Inputs:
    """The arguments are `infer`'s. Unless `out` is by node type, or if `graph` is given, there is one relation."""

    def __init__(self, db: Database, graph: str | None, is_by_type: bool, weight: Any, edge_attr: Any) -> None:
        graph = "graph" if graph is None and not is_by_type else graph
        self._view = StoreView(db, graph or "")
        self._state = self._view.state
        self._graph = graph
        self._chosen = {"weight": weight, "edge_attr": edge_attr}
        self._relations: dict[EdgeType, LayerGraph] = {}
        self.counts: dict[str, int] = {}
        """Of the nodes, by type. `states` fills it in."""
        self.owners: dict[str, str | None] = {}
        """What a result for each of those belongs to in the schema."""
        if graph == "graph" and graph not in self._state.graphs and any(self._state.node_types):
            raise NotFoundError(
                'the store has node types and no graph "graph"; give out by node type, as in '
                'out={"user": "user/emb"}, or name one graph with graph='
            )
        if graph is not None:
            self._state.find("graph", graph)
        for what, given in self._chosen.items():
            if isinstance(given, Mapping):
                for edge_type in given:
                    self._check_edge_type(edge_type, f"{what} names")
            elif graph is None and not (given is None or _is_auto(given)):
                raise InvalidInputError(f'with node types, {what} must be "auto", None, or a dict by edge type')

    def _check_edge_type(self, edge_type: Any, who: str) -> None:
        if edge_type not in self._view.graphs:
            raise NotFoundError(f"{who} the edge type {edge_type!r}, but the edge types are {list(self._view.graphs)}")

    def _ends(self, graph: str) -> tuple[str, ...]:
        return self._state.graphs[graph].meaning.ends or ("", "")

    def _choice(self, what: str, edge_type: EdgeType) -> Any:
        given = self._chosen[what]
        return given.get(edge_type, "auto") if isinstance(given, Mapping) else given

    def relation(self, edge_type: EdgeType, label: str) -> LayerGraph:
        """That of the layer with this label. None is the one that `graph` names."""
        if edge_type is None and self._graph is None:
            raise InvalidInputError(f"{label} runs on one edge type; name that with graph=, or put it in a HeteroConv")
        if edge_type is not None and self._graph is not None:
            raise InvalidInputError(
                f"{label} names its own edge types, so leave graph= out, and give out by node type, as in "
                f"out={{{edge_type[-1]!r}: {edge_type[-1] + '/emb'!r}}}"
            )
        self._check_edge_type(edge_type, f"{label} needs")
        if edge_type not in self._relations:
            graph = self._view.graph_name(edge_type)
            src, dst = self._ends(graph)
            weights = self._choice("weight", edge_type)
            if _is_auto(weights):
                weights = weight_table(self._view, edge_type)
            features = self._choice("edge_attr", edge_type)
            if _is_auto(features):
                features = self._view.edge_tables(edge_type).get("edge_attr")
            self._relations[edge_type] = LayerGraph(edge_type, graph, src, dst, weights, features)
        return self._relations[edge_type]

    def states(self, table: Any, dtype: torch.dtype) -> States:
        """From `infer`'s `table`, whose callables are ready to run."""
        state, graph = self._state, self._graph
        node_types = schema.ranked_node_types(state) if graph is None else list(dict.fromkeys(self._ends(graph)))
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
        if unknown := [key for key in tables if key not in node_types]:
            raise NotFoundError(f"table names the node type {unknown[0]!r}, but the node types are {node_types}")
        self.counts = {key: schema.find_node_type(state, key).count for key in node_types}
        self.owners = {key: key for key in node_types}
        return {key: self._state_of(key, tables.get(key), dtype) for key in node_types}

    def _state_of(self, node_type: str, given: Any, dtype: torch.dtype) -> ModelStep:
        if callable(given):
            label = f"the callable for the {node_type!r} nodes"
            return by_row(
                label, self._blanking(lambda n_id: given(n_id).to(dtype), node_type), Given(label, node_type, (), None)
            )
        own = self._view.table_of(node_type or None, "x")
        if given is None and own not in self._state.tables:
            cure = f"table={{{node_type!r}: ...}} takes a table's name, or a callable of the nodes' numbers"
            return Missing(f"the model needs the {node_type!r} nodes, which have no features; {cure}", node_type, ())
        name = own if given is None else given
        record = self._state.find("table", name)
        count = self.counts[node_type]
        if record.meaning.per != UNKNOWN and not record.meaning.is_per(NODE, node_type):
            return Missing(f"table {name!r} is not one of the {node_type!r} nodes", node_type, ())
        if record.rows != count or not record.decoded_row_bytes:
            shape = f"table {name!r} has the shape {record.shape}"
            return Missing(f"{shape}, but needs values for each of {count:,} {node_type!r} nodes", node_type, ())
        return Given(name, node_type, (), name)

    def _blanking(self, make_rows: Callable[[Tensor], Tensor], node_type: str) -> Callable[[Tensor], Tensor]:
        """An erased node gets zeros, as it has in a table."""
        erased = self._view.erased(node_type)

        def rows_of(n_id: Tensor) -> Tensor:
            is_erased = torch.from_numpy(among(n_id.cpu().numpy(), erased)).to(n_id.device)
            return make_rows(n_id).index_fill(0, is_erased.nonzero()[:, 0], 0)

        return rows_of

    def check_edge_tables(self) -> None:
        """Once every layer has its relation."""
        for what, given in self._chosen.items():
            keyword = "edge_weight" if what == "weight" else what
            for edge_type in given if isinstance(given, Mapping) else self._relations or [None]:
                name = self._choice(what, edge_type)
                relation = self._relations.get(edge_type)
                is_taken = relation is not None and any(keyword in layer.keywords for layer in relation.layers)
                if name is not None and not _is_auto(name) and not is_taken:
                    raise InvalidInputError(
                        f"{what}={name!r} would have no effect, since no layer takes an argument {keyword} there"
                    )
        for relation in self._relations.values():
            if relation.weights is not None:
                self._check_weights(relation)
            if relation.features is not None:
                self._check_features(relation, relation.features)

    def _check_weights(self, relation: LayerGraph) -> None:
        name = relation.weights
        for layer in relation.layers:
            if "edge_weight" in layer.keywords:
                column_of(relation.graph, self._state.graphs[relation.graph], self._state.tables, name, "weight")
            elif layer.is_open_ended:
                raise InvalidInputError(
                    f"{layer.label} takes *args or **kwargs, so infer cannot tell whether it wants the weights in "
                    f"{name!r}; name its arguments, with edge_weight if it does, or pass weight=None"
                )
            if "edge_attr" in layer.keywords and getattr(layer.call, "edge_dim", None) == 1 and not relation.features:
                raise InvalidInputError(
                    f"{layer.label} has edge_dim=1, so it may want the weights in {name!r} as its edge features; "
                    "name that table in edge_attr=, or pass weight=None"
                )

    def _check_features(self, relation: LayerGraph, name: str) -> None:
        record = self._state.find("table", name)
        count = self._state.graphs[relation.graph].num_edge_ids
        is_of_edges = record.meaning.per == UNKNOWN or record.meaning.is_per(EDGE, relation.graph)
        for layer in relation.layers:
            if "edge_attr" in layer.keywords and (record.rows != count or not is_of_edges):
                raise InvalidInputError(
                    f"{layer.label} takes edge features, but table {name!r}, with {record.rows:,} rows, is not one "
                    f"of the {count:,} edge ids of graph {relation.graph!r}"
                )
            if "edge_attr" not in layer.keywords and layer.is_open_ended:
                raise InvalidInputError(
                    f"{layer.label} takes *args or **kwargs, so infer cannot tell whether it wants the features in "
                    f"{name!r}; name its arguments, with edge_attr if it does, or pass edge_attr=None"
                )

    def _leak(self, relation: LayerGraph) -> str | None:
        """What a node would learn from all the stored edges, if that is something which a loader hides."""
        graphs = self._view.snapshot.schema.graphs
        for name in filter(None, (relation.graph, graphs[relation.graph].reverse)):
            if graphs[name].split:
                return f'the edges that {name!r} holds out; say message_edges="train" for the training edges'
        owners = (EDGE, relation.graph), (NODE, relation.src), (NODE, relation.dst)
        for name, table in self._state.tables.items():
            if table.meaning.role == TIME and (table.meaning.per, table.meaning.owner) in owners:
                return (
                    f"its future, by the times in {name!r}; predict from a loader with time_attr to keep each node "
                    "to its past, or give message_edges a mask of the edges up to some time"
                )
        return None

    def masks(self, relations: Iterable[LayerGraph], message_edges: Any) -> dict[LayerGraph, Masks]:
        """Refuses a leak unless `message_edges` limits that relation's edges, or asks for all of them."""
        masks = {} if message_edges is None else message_masks(self._view, message_edges)
        found = {relation: masks.get(relation.edge_type, []) for relation in relations}
        for relation, own in found.items():
            said = message_edges.get(relation.edge_type) if isinstance(message_edges, Mapping) else message_edges
            is_said = said is not None and (bool(own) or (isinstance(said, str) and said == "all"))
            if not is_said and (leak := self._leak(relation)):
                raise InvalidInputError(
                    f'over graph {relation.graph!r} a node would see {leak}, or say message_edges="all" for every edge'
                )
        return found

    def inflow(self, folder: Path, relation: LayerGraph, steps: list[Summed | ByNeighbourhood], masks: Masks) -> Inflow:
        """The edges for the relation's steps."""
        tables = self._state.tables
        edges = Inflow(folder, self._state.graphs[relation.graph], self.counts[relation.dst])
        if relation.src == relation.dst:  # however its size was given
            edges.graph = dataclasses.replace(edges.graph, bipartite=False)
        if masks:
            edges.keep([(mask, tables[mask]) if isinstance(mask, str) else mask for mask in masks])
        weighted = [step for step in steps if step.takes_weights]
        if relation.weights is not None and weighted:
            needs_degrees = any(isinstance(step, Summed) and step.norm == "sym" for step in weighted)
            edges.weigh(relation.weights, tables[relation.weights], may_be_negative=not needs_degrees)
        return edges
