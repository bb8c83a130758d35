"""Whether the two ends of an edge table count their ids together, or are two kinds of node."""

from __future__ import annotations

import re

import numpy as np
import pyarrow.compute as pc

from ..base import limits, words
from ..base.options import saying
from ..base.texts import Texts, as_texts
from ..formats.picking import pick_ids, read_columns
from ..formats.sheet import Sheet
from .roles import Roles

UNNAMED_TYPES = ("source", "to", "target")


def _may_collide(sheet: Sheet, ends: list[int]) -> bool:
    """False where one id space is harmless: numbers in separate ranges, or text that the first rows do not share."""
    sides = read_columns(sheet, *(pick_ids(sheet, column) for column in ends))
    if not any(isinstance(ids, Texts) for ids in sides):
        lowest = [min((int(chunk.min()) for chunk in ids.read()), default=0) for ids in sides]
        return max(lowest) <= min(ids.max() for ids in sides)
    sources, targets = (as_texts(sheet.work, ids) for ids in sides)
    return _shares_first_chunk(sources, targets) or _shares_first_chunk(targets, sources)


def _shares_first_chunk(probed: Texts, searched: Texts) -> bool:
    probe, _ = next(probed.encoded(), (None, None))
    return any(np.any(pc.is_in(values, probe)) for values, _ in searched.encoded())


def refuse_mixed_types(roles: Roles) -> None:
    """Columns such as `src_type` say that each row has types of its own, whose ids may well be counted apart."""
    columns = roles.named(words.END_TYPE)
    types = sorted({word for column in columns for word in roles.words_in(column)})
    is_said = roles.spec.type is not None or roles.sheet.work.node_types is not None
    each_has_one = all(len(roles.words_in(column)) == 1 for column in columns)
    if len(types) > 1 and not (is_said and (each_has_one or roles.spec.type is None)):
        shown = ", ".join(types[: limits.LISTED_NAMES])
        raise roles.ask(
            f"{roles.sheet.listed(columns)} give the ends several types ({shown}); import the "
            f"rows of each pair of types with its `node_types=`, or if no two nodes share an id, pass "
            f"{saying(skip=','.join(map(roles.sheet.name, columns)))}"
        )


def propose_types(roles: Roles, has_nodes: bool) -> None:
    sheet = roles.sheet
    ends = roles["src"] + roles["dst"]
    src, dst = (words.kind_of_node(sheet.names[column]) for column in ends)
    is_declared = sheet.declared.is_bipartite
    if is_declared:
        src, _, dst = UNNAMED_TYPES
    elif not sheet.has_header and roles.of_kind("int", "float") and not has_nodes:
        roles.note("both ends were put in one space of ids; `node_types='user,item'` makes them two kinds of node")
        return
    elif not src or not dst or src in dst or dst in src or words.PEERS.fullmatch(src) or words.PEERS.fullmatch(dst):
        return
    is_declared |= all(re.search(r"_ID\(.+\)", sheet.headings[column]) for column in ends)  # Neo4j's id spaces
    is_known = words.are_two_kinds(src, dst)
    # Two words over numbers, as in drug,gene, are as doubtful as two ids. Letters such as u,v name no kind.
    is_keyed = all(sheet.names[column].endswith("id") for column in ends)
    is_keyed |= min(len(src), len(dst)) > 2 and all(sheet.kinds[column] == "int" for column in ends)
    pair = " and ".join(map(roles.sheet.name, ends))
    flag = f"`node_types='{src},{dst}'`"
    if not is_declared and not ((is_known or is_keyed) and _may_collide(sheet, ends)):
        roles.note(f"{pair} were put in one space of ids; {flag} makes them two node types")
    elif (is_declared or is_known) and not has_nodes:
        roles.set(type=(src, "to", dst))
        roles.note(f"read {pair} as two node types, {src} and {dst}; `node_types=` names them, and none makes one")
    else:
        raise roles.ask(
            f"{pair} could be two kinds of node, whose ids are counted apart; pass {flag} if so, or `node_types='none'`"
        )
