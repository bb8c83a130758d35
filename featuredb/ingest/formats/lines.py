"""Text files as blocks of whole lines, whatever their encoding and line ends."""

from __future__ import annotations

import codecs
import io
import json
import re
import unicodedata
from collections.abc import Iterator

import numpy as np

from ...errors import InvalidInputError
from ..base import limits
from ..sources.files import File

BLOCK_CHARS = 4 << 20
BREAK = "\v"
"""Stands for a line break inside a quoted cell."""
STRAY = "\ufdd0"
"""Stands for bytes that the encoding lacks, which are a fault only in a cell that is used. No text has this code."""
ENCODING_CURE = "name the file's encoding, as in `encoding='cp1252'` for Excel on Windows"

codecs.register_error("featuredb.stray", lambda error: (STRAY, error.end))


def _encoding(file: File) -> str:
    """UTF-8, unless the first bytes have the marks of UTF-16 or UTF-32."""
    return file.work.use("encoding") or json.detect_encoding(file.head(4))


def is_text(file: File) -> bool:
    return not re.search(r"[\x00-\x08\x0e-\x19\x1c-\x1f]", file.head(4096).decode(_encoding(file), "replace"))


def blocks(file: File) -> Iterator[tuple[int, str]]:
    """Yield (number of the first line, text). Every line ends in a bare line feed."""
    if not is_text(file):
        raise InvalidInputError(f"{file.origin} is not a text file: it starts with NUL or other control bytes")
    line, encoding = 1, _encoding(file)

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
            yield line, block if block.endswith("\n") else block + "\n"
            line += line_count(block)


def line_count(block: str) -> int:
    """Several times as fast as `str.count`."""
    return int(np.count_nonzero(np.frombuffer(block.encode(), np.uint8) == ord("\n")))


def _has_open_quote(block: str) -> bool:
    data = np.frombuffer(block.encode(), np.uint8)
    return bool((np.logical_xor.accumulate(data == ord('"')) & (data == ord("\n"))).any())


def records(file: File, delimiters: str) -> Iterator[tuple[int, str]]:
    """Blocks in which each record is one line. Empty lines follow one that took several, so that the numbers hold."""
    edge = rf"[^\n{re.escape(delimiters)}]"
    opened = rf'(?<!{edge})"[^"]*(?:""[^"]*)*'
    record = re.compile(rf'[#%] .*\n|(?:[^"\n]+|{opened}"(?!{edge})|(?P<open>{opened}\Z)|")*(?:\n|\Z)')
    escaped = re.compile(rf'{opened}\\"(?:(?!"){edge}|"(?!{edge}))')
    held, held_from = "", 0

    def joined(found: re.Match[str]) -> str:
        nonlocal held
        if found["open"]:
            held = found[0]
            return ""
        breaks = found[0].count("\n") - 1
        return found[0].replace("\n", BREAK, breaks) + "\n" * breaks if breaks > 0 else found[0]

    for first, block in blocks(file):
        if held:
            first, block, held = held_from, held + block, ""
        if "\\" in block and '\\"' in block and (found := escaped.search(block)):
            raise InvalidInputError(
                f"{file.origin}, line {first + block.count(chr(10), 0, found.end())}: a backslash escapes a quote, as "
                "Spark does by default; save the file with doubled quotes (in Spark, escape='\"'), or as Parquet"
            )
        if '"' in block and _has_open_quote(block):
            block = record.sub(joined, block)
            held_from = first + block.count("\n")
            if len(held) > limits.LINE_CHARS:
                block, held = block + held, ""
        if block:
            yield first, block
    if held:  # a quote that never closes, which the parser reports
        yield held_from, held


def lines(text: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Numbered lines, one at a time: for the top of a file and for finding a fault."""
    for first, block in text:
        yield from enumerate((found[0][:-1] for found in re.finditer(r".*\n", block)), first)
