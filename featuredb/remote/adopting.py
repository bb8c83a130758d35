"""What a store is to hold once it has pulled a version. Nothing here touches a file."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import NamedTuple

from ..erasure import predates_erasure
from ..erasure.guards import listed
from ..errors import DivergedError, InvalidInputError
from ..storage import history
from ..storage.records import TagRecord
from ..storage.state import State
from .records import ManifestRecord


class Wish(NamedTuple):
    """What `pull` was asked for."""

    url: str
    root: Path
    tag: str | None
    copies: str | None


class Adoption(NamedTuple):
    state: State
    warnings: list[str]


def refuse_erased(wish: Wish) -> None:
    if wish.copies != "keep":
        what = "the newest commit" if wish.tag is None else f"the tag {wish.tag!r}"
        raise InvalidInputError(
            f"nothing was pulled, since {what} of {wish.url} holds nodes that were erased since; push a later one, or "
            'pass `copies="keep"` to have them back'
        )


def _is_to_move(local: State, remote: State, wish: Wish) -> bool:
    """Raises where the store could not show that version without losing commits."""
    here = local.descent
    commit = remote.descent.commit
    assert commit
    if here.commit is None:
        return True
    if here.origin != remote.descent.origin:
        raise DivergedError(f"nothing was pulled, since {wish.root} is another store than {wish.url}; use a new folder")
    if here.commit == commit:
        return False
    if here.commit == here.pulled or history.descends_from(remote, here.commit):
        return True
    if history.descends_from(local, commit) and (wish.tag is None or here.pulled == commit):
        return False
    raise DivergedError(
        f"nothing was pulled, since {wish.root} has commits of its own that the version at {wish.url} lacks; "
        "pull into a new folder"
    )


def _without_erased_tags(local: State, state: State, wish: Wish) -> Adoption:
    """A tag that was pulled is a mere copy. One that was made here is kept or dropped as an erasure here would."""
    marks = history.unseen_by(local, state.descent.erasures)
    names = (name for name in sorted(state.tags) if marks and name != wish.tag)
    holders = [name for name in names if predates_erasure(history.as_of(state, name), marks)]
    if not holders or wish.copies == "keep":
        return Adoption(state, [])
    made_here = [name for name in holders if not state.tags[name].is_pulled]
    if made_here and wish.copies is None:
        raise InvalidInputError(
            f"nothing was pulled, since the tags {listed(made_here)} of {wish.root} hold nodes that the new version "
            'has erased; pass `copies="drop"` to drop those, or `copies="keep"` to leave the nodes in them'
        )
    for name in holders:
        state = state.changed("tag", name, None)
    return Adoption(state, [f"dropped the tags {listed(holders)}, which held erased nodes"])


def _moved(local: State, remote: State, wish: Wish) -> Adoption:
    if predates_erasure(remote, local.descent.erasures):
        refuse_erased(wish)
    descent = dataclasses.replace(remote.descent, pulled=remote.descent.commit)
    state = dataclasses.replace(remote, version=local.version, plans=local.plans, tags=local.tags, descent=descent)
    state, warnings = _without_erased_tags(local, state, wish)
    # A plan knows when its rows were replaced, but not when rows were taken back that may be appended anew.
    is_onward = local.descent.commit is None or history.descends_from(remote, local.descent.commit)
    if local.plans and (not is_onward or history.unseen_by(local, descent.erasures)):
        cause = "may hold erased nodes" if is_onward else "were made for a version that this one does not follow"
        warnings.append(f"dropped the plans {listed(sorted(local.plans))}, which {cause}")
        state = dataclasses.replace(state, plans={})
    return Adoption(state, warnings)


def _tagged(local: State, state: State, manifest: ManifestRecord, wish: Wish) -> State:
    if wish.tag is None:
        return state
    commit = manifest.descent.commit
    earlier = local.tags.get(wish.tag)
    if earlier:
        if history.as_of(local, wish.tag).descent.commit == commit:
            return state
        if not earlier.is_pulled:
            raise DivergedError(
                f"nothing was pulled, since {wish.root} has a tag {wish.tag!r} of its own, for another commit; drop it"
            )
    tag = TagRecord(
        manifest.version,
        manifest.tables,
        manifest.graphs,
        manifest.created,
        manifest.node_types,
        commit,
        is_pulled=True,
    )
    return state.changed("tag", wish.tag, tag)


def adopted(local: State, manifest: ManifestRecord, wish: Wish) -> Adoption:
    """Its state is `local` itself if nothing is to change, and otherwise has the next commit's number."""
    rooted = history.rooted(local)
    remote = manifest.state
    commit = remote.descent.commit
    assert commit
    if _is_to_move(rooted, remote, wish):
        state, warnings = _moved(rooted, remote, wish)
    else:
        state = rooted
        warnings = []
        if rooted.descent.commit != commit:
            warnings.append(f"{wish.root} keeps the commits that it has made since that version of {wish.url}")
    state = _tagged(rooted, state, manifest, wish)
    if state is rooted:
        return Adoption(local, warnings)
    return Adoption(
        dataclasses.replace(state, version=max(local.version + 1, remote.version, commit.version)), warnings
    )
