"""The edge lists that NetworkX writes: two ids and a dictionary, as in `0 1 {'weight': 2.5}`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InvalidInputError
from ..sources.files import File
from .kinds import column_kind
from .lines import blocks
from .sheet import Sheet, Slab, by_column

_LINE = r"^(?P<source>[^\s,]+)[ \t,](?P<target>[^\s,]+)[ \t,](?P<values>\{(?:'.*)?\})\s*$"
_KEY = r"[{ ]'([^']+)': "


def has_dictionaries(head: str) -> bool:
    return bool(re.match(_LINE, re.sub(r"(?m)^#.*\n", "", head).partition("\n")[0]))


class DictionarySheet(Sheet):
    """Each key of the first lines is a column."""

    def __init__(self, file: File) -> None:
        self._file, self.origin = file, file.origin
        _, lines = next(self._lines())
        self._keys = list(dict.fromkeys(re.findall(_KEY, " ".join(lines[:2000].to_pylist()))))
        self._top = [cells.to_pylist() for cells in self._columns(0, lines[:2000])]
        super().__init__(file.work, file.origin, ["source", "target", *self._keys], list(map(column_kind, self._top)))

    def sample(self, column: int) -> list[str]:
        return self._top[column]

    def _lines(self) -> Iterator[tuple[int, pa.Array]]:
        start = 0
        for _, block in blocks(self._file):
            lines = pc.split_pattern(pa.array([block]), "\n").flatten()
            if len(lines := lines.filter(pc.match_substring_regex(lines, r"^\s*[^#\s]"))):
                yield start, lines
            start += len(lines)

    def _columns(self, start: int, lines: pa.Array) -> list[pa.Array]:
        parts = pc.extract_regex(lines, _LINE)
        source, target, values = parts.flatten()
        rest, columns = values, [source, target]
        for key in map(re.escape, self._keys):
            cells = pc.extract_regex(values, rf"[{{ ]'{key}': (?:np\.\w+\()?(?P<v>'[^']*'|\[[^\]]*\]|[^,)}}]*)")
            columns.append(pc.utf8_trim(cells.flatten()[0], "'").fill_null(""))
            rest = pc.replace_substring_regex(rest, f"'{key}': ", "")
        if (row := pc.index(pc.match_substring_regex(rest, _KEY).fill_null(True), True).as_py()) >= 0:
            raise InvalidInputError(
                f"{self.where(start + row)}: {lines[row].as_py()[:60]!r} is not two ids and the keys above; "
                "save the graph with nx.to_pandas_edgelist"
            )
        return columns

    def slabs(self, wanted: Sequence[int]) -> Iterator[tuple[int, Slab]]:
        return ((len(lines), partial(by_column, self._columns(start, lines))) for start, lines in self._lines())
