"""What `to_hetero` makes, as steps: it is a traced program that calls a layer for each edge type."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node, map_arg
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.to_hetero_transformer import get_dict
from torch_geometric.utils._trim_to_layer import TrimToLayer

from ... import InvalidInputError, NotFoundError
from .._inputs import Inputs
from .._steps import Forward, LayerGraph, ModelStep, States, by_row, copied_for, inexact, only, taken_apart

_TRIMMED = ("x", "edge_index", "edge_attr")
_OF_EDGES = ("edge_index", "edge_weight", "edge_attr")


class _OfEdges(NamedTuple):
    """An argument of the model, for one edge type."""

    name: str
    relation: LayerGraph


def is_hetero(model: Any) -> bool:
    return isinstance(model, GraphModule) and any(node.target is get_dict for node in model.graph.nodes)


def _replace(old: Node, new: Any) -> None:
    for user in list(old.users):
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda node: new if node is old else node)


class TracedModel:
    """`model` is a copy. Its graph is edited, while its `forward` stays as it was."""

    def __init__(self, model: GraphModule, label: str, inputs: Inputs, over_edges: Callable[..., ModelStep]) -> None:
        self._model = model
        self._label = label
        self._inputs = inputs
        self._over_edges = over_edges
        self._interpreter = Interpreter(model)
        self._known: dict[Node, ModelStep | _OfEdges] = {}
        """Any other node is computed wherever it is used."""
        arguments = [node for node in model.graph.nodes if node.op == "placeholder"]
        self._names = {node: str(node.target).removesuffix("_dict") for node in arguments}
        for node, name in zip(arguments, ("x", "edge_index"), strict=False):
            if name not in self._names.values():
                self._names[node] = name

    def _module(self, node: Node) -> Any:
        return self._model.get_submodule(str(node.target)) if node.op == "call_module" else None

    def _label_of(self, node: Node) -> str:
        module = self._module(node)
        return f"{node.name if module is None else f'{node.target} ({type(module).__name__})'} of {self._label}"

    def _sources(self, value: Any) -> list[Node]:
        """The known nodes that it is computed from."""
        found: list[Node] = []
        map_arg(
            value, lambda node: found.extend([node] if node in self._known else self._sources(node.all_input_nodes))
        )
        return list(dict.fromkeys(found))

    def _computed(self, value: Any, values: dict[Node, Any]) -> Any:
        def of(node: Node) -> Any:
            if node not in values:
                args, kwargs = self._computed((node.args, node.kwargs), values)
                values[node] = getattr(self._interpreter, node.op)(node.target, args, kwargs)
            return values[node]

        return map_arg(value, of)

    def _step(self, node: Node) -> ModelStep:
        if node not in self._known:
            sources = self._sources(node)
            steps = [step for step in map(self._known.get, sources) if isinstance(step, ModelStep)]
            if len(steps) < len(sources) or len({step.node_type for step in steps}) != 1:
                raise inexact(self._label_of(node), "it is no message-passing layer, but needs more than a node's rows")
            self._known[node] = by_row(
                self._label_of(node), lambda *rows: self._computed(node, dict(zip(sources, rows, strict=True))), *steps
            )
        step = self._known[node]
        if not isinstance(step, ModelStep):
            raise inexact(self._label_of(node), "it has a row for each edge, where one for each node is needed")
        return step

    def _take_argument(self, node: Node, argument: Node, states: States) -> None:
        """`node` is the argument's item for one type."""
        name = self._names[argument]
        key: Any = node.args[1]
        if name == "x":
            if key not in states:
                raise NotFoundError(f"{self._label} needs the node type {key!r}, but there are only {list(states)}")
            self._known[node] = states[key]
        elif isinstance(key, tuple):
            self._known[node] = _OfEdges(name, self._inputs.relation(key, self._label))
        elif argument.args == (None,):  # its default
            _replace(node, None)
        else:
            raise InvalidInputError(f"{self._label} takes {name}, which infer cannot give it")

    def _bound(self, node: Node) -> dict[str, Any]:
        return inspect.signature(self._module(node).forward).bind(*node.args, **node.kwargs).arguments

    def _skip_trim(self, node: Node) -> None:
        """Without counts by hop it hands back what it is given."""
        for item in list(node.users):
            _replace(item, self._bound(node).get(_TRIMMED[item.args[1]]))  # type: ignore[index]

    def _conv(self, node: Node) -> ModelStep:
        conv = self._module(node)
        label = self._label_of(node)
        (x_name, x), *rest = self._bound(node).items()
        ends = x if isinstance(x, tuple) else (x,)
        sources = self._sources([value for _, value in rest])
        known = {source: self._known[source] for source in sources}
        given = {source: argument for source, argument in known.items() if isinstance(argument, _OfEdges)}
        relations = {argument.relation for argument in given.values()}
        if len(given) < len(sources) or len(relations) != 1 or not all(isinstance(end, Node) for end in ends):
            raise inexact(label, f"beside {x_name} it may be given only what belongs to one type's edges")
        names = {argument.name for argument in given.values()}
        unknown = names.difference(_OF_EDGES)
        if unknown:
            raise inexact(self._label, f"infer cannot give it {min(unknown)}; call that edge_weight or edge_attr")

        def call(x: Any, edge_index: Tensor, **others: Tensor | None) -> Tensor:
            others["edge_index"] = edge_index
            values = {source: others.get(argument.name) for source, argument in given.items()}
            args, kwargs = self._computed((node.args[1:], dict(node.kwargs, **{x_name: None})), values)
            return conv(x, *args, **{name: value for name, value in kwargs.items() if name != x_name})

        is_plain = all(isinstance(value, Node) and value in given and given[value].name == name for name, value in rest)
        return self._over_edges(conv if is_plain else call, label, relations.pop(), tuple(map(self._step, ends)), names)

    def _is_state(self, node: Node) -> bool:
        """Whether it is sure to have a row for each node. A size has not, nor what is only indexed."""
        is_size = node.target in ("size", "dim", getattr)
        is_indexed = all(user.target is operator.getitem for user in node.users)
        has_state = any(isinstance(self._known.get(earlier), ModelStep) for earlier in node.all_input_nodes)
        of_nodes = all(isinstance(self._known[source], ModelStep) for source in self._sources(node))
        return has_state and of_nodes and not is_size and not is_indexed

    def _forward(self, key: str, node_types: list[str], rows: list[Tensor], edges_of: Callable) -> Tensor:
        relations = dict.fromkeys(known.relation for known in self._known.values() if isinstance(known, _OfEdges))
        edges = {relation.edge_type: copied_for(rows[0], edges_of(relation)) for relation in relations}
        given: dict[str, Any] = {}
        for name in _OF_EDGES:
            given[name] = {edge_type: parts.get(name) for edge_type, parts in edges.items()}
        given["x"] = dict(zip(node_types, rows, strict=True))
        return self._model(*(given.get(name) for name in self._names.values()))[key]

    def states_after(self, states: States) -> States:
        *nodes, output = self._model.graph.nodes
        for node in nodes:
            module = self._module(node)
            owner = node.args[0] if node.target == "get" else None
            if isinstance(owner, Node) and owner.target is get_dict:
                self._take_argument(node, owner.all_input_nodes[0], states)
            elif type(module) is TrimToLayer:
                self._skip_trim(node)
            elif isinstance(module, MessagePassing):
                self._known[node] = self._conv(node)
            elif node.kwargs.get("training") is True and node.kwargs.get("p") != 0:
                raise inexact(self._label_of(node), "to_hetero fixed training=True beyond eval()'s reach; use a module")
            elif self._is_state(node):
                self._step(node)
        results = output.args[0]
        if not isinstance(results, dict) or not all(isinstance(key, str) and key in states for key in results):
            raise InvalidInputError(f"{self._label} must return one tensor with a row for each node")
        given = tuple(step for step in states.values() if step in self._known.values())
        node_types = [step.node_type for step in given]
        made: States = {}
        for key, node in results.items():
            if node is not None:
                whole = Forward(self._label, key, given, functools.partial(self._forward, key, node_types))
                made[key] = taken_apart(whole, self._step(node))
        return only(made, states, self._label)
