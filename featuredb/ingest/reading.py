"""From whatever was given as the source to a dataset: files, folders, names and objects."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

from ..errors import InvalidInputError, NotFoundError
from ..storage.names import SPLITS
from .assemble.bundle import read_bundle
from .assemble.dataset import Dataset
from .assemble.recalling import graph_by_headings, type_by_headings
from .assemble.tables import add_described
from .base import limits
from .base.lazy import LazyArray
from .base.manifest import UNFINISHED_FILE, name_of_file
from .base.options import EDGE_ROLES, NODE_ROLES
from .base.urlpath import place_of
from .base.words import role_of
from .base.work import Work
from .datasets import exported, graphbolt, graphsage, hgb, igb, ogb, planetoid, pyg, relational
from .formats.arrow import is_frame
from .formats.detect import Item, open_file, open_one, open_table
from .formats.objects import PygArrays, is_link_split, is_pyg
from .formats.parts import PartFile, PartsSheet, part_files, read_parts, refuse_lake_table, table_folder
from .formats.sheet import Sheet
from .formats.sparse import Sparse
from .schema.edges import looks_like_edges
from .schema.spec import Spec
from .sources import download
from .sources.files import File, Folder, open_directory, open_place, parents

Layout = Callable[[Work, Folder, str], Dataset]
# The files that give each layout away. A pattern's one group is their common prefix.
_LAYOUTS: dict[Layout, str] = {
    planetoid.read: r"(ind\.[^/]+\.)(?:allx|ally|graph|tx|test\.index)",
    ogb.read: r"()raw/(?:(?:edge|num-node-(?:list|dict)|triplet-type-list)\.csv\.gz|(?:data|edge_index_dict)\.npz)",
    igb.read: r"()processed/(?:paper/node_feat|paper_{2,3}cites_{2,3}paper/edge_index)\.npy",
    hgb.read: r"()(?:node|link)\.dat",
    graphsage.read: r"([^/]+-)(?:G|id_map)\.json",
    graphsage.read_graphsaint: r"()(?:adj_full\.npz|role\.json)",
    graphsage.read_dgl_reddit: r"()reddit_(?:self_loop_)?(?:data|graph)\.npz",
    graphbolt.read: r"()(?<!preprocessed/)metadata\.yaml",
}

_ARRAY_ENDINGS = r"npy|npz|pt|pth|safetensors|parquet|pq|mtx|mat"
_TABLE_ENDINGS = r"csv|tsv|txt|tab|dat|edges|edgelist|el|cites|content|bin|raw"
_DATA_FILE = re.compile(rf"(?si)(.+?)\.({_ARRAY_ENDINGS}|{_TABLE_ENDINGS})(?:\.(?:gz|bz2|xz))?")
_ROLE_ENDINGS = {"edges": "edge_index", "edgelist": "edge_index", "cites": "edge_index", "content": "x"}
_EDGES_OR_FEATURES = "could hold edges or features; pass it as `source['edges']` or `source['features']`"
_NAME_THEM = "name them with `source['edges']` and `source['features']`"
_PROSE = r"(?i)(.*/)?(readme|licen[cs]e)"


def _role_of_stem(stem: str) -> str | None:
    words = re.split(r"[\W_]+", stem)
    if stem.lower() == "nodes" or [role_of(word) for word in words[-2:]] == ["x", "y"]:
        return "x"
    tails = ("_".join(words[start:]) for start in range(len(words)) if start == 0 or len(words[-1]) > 1)
    return next(filter(None, map(role_of, tails)), None)


def _role_of_file(name: str) -> str | None:
    """From a name such as `edges.csv`, `git_edges.csv` or `cora.cites`."""
    found = _DATA_FILE.fullmatch(name.rpartition("/")[2])
    if found is None:
        return None
    return _ROLE_ENDINGS.get(found[2].lower()) or _role_of_stem(found[1])


class _FolderEntry(NamedTuple):
    """A data file in a folder; or a folder of one table's parts, which has no ending."""

    stem: str
    ending: str
    role: str | None
    content: File | Folder

    def table(self, work: Work) -> Sheet:
        if isinstance(self.content, File):
            return open_table(self.content)
        return read_parts(work, self.content, open_table)


