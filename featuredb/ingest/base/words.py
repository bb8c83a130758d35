"""The names that people give to columns, arrays and files."""

from __future__ import annotations

import re

_NODE = r"(_?(node|vertex))?(_?(id|idx|index|name))?"
SOURCE = re.compile(rf"(src|source|from|start|head|citing){_NODE}|u|row|(node|id|vertex)_?(1|a|from)")
TARGET = re.compile(rf"(dst|dest|destination|target|tgt|to|end|tail|cited){_NODE}|v|col|(node|id|vertex)_?(2|b|to)")
PLAIN_ID = re.compile(r"n?id|(node|vertex)_?(id|idx|index)?")
NODE_ID = re.compile(rf"{PLAIN_ID.pattern}|.*_id|(node_)?name|idx|index|key")
LABEL = re.compile(r"(node_|ml_)?(label|class|category|target)(s|_id|_name)?|y")
FEATURE = re.compile(r"(feat|feature|attr|attribute|word|col|column|dim)(_?(id|idx|index))?|(f|feat|feature)_?\d+")
VALUE = re.compile(r"value|val|count|weight")
EDGE_ID = re.compile(r"(e|edge)?_?id")
WEIGHT = re.compile(r"(edge_)?weights?|w")

# The store's name for an array or file, and the other names that it goes by.
_ROLES = {
    "x": r"x|(node_)?(feat|feature|attr|attribute)s?|attr_matrix",
    "y": r"y|(node_)?labels?|targets?|class(es)?",
    "edge_index": r"edge_index|edges?|edge_?list|links|adj|adj_matrix|adjacency|graph",
    "weight": r"edge_weights?",
    "edge_attr": r"edge_(attr|feat|feature)s?",
    **{
        f"{role}_idx": rf"({names})(_(idx|index|indices|ids?|nodes|mask))?|(idx|mask)_({names})"
        for role, names in [("train", "train|training"), ("val", "val|valid|validation"), ("test", "test")]
    },
}


def plain_name(text: str) -> str:
    """`FromNodeId`, `from node id` and `FROM-NODE-ID` all become `from_node_id`."""
    name = re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", text)).strip("_").lower()
    return "" if name == "unnamed_0" else name  # what pandas calls an index that it has read back


def is_column_name(text: str) -> bool:
    name = plain_name(text)
    return any(words.fullmatch(name) for words in (SOURCE, TARGET, NODE_ID, LABEL, FEATURE, VALUE, WEIGHT))


def role_of(key: str) -> str | None:
    name = plain_name(key)
    return next((role for role, names in _ROLES.items() if re.fullmatch(names, name)), None)
