"""Works out how a text table was saved, from its first lines: delimiter, decimal mark, titles and header."""

from __future__ import annotations

import csv
import re
from collections import Counter
from dataclasses import dataclass

from ...errors import InvalidInputError
from ..base import limits
from ..base.words import FROM, NODE_ID, are_two_kinds, is_column_name, plain_name
from ..sources.files import File
from .kinds import NUMBER, THOUSANDS, Kind, cell_kind, column_kind
from .lines import ENCODING_CURE, STRAY, lines, records
from .sheet import Declared

# A spreadsheet's #N/A or #DIV/0! is a cell, and must not make its line vanish.
MARKED = r'[ \t]*[#%](?!N/A\b|[A-Z/0]{3,6}[!?])[^\v\n]*|"# (?:[^"\n]|"")*"[\t,;|]*'
"""A line that looks like a comment. One whose quotes hold a line break does not."""

_SAMPLE_LINES = 2000
_SAMPLE_CHARS = 1 << 18
_TITLE_LINES = 10
_JODIE = "comma_separated_list_of_features"
_IF_MARKED = "; if its rows start with # or %, pass `comments=False`"
_QUOTED = re.compile(r'"[^"]*"')


@dataclass(frozen=True)
class Dialect:
    delimiter: str  # a space stands for any run of spaces and tabs
    decimal_mark: str | None
    first_line: int  # of the data
    headings: list[str] | None
    header_line: str | None
    kinds: list[Kind]
    rows: list[list[str]]  # the first of the data
    declared: Declared


def blank(delimiters: str) -> str:
    """The pattern of a line with nothing in its cells."""
    between = f"[ \t{re.escape(delimiters)}\x1a]"
    return f'{between}*|""(?:{between}"")+'


def separator_of(delimiter: str) -> str:
    """What parts the cells once a block is tidy."""
    return "\x1f" if delimiter == "::" else delimiter


def tidy(text: str, delimiter: str) -> str:
    """Remove the spaces that would make empty cells or hide quotes from the parser."""
    if delimiter == "::":
        return text.replace(delimiter, separator_of(delimiter))
    if delimiter == " ":
        if "\t" in text or "  " in text:
            text = re.sub(r"[ \t]{2,}|\t", " ", text)
        return text.replace(" \n", "\n").replace("\n ", "\n").strip(" ")
    if '"' in text and ' "' in text:  # the first search is much the faster
        return re.sub(rf'(?m)(^|{re.escape(delimiter)}) +"', r'\1"', text)
    return text


def cells_of(line: str, delimiter: str) -> list[str]:
    line, delimiter = tidy(line, delimiter), separator_of(delimiter)
    try:
        cells = next(csv.reader([line], delimiter=delimiter)) if '"' in line else line.split(delimiter)
    except csv.Error:  # a cell beyond the csv module's size limit, which later checks refuse
        cells = line.split(delimiter)
    return [cell.strip() for cell in cells]


def _delimiter(top: list[str], body: list[str]) -> str:
    bare = [_QUOTED.sub("q", line).strip(" ") for line in body]
    for delimiter in "\t;|,":  # a header knows best, since a cell may hold a list such as Comedy|Drama
        count = Counter(line.count(delimiter) for line in bare).most_common(1)[0][0]
        for cells in (line.split(delimiter) for line in top if count and line.count(delimiter) == count):
            if any(map(is_column_name, cells)) and not any(re.search("[\t;|]|^\\s*\\d", cell) for cell in cells):
                return delimiter
    if all(re.match(r"\w+::", line) and "\t" not in line for line in bare) and not all("," in line for line in bare):
        return "::"  # MovieLens
    for delimiter in "\t;|, ":
        if 2 * sum(delimiter in line.strip("\t") for line in bare) >= len(bare):
            words = [word for line in bare for word in line.split()]
            spaced = any(" " in line.replace(", ", ",").replace(" ,", ",") for line in bare)
            if delimiter in "\t," and spaced and all(map(NUMBER.fullmatch, words)):
                return " "  # numbers between spaces: the commas are decimal, or the tabs only align
            return delimiter
    return "\t" if any("\t" in line for line in bare) else ","


def _sample(file: File) -> tuple[list[tuple[int, str]], list[tuple[int, str]]]:
    """The first lines that are neither blank nor marked as comments, and the marked ones above them; all numbered."""
    kept: list[tuple[int, str]] = []
    comments, kept_chars, skipped_chars = [(0, "")], 0, 0
    is_blank, is_marked = re.compile(blank(",;|")).fullmatch, re.compile(MARKED).fullmatch
    has_comments = file.work.use("comments") is not False
    for number, line in lines(records(file, "\t;|,")):
        if is_blank(line) or (has_comments and is_marked(line)):
            if not kept and not is_blank(line):
                comments.append((number, line))
            skipped_chars += len(line) + 16
        else:
            kept.append((number, line))
            kept_chars += len(line)
        is_enough = len(kept) >= _SAMPLE_LINES or (kept_chars > _SAMPLE_CHARS and len(kept) > 5)
        if is_enough or skipped_chars > limits.HEADER_BYTES:
            break
    if not kept:
        raise InvalidInputError(f"{file.origin} holds no data in its first lines{_IF_MARKED}")
    return kept, comments


