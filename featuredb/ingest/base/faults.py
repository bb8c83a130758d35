"""A library's complaint about a file, as the importer's own error."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from ...errors import Error, InvalidInputError

BAD_DATA = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RuntimeError)


@contextmanager
def blaming(fault: str, errors: tuple[type[Exception], ...] = BAD_DATA) -> Iterator[None]:
    """Those errors become `fault`, followed by their own words. The system's errors pass."""
    try:
        yield
    except errors as error:
        # Libraries report bad data as an OSError without a number, and a bad offset in a file ends in a failed seek.
        if isinstance(error, Error) or getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise
        reason = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise InvalidInputError(f"{fault} ({reason[:200]})") from None


def damaged(origin: str, *errors: type[Exception]) -> AbstractContextManager[None]:
    return blaming(f"{origin} is truncated or damaged; download or copy it again", errors)
