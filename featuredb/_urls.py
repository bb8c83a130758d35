"""URLs of object storage: opening them with pyarrow, and keeping their secrets out of messages."""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote

from .errors import Error, InvalidInputError, StorageError

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem

OBJECT_STORES = ("s3", "gcs", "abfs")  # which need no folders, and have no cheap rename
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/(/?)")  # `Path` makes one slash of two
_PUBLIC_OPTIONS = ("region", "scheme", "endpoint_override")
_SHORTEST_SECRET = 4  # hiding shorter values would only garble a message
_ONE_REQUEST_SINCE = 21  # the pyarrow whose URLs take allow_delayed_open


class _KnownFailure(NamedTuple):
    pattern: str
    """Matches what pyarrow says."""
    code: int
    cause: str


_KNOWN_FAILURES = [
    _KnownFailure("NO_SUCH_BUCKET|NoSuchBucket|ContainerNotFound", errno.ENOENT, "the bucket does not exist"),
    _KnownFailure(
        "ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT|ExpiredToken|InvalidToken|PERMISSION_DENIED|UNAUTHENTICATED"
        "|AuthenticationFailed|AuthorizationFailure|HTTP status 40[13]",
        errno.EACCES,
        "the credentials were refused, or do not allow this",
    ),
    _KnownFailure("NETWORK_CONNECTION", errno.ECONNABORTED, "the server does not answer"),
]


def is_url(given: str | os.PathLike[str]) -> bool:
    return _SCHEME.match(os.fspath(given).lstrip()) is not None


def _credentials(url: str) -> str:
    """All that may be a user and a password, even where these were not percent-encoded."""
    before = url.partition(":/")[2].removeprefix("/").rpartition("@")[0]
    return "" if re.fullmatch("[^:?#]*/[^:?#]*", before) else before  # that @ is in the path


def redacted(url: str | os.PathLike[str]) -> str:
    """Without its user, password, query and fragment. A local path is kept."""
    text = os.fspath(url).lstrip()
    found = _SCHEME.match(text)
    if not found:
        return os.fspath(url)
    credentials = _credentials(text)
    if re.search("[/?#]", credentials):  # so the @ may end a password, or lie in the path or the query
        return f"{found[0]}..."
    rest = text[found.end() :].removeprefix(f"{credentials}@")
    return found[0] + re.split("[?#]", rest)[0]


def public(url: str, below: str = "") -> str:
    """As `redacted`, but with the options that say which server it is; and at a path `below` its own."""
    options = [option for option in url.partition("?")[2].split("&") if option.partition("=")[0] in _PUBLIC_OPTIONS]
    query = "&".join(option for option in options if "@" not in unquote(option))
    address = f"{redacted(url).rstrip('/')}/{below}".rstrip("/")
    return f"{address}?{query}" if query else address


def _secrets_in(url: str) -> list[str]:
    """Longest first, since one may hold another."""
    options = [option.partition("=") for option in url.partition("?")[2].split("&")]
    found = [value for name, _, value in options if name not in _PUBLIC_OPTIONS]
    found += re.split("[:@/?#]", _credentials(url))
    found += [unquote(secret) for secret in found]
    return sorted((secret for secret in found if len(secret) >= _SHORTEST_SECRET), key=len, reverse=True)


def _scrubbed(message: str, url: str) -> str:
    message = message.replace(url, redacted(url))
    if is_url(url):
        for secret in _secrets_in(url):
            message = message.replace(secret, "***")
    return " ".join(message.split())


@contextlib.contextmanager
def errors(action: str, url: str | os.PathLike[str]) -> Iterator[None]:
    """Turns pyarrow's errors into a StorageError, "cannot ACTION URL: ...", that has none of the URL's secrets."""
    import pyarrow

    try:
        yield
    except (OSError, pyarrow.ArrowException) as error:
        if isinstance(error, Error | MemoryError):
            raise
        code = getattr(error, "errno", None) or errno.EIO
        said = _scrubbed(getattr(error, "strerror", None) or str(error), os.fspath(url))
        for failure in _KNOWN_FAILURES:
            if re.search(failure.pattern, said):
                code = failure.code
                said = f"{failure.cause} ({said})"
                break
        raise StorageError(code, f"cannot {action} {redacted(url)}: {said}") from None  # the cause may quote the URL


def lacks_bucket(filesystem: FileSystem, path: str) -> bool:
    """pyarrow takes a missing bucket for an empty one."""
    if filesystem.type_name not in OBJECT_STORES:
        return False
    try:
        return filesystem.get_file_info(path.partition("/")[0]).type.name == "NotFound"
    except OSError:  # credentials for one folder need not allow asking
        return False


def filesystem_of(url: str | os.PathLike[str]) -> tuple[FileSystem, str]:
    """The file system of a URL or of a local path, and the path in it. pyarrow finds the credentials, and asks AWS for
    the region of an s3:// URL that gives neither `region` nor `endpoint_override`."""
    import pyarrow
    import pyarrow.fs

    text = os.fspath(url) if isinstance(url, str | os.PathLike) else None
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise InvalidInputError("a URL must be text such as s3://bucket/folder, or a folder's path")
    found = _SCHEME.match(text.strip())
    if not found:
        return pyarrow.fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(text))
    scheme = found[1].lower()
    text = scheme + text.strip()[len(scheme) :]
    if scheme != "file" and not found[2]:
        raise InvalidInputError(f"{redacted(text)} has one slash after {scheme}:, not two; give a URL as a str")
    if re.match(r"[^/]*://[^/:@?]*:[^@]*[/?#][^@]*@", text):
        raise InvalidInputError(f"{redacted(text)} has a /, ? or # in its password; write those as %2F, %3F and %23")
    can_delay_open = scheme == "s3" and int(pyarrow.__version__.split(".")[0]) >= _ONE_REQUEST_SINCE
    if can_delay_open and "allow_delayed_open" not in text:
        text += f"{'&' if '?' in text else '?'}allow_delayed_open=true"  # a small object takes one request, not three
    try:
        with errors("open", text):
            filesystem, path = pyarrow.fs.FileSystem.from_uri(text)
    except StorageError as error:
        if isinstance(error.__context__, pyarrow.ArrowInvalid):
            raise InvalidInputError(f"{error.strerror}; a URL is such as s3://bucket/folder") from None
        raise
    return filesystem, path.rstrip("/") or path
