"""One table in many files, as Spark, Dask and DuckDB write it."""

from __future__ import annotations

import bisect
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from ...errors import InvalidInputError
from ..base import limits
from ..base.work import Work
from ..sources.files import File, Folder
from .kinds import column_kind, widest
from .sheet import Sheet, Slab

_PART = re.compile(r"(?i)(part|data|chunk|shard)[-_.]?\d.*|[0-9a-f]{32}-\d+\..*|\d+(_\d+)*\..*|.*-\d+-of-\d+.*")
_TABLE = re.compile(r"(?i).*\.(parquet|pq|csv|tsv)(\.(gz|bz2|xz))?|part-\d+")
_NULL_PARTITIONS = ("__HIVE_DEFAULT_PARTITION__", "NULL")
# What gives each away: among a folder's files, and in a folder above it.
_LAKES = {
    "Delta": (r"_delta_log/.*", "_delta_log"),
    "Hudi": (r"\.hoodie/.*", ".hoodie"),
    "Iceberg": (r"metadata/[^/]*\.metadata\.json(\.gz)?", "metadata/*.metadata.json*"),
}
_LAKE_DEPTH = 3  # folders of partitions
_SORTED_DIGITS = 24  # numbers in names are padded to so many, to sort as text


class PartFile(NamedTuple):
    file: File
    keys: dict[str, str]  # the values that all of its rows have in further columns


def part_files(folder: Folder) -> list[str]:
    """In the order of their numbers. Writers keep their own records under names that begin with an underscore."""
    names = [name for name in folder.files if not re.search(r"(^|/)_", name)]
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(_SORTED_DIGITS), name))


def table_folder(name: str) -> str | None:
    """The folder, with its slash, of the table that this file looks like a part of."""
    head, leaf = re.fullmatch(r"(?s)((?:[^/=]+/)*)(?:[^/]+=[^/]*/)*(.*)", name).groups()  # type: ignore[union-attr]
    is_part = _PART.fullmatch(leaf) or head + leaf != name or head.lower().endswith((".parquet/", ".csv/"))
    return head if is_part and _TABLE.fullmatch(leaf) else None


def refuse_lake_table(work: Work, folder: Folder) -> None:
    """Also one that the folder is only a part of."""
    above = list(Path(folder.origin).absolute().parents)[:_LAKE_DEPTH] if os.path.isdir(folder.origin) else []
    place = work.url_folders.get(folder.origin)
    for layout, (pattern, mark) in _LAKES.items():
        is_inside = place.has_above(mark, _LAKE_DEPTH) if place else any(any(path.glob(mark)) for path in above)
        if is_inside or folder.match(f"(.*/)?{pattern}"):
            raise InvalidInputError(
                f"{folder.origin} is in the layout of {layout}, which keeps outdated files; read the table with its "
                "own library, and pass that or save it as Parquet"
            )


def _partition(name: str) -> dict[str, str]:
    pairs = re.findall(r"([^/=]+)=([^/]*)/", name)
    return {key: "" if value in _NULL_PARTITIONS else unquote(value) for key, value in pairs}


def read_parts(work: Work, folder: Folder, open_part: Callable[[File], Sheet]) -> Sheet:
    refuse_lake_table(work, folder)
    names = [name for name in part_files(folder) if folder.files[name].known_size]
    strays = [name for name in names if not _TABLE.fullmatch(name.rpartition("/")[2])]
    if strays:
        work.note(f"{folder.origin}: skipped {', '.join(strays[: limits.LISTED_NAMES])}: not Parquet or CSV")
    parts = [PartFile(folder.files[name], _partition(name)) for name in names if name not in strays]
    if not parts:
        raise InvalidInputError(f"{folder.origin} holds no Parquet or CSV files")
    return PartsSheet(folder.origin, parts, open_part)


class PartsSheet(Sheet):
    """Parts are opened as they are read, so that memory does not grow with their number."""

    def __init__(self, origin: str, parts: list[PartFile], open_part: Callable[[File], Sheet]) -> None:
        self._parts = parts
        self._open = open_part
        self._starts: list[int] = []  # the first row of each part that has been reached
        sheets = (open_part(part.file) for part in parts)
        first = next((sheet for sheet in sheets if sheet.row_count(1)), None) or open_part(parts[0].file)
        self._first = first
        added = [key for key in parts[0].keys if key not in first.headings]
        kinds = list(first.kinds)
        for file, keys in parts:
            if keys.keys() != parts[0].keys.keys():
                raise InvalidInputError(f"{file.origin} and {parts[0].file.origin} are not in folders of the same keys")
            sheet = open_part(file)
            kinds = [widest([kind, sheet.kinds[at]]) for kind, at in zip(kinds, self._places(sheet), strict=True)]
        kinds += [column_kind([part.keys[key] for part in parts]) for key in added]
        super().__init__(first.work, origin, first.headings + added, kinds)
        self.has_header = first.has_header
        self.declared = first.declared
        self.decimal_mark = first.decimal_mark

    def _places(self, sheet: Sheet) -> Sequence[int]:
        """Where this part has the first one's columns."""
        expected = self._first.names
        if sheet.names == expected:
            return range(len(expected))
        places = {name: column for column, name in enumerate(sheet.names)}
        if sorted(sheet.names) != sorted(expected) or len(places) < len(expected):
            odd = ", ".join(sorted(set(expected) ^ places.keys())[: limits.LISTED_NAMES]) or "number"
            raise InvalidInputError(f"{sheet.origin} and {self._first.origin} differ in their columns: {odd}")
        return [places[name] for name in expected]

    def sample(self, column: int) -> list[str]:
        if column < len(self._first.kinds):
            return self._first.sample(column)
        return [part.keys[self.headings[column]] for part in self._parts]

    def float_dtype(self, columns: Sequence[int]) -> np.dtype | None:
        return self._first.float_dtype(columns) if max(columns, default=0) < len(self._first.kinds) else None

    def where(self, row: int) -> str:
        if not self._starts:
            return self.origin
        part = bisect.bisect_right(self._starts, row) - 1
        return self._open(self._parts[part].file).where(row - self._starts[part])

    def slabs(self, wanted: Sequence[int]) -> Iterator[tuple[int, Slab]]:
        start = 0
        for number, (file, keys) in enumerate(self._parts):
            self._starts[number : number + 1] = [start]
            sheet = self._open(file)
            places = self._places(sheet)
            self.decimal_mark = sheet.decimal_mark
            for count, slab in sheet.slabs([places[column] for column in wanted if column < len(places)] or [0]):
                yield count, partial(self._cells, slab, places, keys, count)
                start += count

    def _cells(self, slab: Slab, places: Sequence[int], keys: dict, count: int, wanted: Sequence[int]) -> list:
        runs = []
        for is_in_file, columns in itertools.groupby(wanted, lambda column: column < len(places)):
            if is_in_file:
                runs += slab([places[column] for column in columns])
            else:
                runs += [pa.repeat(keys[self.headings[column]], count) for column in columns]
        return runs
