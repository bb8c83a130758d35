"""CSV and TSV files, parsed by pyarrow a block at a time."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ...errors import InvalidInputError
from ..base.lazy import INT64
from ..sources.files import File
from .dialect import BLANK, COMMENT, cells_of, sniff, tidy
from .lines import blocks
from .sheet import TEXT, Sheet


class TextSheet(Sheet):
    def __init__(self, file: File, bare: bool = False) -> None:
        self.work, self.origin, self._file = file.work, file.origin, file
        self._dialect = dialect = sniff(file, bare)
        self.names, self.kinds, self.decimal_mark = dialect.names, dialect.kinds, dialect.decimal_mark
        skipped = [BLANK, COMMENT]
        if dialect.header_line and any(map(str.isalpha, dialect.header_line)):  # files joined end to end repeat it
            skipped.append(re.escape(dialect.header_line))
        self._skipped = re.compile(rf"(?m)^(?:{'|'.join(skipped)})\n")

    def _data_lines(self, first: int, block: str) -> Iterator[tuple[int, str]]:
        numbered = enumerate(block.split("\n")[:-1], first)
        return ((number, line) for number, line in numbered if not self._skipped.match(line + "\n"))

    def _blocks(self) -> Iterator[tuple[int, str]]:
        for first, block in blocks(self._file):
            if first < self._dialect.first_line:
                above = min(self._dialect.first_line - first, block.count("\n"))
                first, block = first + above, block.split("\n", above)[-1]
            if block:
                yield first, block

    def where(self, row: int) -> str:
        for first, block in self._blocks():
            count = self._skipped.sub("", block).count("\n")
            if row < count:
                return f"{self.origin}, line {next(itertools.islice(self._data_lines(first, block), row, None))[0]}"
            row -= count
        return self.origin

    def batches(self, types: dict[int, np.dtype]) -> Iterator[dict[int, pa.Array]]:
        numeric = {c: pa.int64() if dtype == INT64 else pa.float64() for c, dtype in types.items() if dtype != TEXT}
        unused = [column for column, kind in enumerate(self.kinds) if kind == "empty" and column not in types]
        if self.kinds[0] == "text":
            self._refuse_doubtful_comments()
        with self.work.bar(self.origin, self._file.known_size) as bar:
            for first, block in self._blocks():
                # Blank rows and comments fail as numbers, so a block that parses as it is has none.
                table = self._parse(block, numeric) if 0 in numeric else None
                if table is None:
                    clean = tidy(self._skipped.sub("", block), self._dialect.delimiter)
                    if not clean:
                        continue
                    table = self._parse(clean, numeric) or self._parse(clean, {})
                    if table is None:
                        self._refuse_block(first, block)
                for column in unused:
                    if pc.any(pc.not_equal(pc.utf8_trim_whitespace(table[column]), "")).as_py():
                        self._refuse_block(first, block)
                bar.update(len(block))
                yield {column: table[column].combine_chunks() for column in types}

    def _parse(self, block: str, types: dict[int, pa.DataType]) -> pa.Table | None:
        data = block.encode()
        names = [str(column) for column in range(len(self.kinds))]
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(data),
                pyarrow.csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
                pyarrow.csv.ParseOptions(delimiter=self._dialect.delimiter, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(
                    column_types={name: types.get(column, pa.string()) for column, name in enumerate(names)},
                    null_values=[],
                    decimal_point=self.decimal_mark or ".",
                ),
            )
        except pa.ArrowInvalid:
            return None
        # An unclosed quote swallows the lines after it.
        is_whole = '"' not in block or (len(table) == block.count("\n") and not _has_line_feed(table))
        return table if is_whole else None

    def _refuse_block(self, first: int, block: str) -> NoReturn:
        for number, line in self._data_lines(first, block):
            cells = cells_of(line, self._dialect.delimiter)
            if line.count('"') % 2:
                cause = "a quote is not closed on its line"
            elif len(cells) != len(self.kinds):
                cause = f"{len(cells)} columns, where other lines have {len(self.kinds)}"
            elif any(cell and kind == "empty" for cell, kind in zip(cells, self.kinds, strict=True)):
                cause = "a value in a column that has no heading and is empty above"
            else:
                continue
            raise InvalidInputError(f"{self.origin}, line {number}: {cause}: {line[:60]!r}")
        raise InvalidInputError(f"{self.origin}: cannot parse the lines from {first} on")

    def _refuse_doubtful_comments(self) -> None:
        """Where ids are text, `#python,#rust` may well be data."""
        for first, block in blocks(self._file):
            for found in re.finditer(r"(?m)^[#%]\w.*", block) if "#" in block or "%" in block else ():
                cells = cells_of(found[0], self._dialect.delimiter)
                if len(cells) != len(self.kinds):
                    continue
                number = first + block.count("\n", 0, found.start())
                if self.names is None or number >= self._dialect.first_line:
                    raise InvalidInputError(
                        f"{self.origin}, line {number}: {found[0][:60]!r} could be a comment or data; "
                        f"put the id in quotes, or a space after the {found[0][0]}"
                    )


def _has_line_feed(table: pa.Table) -> bool:
    last = table.slice(len(table) - 1)
    return any(isinstance(value, str) and "\n" in value for value in (column[0].as_py() for column in last.columns))
