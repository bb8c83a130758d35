"""A place in object storage, with the few methods of `Path` that imports and exports need."""

from __future__ import annotations

import contextlib
import errno
import os
import posixpath
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ... import _urls
from ...errors import InvalidInputError, StorageError

MOST_MOVED_BYTES = 5 * 10**9  # S3 copies no larger object in one request
_COPY_BYTES = 8 << 20


@dataclass(frozen=True)
class UrlPath:
    """As text, it has no secret. `action` completes "cannot ... URL" in its errors."""

    url: str = field(repr=False)  # as it was given
    action: str
    files: Any = field(repr=False)
    root: str  # the URL's path in `files`
    below: str = ""  # the way from there

    def __str__(self) -> str:
        return f"{_urls.redacted(self.url).rstrip('/')}/{self.below}".rstrip("/")

    def __truediv__(self, name: str) -> UrlPath:
        return replace(self, below=posixpath.join(self.below, name))

    @property
    def path(self) -> str:
        return f"{self.root}/{self.below}".rstrip("/")

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.path)[1]

    def public(self) -> str:
        """A URL that leads to the same place, given credentials."""
        return _urls.public(self.url, quote(self.below))

    def errors(self) -> contextlib.AbstractContextManager[None]:
        return _urls.errors(self.action, self.url)

    def _info(self, selector: Any) -> Any:
        with self.errors():
            return self.files.get_file_info(selector)

    def exists(self) -> bool:
        return self._info(self.path).type.name != "NotFound"

    def is_dir(self) -> bool:
        return self._info(self.path).type.name == "Directory"

    def stamps(self) -> dict[str, tuple[int, int]]:
        """The size and time of change of each file at any depth, by its way from here. A file's own way is empty."""
        import pyarrow.fs

        found = self._info(pyarrow.fs.FileSelector(self.path, recursive=True) if self.is_dir() else [self.path])
        return {info.path[len(self.path) + 1 :]: (info.size, info.mtime_ns) for info in found if info.is_file}

    def has_above(self, pattern: str, depth: int) -> bool:
        """Whether one of the nearest folders above it has what the glob names, as far as the credentials show."""
        import pyarrow.fs

        top, _, leaf = pattern.partition("/")
        for parent in list(Path(self.path).parents)[:-1][:depth]:
            with contextlib.suppress(OSError):
                found = self.files.get_file_info(pyarrow.fs.FileSelector(f"{parent}/{top}", allow_not_found=True))
                if any(Path(info.path).match(leaf or "*") for info in found):
                    return True
        return False

    def read_bytes(self) -> bytes:
        with self.errors(), self.files.open_input_file(self.path) as file:
            return file.read()

    def unlink(self) -> None:
        with self.errors():
            self.files.delete_file(self.path)

    @contextlib.contextmanager
    def finished(self) -> Iterator[Any]:
        """A stream whose object gets its name only when complete. pyarrow cannot give up an upload, so it goes to a
        hidden name first."""
        import pyarrow.fs

        folder = posixpath.dirname(self.path)
        draft = f"{folder}/.partial-{secrets.token_hex(8)}"
        with self.errors():
            if self.files.type_name not in _urls.OBJECT_STORES:
                self.files.create_dir(folder)
            try:
                with self.files.open_output_stream(draft, compression=None) as file:
                    yield file
                    byte_count = file.tell()
                if byte_count <= MOST_MOVED_BYTES or self.files.type_name != "s3":
                    self.files.copy_file(draft, self.path)
                else:
                    sides = {"source_filesystem": self.files, "destination_filesystem": self.files}
                    pyarrow.fs.copy_files(draft, self.path, **sides, chunk_size=_COPY_BYTES)
            finally:
                with contextlib.suppress(OSError):
                    self.files.delete_file(draft)


def place_of(given: str | os.PathLike[str], action: str) -> Path | UrlPath:
    """Raises if a URL's bucket is missing."""
    if not _urls.is_url(given):
        return Path(given)
    files, root = _urls.filesystem_of(given)
    if files.type_name == "local":
        return Path(root)
    if not root:
        raise InvalidInputError(f"{_urls.redacted(given)} names no bucket")
    if _urls.lacks_bucket(files, root):
        raise StorageError(errno.ENOENT, f"cannot {action} {_urls.redacted(given)}: the bucket does not exist")
    return UrlPath(os.fspath(given), action, files, root)
