"""Keeping a store's ancestry, which push and pull go by. Plans and tags are not part of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping

import xxhash

from .ancestry import AncestorRecord, Commit, Descent, ErasureMark
from .records import ID_BITS, new_id
from .state import State

_RECORD_COMMITS = 128  # a commit rewrites only the last record
_MOST_RECORDS = 512
_MOST_MARKS = 32  # for each node type


def _by_contents(state: State) -> Commit:
    """For data that an earlier release committed: the same in every copy of the store."""
    text = f"{state.version} {sorted(state.data().blob_ids())}"
    return Commit(xxhash.xxh3_64_intdigest(text.encode()) >> (64 - ID_BITS), state.version)


def rooted(state: State) -> State:
    """With a commit, unless it never had data."""
    if state.descent.commit or not (state.tables or state.graphs or state.tags):
        return state
    root = _by_contents(state)
    return dataclasses.replace(state, descent=dataclasses.replace(state.descent, origin=root.writer, commit=root))


def descends_from(state: State, commit: Commit) -> bool:
    """Also if that is its own commit."""
    newest = state.descent.commit
    if newest is None:
        return False
    return newest.includes(commit) or any(record.includes(commit) for record in state.ancestors.values())


def _with_ancestor(ancestors: Mapping[str, AncestorRecord], commit: Commit) -> dict[str, AncestorRecord]:
    records = dict(sorted(ancestors.items()))
    name = max(records, default=f"{0:012d}")
    commits = records[name].commits() if records else []
    if len(commits) >= _RECORD_COMMITS:
        name = f"{int(name) + 1:012d}"
        commits = []
    records[name] = AncestorRecord.of([*commits, commit])
    return dict(list(records.items())[-_MOST_RECORDS:])


def _with_mark(marks: tuple[ErasureMark, ...], mark: ErasureMark) -> tuple[ErasureMark, ...]:
    """Less the earlier marks that it implies. Past the limit the oldest two become one, which claims more than both."""
    others = [known for known in marks if (known.node_type, known.numbering) != (mark.node_type, mark.numbering)]
    alike = [known for known in marks if known not in others and known.lowest < mark.lowest]
    if len(alike) >= _MOST_MARKS:
        alike[:2] = [dataclasses.replace(alike[1], lowest=alike[0].lowest)]
    return (*others, *alike, mark)


def with_erasure(state: State, node_type: str, lowest: int) -> State:
    mark = ErasureMark(node_type, state.node_types[node_type].numbering, lowest)
    descent = dataclasses.replace(state.descent, erasures=_with_mark(state.descent.erasures, mark))
    return dataclasses.replace(state, descent=descent)


def advanced(earlier: State, state: State, last_made: Commit | None) -> State:
    """`state`, which has its new number, as the child of `earlier`. `last_made` is this handle's last commit."""
    descent = rooted(earlier).descent
    ancestors = earlier.ancestors
    commit = descent.commit
    is_changed = (state.tables, state.graphs, state.node_types) != (earlier.tables, earlier.graphs, earlier.node_types)
    if commit is None or is_changed or state.descent.erasures != descent.erasures:
        if commit and commit == last_made:
            commit = Commit(commit.writer, state.version)
        else:
            if commit:
                ancestors = _with_ancestor(ancestors, commit)
            commit = Commit(new_id(), state.version)
    marks = tuple(mark if mark.commit else dataclasses.replace(mark, commit=commit) for mark in state.descent.erasures)
    for name, tag in state.tags.items():
        known = earlier.tags.get(name)
        if tag is not known and tag != known:
            state = state.changed("tag", name, dataclasses.replace(tag, commit=commit))
    descent = Descent(descent.origin or commit.writer, commit, descent.pulled, marks)
    return dataclasses.replace(state, descent=descent, ancestors=ancestors)


def _ancestors_of(state: State, commit: Commit) -> Mapping[str, AncestorRecord]:
    """Of a commit that `state` descends from."""
    kept = {}
    for name, record in sorted(state.ancestors.items()):
        if record.includes(commit):
            kept[name] = AncestorRecord.of([older for older in record.commits() if older.version < commit.version])
            break
        kept[name] = record
    return kept


def as_of(state: State, tag: str | None) -> State:
    """The data of a tag or of the newest commit, with as much of its ancestry as the store knows."""
    state = rooted(state)
    descent = dataclasses.replace(state.descent, pulled=None)
    if tag is None:
        return dataclasses.replace(state.data(), descent=descent, ancestors=state.ancestors)
    held = state.tagged(tag)
    commit = state.tags[tag].commit or _by_contents(held)
    ancestors = _ancestors_of(state, commit) if descends_from(state, commit) else {}
    held = dataclasses.replace(held, descent=Descent(descent.origin, commit), ancestors=ancestors)
    marks = tuple(mark for mark in descent.erasures if not unseen_by(held, [mark]))
    return dataclasses.replace(held, descent=Descent(descent.origin, commit, erasures=marks))


def unseen_by(state: State, marks: Iterable[ErasureMark]) -> list[ErasureMark]:
    """Those of the erasures that `state` does not descend from."""
    lacking = (mark for mark in marks if mark not in state.descent.erasures)
    return [mark for mark in lacking if not (mark.commit and descends_from(state, mark.commit))]
