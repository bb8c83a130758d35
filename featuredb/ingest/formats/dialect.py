"""Works out how a text table was saved, from its first lines: delimiter, decimal mark, titles and header."""

from __future__ import annotations

import csv
import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from ...errors import InvalidInputError
from ..base import limits
from ..base.words import FROM, NODE_ID, are_two_kinds, is_column_name, plain_name
from ..sources.files import File
from .kinds import NUMBER, THOUSANDS, Kind, cell_kind, column_kind
from .lines import ENCODING_CURE, STRAY, NumberedText, lines, records
from .sheet import Declared

# A spreadsheet's #N/A or #DIV/0! is a cell, and must not make its line vanish.
MARKED = r'[ \t]*[#%](?!N/A\b|[A-Z/0]{3,6}[!?])[^\v\n]*|"# (?:[^"\n]|"")*"[\t,;|]*'
"""A line that looks like a comment. One whose quotes hold a line break does not."""

_SAMPLE_LINES = 2000
_SAMPLE_CHARS = 1 << 18
_LEAST_SAMPLE_LINES = 6  # however long they are
_SKIPPED_LINE_CHARS = 16  # what a skipped line counts for beside its text, so that empty ones reach the limit too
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
    line = tidy(line, delimiter)
    delimiter = separator_of(delimiter)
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


def _sample(file: File) -> tuple[list[NumberedText], list[NumberedText]]:
    """The first lines that are neither blank nor marked as comments, and the marked ones above them."""
    kept: list[NumberedText] = []
    comments = [NumberedText(0, "")]
    kept_chars = skipped_chars = 0
    is_blank = re.compile(blank(",;|")).fullmatch
    is_marked = re.compile(MARKED).fullmatch
    has_comments = file.work.use("comments") is not False
    for number, line in lines(records(file, "\t;|,")):
        if is_blank(line) or (has_comments and is_marked(line)):
            if not kept and not is_blank(line):
                comments.append(NumberedText(number, line))
            skipped_chars += len(line) + _SKIPPED_LINE_CHARS
        else:
            kept.append(NumberedText(number, line))
            kept_chars += len(line)
        is_enough = len(kept) >= _SAMPLE_LINES or (kept_chars > _SAMPLE_CHARS and len(kept) >= _LEAST_SAMPLE_LINES)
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
    if commas >= max(1, points):
        return ","
    return "." if points else None


class _AboveData(NamedTuple):
    """What the first lines of a sample turned out to be."""

    line_count: int  # of titles and headers
    header_line: str | None
    last_title: NumberedText | None


class _Top:
    """Tells titles and the header from data, by comparing a line with the body below it."""

    def __init__(self, file: File, delimiter: str, body: list[list[str]], header: bool | None) -> None:
        self.file = file
        self.delimiter = delimiter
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
        name = plain_name(cells[-1])
        columns = range(len(cells) - 1, self.width)
        is_marked = (name == _JODIE and len(columns) > 1) or (name == "features" and len(columns) > 2)
        return columns if is_marked and len(cells) > 1 and set(columns) <= set(self.numeric) else range(0)

    def fitted(self, line: str) -> list[str]:
        """A header's cells, allowing for trailing delimiters and for R, which gives row names no heading."""
        cells = cells_of(line, self.delimiter)
        while len(cells) > self.width and not cells[-1]:
            cells.pop()
        while len(cells) < self.width and set(self.kinds[len(cells) :]) == {"empty"}:
            cells.append("")
        spread = self.spread(cells)
        if spread:
            cells[-1:] = [f"feature_{number}" for number in range(len(spread))]
        if len(cells) == self.width - 1 > 1 and line.count('"') == 2 * len(cells):
            cells.insert(0, "")
        return cells

    def above_data(self, sample: list[NumberedText], rows: list[list[str]]) -> _AboveData | None:
        """`rows` are the cells of the sample's lines. None if no data comes."""
        header_line = last_title = None
        for index, line in enumerate(sample[: _TITLE_LINES + 2]):
            role = self._classify(line.number, line.text, rows[index + 1 :], header_line)
            if role == "data":
                return _AboveData(index, header_line, last_title)
            if role == "header":
                header_line = line.text
            else:
                last_title = line
                self.file.work.note(f"{self.file.origin}, line {line.number}: skipped as a title: {line.text[:60]!r}")
        return None

    def _classify(self, number: int, line: str, below: list[list[str]], header_line: str | None) -> str:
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
        is_named = map(is_column_name, cells)
        is_no_row = self.numeric or line[1:2] == " "
        return len(cells) == self.width and (any(is_named) if is_no_row else all(is_named))

    def require_title(self, line: NumberedText) -> None:
        """A line of several cells right above the data may be a header or a row that does not fit it."""
        cells = cells_of(line.text, self.delimiter)
        count = sum(map(bool, cells))
        is_prose = self.delimiter == " " and not any("_" in cell or self.is_heading(cell) for cell in cells)
        if count > 1 and not is_prose and self.header is not False:
            raise InvalidInputError(
                f"{self.file.origin}, line {line.number}: {count} names for the {self.width} columns below; give each "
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


def _is_count_line(sample: list[NumberedText]) -> bool:
    """word2vec begins with its counts of rows and of values. An id leads each row."""
    counts = re.fullmatch(r"\d+ (\d+) *", sample[0].text)
    if not counts or len(sample) < 2:
        return False
    return all(2 < len(line.text.split()) == int(counts[1]) + 1 for line in sample[1:]) and "." in sample[1].text


def sniff(file: File, bare: bool, has_header: bool | None) -> Dialect:
    sample, comments = _sample(file)
    declared = _declared([line.text for line in comments])
    top_line = 0  # the last that is above the data
    if not bare and _is_count_line(sample):
        top_line = sample.pop(0).number
        file.work.note(f"{file.origin}: read line {top_line} as word2vec's counts, and the first column as ids")
        declared.index_columns = [0]
        bare = True
    texts = [line.text for line in sample]
    body_start = min(len(sample) // 2, _TITLE_LINES)
    said = re.fullmatch(r'"?sep=(.)"?', texts[0], re.IGNORECASE)  # Excel's first line
    delimiter = said[1] if said and said[1] in "\t;|, " else _delimiter(texts[:body_start], texts[body_start:])
    rows = [cells_of(text, delimiter) for text in texts]
    top = _Top(file, delimiter, rows[body_start:], has_header)

    above = _AboveData(0, None, None) if bare else top.above_data(sample, rows)
    if above is None or (len(sample) == 1 and not bare and all(map(is_column_name, rows[0]))):
        raise InvalidInputError(f"{file.origin} holds no data below its header{_IF_MARKED}")
    if above.line_count:
        top_line = sample[above.line_count - 1].number

    header = None if above.header_line is None else top.fitted(above.header_line)
    declared.vector_columns = top.spread(cells_of(above.header_line or "", delimiter))
    if header is None and not bare and top.is_commented_header(comments[-1].text):
        header = top.fitted(comments[-1].text.lstrip("#% \t"))
        top_line = max(top_line, comments[-1].number)
    if header is None and above.last_title:
        top.require_title(above.last_title)
    if header and STRAY in "".join(header):
        raise InvalidInputError(f"{file.origin}, line {top_line}: a byte of the header is not text; {ENCODING_CURE}")
    if file.work.header == (header is not None):
        file.work.use("header")
    data = [cells for cells in rows[above.line_count :] if len(cells) == top.width]
    mark = _decimal_mark(delimiter, data)
    return Dialect(delimiter, mark, top_line + 1, header, above.header_line, top.kinds_of(data), data, declared)
