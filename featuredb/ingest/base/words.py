"""The names that people give to columns, arrays and files. Patterns match whole plain names."""

from __future__ import annotations

import re

from ...storage.names import LIKE_A_TIME, plain_name

_NODE = r"(_?(node|vertex))?(_?(id|idx|index|name))?"
_FROM = "src|source|from|start|head|citing|subject"
_TO = "dst|dest|destination|target|tgt|to|end|tail|cited|object"
SOURCE = re.compile(rf"({_FROM}){_NODE}|u|row|(node|id|vertex)_?(1|a|from)")
TARGET = re.compile(rf"({_TO}){_NODE}|v|col|(node|id|vertex)_?(2|b|to)")
# A direction among other words, as in `from_account`.
FROM = re.compile(rf"(.*_)?({_FROM}|sender|origin|orig|payer|caller|follower)(_.*)?")
TO = re.compile(rf"(.*_)?({_TO}|receiver|recipient|payee|callee|followee|followed)(_.*)?")
PLAIN_ID = re.compile(r"n?id|(node|vertex)_?(id|idx|index)?")
NODE_ID = re.compile(rf"{PLAIN_ID.pattern}|.*_id|(node_)?name|idx|index|key")
LABEL = re.compile(r"(node_|ml_)?(label|class|category|target)(s|_id|_name)?|y")
FEATURE = re.compile(r"(feat|feature|attr|attribute|word|col|column|dim)(_?(id|idx|index))?|(f|feat|feature)_?\d+")
VALUE = re.compile(r"value|val|count|weight")
EDGE_ID = re.compile(r"(e|edge)?_?(id|idx|index)")
INDEX = re.compile(r"index|(index_)?level_\d+|unnamed_\d+(_\d+)?")  # as pandas heads one that it saves
END_TYPE = re.compile(rf"({_FROM}|{_TO})_(node_)?(type|kind)")
WEIGHT = re.compile(r"(edge_)?weights?|w")
RELATION = re.compile(r"(rel|relation|relationship)(_(type|id|name))?|predicate|edge_type")
TIME = LIKE_A_TIME
# Numbers under such a heading are a time, where `travel_time` or `birth_year` may be a measure.
INSTANT = re.compile(
    r"(.*_)?(timestamp|ts|date|datetime|at)|((event|edge|node|unix|start|creat(e|ed|ion))_?)?time"
    r"|(time|date|timestamp)_(stamp|s|sec|seconds|ms|us|ns|utc|epoch|unix)"
)
INSTANT_OR_FEATURE = re.compile(r"t|year")
MEASURE = re.compile(
    rf"(.*_)?(amount|weight|value|rating|rank|score|count|price|distance|cost|duration)|{TIME.pattern}"
)
PROSE = re.compile(r"(.*_)?(name|title|description|abstract|text|url|comment|note)s?")
TOTAL = re.compile(r"(grand )?totals?|sum")
SPLIT = re.compile(r"(data_)?(split|subset|set|partition)")
SUBSETS = {"train": "train|training", "val": "val|valid|validation|dev", "test": "test|testing"}
MASKS = {subset: re.compile(rf"(is_|in_|mask_)?({names})(_mask|_set|_split)?") for subset, names in SUBSETS.items()}
# Kinds of node whose ids are counted apart, and two words for nodes that share theirs.
ACTOR = re.compile(r"user|customer|member|author|reviewer|visitor|buyer|client|student|person|actor|player")
THING = re.compile(
    r"item|movie|film|book|product|song|track|artist|album|article|paper|post|video|game|business|venue|anime|recipe"
    r"|news|ad|tag|category|course|repo|shop|store|merchant|hotel|restaurant|place|poi|location"
)
PEERS = re.compile(r"friend|neighbou?r|parent|child|other|peer|trust(or|er|ee)|ref|reference|citation|left|right")

# The store's name for an array or file, and the other names that it goes by.
_ROLES = {
    "x": r"x|(node_)?(feat|feature|attr|attribute)s?|attr_matrix",
    "y": r"y|(node_)?labels?|targets?|class(es)?",
    "edge_index": r"edge_index|edges?|edge_?list|links|adj|adj_matrix|adjacency|graph",
    "weight": r"edge_weights?",
    "edge_attr": r"edge_(attr|feat|feature)s?",
    **{
        f"{role}_idx": rf"({names})(_(idx|index|indices|ids?|nodes|masks?))?|(idx|mask)_({names})"
        for role, names in [("train", "train|training"), ("val", "val|valid|validation"), ("test", "test")]
    },
}


def likeliest_time(names: list[str]) -> str | None:
    """Among the plain names of columns of numbers; None if two are as likely."""
    for pattern in ("time", INSTANT, INSTANT_OR_FEATURE):
        found = [name for name in names if re.fullmatch(pattern, name)]
        if found:
            return found[0] if len(found) == 1 else None
    return None


def is_column_name(text: str) -> bool:
    name = plain_name(text)
    return any(words.fullmatch(name) for words in (SOURCE, TARGET, NODE_ID, LABEL, FEATURE, VALUE, WEIGHT))


def is_kind_of_node(name: str) -> bool:
    return bool(ACTOR.fullmatch(name) or THING.fullmatch(name))


def are_two_kinds(one: str, other: str) -> bool:
    return any(ACTOR.fullmatch(a) and THING.fullmatch(b) for a, b in [(one, other), (other, one)])


def role_of(key: str) -> str | None:
    name = plain_name(key)
    return next((role for role, names in _ROLES.items() if re.fullmatch(names, name)), None)


def kind_of_node(name: str) -> str:
    """`user` from `user_id`, `userid`, `from_user` or `user2`; nothing from `source_id`."""
    for direction in (FROM, TO):
        found = direction.fullmatch(name)
        if found:
            name = (found[1] or "") + (found[3] or "")
    return re.sub(r"^id_|(_?(ids?|idx|index|name|key|\d+)|_[ab])+$", "", name.strip("_")).strip("_")
