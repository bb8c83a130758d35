"""Finds the reader for a source, from its content."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ..errors import InvalidInputError, NotFoundError
from ..storage.names import SPLITS
from .assemble.bundle import read_bundle
from .assemble.columns import looks_like_edges
from .assemble.dataset import Dataset
from .assemble.joining import Item
from .base import limits
from .base.lazy import LazyArray
from .base.words import role_of
from .base.work import Work
from .datasets import graphbolt, graphsage, graphsaint, hgb, igb, ogb, planetoid, reddit
from .formats import npy
from .formats.arrow import ParquetSheet
from .formats.lines import text_encoding
from .formats.objects import flatten, is_pyg, read_pt
from .formats.safetensors import read_safetensors
from .formats.sheet import Sheet
from .formats.sparse import Sparse, gather_sparse
from .formats.text import TextSheet
from .sources import download
from .sources.files import File, Folder, open_directory, open_tar, open_zip

# Each has MARKER, a pattern for the files that give the layout away, whose one group is their common prefix.
_LAYOUTS: list[Any] = [planetoid, ogb, igb, hgb, graphsage, graphsaint, reddit, graphbolt]

_ARRAY_ENDINGS = r"npy|npz|pt|pth|safetensors|parquet|pq"
_TABLE_ENDINGS = r"csv|tsv|txt|tab|dat|edges|edgelist|el|cites|content|bin|raw"
_DATA_FILE = re.compile(rf"(?si)(.+?)\.(?:({_ARRAY_ENDINGS})|({_TABLE_ENDINGS}))(?:\.(?:gz|bz2|xz))?")
_ROLE_ENDINGS = {"edges": "edge_index", "edgelist": "edge_index", "cites": "edge_index", "content": "x"}
_LEGACY_TORCH = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46"


def _open(file: File) -> Mapping[str, Item] | Folder:
    """The arrays in a file, where a lone one has the empty name, or the files in an archive."""
    work = file.work
    is_declared_raw = work.dim is not None and work.dtype is not None
    if not (is_declared_raw and file.origin.lower().endswith((".bin", ".raw"))):
        file = file.decompressed()
    head = file.head(512)
    if not head:
        raise InvalidInputError(f"{file.origin} is empty")
    if head.startswith(npy.MAGIC):
        return {"": npy.read_npy(file)}
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        archive = open_zip(file)
        if archive.match(r"[^/]+/data\.pkl"):
            return read_pt(file)
        if "[Content_Types].xml" in archive or "mimetype" in archive:
            raise InvalidInputError(f"{file.origin} is a spreadsheet or document; save it as CSV")
        is_npz = len(archive.match(r"[^/]+\.npy")) == len(archive.files) and not file.origin.endswith(".zip")
        return gather_sparse(npy.read_npz(archive)) if is_npz or file.origin.endswith(".npz") else archive
    if head[257:262] == b"ustar":
        return open_tar(file)
    if head.startswith(b"PAR1"):
        return {"": ParquetSheet(file)}
    if head.startswith(_LEGACY_TORCH):
        return read_pt(file)
    if head[8:10] == b'{"' and head[5:8] == bytes(3):
        return read_safetensors(file)
    is_named_binary = file.origin.lower().endswith((".npy", ".bin", ".raw"))
    if re.search(r"(?i)\.[ct]sv(\.gz)?$", file.origin) or (not is_named_binary and text_encoding(file) is not None):
        return {"": TextSheet(file)}
    if work.dim is not None and work.dtype is not None:
        return {"": npy.read_raw(file, work.dtype, (work.dim,))}
    if re.match(rb"\x80[\x02-\x05]", head) and not is_named_binary:
        raise InvalidInputError(f"{file.origin} is a pickle, and loading one could run code; save it as .npy or .npz")
    raise InvalidInputError(
        f"{file.origin} has no header that says what it holds; for raw rows pass --dtype and --dim, "
        "such as --dtype float32 --dim 128"
    )


def _role_of_file(name: str) -> str | None:
    """From a name such as `edges.csv`, `git_edges.csv` or `cora.cites`."""
    found = _DATA_FILE.fullmatch(name.rpartition("/")[2])
    if found is None:
        return None
    words = re.split(r"[\W_]+", found[1])
    tails = ("_".join(words[start:]) for start in range(len(words)) if start == 0 or len(words[-1]) > 1)
    return _ROLE_ENDINGS.get((found[3] or "").lower()) or next(filter(None, map(role_of, tails)), None)


def _lone_role(work: Work, origin: str, item: Item) -> str:
    if isinstance(item, Sparse):
        return "edge_index" if item.shape[0] == item.shape[1] and _role_of_file(origin) != "x" else "x"
    role = _role_of_file(origin)
    is_one_column = len(item.kinds) == 1 if isinstance(item, Sheet) else len(item.flat().shape) == 1
    if role and (is_one_column or role not in SPLITS):  # test.csv is more often a trial than a split
        return role
    if isinstance(item, Sheet) and work.features_format is None and looks_like_edges(item):
        return "edge_index"
    if (
        isinstance(item, LazyArray)
        and item.dtype.kind in "iu"
        and len(item.shape) == 2
        and 2 in item.shape
        and not work.name
    ):
        raise InvalidInputError(f"{origin} could hold edges or features; pass it as --edges or --features")
    return "x"


def _read_file(work: Work, file: File, depth: int = 0) -> Dataset:
    content = _open(file)
    if isinstance(content, Folder):
        return _read_folder(work, content, depth)
    return _read_arrays(work, file.origin, dict(content))


def _read_arrays(work: Work, origin: str, items: dict[str, Item]) -> Dataset:
    if len(items) == 1 and not work.keys:
        ((key, item),) = items.items()
        if "/" not in key and role_of(key) is None:
            items = {_lone_role(work, origin, item): item}
    return read_bundle(work, origin, items)


def _read_folder(work: Work, folder: Folder, depth: int = 0) -> Dataset:
    found = {
        (match[1] or "", match[2]): layout for layout in _LAYOUTS for match in folder.match(f"(.*/)?{layout.MARKER}")
    }
    if len(found) > 1:
        names = ", ".join(sorted(root + prefix + "*" for root, prefix in found)[:8])
        raise InvalidInputError(f"{folder.origin} holds several datasets ({names}); import one folder, or name a file")
    for (root, prefix), layout in found.items():
        return _read_layout(work, folder.under(root), layout, prefix)

    common = os.path.commonpath([os.path.dirname(name) for name in folder.files] or [""])
    if not folder.match(r".*/num_nodes\.npy") or not os.path.isdir(folder.origin):  # an export's folders are names
        folder = folder.under(common and common + "/")
    files = [match for match in map(_DATA_FILE.fullmatch, sorted(folder.files)) if match]
    files = [match for match in files if not re.match(r"(?i)readme|licen[cs]e", match[1])]
    archives = folder.match(r".*\.(zip|tar|tar\.gz|tgz)") if os.path.isdir(folder.origin) else []
    if len(files or archives) == 1 and depth < limits.NESTING:
        return _read_file(work, folder.files[(files or archives)[0][0]], depth + 1)
    if archives and not files:
        names = ", ".join(sorted(match[0] for match in archives)[:8])
        raise InvalidInputError(f"{folder.origin} holds several archives ({names}); name one of them")
    return read_bundle(work, folder.origin, _loose_items(work, folder, files))


def _read_layout(work: Work, folder: Folder, layout: Any, prefix: str) -> Dataset:
    if work.name or work.keys:
        raise InvalidInputError(f"--name and --key do not apply to {folder.origin}: its layout fixes the names")
    return layout.read(work, folder, prefix)


def _loose_items(work: Work, folder: Folder, files: list[re.Match[str]]) -> dict[str, Item]:
    """Arrays are taken under any name. Text files are taken where their name says what they hold."""
    items: dict[str, Item] = {}
    roles = [_role_of_file(match[0]) for match in files]
    for match in files:
        file, stem = folder.files[match[0]], unquote(match[1].replace("%/", ""))
        if match[3] and stem not in work.keys.values():
            role = "x" if stem.lower() == "nodes" else _role_of_file(match[0])
            if role is None or "/" in stem:
                work.note(f"skipped {file.origin}: its name does not say what it holds; --key NAME={stem} takes it")
                continue
            stem = role
        elif "/" not in stem and stem not in work.keys.values() and roles.count(role := _role_of_file(match[0])) == 1:
            stem = role if role in ("x", "y", "edge_index") else stem
        content = _open(file)
        if isinstance(content, Folder):
            raise InvalidInputError(f"{file.origin} is an archive of files, not of arrays")
        for key, item in content.items():
            name = stem if len(content) == 1 or not key else key
            if name in items:
                raise InvalidInputError(
                    f"{folder.origin}: two files hold {name}; name them with --edges and --features"
                )
            items[name] = item
    if not items:
        raise InvalidInputError(f"{folder.origin} holds no dataset in a known layout, and no arrays or tables")
    return items


def _given(work: Work, role: str, value: Any) -> Item:
    """The one array that a file or object contributes as `role`."""
    if isinstance(value, str | os.PathLike):
        origin, content = str(value), _open(File.at(work, Path(value)))
        if isinstance(content, Folder) and len(content.files) == 1:
            content = _open(*content.files.values())
    else:
        origin, content = role, flatten(work, value, role)
    if isinstance(content, Folder) or not content:
        raise InvalidInputError(f"{origin} does not hold one array to use as {role}")
    keys = list(content) if len(content) == 1 else [key for key in content if role_of(key) == role_of(role)]
    if len(keys) != 1:
        raise InvalidInputError(f"{origin} holds {', '.join(list(content)[:30])}; give it as SOURCE, with --key")
    return content[keys[0]]


def read_source(work: Work, source: Any) -> Dataset:
    if is_pyg(source):
        return read_bundle(work, "the data", dict(flatten(work, source, "data")))
    if isinstance(source, Mapping):
        items = {str(key): _given(work, str(key), value) for key, value in source.items() if value is not None}
        return read_bundle(work, "the given files", items)
    if not isinstance(source, str | os.PathLike):
        return _read_arrays(work, "the array", {"": _given(work, "the array", source)})

    path = Path(source)
    if not path.exists():
        if str(source).lower() not in download.DATASETS:
            raise NotFoundError(f"{source}: no such file or folder, nor one of {', '.join(download.DATASETS)}")
        path = download.fetch(work, str(source).lower())
    if path.is_dir():
        return _read_folder(work, open_directory(work, path))
    for layout in (planetoid, graphsage):  # several of these datasets may share a folder
        if match := re.fullmatch(layout.MARKER, path.name):
            return _read_layout(work, open_directory(work, path.parent), layout, match[1])
    return _read_file(work, File.at(work, path))
