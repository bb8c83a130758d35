"""A library's complaint about a file, as the importer's own error."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ...errors import Error, InvalidInputError

BAD_DATA = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RuntimeError)


@contextmanager
def blaming(fault: str, errors: tuple[type[Exception], ...] = BAD_DATA) -> Iterator[None]:
    """Those errors become `fault`, followed by their own words."""
    try:
        yield
    except Error:
        raise
    except errors as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise InvalidInputError(f"{fault} ({reason[:200]})") from None
