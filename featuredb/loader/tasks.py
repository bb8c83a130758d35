"""A loader's seeds, from one split of a stored task."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .. import InvalidInputError, NotFoundError, schema
from ..sampling.walk import Start
from ..storage.meanings import LABELS, TIME, WHOLE_TASK
from .neighborhoods import Marks, Neighborhoods
from .seeds import Seeds
from .view import StoreView


class TaskTables(NamedTuple):
    nodes: str
    times: str | None
    labels: str | None


def task_tables(view: StoreView, task: Any) -> TaskTables:
    """`task` is (name, split), or the name of one that has no splits."""
    given = (task, WHOLE_TASK) if isinstance(task, str) else task
    if not (isinstance(given, tuple | list) and len(given) == 2 and all(isinstance(part, str) for part in given)):
        raise InvalidInputError(f'task must be a name and a split, such as ("churn", "train"), not {task!r:.60}')
    name, split = given
    tasks = schema.task_lists(view.state)
    if name not in tasks:
        raise NotFoundError(f"the store has no task {name!r}; its tasks are {list(tasks)}")
    if split not in tasks[name]:
        choices = " or ".join(f"task={(name, known)!r}" for known in tasks[name])
        raise InvalidInputError(f"task={task!r} names no split of that task; say {choices}")
    nodes = tasks[name][split]
    return TaskTables(nodes, schema.with_role(view.state, TIME, nodes), schema.with_role(view.state, LABELS, nodes))


class TaskSeeds(Seeds):
    """They stay on disk, and no other split's tables are opened."""

    def __init__(self, neighborhoods: Neighborhoods, _: Any, task: Any) -> None:
        super().__init__(neighborhoods)
        view = self._view
        names = task_tables(view, task)
        self._nodes = view.snapshot[names.nodes]
        self._seed_times = view.snapshot[names.times] if names.times else None
        self._labels = view.snapshot[names.labels] if names.labels else None
        self._unit = view.state.tables[names.times].meaning.unit if names.times else ""
        self.count = len(self._nodes)
        self.owner = view.node_type(view.state.tables[names.nodes].meaning.ids_of[0])
        self.sources += filter(None, names)
        if self.owner not in view.num_nodes:
            raise InvalidInputError(f"task={task!r} is about {self.owner!r} nodes, which graph {view.graph!r} lacks")
        if names.times:
            self._times_at(np.arange(0))  # refuses dates beside plain numbers
        else:
            neighborhoods.refuse_unsaid_times([self.owner])
            neighborhoods.require_node_times(self.owner)

    def _times_at(self, positions: np.ndarray) -> np.ndarray | None:
        if self._seed_times is None:
            return None
        times = self._seed_times[positions]
        if not self._neighborhoods.is_temporal:
            return times
        if self._neighborhoods.clock.unit and not self._unit:
            name = self._seed_times.name
            raise InvalidInputError(
                f"{name!r} holds plain numbers, but the graph's times are dates; import it with dates"
            )
        return self._on_clock(times, len(positions), "the task's time", self._unit)

    def start(self, positions: np.ndarray, seed: int, time: Any = None) -> tuple[Start, Marks]:
        nodes = self._nodes[positions]
        times = self._times_at(positions) if time is None else self._on_clock(time, len(nodes), "time").copy()
        target = None if self._labels is None else self._labels[positions]
        start = self._neighborhoods.from_nodes(
            self.owner, nodes, times if self._neighborhoods.is_temporal else None, seed
        )
        return start, {"input_id": positions, "seed_time": times, "target": target}