def _lone_role(work: Work, origin: str, item: Item) -> str:
    role = _role_of_file(origin)
    if work.edges_format or work.columns.keys() & set(EDGE_ROLES) or len(work.node_types or ()) == 3:
        return "edge_index"
    if work.columns.keys() & set(NODE_ROLES):
        return "y" if role == "y" and "features" not in work.columns else "x"
    if work.append and isinstance(item, Sheet) and type_by_headings(work, item):
        return "x"
    if work.append and isinstance(item, Sheet) and item.has_header and not role and graph_by_headings(work, item):
        return "edge_index"
    if isinstance(item, Sparse):
        is_graph = item.shape[0] == item.shape[1] or len(work.node_types or ()) == 2
        return "edge_index" if is_graph and role != "x" else "x"
    if isinstance(item, Sheet) and role is None and work.is_folder(origin):
        role = _role_of_stem(os.path.basename(origin))
    is_one_column = len(item.kinds) == 1 if isinstance(item, Sheet) else len(item.flat().shape) == 1
    if role and (is_one_column or role not in SPLITS):  # test.csv is more often a trial than a split
        return role
    if isinstance(item, Sheet) and not work.described:
        is_edges = work.features_format is None and looks_like_edges(item)
        if is_edges or len(work.node_types or ()) == 2:
            return "edge_index"
        if is_edges is None and not work.name:
            raise InvalidInputError(f"{origin} {_EDGES_OR_FEATURES}")
        if not (work.name or work.features_format):
            work.note(f"read {origin} as the nodes' features; give it as `source['labels']` if it holds those")
    is_whole = isinstance(item, LazyArray) and item.dtype.kind in "iu"
    if isinstance(item, LazyArray) and is_whole and len(item.shape) == 2 and 2 in item.shape and not work.name:
        raise InvalidInputError(f"{origin} {_EDGES_OR_FEATURES}")
    return "x"


def _read_file(work: Work, file: File, depth: int = 0) -> Dataset:
    content = open_file(file)
    if isinstance(content, Folder):
        return _read_folder(work, content, depth)
    if isinstance(content, PygArrays):
        return pyg.read(work, content)
    return _read_arrays(work, file.origin, dict(content))


def _read_arrays(work: Work, origin: str, items: dict[str, Item]) -> Dataset:
    if len(items) == 1 and not work.keys:
        ((key, item),) = items.items()
        dataset = exported.read_sheet(work, item)
        if dataset is not None:
            return dataset
        if "/" not in key and role_of(key) is None:
            items = {_lone_role(work, origin, item): item}
    return read_bundle(work, origin, items)


def _folders_of_parts(folder: Folder) -> list[str]:
    """Those in which every file is a part of one table."""
    homes = {name: table_folder(name) for name in part_files(folder)}
    found = {home for home in homes.values() if home is not None}
    for name, part_home in homes.items():
        if not re.match(_PROSE, name):
            found -= {home for home in parents(name) if home != part_home}
    return sorted(found)


def _some(names: Iterable[str]) -> str:
    return ", ".join(sorted(names)[: limits.LISTED_NAMES])


def _read_folder(work: Work, folder: Folder, depth: int = 0) -> Dataset:
    refuse_lake_table(work, folder)
    for match in folder.match(f"(.*/)?{re.escape(UNFINISHED_FILE)}"):
        raise InvalidInputError(
            f"{folder.origin} holds an export that did not finish, as {match[0]} says; run it again"
        )
    dataset = exported.read_folder(work, folder)
    if dataset is not None:
        return dataset
    found = {}
    for layout, mark in _LAYOUTS.items():
        for match in folder.match(f"(.*/)?{mark}"):
            found[match[1] or "", match[2]] = layout
    if len(found) > 1:
        names = _some(root + prefix + "*" for root, prefix in found)
        raise InvalidInputError(f"{folder.origin} holds several datasets ({names}); import one folder, or name a file")
    for (root, prefix), layout in found.items():
        return _read_layout(work, folder.under(root), layout, prefix)
    for match in folder.match(r"(.*)_graph_indicator\.txt"):
        raise InvalidInputError(
            f"{folder.origin} is a TU dataset, a set of many graphs; to store them as one, pass "
            f"{match[1]}_A.txt as `source['edges']` with `source['labels']` or `source['features']` for the nodes"
        )

    common = os.path.commonpath([os.path.dirname(name) for name in folder.files] or [""])
    common = re.sub(r"(^|/)[^/]+=.*", "", common)  # a partition's folder is a column
    if not folder.match(r".*/num_nodes\.npy") or not work.is_folder(folder.origin):  # an export's folders are names
        folder = folder.under(f"{common}/" if common else "")
    return _read_plain_folder(work, folder, depth)


