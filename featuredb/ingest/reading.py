"""From whatever was given as the source to a dataset: files, folders, names and objects."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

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
from .formats.parts import PartsSheet, part_files, read_parts, refuse_lake_table, table_folder
from .formats.sheet import Sheet
from .formats.sparse import Sparse
from .schema.edges import looks_like_edges
from .schema.spec import Spec
from .sources import download
from .sources.files import File, Folder, open_directory, open_place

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
_DATA_FILE = re.compile(rf"(?si)(.+?)\.(?:({_ARRAY_ENDINGS})|({_TABLE_ENDINGS}))(?:\.(?:gz|bz2|xz))?")
_ROLE_ENDINGS = {"edges": "edge_index", "edgelist": "edge_index", "cites": "edge_index", "content": "x"}
_EDGES_OR_FEATURES = "could hold edges or features; pass it as `source['edges']` or `source['features']`"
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
    return found and (_ROLE_ENDINGS.get((found[3] or "").lower()) or _role_of_stem(found[1]))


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
        if (dataset := exported.read_sheet(work, item)) is not None:
            return dataset
        if "/" not in key and role_of(key) is None:
            items = {_lone_role(work, origin, item): item}
    return read_bundle(work, origin, items)


def _folders_of_parts(folder: Folder) -> list[str]:
    """Those in which every file is a part of one table."""
    homes = {name: table_folder(name) for name in part_files(folder)}
    found = {home for home in homes.values() if home is not None}
    for name, own in homes.items():
        if not re.match(_PROSE, name):
            found -= {home for home in _parents(name) if home != own}
    return sorted(found)


def _parents(name: str) -> list[str]:
    return ["", *(name[: slash.end()] for slash in re.finditer("/", name))]


def _read_folder(work: Work, folder: Folder, depth: int = 0) -> Dataset:
    refuse_lake_table(work, folder)
    for match in folder.match(f"(.*/)?{re.escape(UNFINISHED_FILE)}"):
        raise InvalidInputError(
            f"{folder.origin} holds an export that did not finish, as {match[0]} says; run it again"
        )
    if (dataset := exported.read_folder(work, folder)) is not None:
        return dataset
    found = {
        (match[1] or "", match[2]): layout
        for layout, mark in _LAYOUTS.items()
        for match in folder.match(f"(.*/)?{mark}")
    }
    if len(found) > 1:
        names = ", ".join(sorted(root + prefix + "*" for root, prefix in found)[:8])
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
        folder = folder.under(common and common + "/")
    homes = _folders_of_parts(folder)
    if homes == [""] and len(folder.files) > 1:
        return _read_arrays(work, folder.origin, {"": read_parts(work, folder, open_table)})
    homes = [home for home in homes if home]
    loose = [name for name in sorted(folder.files) if not name.startswith(tuple(homes)) and not re.match(_PROSE, name)]
    files = [match for match in map(_DATA_FILE.fullmatch, loose) if match]
    archives = folder.match(r".*\.(zip|tar|tar\.gz|tgz)") if work.is_folder(folder.origin) else []
    if archives and not files and not homes and len(archives) > 1:
        names = ", ".join(sorted(match[0] for match in archives)[:8])
        raise InvalidInputError(f"{folder.origin} holds several archives ({names}); name one of them")
    if others := sorted(set(loose) - {match[0] for match in files or archives}):
        more = f" and {len(others) - 8:,} more" * (len(others) > 8)
        work.note(f"{folder.origin}: skipped {', '.join(others[:8])}{more}: not an ending of arrays or tables")
    if (dataset := relational.read(work, _database_tables(work, folder, files, homes))) is not None:
        return dataset
    if len(files or archives) == 1 and not homes and depth < limits.NESTING:
        return _read_file(work, folder.files[(files or archives)[0][0]], depth + 1)
    return read_bundle(work, folder.origin, _loose_items(work, folder, files, homes))


def _database_tables(work: Work, folder: Folder, files: list[re.Match[str]], homes: list[str]) -> dict[str, Sheet]:
    """By name, if the folder has only tables, and neither their names nor the options say that they are a graph's."""
    stems = [*(match[1] for match in files), *(re.sub(r"(?i)(\.parquet|\.csv)?/$", "", home) for home in homes)]
    are_tables = all((match[2] or match[3]).lower() in ("parquet", "pq", "csv", "tsv") for match in files)
    is_graph = any(_role_of_stem(stem) or "/" in stem for stem in stems)
    is_said = work.name or work.keys or work.columns.keys() - relational.ROLES or work.node_types is not None
    if not are_tables or is_graph or is_said or len(set(stems)) < len(stems):
        return {}
    if len(stems) < 2 and not work.state.node_types.keys() & stems:
        return {}
    sheets = [open_table(folder.files[match[0]]) for match in files]
    sheets += [read_parts(work, folder.under(home), open_table) for home in homes]
    return dict(zip(stems, sheets, strict=True))


