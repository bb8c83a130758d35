"""A remote's folder, through pyarrow.fs. An object appears whole or not at all, and a listing shows it at once."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from .. import _urls
from ..errors import CorruptionError, InvalidInputError, StorageError
from ..io import fs

_MOST_RECORD_BYTES = 256 << 20


class MissingObjectError(CorruptionError):
    """Damage, unless a prune has just removed it."""


class Bucket:
    """`action` completes "cannot ... URL" in its errors."""

    def __init__(self, url: str | os.PathLike[str], action: str, threads: int) -> None:
        import pyarrow

        if pyarrow.io_thread_count() < threads:  # they do the uploading, and their count bounds the connections
            pyarrow.set_io_thread_count(threads)
        self._files, self._root = _urls.filesystem_of(url)
        self._url = url
        self._action = action
        self.url = _urls.redacted(url).rstrip("/")
        self._has_folders = self._files.type_name not in _urls.OBJECT_STORES
        self._is_local = self._files.type_name == "local"
        if not self._root:
            raise InvalidInputError(f"{_urls.redacted(url)} names no bucket")

    def _errors(self) -> AbstractContextManager[None]:
        return _urls.errors(self._action, self._url)

    def sizes(self, folder: str) -> dict[str, int]:
        """Of what is in the folder, by name; nothing if it is absent."""
        import pyarrow.fs

        selector = pyarrow.fs.FileSelector(f"{self._root}/{folder}".rstrip("/"), allow_not_found=True)
        with self._errors():
            return {info.base_name: info.size for info in self._files.get_file_info(selector)}

    def require_bucket(self) -> None:
        if _urls.lacks_bucket(self._files, self._root):
            raise StorageError(errno.ENOENT, f"cannot {self._action} {self.url}: the bucket does not exist")

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[Any]:
        with self._errors():
            try:
                with self._files.open_input_file(f"{self._root}/{name}") as file:
                    yield file
            except FileNotFoundError:
                raise MissingObjectError(f"{self.url}/{name} is missing", f"{self.url}/{name}") from None

    def read_record(self, name: str) -> bytes:
        with self._reading(name) as file:
            if file.size() > _MOST_RECORD_BYTES:
                raise CorruptionError(
                    f"{self.url}/{name} is damaged: it has {file.size():,} bytes", f"{self.url}/{name}"
                )
            return file.read()

    def read_into(self, name: str, out: np.ndarray) -> None:
        """The object must be just that long."""
        with self._reading(name) as file:
            nbytes = file.readinto(out) if file.size() == out.nbytes else file.size()
        if nbytes != out.nbytes:
            raise CorruptionError(f"{self.url}/{name} has {nbytes:,} bytes, not {out.nbytes:,}", f"{self.url}/{name}")

    def write(self, name: str, data: bytes | np.ndarray) -> None:
        path = f"{self._root}/{name}"
        draft = f"{path}.{secrets.token_hex(8)}.draft" if self._has_folders and len(data) else path
        with self._errors():
            if self._has_folders:
                self._files.create_dir(path.rpartition("/")[0])
            with self._files.open_output_stream(draft, compression=None) as file:
                file.write(data)
            if self._is_local:
                fs.sync_path(Path(draft))
            if draft != path:
                self._files.move(draft, path)
            if self._is_local:
                fs.sync_path(Path(path).parent)

    def delete(self, name: str) -> None:
        with self._errors(), contextlib.suppress(FileNotFoundError):
            self._files.delete_file(f"{self._root}/{name}")
