"""Text files as blocks of whole lines, whatever their encoding and line ends."""

from __future__ import annotations

import io
import re
import unicodedata
from collections.abc import Iterator
from weakref import WeakKeyDictionary

import charset_normalizer
import numpy as np

from ...errors import InvalidInputError
from ..base import limits
from ..sources.files import File

BLOCK_CHARS = 4 << 20
BREAK = "\v"
"""Stands for a line break inside a quoted cell."""

# French puts a no-break space between an accent and a closing quote or a dash.
_UTF8_LETTER = re.compile(rb"[\xc2-\xc5\xce-\xd1][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}(?<!\xa0[\xbb\x96\x97])")
_encodings: WeakKeyDictionary[File, str] = WeakKeyDictionary()


def _guess(file: File) -> str:
    """charset-normalizer's choice, from the first lines that are not ASCII.

    It chooses among few encodings and only where the text reads well, since ids are too short to tell one code page
    from another. Anything else fails as UTF-8, with its line. It is not shown lines among which some are UTF-8: it
    would take a Chinese name for Windows-1252.
    """
    evidence, among, chaos = file.head(4096), ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"], 0.2
    if b"\0" not in evidence:
        with file.open() as stream:
            while (block := stream.read(1 << 20)) and block.isascii():
                pass
            odd = [line for line in (block + stream.readline(1 << 20)).splitlines(keepends=True) if not line.isascii()]
        has_utf8 = any(line.decode(errors="ignore").encode() == line for line in odd)
        evidence, among, chaos = b"" if has_utf8 else b"".join(odd), ["cp1252"], 0.05
    best = charset_normalizer.from_bytes(evidence, cp_isolation=among, threshold=chaos).best()
    return best.encoding if best else "utf_8"


def _encoding(file: File) -> str:
    if file not in _encodings:
        _encodings[file] = file.work.use("encoding") or _guess(file)
    return _encodings[file]


def is_text(file: File) -> bool:
    return not re.search(r"[\x00-\x08\x0e-\x19\x1c-\x1f]", file.head(4096).decode(_encoding(file), "replace"))


def blocks(file: File) -> Iterator[tuple[int, str]]:
    """Yield (number of the first line, text). Every line ends in a bare line feed."""
    if not is_text(file):
        raise InvalidInputError(f"{file.origin} is not a text file: it starts with NUL or other control bytes")
    line, encoding = 1, _encoding(file)
    if is_guess := encoding == "cp1252" and not file.work.encoding:
        file.work.note(f"{file.origin} is not UTF-8: read it as Windows-1252; --encoding names another")

    def refuse(at: int, cause: str) -> InvalidInputError:
        return InvalidInputError(f"{file.origin}, line {line + block.count(chr(10), 0, at)}: {cause}")

    with file.open() as stream, io.TextIOWrapper(stream, encoding, "surrogateescape") as text:
        try:
            while block := text.read(BLOCK_CHARS):
                block += text.readline(limits.LINE_CHARS + 1)
                if len(block) - block.rfind("\n", 0, -1) - 2 > limits.LINE_CHARS:
                    raise refuse(-1, f"the line is over the limit of {limits.LINE_CHARS:,} characters")
                if "\0" in block:
                    raise refuse(block.index("\0"), "a NUL byte; the file is damaged or unfinished")
                if not block.isascii():
                    if stray := re.search("[\udc80-\udcff]", block):
                        cure = "mend it, or name the file's encoding, as in --encoding cp1251"
                        raise refuse(stray.start(), f"the byte {ord(stray[0]) & 0xFF:#x} is not {encoding}; {cure}")
                    if is_guess and (garbled := _UTF8_LETTER.search(block.encode(encoding))):
                        raise refuse(
                            garbled.start(), "this line is UTF-8, but another is not; --encoding utf-8 finds that one"
                        )
                    # Names that look the same are made the same.
                    block = unicodedata.normalize("NFC", block).replace("\ufeff", "").replace("\xa0", " ")
                yield line, block if block.endswith("\n") else block + "\n"
                line += block.count("\n")
        except UnicodeError as error:
            raise InvalidInputError(f"{file.origin} is truncated or damaged after line {line} ({error})") from None


def _has_open_quote(block: str) -> bool:
    data = np.frombuffer(block.encode(), np.uint8)
    return bool((np.logical_xor.accumulate(data == ord('"')) & (data == ord("\n"))).any())


def records(file: File, delimiters: str) -> Iterator[tuple[int, str]]:
    """Blocks in which each record is one line. Empty lines follow one that took several, so that the numbers hold."""
    edge = rf"[^\n{re.escape(delimiters)}]"
    opened = rf'(?<!{edge})"[^"]*(?:""[^"]*)*'
    record = re.compile(rf'[#%].*\n|(?:[^"\n]+|{opened}"(?!{edge})|(?P<open>{opened}\Z)|")*(?:\n|\Z)')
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
