"""Creating, refreshing and dropping plans. A build holds the writer's lock only for its commit."""

from __future__ import annotations

from typing import Any

from .._progress import tracked
from ..delivery.batch import check_batches
from ..errors import InvalidInputError, NotFoundError
from ..storage import locks
from ..storage.records import PlanOptions, PlanRecord, blobs_in
from ..storage.state import State
from ..storage.store import Store, check_name
from ..storage.writing import Staging
from .build import build_plan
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


def create(
    store: Store, name: str, batches: Any, table: str | None, options: PlanOptions, replace: bool, progress: bool | None
) -> PlanRecord:
    _refuse_existing(store.catalog.read(), check_name(name), replace)
    locks.refuse_nested_writer(store.data)
    check_batches(batches)
    with Staging(store.data) as staging:
        trace = write_trace(store, staging, tracked(batches, "recording batches", progress), table)
        record = store.open_current(lambda state: build_plan(staging, state, trace, options, progress))
        with store.writing() as state:
            _refuse_existing(state, name, replace)
            _commit(store, state, name, record, staging)
    return record


def refresh(store: Store, name: str, options: PlanOptions, progress: bool | None) -> PlanRecord:
    locks.refuse_nested_writer(store.data)
    with Staging(store.data) as staging:
        record = store.open_current(
            lambda state: build_plan(staging, state, state.find("plan", name).trace, options, progress)
        )
        with store.writing() as state:
            if state.find("plan", name).trace != record.trace:
                raise NotFoundError(f"plan {name!r} was replaced while it was being refreshed")
            _commit(store, state, name, record, staging)
    return record


def drop(store: Store, name: str) -> None:
    with store.writing() as state:
        state.find("plan", name)
        _commit(store, state, name, None, None)
