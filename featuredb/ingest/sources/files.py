"""One view of files on disk, in object storage, inside archives and under compression."""

from __future__ import annotations

import bz2
import errno
import gzip
import io
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import Error, InvalidInputError, NotFoundError
from ...io import fs
from ...storage.scratch import Spool
from ..base import limits
from ..base.faults import blaming
from ..base.urlpath import UrlPath
from ..base.work import Work

_DAMAGE = (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, zipfile.BadZipFile, tarfile.TarError)
_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_COPY_BYTES = 4 << 20
_REQUEST_BYTES = 8 << 20


@contextmanager
def _naming_damage(origin: str) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, OSError) as error:
        # bzip2 reports bad data as an OSError without a number, and a bad offset in a zip ends in a failed seek.
        if not isinstance(error, _DAMAGE) and (isinstance(error, Error) or error.errno not in (None, errno.EINVAL)):
            raise
        raise InvalidInputError(f"{origin} is truncated or damaged ({error}); download or copy it again") from None


def _check_expansion(origin: str, packed_bytes: int, unpacked_bytes: int) -> None:
    if unpacked_bytes > max(limits.EXPANSION_FLOOR_BYTES, limits.EXPANSION * packed_bytes):
        raise InvalidInputError(
            f"{origin} expands to over {limits.EXPANSION:,} times its size, the limit; if you trust it, unpack it first"
        )


class _Expanding(io.RawIOBase):
    """A decompressing stream that stops at the expansion limit."""

    def __init__(self, stream: Any, origin: str, packed_bytes: int) -> None:
        self._stream, self._origin, self._packed_bytes, self._read_bytes = stream, origin, packed_bytes, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(buffer)
        self._read_bytes += count
        _check_expansion(self._origin, self._packed_bytes, self._read_bytes)
        return count


class _Unpacked(io.RawIOBase):
    """Scratch space as a file, for the libraries that seek."""

    def __init__(self, spool: Spool) -> None:
        self._spool, self._at = spool, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (at := offset + (0, self._at, self._spool.nbytes)[whence]) < 0:
            raise OSError(errno.EINVAL, "a position before the start")
        self._at = at
        return at

    def readinto(self, buffer: Any) -> int:
        out = np.frombuffer(buffer, np.uint8)[: max(0, self._spool.nbytes - self._at)]
        self._at += len(self._spool.read_into(out, self._at))
        return len(out)


def existing_file(given: str | os.PathLike[str]) -> Path:
    path = fs.local_path(given)
    if not path.exists():
        raise NotFoundError(f"{path}: no such file")
    if not path.is_file():
        raise InvalidInputError(f"{path} is not a regular file")
    return path


class File:
    """Bytes that can be read any number of times. `origin` names them in messages; `path` is set for a plain file."""

    def __init__(
        self,
        work: Work,
        origin: str,
        opener: Callable[[], AbstractContextManager[Any]],
        size: int | None,
        path: Path | None = None,
    ) -> None:
        self.work, self.origin, self.path, self.known_size = work, origin, path, size
        self._opener = opener
        self._copy: Spool | None = None

    @classmethod
    def at(cls, work: Work, given: str | os.PathLike[str]) -> File:
        path = existing_file(given)
        return cls(work, str(path), partial(open, path, "rb"), path.stat().st_size, path)

    @property
    def size(self) -> int:
        return self._unpacked().nbytes if self.known_size is None else self.known_size

    @contextmanager
    def open(self) -> Iterator[Any]:
        with _naming_damage(self.origin), self.seekable() if self._copy else self._opener() as stream:
            yield stream

    def head(self, byte_count: int) -> bytes:
        with self.open() as stream:
            return stream.read(byte_count)

    def read_all(self, limit_bytes: int) -> bytes:
        if self.size > limit_bytes:
            raise InvalidInputError(f"{self.origin} has {self.size:,} bytes; the limit for its kind is {limit_bytes:,}")
        return self.head(self.size)

    def seekable(self) -> io.BufferedReader:
        """The file opened for random access. Packed bytes are unpacked to scratch space, once."""
        return self.path.open("rb") if self.path else io.BufferedReader(_Unpacked(self._unpacked()), 1 << 16)

    def _unpacked(self) -> Spool:
        if self._copy is None:
            self.work.need_disk(self.known_size or 0, f"unpacking {self.origin}")
            copy = self.work.spool()
            with self.open() as stream, self.work.bar(f"unpacking {self.origin}", self.known_size) as bar:
                while block := stream.read(_COPY_BYTES):
                    copy.append(np.frombuffer(block, np.uint8))
                    bar.update(len(block))
            self._copy = copy
        return self._copy

    def decompressed(self) -> File:
        """The content of a gzip, bzip2 or xz file; any other file as it is."""
        head = self.head(10)
        for magic, codec in _COMPRESSIONS.items():
            if re.match(magic, head):
                return File(self.work, self.origin, partial(self._open_with, codec), None)
        return self

    @contextmanager
    def _open_with(self, codec: Callable[..., Any]) -> Iterator[Any]:
        with self.open() as packed, codec(packed) as stream:
            yield io.BufferedReader(_Expanding(stream, self.origin, self.size))