def _read_layout(work: Work, folder: Folder, layout: Layout, prefix: str) -> Dataset:
    if work.name or work.keys or work.append:
        raise InvalidInputError(
            f"`name=`, `keys=` and `append=True` do not apply to {folder.origin}: its layout fixes the names"
        )
    dataset = layout(work, folder, prefix)
    dataset.needs_source = True
    return dataset


def _split_edges(folder: Folder, files: list[re.Match[str]]) -> Sheet | None:
    """train.txt, valid.txt and test.txt as one table, if they hold edges and no other file does."""
    roles = {match[0]: _role_of_file(match[0]) for match in files}
    names = [match[0] for role in SPLITS for match in files if roles[match[0]] == role and match[3]]
    if "edge_index" in roles.values() or len(names) < 2:
        return None
    open_part = partial(open_table, header=False)
    first = open_part(folder.files[names[0]])
    if len(first.kinds) < 2 or not looks_like_edges(first):
        return None
    files[:] = [match for match in files if match[0] not in names]
    parts = [(folder.files[name], {"split": str(roles[name]).removesuffix("_idx")}) for name in names]
    sheet = PartsSheet(folder.origin, parts, open_part)
    sheet.address, sheet.declared.is_benchmark = None, True
    return sheet


def _loose_items(work: Work, folder: Folder, files: list[re.Match[str]], homes: list[str]) -> dict[str, Item]:
    """Arrays are taken under any name. Text files and folders of parts need one that says what they hold."""
    items: dict[str, Item] = {}
    chosen, described = set(work.keys.values()), {entry.source for entry in work.described}

    def add(name: str, item: Item) -> None:
        if name in items:
            raise InvalidInputError(
                f"{folder.origin}: two files hold {name}; name them with `source['edges']` and `source['features']`"
            )
        items[name] = item

    def taken_as(stem: str, role: str | None, origin: str) -> str | None:
        if stem not in chosen and (role is None or "/" in stem):
            if work.address_of(origin) not in described:
                work.note(f"skipped {origin}: its name does not say what it holds; `keys={ {'NAME': stem} }` takes it")
            return None
        return stem if stem in chosen else role

    if (edges := _split_edges(folder, files)) is not None:
        add("edge_index", edges)
    for home in homes:
        stem = re.sub(r"(?i)(\.parquet|\.csv)?/$", "", home)
        if name := taken_as(stem, _role_of_stem(stem), f"{folder.origin}/{home[:-1]}"):
            add(name, read_parts(work, folder.under(home), open_table))
    roles = [_role_of_file(match[0]) for match in files]
    for match, role in zip(files, roles, strict=True):
        file, stem = folder.files[match[0]], name_of_file(match[1])
        if match[3]:
            if (stem := taken_as(stem, role, file.origin) or "") == "":
                continue
        elif "/" not in stem and stem not in chosen and roles.count(role) == 1 and role in ("x", "y", "edge_index"):
            is_array_of_nodes = stem.lower() == "nodes" and match[2].lower() not in ("parquet", "pq")
            stem = stem if is_array_of_nodes else role
        content = open_file(file)
        if isinstance(content, Folder):
            raise InvalidInputError(f"{file.origin} is an archive of files, not of arrays")
        for key, item in content.items():
            add(stem if len(content) == 1 or not key else key, item)
    if not items:
        raise InvalidInputError(
            f"{folder.origin} holds no dataset in a known layout, and no arrays or tables whose names say what they "
            "hold; name them with `source['edges']` and `source['features']`, or in a `schema=`"
        )
    return items


def read_source(work: Work, source: Any) -> Dataset:
    specs = list(source) if isinstance(source, list | tuple) else [source]
    if any(isinstance(spec, Spec) for spec in specs):
        if not all(isinstance(spec, Spec) for spec in specs):
            raise InvalidInputError("a list of sources holds only Nodes and Edges, histories and tasks")
        add_described(work, dataset := Dataset(), specs)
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
        dataset = _read_folder(work, open_directory(work, download.fetch(work, str(source).lower())))
        node_count = dataset.counts.get("paper") or dataset.counts.get("") or len(dataset.tables.get("x", ()))
        download.check_counts(str(source).lower(), node_count, sum(len(own.pairs) for own in dataset.graphs.values()))
        return dataset
    found = open_place(work, path)
    if isinstance(found, Folder):
        return _read_folder(work, found)
    for layout in (planetoid.read, graphsage.read):  # several of these datasets may share a folder
        match = re.fullmatch(_LAYOUTS[layout], path.name)
        if match and isinstance(path, Path):
            return _read_layout(work, open_directory(work, path.parent), layout, match[1])
    return _read_file(work, found)