def _decimal_mark(delimiter: str, rows: list[list[str]]) -> str | None:
    """None while no number tells."""
    numbers = [cell for cells in rows for cell in cells if NUMBER.fullmatch(cell)]
    commas = sum("," in cell and (delimiter == ";" or not THOUSANDS.fullmatch(cell)) for cell in numbers)
    points = sum("." in cell for cell in numbers)
    return "," if commas >= max(1, points) else "." if points else None


class _Top:
    """Tells titles and the header from data, by comparing a line with the body below it."""

    def __init__(self, file: File, delimiter: str, body: list[list[str]], header: bool | None) -> None:
        self.file, self.delimiter = file, delimiter
        self.header = header if file.work.header is None else file.work.header
        self.width = Counter(sorted(map(len, body), reverse=True)).most_common(1)[0][0]
        if self.width > limits.COLUMNS:
            raise InvalidInputError(f"{file.origin} has {self.width:,} columns; the limit is {limits.COLUMNS:,}")
        self.kinds = self.kinds_of(body)
        self.numeric = [column for column, kind in enumerate(self.kinds) if kind not in ("text", "empty")]

    def is_heading(self, cell: str) -> bool:
        return is_column_name(cell) or plain_name(cell) in self.file.work.headings

    def kinds_of(self, rows: list[list[str]]) -> list[Kind]:
        return [column_kind(cells) for cells in zip(*(row for row in rows if len(row) == self.width), strict=True)]

    def spread(self, cells: list[str]) -> range:
        """The columns that a header's last name stands for, as in JODIE's files. One name less may be a slip."""
        name, columns = plain_name(cells[-1]), range(len(cells) - 1, self.width)
        is_marked = (name == _JODIE and len(columns) > 1) or (name == "features" and len(columns) > 2)
        return columns if is_marked and len(cells) > 1 and set(columns) <= set(self.numeric) else range(0)

    def fitted(self, line: str) -> list[str]:
        """A header's cells, allowing for trailing delimiters and for R, which gives row names no heading."""
        cells = cells_of(line, self.delimiter)
        while len(cells) > self.width and not cells[-1]:
            cells.pop()
        while len(cells) < self.width and set(self.kinds[len(cells) :]) == {"empty"}:
            cells.append("")
        if spread := self.spread(cells):
            cells[-1:] = [f"feature_{number}" for number in range(len(spread))]
        if len(cells) == self.width - 1 > 1 and line.count('"') == 2 * len(cells):
            cells.insert(0, "")
        return cells

    def classify(self, number: int, line: str, below: list[list[str]], header_line: str | None) -> str:
        """One of "title", "header" and "data". `header_line` is the best header above this line."""
        cells = self.fitted(line)
        kinds = list(map(cell_kind, cells))
        worded = [column for column in self.numeric if kinds[column : column + 1] == ["text"]]
        has_numbers = "int" in kinds or "float" in kinds
        is_known = any(map(self.is_heading, cells))
        if line.count('"') % 2:
            return "data"
        if header_line is not None:  # which may turn out to have been a title with the right number of words
            is_better = is_known and not has_numbers and not all(map(is_column_name, self.fitted(header_line)))
            return "header" if len(cells) == self.width and worded and is_better else "data"
        if len(cells) != self.width:
            return "title" if re.search(r"[^\W\d]", line) and (worded or not has_numbers) else "data"
        if self._is_numbered(number, cells):
            return "header"
        if "text" not in kinds:
            return "data"
        if self.width - self.kinds.count("empty") > 1 and sum(map(bool, cells)) == 1:
            return "title"
        if not self.numeric:
            return self._classify_words(number, cells, below)
        if worded and (is_known or not has_numbers or self.header):
            return "header"
        return "title" if self.delimiter == " " and len(worded) > 1 else "data"

    def _is_numbered(self, number: int, cells: list[str]) -> bool:
        """pandas heads unnamed columns 0, 1, 2 and so on."""
        if self.width > 1 and cells[1:] == [str(column) for column in range(self.width - 1)]:
            return not plain_name(cells[0]) or bool(NODE_ID.fullmatch(plain_name(cells[0])))
        if cells != [str(column) for column in range(self.width)] or self.width < 3:
            return False
        return set(self.kinds) == {"float"} or (self.width > 3 and self._ask(number, cells))

    def _classify_words(self, number: int, cells: list[str], below: list[list[str]]) -> str:
        """Where all columns are text, a header shows by its names, and data by coming again. Both or neither: ask."""
        names = list(map(plain_name, cells))
        if all(map(self.is_heading, cells)) and cells in below:
            return "header"  # files joined end to end, or a row just like it: reading the rows tells the user
        is_headed = any(map(self.is_heading, cells)) or are_two_kinds(*[*names, ""][:2])
        is_headed |= any("_" in name and FROM.fullmatch(name) for name in names)
        is_headed |= len(names) > 1 and names[0].endswith("1") and names[1] == names[0][:-1] + "2"  # as user1, user2
        patterns = {re.sub(r"\d+", "0", cell) for row in below for cell in row}
        comes_again = any(re.sub(r"\d+", "0", cell) in patterns for cell in cells if cell)
        if is_headed != comes_again:
            return "header" if is_headed else "data"
        if not is_headed and below and all(map(is_column_name, below[0])):
            return "title"
        return "header" if self._ask(number, cells) else "data"

    def is_commented_header(self, line: str) -> bool:
        """np.savetxt and SNAP put it there. `#name,ana` is as likely a row."""
        cells = self.fitted(line.lstrip("#% \t"))
        is_no_row = self.numeric or line[1:2] == " "
        return len(cells) == self.width and (any if is_no_row else all)(map(is_column_name, cells))

    def require_title(self, number: int, cells: list[str]) -> None:
        """A line of several cells right above the data may be a header or a row that does not fit it."""
        count = sum(map(bool, cells))
        is_prose = self.delimiter == " " and not any("_" in cell or self.is_heading(cell) for cell in cells)
        if count > 1 and not is_prose and self.header is not False:
            raise InvalidInputError(
                f"{self.file.origin}, line {number}: {count} names for the {self.width} columns below; give each "
                "column one, or pass `header=False` to skip the line"
            )

    def _ask(self, number: int, cells: list[str]) -> bool:
        if self.header is None:
            raise InvalidInputError(
                f"{self.file.origin}, line {number}: cannot tell whether {', '.join(cells[:4])[:80]!r} is a header "
                "or data; pass `header=True` or `header=False`"
            )
        return self.header