def _read_plain_folder(work: Work, folder: Folder, depth: int) -> Dataset:
    """One in no known layout, whose files go by their names and endings."""
    homes = _folders_of_parts(folder)
    if homes == [""] and len(folder.files) > 1:
        return _read_arrays(work, folder.origin, {"": read_parts(work, folder, open_table)})
    homes = [home for home in homes if home]
    loose = [name for name in sorted(folder.files) if not name.startswith(tuple(homes)) and not re.match(_PROSE, name)]
    files = [match for match in map(_DATA_FILE.fullmatch, loose) if match]
    archives = folder.match(r".*\.(zip|tar|tar\.gz|tgz)") if work.is_folder(folder.origin) else []
    readable = [match[0] for match in files or archives]
    if not files and not homes and len(archives) > 1:
        raise InvalidInputError(f"{folder.origin} holds several archives ({_some(readable)}); name one of them")
    others = set(loose).difference(readable)
    if others:
        more = f" and {len(others) - limits.LISTED_NAMES:,} more" if len(others) > limits.LISTED_NAMES else ""
        work.note(f"{folder.origin}: skipped {_some(others)}{more}: not an ending of arrays or tables")
    entries = []
    for match in files:
        stem, ending = match.groups()
        entries.append(_FolderEntry(stem, ending.lower(), _role_of_file(match[0]), folder.files[match[0]]))
    for home in homes:
        stem = re.sub(r"(?i)(\.parquet|\.csv)?/$", "", home)
        entries.append(_FolderEntry(stem, "", _role_of_stem(stem), folder.under(home)))
    if _may_be_database(work, entries):
        dataset = relational.read(work, {entry.stem: entry.table(work) for entry in entries})
        if dataset is not None:
            return dataset
    if len(readable) == 1 and not homes and depth < limits.NESTING:
        return _read_file(work, folder.files[readable[0]], depth + 1)
    return read_bundle(work, folder.origin, _loose_items(work, folder.origin, entries))


def _may_be_database(work: Work, entries: list[_FolderEntry]) -> bool:
    """Whether they are all tables, and neither their names nor the options say that they are a graph's."""
    stems = {entry.stem for entry in entries}
    are_tables = all(entry.ending in ("", "parquet", "pq", "csv", "tsv") for entry in entries)
    is_graph = any(_role_of_stem(stem) or "/" in stem for stem in stems)
    is_said = work.name or work.keys or work.columns.keys() - relational.ROLES or work.node_types is not None
    are_related = len(stems) > 1 or bool(work.state.node_types.keys() & stems)
    return are_tables and are_related and len(stems) == len(entries) and not (is_graph or is_said)


def _read_layout(work: Work, folder: Folder, layout: Layout, prefix: str) -> Dataset:
    if work.name or work.keys or work.append:
        raise InvalidInputError(
            f"`name=`, `keys=` and `append=True` do not apply to {folder.origin}: its layout fixes the names"
        )
    dataset = layout(work, folder, prefix)
    dataset.needs_source = True
    return dataset


def _split_edges(origin: str, entries: list[_FolderEntry]) -> Sheet | None:
    """train.txt, valid.txt and test.txt as one table, if they hold edges and no other file does. Takes them out."""
    tables = [entry for entry in entries if re.fullmatch(_TABLE_ENDINGS, entry.ending)]
    found = [entry for role in SPLITS for entry in tables if entry.role == role]
    parts = [PartFile(cast(File, entry.content), {"split": str(entry.role).removesuffix("_idx")}) for entry in found]
    open_part = partial(open_table, header=False)
    has_edges = any(entry.role == "edge_index" for entry in entries)
    if has_edges or len(parts) < 2 or not looks_like_edges(open_part(parts[0].file)):
        return None
    entries[:] = [entry for entry in entries if entry not in found]
    sheet = PartsSheet(origin, parts, open_part)
    sheet.address = None
    sheet.declared.is_benchmark = True
    return sheet


