"""CSV and TSV files, parsed by pyarrow a block at a time."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ...errors import InvalidInputError
from ..sources.files import File
from .dialect import MARKED, blank, cells_of, separator_of, sniff, tidy
from .kinds import cell_kind
from .lines import NumberedText, line_count, records
from .sheet import Sheet, Slab, by_column

WIDE_COLUMNS = 200
"""From here on a block is parsed as one long column, since Arrow takes kilobytes and microseconds for each."""
_ROW_END = "\0"
_REPEATED_HEADER_CHARS = 1 << 16  # a longer header is not looked for again


def _has_text(cells: pa.Array) -> bool:
    return pc.any(pc.not_equal(pc.utf8_trim_whitespace(cells), "")).as_py()


class TextSheet(Sheet):
    def __init__(self, file: File, bare: bool = False, header: bool | None = None) -> None:
        """`bare` is for files known to have neither title nor header. `header` settles a doubtful first line."""
        dialect = sniff(file, bare, header)
        self._file = file
        self._dialect = dialect
        super().__init__(file.work, file.origin, dialect.headings, dialect.kinds)
        self.decimal_mark = dialect.decimal_mark
        self.declared = dialect.declared
        self._separator = separator_of(dialect.delimiter)
        top = dialect.header_line or ""  # files joined end to end repeat it
        repeated = [re.escape(top)] if any(map(str.isalpha, top)) and len(top) < _REPEATED_HEADER_CHARS else []
        doubtful = "|".join([*([] if file.work.comments is False else [MARKED]), *repeated]) or "(?!)"
        self._doubtful_line = re.compile(rf"(?m)^(?:{doubtful})$")
        self._blank_line = re.compile(rf"(?m)^(?:{blank(dialect.delimiter)})\n")
        starts = [r"[\n \t,;|:#%\x1a]", '"["#]', *repeated]
        self._odd_start = re.compile(rf"\n(?:{'|'.join(starts)})")  # a far quicker search
        self._numeric = [column for column, kind in enumerate(self.kinds) if kind in ("int", "float", "time")]
        self._skipped_lines = 0

    def sample(self, column: int) -> list[str]:
        return [row[column] for row in self._dialect.rows]

    def _could_be_row(self, line: str) -> bool:
        cells = cells_of(line, self._dialect.delimiter)
        if len(cells) != len(self.kinds) or (len(cells) > 1 and not any(cells[1:])):
            return False
        return all(cell_kind(cells[column]) != "text" for column in self._numeric if column or not self.work.text_ids)

    def _is_row(self, first: int, found: re.Match[str]) -> bool:
        """Of a doubtful line in the block that starts at line `first`. If it could be a row, the user says."""
        line = found[0]
        is_header = line == self._dialect.header_line
        if (self.work.comments and not is_header) or not self._could_be_row(line):
            self._skipped_lines += 1
            return False
        if self._numeric and cells_of(line, self._dialect.delimiter)[0] in ("#", "%"):
            return True  # the mark is a cell of its own, as in a list of tokens
        doubt = "a comment or a row; pass `comments=True` or `comments=False`"
        doubt = "the header again or a row; delete it, or put its cells in quotes" if is_header else doubt
        number = first + found.string.count("\n", 0, found.start())
        raise InvalidInputError(f"{self.origin}, line {number}: {line[:60]!r} could be {doubt}")

    def _rows_of(self, first: int, block: str, filler: str = "") -> str:
        """With `filler` in place of each line that is no row."""
        if not self._odd_start.search("\n" + block):
            return block
        block = self._doubtful_line.sub(lambda found: found[0] if self._is_row(first, found) else "", block)
        return self._blank_line.sub(filler, block)

    def _numbered_rows(self, first: int, block: str) -> Iterator[tuple[int, str]]:
        numbered = enumerate(self._rows_of(first, block, "\n").split("\n"), first)
        return ((number, line) for number, line in numbered if line)

    def _blocks(self) -> Iterator[NumberedText]:
        for first, block in records(self._file, self._dialect.delimiter):
            if first < self._dialect.first_line:
                above = min(self._dialect.first_line - first, block.count("\n"))
                first += above
                block = block.split("\n", above)[-1]
            if block:
                yield NumberedText(first, block)

    def where(self, row: int) -> str:
        for first, block in self._blocks():
            count = line_count(self._rows_of(first, block))
            if row < count:
                number, _ = next(itertools.islice(self._numbered_rows(first, block), row, None))
                return f"{self.origin}, line {number}"
            row -= count
        return self.origin

    def slabs(self, wanted: Sequence[int]) -> Iterator[tuple[int, Slab]]:
        empty = {column for column, kind in enumerate(self.kinds) if kind == "empty" and not self.names[column]}
        parse = self._parse_wide if len(self.kinds) >= WIDE_COLUMNS else self._parse
        skipped = 0
        blocks = self.work.tracked(self._blocks(), self.origin, self._file.known_size, lambda block: len(block.text))
        for first, block in blocks:
            self._skipped_lines = 0
            clean = tidy(self._rows_of(first, block), self._dialect.delimiter)
            skipped += self._skipped_lines
            count = line_count(clean)
            if count:
                slab = parse(clean, count)
                if slab is None or any(map(_has_text, slab(sorted(empty.difference(wanted))))):
                    self._refuse_block(first, block)
                yield count, slab
        if skipped:
            self.work.note(f"{self.origin}: skipped {skipped:,} lines that are comments, or the header again")

    def _columns(self, block: str, width: int) -> list[pa.Array] | None:
        data = block.encode()
        names = [str(column) for column in range(width)]
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(data),
                pyarrow.csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
                pyarrow.csv.ParseOptions(delimiter=self._separator, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
            )
        except pa.ArrowInvalid:
            return None
        return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]

    def _parse(self, block: str, count: int) -> Slab | None:
        columns = self._columns(block, len(self.kinds))
        # An unclosed quote swallows the lines after it.
        if columns is None or len(columns[0]) != count or any("\n" in cells[-1].as_py() for cells in columns):
            return None
        return partial(by_column, columns)

    def _parse_wide(self, block: str, count: int) -> Slab | None:
        separator = self._separator
        width = len(self.kinds) + 1
        columns = self._columns(block.replace("\n", f"\n{_ROW_END}\n").replace(separator, "\n"), 1)
        if columns is None or len(columns[0]) != count * width:
            return None
        (cells,) = columns
        if not pc.all(pc.equal(cells.take(np.arange(1, count + 1) * width - 1), _ROW_END)).as_py():
            return None
        return partial(self._runs, pc.replace_substring(cells, "\n", separator) if '"' in block else cells, count)

    def _runs(self, cells: pa.Array, count: int, wanted: Sequence[int]) -> list[pa.Array]:
        """A column of vectors or dates is a run by itself."""
        starts = np.arange(count)[:, None] * (len(self.kinds) + 1)
        apart = itertools.groupby(wanted, lambda column: column if self.kinds[column] in ("list", "time") else None)
        return [cells.take((starts + list(run)).reshape(-1)) for _, run in apart]

    def _refuse_block(self, first: int, block: str) -> NoReturn:
        for number, line in self._numbered_rows(first, block):
            cells = cells_of(line, self._dialect.delimiter)
            if line.count('"') % 2:
                cause = "a quote is not closed"
            elif len(cells) != len(self.kinds):
                cause = f"{len(cells)} columns, where other lines have {len(self.kinds)}"
            elif any(cell and self.kinds[at] == "empty" and not self.names[at] for at, cell in enumerate(cells)):
                cause = "a value in a column that has no heading and is empty above"
            else:
                continue
            raise InvalidInputError(f"{self.origin}, line {number}: {cause}: {line[:60]!r}")
        raise InvalidInputError(f"{self.origin}: cannot parse the lines from {first} on")