def _declared(comments: list[str]) -> Declared:
    """Konect's first line, and SNAP's."""
    text = "\n".join(comments)
    is_undirected = re.search(r"(?im)^(% *sym\b|# *undirected graph\b)", text)
    return Declared(is_undirected=bool(is_undirected), is_bipartite=bool(re.search(r"(?m)^% *bip\b", text)))


def _is_count_line(sample: list[tuple[int, str]]) -> bool:
    """word2vec begins with its counts of rows and of values. An id leads each row."""
    counts = re.fullmatch(r"\d+ (\d+) *", sample[0][1])
    return bool(counts and sample[1:] and all(2 < len(line.split()) == int(counts[1]) + 1 for _, line in sample[1:]))


def sniff(file: File, bare: bool, has_header: bool | None) -> Dialect:
    sample, comments = _sample(file)
    facts = _declared([line for _, line in comments])
    top_line = 0  # the last that is above the data
    if not bare and _is_count_line(sample) and "." in sample[1][1]:
        top_line = sample.pop(0)[0]
        file.work.note(f"{file.origin}: read line {top_line} as word2vec's counts, and the first column as ids")
        facts.index_columns, bare = [0], True
    start = min(len(sample) // 2, _TITLE_LINES)
    above, body = [line for _, line in sample[:start]], [line for _, line in sample[start:]]
    declared = re.fullmatch(r'"?sep=(.)"?', sample[0][1], re.IGNORECASE)
    delimiter = declared[1] if declared and declared[1] in "\t;|, " else _delimiter(above, body)
    rows = [(number, cells_of(line, delimiter)) for number, line in sample]
    top = _Top(file, delimiter, [cells for _, cells in rows[-len(body) :]], has_header)

    header_line, misfit, first = None, None, 0
    for first, (number, line) in enumerate(sample[: _TITLE_LINES + 2]):
        below = [cells for _, cells in rows[first + 1 :]]
        role = "data" if bare else top.classify(number, line, below, header_line)
        if role == "data":
            break
        top_line = number
        if role == "header":
            header_line = line
        else:
            misfit = rows[first]
            file.work.note(f"{file.origin}, line {number}: skipped as a title: {line[:60]!r}")
    if role != "data" or (len(sample) == 1 and not bare and all(map(is_column_name, rows[0][1]))):
        raise InvalidInputError(f"{file.origin} holds no data below its header{_IF_MARKED}")

    header = None if header_line is None else top.fitted(header_line)
    facts.vector_columns = top.spread(cells_of(header_line or "", delimiter))
    if header is None and not bare and top.is_commented_header(comments[-1][1]):
        header = top.fitted(comments[-1][1].lstrip("#% \t"))
        top_line = max(top_line, comments[-1][0])
    if header is None and misfit:
        top.require_title(*misfit)
    if header and STRAY in "".join(header):
        raise InvalidInputError(f"{file.origin}, line {top_line}: a byte of the header is not text; {ENCODING_CURE}")
    if file.work.header == (header is not None):
        file.work.use("header")
    data = [cells for _, cells in rows[first:] if len(cells) == top.width]
    mark = _decimal_mark(delimiter, data)
    return Dialect(delimiter, mark, top_line + 1, header, header_line, top.kinds_of(data), data, facts)
