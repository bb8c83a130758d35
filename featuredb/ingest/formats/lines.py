"""Text files as blocks of whole lines, whatever their encoding and line ends."""

from __future__ import annotations

import codecs
import io
import re
import unicodedata
from collections.abc import Iterator

from ...errors import InvalidInputError
from ..base import limits
from ..sources.files import File

BLOCK_CHARS = 4 << 20

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def text_encoding(file: File) -> str | None:
    """None where the file is not text."""
    head = file.head(4096)
    encoding = next((name for mark, name in _MARKS if head.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\n" in head:
        for name, high_bytes in [("utf-16-le", head[1::2]), ("utf-16-be", head[::2])]:
            if high_bytes.count(0) > 0.9 * len(high_bytes):
                encoding = name
    return None if re.search(r"[\x00-\x08\x0e-\x19\x1c-\x1f]", head.decode(encoding, "replace")) else encoding


def _repaired(block: str) -> str:
    """Text that is not UTF-8 is nearly always Windows-1252. Names that look the same are made the same."""
    try:
        block.encode()
    except UnicodeEncodeError:
        block = block.encode(errors="surrogateescape").decode("cp1252", "backslashreplace")
    return unicodedata.normalize("NFC", block).replace("\ufeff", "").replace("\xa0", " ")


def blocks(file: File) -> Iterator[tuple[int, str]]:
    """Yield (number of the first line, text). Every line ends in a bare line feed."""
    encoding = text_encoding(file)
    if encoding is None:
        raise InvalidInputError(f"{file.origin} is not a text file: it starts with NUL or other control bytes")
    errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
    line = 1
    with file.open() as stream, io.TextIOWrapper(stream, encoding, errors) as text:
        try:
            while block := text.read(BLOCK_CHARS):
                block += text.readline(limits.LINE_CHARS + 1)
                if len(block) - block.rfind("\n", 0, -1) - 2 > limits.LINE_CHARS:
                    line += block.count("\n", 0, -1)
                    raise InvalidInputError(
                        f"{file.origin}, line {line}: the line is over the limit of {limits.LINE_CHARS:,} characters"
                    )
                if "\0" in block:
                    line += block.count("\n", 0, block.index("\0"))
                    raise InvalidInputError(
                        f"{file.origin}, line {line}: a NUL byte; the file is damaged or unfinished"
                    )
                if not block.isascii():
                    block = _repaired(block)
                yield line, block if block.endswith("\n") else block + "\n"
                line += block.count("\n")
        except UnicodeError as error:
            raise InvalidInputError(f"{file.origin} is truncated or damaged after line {line} ({error})") from None


def lines(file: File) -> Iterator[tuple[int, str]]:
    """Numbered lines, one at a time: for the top of a file and for finding a fault."""
    for first, block in blocks(file):
        yield from enumerate((found[0][:-1] for found in re.finditer(r".*\n", block)), first)
