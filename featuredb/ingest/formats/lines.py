"""Text files as blocks of whole lines, whatever their encoding and line ends."""

from __future__ import annotations

import codecs
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...errors import InvalidInputError
from ..base import limits
from ..sources.files import File

BLOCK_CHARS = 4 << 20
_PROBE_BYTES = 4096  # in which a binary file shows a control byte
BREAK = "\v"
"""Stands for a line break inside a quoted cell."""
STRAY = "\ufdd0"
"""Stands for bytes that the encoding lacks, which are a fault only in a cell that is used. No text has this code."""
_ESCAPED = r'[^"\\]*(?:\\[\s\S][^"\\]*)*'  # what stands between a cell's quotes, where backslashes escape
ENCODING_CURE = "name the file's encoding, as in `encoding='cp1252'` for Excel on Windows"

codecs.register_error("featuredb.stray", lambda error: (STRAY, error.end))


class NumberedText(NamedTuple):
    """A line, or a block of lines with the number of its first."""

    number: int
    text: str


def _encoding(file: File) -> str:
    """UTF-8, unless the first bytes have the marks of UTF-16 or UTF-32."""
    return file.work.use("encoding") or json.detect_encoding(file.head(4))


def is_text(file: File) -> bool:
    return not re.search(r"[\x00-\x08\x0e-\x19\x1c-\x1f]", file.head(_PROBE_BYTES).decode(_encoding(file), "replace"))


def blocks(file: File) -> Iterator[NumberedText]:
    """Every line ends in a bare line feed."""
    if not is_text(file):
        raise InvalidInputError(f"{file.origin} is not a text file: it starts with NUL or other control bytes")
    line = 1
    encoding = _encoding(file)

    def refuse(at: int, cause: str) -> InvalidInputError:
        return InvalidInputError(f"{file.origin}, line {line + block.count(chr(10), 0, at)}: {cause}")

    with file.open() as stream, io.TextIOWrapper(stream, encoding, "featuredb.stray") as text:
        while block := text.read(BLOCK_CHARS):
            block += text.readline(limits.LINE_CHARS + 1)
            if len(block) - block.rfind("\n", 0, -1) - 2 > limits.LINE_CHARS:
                raise refuse(-1, f"the line is over the limit of {limits.LINE_CHARS:,} characters")
            if "\0" in block:
                raise refuse(block.index("\0"), "a NUL byte; the file is damaged or unfinished")
            if not block.isascii():  # names that look the same are made the same
                block = unicodedata.normalize("NFC", block).replace("\ufeff", "").replace("\xa0", " ")
            yield NumberedText(line, block if block.endswith("\n") else block + "\n")
            line += line_count(block)


def line_count(block: str) -> int:
    """Several times as fast as `str.count`."""
    return int(np.count_nonzero(np.frombuffer(block.encode(), np.uint8) == ord("\n")))


def _has_open_quote(block: str) -> bool:
    data = np.frombuffer(block.encode(), np.uint8)
    return bool((np.logical_xor.accumulate(data == ord('"')) & (data == ord("\n"))).any())


def _has_backslash_quotes(block: str, edge: str) -> bool:
    """Spark escapes a quote by a backslash where others double it. The right rule leaves fewer quotes outside cells."""
    bodies = r'[^"]*(?:""[^"]*)*', _ESCAPED
    doubled, escaped = (re.sub(rf'(?<!{edge})"{body}"(?!{edge})', "", block).count('"') for body in bodies)
    return escaped < doubled


def _with_doubled_quotes(block: str) -> str:
    def cell(found: re.Match[str]) -> str:
        return re.sub(r'\\([\\"])', lambda escape: '""' if escape[1] == '"' else "\\", found[0])

    return re.sub(rf'"{_ESCAPED}(?:"|\Z)', cell, block)


def records(file: File, delimiters: str) -> Iterator[NumberedText]:
    """Blocks in which each record is one line. Empty lines follow one that took several, so that the numbers hold."""
    edge = rf"[^\n{re.escape(delimiters)}]"
    opened = rf'(?<!{edge})"[^"]*(?:""[^"]*)*'
    record = re.compile(rf'[#%] .*\n|(?:[^"\n]+|{opened}"(?!{edge})|(?P<open>{opened}\Z)|")*(?:\n|\Z)')
    held = ""  # a record whose quote is still open where its block ends
    held_from = 0
    is_escaped = has_kept_backslashes = False

    def joined(found: re.Match[str]) -> str:
        nonlocal held
        if found["open"]:
            held = found[0]
            return ""
        breaks = found[0].count("\n") - 1
        return found[0].replace("\n", BREAK, breaks) + "\n" * breaks if breaks > 0 else found[0]

    for first, block in blocks(file):
        opening = '"' if held else ""  # of the cell that the last block ended in
        if not is_escaped and "\\" in block:
            is_escaped = '\\"' in block and _has_backslash_quotes(opening + block, edge)
            if is_escaped and has_kept_backslashes:
                raise InvalidInputError(
                    f"{file.origin}: backslashes escape quotes from line {first} on, as in Spark, but were read as "
                    "text above; save the file with doubled quotes (in Spark, escape='\"'), or as Parquet"
                )
            has_kept_backslashes |= '"' in block and "\\\\" in block
        if is_escaped:
            file.work.note(f"{file.origin}: read backslashes inside quotes as escapes, as Spark writes them")
            block = _with_doubled_quotes(opening + block).removeprefix(opening)
        if held:
            first = held_from
            block = held + block
            held = ""
        if '"' in block and _has_open_quote(block):
            block = record.sub(joined, block)
            held_from = first + block.count("\n")
            if len(held) > limits.LINE_CHARS:
                block += held
                held = ""
        if block:
            yield NumberedText(first, block)
    if held:  # a quote that never closes, which the parser reports
        yield NumberedText(held_from, held)


def lines(text: Iterator[NumberedText]) -> Iterator[tuple[int, str]]:
    """Numbered lines, one at a time: for the top of a file and for finding a fault."""
    for first, block in text:
        yield from enumerate((found[0][:-1] for found in re.finditer(r".*\n", block)), first)
