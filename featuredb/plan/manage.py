"""Creating, refreshing and dropping plans. A build holds the writer's lock only for its commit."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from .._progress import tracked
from ..delivery.batch import check_batches
from ..errors import InvalidInputError, NotFoundError, StalePlanError
from ..io.threads import Threads
from ..storage import blobs, locks, meanings
from ..storage.records import Origin, PlanOptions, PlanRecord, blobs_in
from ..storage.state import State
from ..storage.store import Store, check_name
from ..storage.writing import Staging
from .analysis import changed_origins, require_origins
from .build import build_plan
from .handle import Plan
from .trace import write_trace


def _commit(store: Store, state: State, name: str, record: PlanRecord | None, staging: Staging | None) -> None:
    """Also frees the plan that it replaces, which can be several times the table's size."""
    replaced = [blob.id for blob in blobs_in(state.plans.get(name))]
    state = store.commit(state.changed("plan", name, record), staging)
    if replaced:
        store.collect(state, replaced)


def _refuse_existing(state: State, name: str, replace: bool) -> None:
    if name in state.plans and not replace:
        raise InvalidInputError(f"plan {name!r} exists; pass replace=True to build it again")


def _refuse_outdated(state: State, name: str, origins: Iterable[Origin]) -> None:
    changed = changed_origins(state, origins)
    if changed:
        raise StalePlanError(f"plan {name!r} was not made: {changed[0]!r} has changed since its batches were sampled")


def create(
    store: Store,
    name: str,
    batches: Any,
    table: str | None,
    origins: tuple[Origin, ...] | None,
    options: PlanOptions,
    replace: bool,
    is_temporary: bool,
    io: str,
    threads: Threads,
    progress: bool | None,
) -> Plan:
    start = store.catalog.read()
    _refuse_existing(start, check_name(name), replace)
    _refuse_outdated(start, name, origins or ())
    locks.refuse_nested_writer(store.data)
    check_batches(batches)
    with Staging(store.data) as staging:
        trace = write_trace(store, staging, tracked(batches, "recording batches", progress), table)
        if origins is None:  # edge ids mean nothing in another graph
            read = [start.tables[traced.name].meaning for traced in trace.tables if traced.name in start.tables]
            owners = sorted({meaning.owner for meaning in read if meaning.per == meanings.EDGE})
            origins = tuple(Origin(owner, start.graphs[owner].lineage) for owner in owners)
        trace = dataclasses.replace(trace, origins=origins, is_temporary=is_temporary)
        record = store.open_current(lambda state: build_plan(staging, state, trace, options, threads, progress))
        with store.writing() as state:
            _refuse_existing(state, name, replace)
            _refuse_outdated(state, name, origins)
            _commit(store, state, name, record, staging)
        return Plan(store, name, record, io)  # which takes over the pin of a temporary one


def without_abandoned(store: Store, state: State) -> State:
    """Less the temporary plans that no process has open."""
    for name, plan in state.plans.items():
        if plan.trace.is_temporary and not blobs.is_pinned(store.data, plan.trace.offsets):
            state = state.changed("plan", name, None)
    return state


def refresh(store: Store, name: str, options: PlanOptions, threads: Threads, progress: bool | None) -> PlanRecord:
    locks.refuse_nested_writer(store.data)

    def built(state: State) -> PlanRecord:
        plan = state.find("plan", name)
        require_origins(state, name, plan)
        return build_plan(staging, state, plan.trace, options, threads, progress)

    with Staging(store.data) as staging:
        record = store.open_current(built)
        with store.writing() as state:
            if state.find("plan", name).trace != record.trace:
                raise NotFoundError(f"plan {name!r} was replaced while it was being refreshed")
            _commit(store, state, name, record, staging)
    return record


def drop(store: Store, name: str) -> None:
    with store.writing() as state:
        state.find("plan", name)
        _commit(store, state, name, None, None)