class _RemoteFile(File):
    """Read by ranges, and never copied."""

    def __init__(self, work: Work, place: UrlPath, size: int) -> None:
        super().__init__(work, str(place), partial(place.reader, min(size + 1, _REQUEST_BYTES)), size)
        self._place = place
        work.url_files[self.origin] = place

    def head(self, byte_count: int) -> bytes:
        with self.seekable() as stream:
            return stream.read(byte_count)

    def seekable(self) -> io.BufferedReader:
        return self._place.reader()


class Folder:
    """Files by their relative path. Readers can reach nothing outside it, whatever a file names."""

    def __init__(self, origin: str, files: dict[str, File]) -> None:
        self.origin, self.files = origin, files

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def __getitem__(self, name: str) -> File:
        self.require(name)
        return self.files[name].decompressed()

    def require(self, *names: str, remark: str = "") -> None:
        if missing := [name for name in names if name not in self.files]:
            raise InvalidInputError(f"{self.origin} is incomplete: it lacks {', '.join(missing)}{remark}")

    def match(self, pattern: str) -> list[re.Match[str]]:
        return [found for name in sorted(self.files) if (found := re.fullmatch(pattern, name))]

    def under(self, prefix: str) -> Folder:
        """`prefix` is empty or ends with a slash."""
        files = {name[len(prefix) :]: file for name, file in self.files.items() if name.startswith(prefix)}
        return Folder(f"{self.origin}/{prefix}".rstrip("/"), files)


def _is_hidden(name: str) -> bool:
    """Hudi's folder is not, since it says that the other files are no plain table."""
    return any((part.startswith(".") and part != ".hoodie") or part == "__MACOSX" for part in name.split("/"))


def _check_count(origin: str, count: int) -> None:
    if count > limits.FILES:
        raise InvalidInputError(f"{origin} holds over {limits.FILES:,} files, the limit; name the dataset's own folder")


def open_directory(work: Work, root: Path) -> Folder:
    files, visited = {}, set()
    for parent, folders, names in os.walk(root, followlinks=True):
        visited.add(os.path.realpath(parent))
        folders[:] = [f for f in folders if not _is_hidden(f) and os.path.realpath(Path(parent, f)) not in visited]
        for path in (Path(parent, name) for name in names if not _is_hidden(name)):
            if path.is_file():
                files[path.relative_to(root).as_posix()] = File.at(work, path)
        _check_count(str(root), len(files))
    return Folder(str(root), files)


def _open_url(work: Work, place: UrlPath) -> File | Folder:
    """An object that is replaced between two reads would give parts of both, so that stops the import."""
    is_folder = place.is_dir()

    def listed() -> dict[str, tuple[int, int]]:
        found = place.listing() if is_folder else {"": place.info()}
        return {name: (own.size, own.mtime_ns) for name, own in found.items() if own.is_file and not _is_hidden(name)}

    def refuse_changes() -> None:
        if not stamps.items() <= listed().items():
            raise InvalidInputError(f"{place} was changed while it was read; run the import again")

    stamps = listed()
    if not stamps and not is_folder:
        raise NotFoundError(f"{place}: no such file or folder")
    work.last_checks.append(refuse_changes)
    if not is_folder:
        return _RemoteFile(work, place, stamps[""][0])
    _check_count(str(place), len(stamps))
    for parent in {"", *(name[: slash.start()] for name in stamps for slash in re.finditer("/", name))}:
        work.url_folders[str(place / parent)] = place / parent
    return Folder(str(place), {name: _RemoteFile(work, place / name, size) for name, (size, _) in stamps.items()})


def open_place(work: Work, place: Path | UrlPath) -> File | Folder:
    if isinstance(place, UrlPath):
        return _open_url(work, place)
    return open_directory(work, place) if place.is_dir() else File.at(work, place)


def _archive(file: File, members: Iterable[tuple[str, int, Any]]) -> Folder:
    """From each member's name, size and opener, which is false for what is no regular file."""
    files, unpacked_bytes = {}, 0
    for count, (name, size, opener) in enumerate(members, 1):
        unpacked_bytes += size
        _check_count(file.origin, count)
        _check_expansion(file.origin, file.size, unpacked_bytes)
        name = name.removeprefix("./")
        if opener and not _is_hidden(name):
            files[name] = File(file.work, f"{file.origin}/{name}", opener, size)
    return Folder(file.origin, files)


def open_zip(file: File) -> Folder:
    with (
        _naming_damage(file.origin),
        blaming(f"{file.origin} is truncated or damaged", (NotImplementedError, UnicodeError)),
    ):
        archive = zipfile.ZipFile(file.work.resources.enter_context(file.seekable()))

    def open_member(member: zipfile.ZipInfo) -> Any:  # fails on a password, or a method that zipfile lacks
        with blaming(f"{file.origin}: cannot unpack {member.filename}", (RuntimeError, UnicodeError)):
            return archive.open(member)

    members = (own for own in archive.infolist() if not own.is_dir())
    return _archive(file, ((m.filename.replace("\\", "/"), m.file_size, partial(open_member, m)) for m in members))


def open_tar(file: File) -> Folder:
    with _naming_damage(file.origin):
        archive = tarfile.open(None, "r:", file.work.resources.enter_context(file.seekable()))  # noqa: SIM115
        return _archive(file, ((m.name, m.size, m.isfile() and partial(archive.extractfile, m)) for m in archive))