def _loose_items(work: Work, origin: str, entries: list[_FolderEntry]) -> dict[str, Item]:
    """Arrays are taken under any name. Text files and folders of parts need one that says what they hold."""
    edges = _split_edges(origin, entries)
    items: dict[str, Item] = {} if edges is None else {"edge_index": edges}
    roles = [entry.role for entry in entries]
    for stem, ending, role, source in entries:
        name = name_of_file(stem)
        is_kept = name in work.keys.values()
        if re.fullmatch(_ARRAY_ENDINGS, ending):
            is_kept |= "/" in name or roles.count(role) > 1 or role not in ("x", "y", "edge_index")
            is_kept |= name.lower() == "nodes" and ending not in ("parquet", "pq")  # which may as well be their ids
        elif not is_kept and (role is None or "/" in name):
            if work.address_of(source.origin) not in [entry.source for entry in work.described]:
                cure = f"`keys={ {'NAME': name} }` takes it"
                work.note(f"skipped {source.origin}: its name does not say what it holds; {cure}")
            continue
        content = open_file(source) if isinstance(source, File) else {"": read_parts(work, source, open_table)}
        if isinstance(content, Folder):
            raise InvalidInputError(f"{source.origin} is an archive of files, not of arrays")
        for key, item in content.items():
            if not key or len(content) == 1:
                key = name if is_kept else str(role)
            if key in items:
                raise InvalidInputError(f"{origin}: two files hold {key}; {_NAME_THEM}")
            items[key] = item
    if not items:
        raise InvalidInputError(
            f"{origin} holds no dataset in a known layout, and no arrays or tables whose names say what they hold; "
            f"{_NAME_THEM}, or in a `schema=`"
        )
    return items


def _read_published(work: Work, name: str) -> Dataset:
    dataset = _read_folder(work, open_directory(work, download.fetch(work, name)))
    node_count = dataset.counts.get("paper") or dataset.counts.get("") or len(dataset.tables.get("x", ()))
    download.check_counts(name, node_count, sum(len(edges.pairs) for edges in dataset.graphs.values()))
    return dataset


def read_source(work: Work, source: Any) -> Dataset:
    specs = list(source) if isinstance(source, list | tuple) else [source]
    if any(isinstance(spec, Spec) for spec in specs):
        if not all(isinstance(spec, Spec) for spec in specs):
            raise InvalidInputError("a list of sources holds only Nodes and Edges, histories and tasks")
        dataset = Dataset()
        add_described(work, dataset, specs)
        return dataset
    if is_pyg(source):
        return pyg.read(work, PygArrays(work, source, "data"))
    if is_link_split(source):
        return pyg.read(work, PygArrays(work, source[0], "data", tuple(source[1:])))
    if isinstance(source, Mapping):
        items = {str(key): open_one(work, value, str(key)) for key, value in source.items() if value is not None}
        return read_bundle(work, "the given files", items)
    if not isinstance(source, str | os.PathLike):
        name = "the table" if is_frame(source) else "the array"
        return _read_arrays(work, name, {"": open_one(work, source, name)})

    path = place_of(source, "import from")
    if isinstance(path, Path) and not path.exists():
        if str(source).lower() not in download.DATASETS:
            raise NotFoundError(f"{path}: no such file or folder, nor one of {', '.join(download.DATASETS)}")
        return _read_published(work, str(source).lower())
    found = open_place(work, path)
    if isinstance(found, Folder):
        return _read_folder(work, found)
    for layout in (planetoid.read, graphsage.read):  # several of these datasets may share a folder
        match = re.fullmatch(_LAYOUTS[layout], path.name)
        if match and isinstance(path, Path):
            return _read_layout(work, open_directory(work, path.parent), layout, match[1])
    return _read_file(work, found)
