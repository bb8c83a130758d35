"""Finds the reader for a file or an object, from its content."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from ...errors import InvalidInputError
from ...storage.npy import MAGIC
from ..base import limits
from ..base.lazy import LazyArray
from ..base.urlpath import place_of
from ..base.words import role_of
from ..base.work import Work
from ..sources.files import File, Folder, open_place, open_tar, open_zip
from .arrow import is_frame, read_frame, read_parquet
from .lines import blocks, is_text
from .matrices import read_matlab, read_matrix_market
from .networkx import has_dictionaries, read_dictionaries
from .npy import read_npy, read_npz, read_raw, read_safetensors
from .objects import flatten, read_pt
from .parts import read_parts
from .sheet import Sheet
from .sparse import Sparse, gather_sparse
from .text import TextSheet

Item = LazyArray | Sparse | Sheet

_MAGIC_BYTES = 512  # a tar's mark lies furthest in
_HEAD_CHARS = 1 << 16  # of a text, which may begin with spaces or comments
_FOREIGN_CHARS = 4096  # in which another format shows itself

# How each format begins.
_READERS: dict[bytes, Callable[[File], Mapping[str, Item] | Folder]] = {
    re.escape(MAGIC): lambda file: {"": read_npy(file)},
    rb".{257}ustar": open_tar,
    rb"PAR1": lambda file: {"": read_parquet(file)},
    rb"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46": read_pt,  # torch's, before it was a zip
    rb"MATLAB \d": read_matlab,
    rb"%+MatrixMarket": read_matrix_market,
    rb'.{5}\0{3}\{"': read_safetensors,
}
_VIA_NETWORKX = 'convert it with nx.to_pandas_edgelist(nx.read_{}(path)).to_csv("edges.csv", index=False)'
# How a text begins, what it is then, and what to do about that.
_FOREIGN = [
    (r"<.*<graphml", "GraphML", _VIA_NETWORKX.format("graphml")),
    (r"<.*<gexf", "GEXF", _VIA_NETWORKX.format("gexf")),
    (r"((Creator|Version|#)[^\n]*\n\s*)*graph\s*\[", "GML", _VIA_NETWORKX.format("gml")),
    (r"\*(Vertices|Network)\b", "a Pajek network", _VIA_NETWORKX.format("pajek")),
    (r"(strict\s+)?(di)?graph\b[^\n,]*\{", "Graphviz's DOT", "convert it with nx.nx_pydot and nx.to_pandas_edgelist"),
    (r"<!doctype|<html|<\?xml|version https://git-lfs", "a web page, XML or a Git LFS pointer", "download the data"),
    (r'\{\s*"|\[\s*[\[{]', "JSON", "read it with pandas.read_json, and pass the DataFrame or save it as CSV"),
]


def _open_text(file: File, header: bool | None) -> Sheet:
    _, first_block = next(blocks(file), (0, ""))
    head = first_block[:_HEAD_CHARS].lstrip()
    for pattern, name, cure in _FOREIGN:
        if re.match(pattern, head[:_FOREIGN_CHARS], re.IGNORECASE | re.DOTALL):
            raise InvalidInputError(f"{file.origin} is {name}, which is not read here; {cure}")
    if re.search(r"(?i)\.adjlist(\.\w+)?$", file.origin):
        raise InvalidInputError(f"{file.origin} is an adjacency list; {_VIA_NETWORKX.format('adjlist')}")
    return read_dictionaries(file) if has_dictionaries(head) else TextSheet(file, header=header)


def _open_zipped(file: File) -> Mapping[str, Item] | Folder:
    archive = open_zip(file)
    if archive.match(r"[^/]+/data\.pkl"):
        return read_pt(file)
    if "[Content_Types].xml" in archive or "mimetype" in archive:
        raise InvalidInputError(f"{file.origin} is a spreadsheet or document; save it as CSV")
    is_npz = len(archive.match(r"[^/]+\.npy")) == len(archive.files) and not file.origin.endswith(".zip")
    return gather_sparse(read_npz(archive)) if is_npz or file.origin.endswith(".npz") else archive


def open_file(file: File, header: bool | None = None) -> Mapping[str, Item] | Folder:
    """The arrays in a file, where a lone one has the empty name, or the files in an archive."""
    work = file.work
    is_declared_raw = work.dim is not None and work.dtype is not None
    if not (is_declared_raw and file.origin.lower().endswith((".bin", ".raw"))):
        file = file.decompressed()
    head = file.head(_MAGIC_BYTES)
    if not head:
        raise InvalidInputError(f"{file.origin} is empty")
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _open_zipped(file)
    for mark, read in _READERS.items():
        if re.match(mark, head, re.DOTALL):
            return read(file)
    is_named_binary = file.origin.lower().endswith((".npy", ".bin", ".raw"))
    if re.search(r"(?i)\.[ct]sv(\.gz)?$", file.origin) or (not is_named_binary and is_text(file)):
        return {"": _open_text(file, header)}
    if work.dim is not None and work.dtype is not None:
        return {"": read_raw(file, work.dtype, (work.dim,))}
    if re.match(rb"\x80[\x02-\x05]", head) and not is_named_binary:
        raise InvalidInputError(f"{file.origin} is a pickle, and loading one could run code; save it as .npy or .npz")
    if head.startswith((b"\x89HDF", b"ARROW1")):
        raise InvalidInputError(f"{file.origin} is an HDF5 or Feather file; open it in Python, and pass what it holds")
    raise InvalidInputError(
        f"{file.origin} has no header that says what it holds; for raw rows pass `dtype=` and `dim=`, "
        "such as `dtype='float32'` and `dim=128`"
    )


def open_table(file: File, header: bool | None = None) -> Sheet:
    content = open_file(file, header)
    sheet = None if isinstance(content, Folder) else content.get("")
    if not isinstance(sheet, Sheet):
        raise InvalidInputError(f"{file.origin} is not a table")
    return sheet


def open_one(work: Work, value: Any, role: str) -> Item:
    """The one array or table that a file, a folder of parts or an object contributes as `role`."""
    content: Mapping[str, Item] | Folder
    if isinstance(value, Sheet):
        return value
    if is_frame(value):
        return read_frame(work, value, role)
    if isinstance(value, str | os.PathLike):
        found = open_place(work, place_of(value, "import from"))
        origin = found.origin
        content = found if isinstance(found, Folder) else open_file(found)
        if isinstance(content, Folder):
            if content is found or len(content.files) != 1:
                return read_parts(work, content, open_table)
            content = open_file(next(iter(content.files.values())))
    else:
        origin = role
        content = flatten(work, value, role)
    if isinstance(content, Folder) or not content:
        raise InvalidInputError(f"{origin} does not hold one array to use as {role}")
    keys = list(content) if len(content) == 1 else [key for key in content if role_of(key) == role_of(role)]
    if len(keys) != 1:
        names = ", ".join(list(content)[: limits.LISTED_ARRAYS])
        raise InvalidInputError(f"{origin} holds {names}; give it as SOURCE, with `keys=`")
    return content[keys[0]]
