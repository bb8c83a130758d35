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
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...errors import InvalidInputError, NotFoundError
from ...io import fs
from ..base import limits
from ..base.faults import blaming, damaged
from ..base.urlpath import UrlPath
from ..base.work import Work

_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)
_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_MAGIC_BYTES = 10  # enough for the longest of those
_BUFFER_BYTES = 1 << 16
_COPY_BYTES = 4 << 20
_REQUEST_BYTES = 8 << 20


def _check_expansion(origin: str, packed_bytes: int, unpacked_bytes: int) -> None:
    if unpacked_bytes > max(limits.EXPANSION_FLOOR_BYTES, limits.EXPANSION * packed_bytes):
        raise InvalidInputError(
            f"{origin} expands to over {limits.EXPANSION:,} times its size, the limit; if you trust it, unpack it first"
        )


class _Expanding(io.RawIOBase):
    """A decompressing stream that stops at the expansion limit."""

    def __init__(self, stream: Any, origin: str, packed_bytes: int) -> None:
        self._stream = stream
        self._origin = origin
        self._packed_bytes = packed_bytes
        self._read_bytes = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(buffer)
        self._read_bytes += count
        _check_expansion(self._origin, self._packed_bytes, self._read_bytes)
        return count


class _Ranges(io.RawIOBase):
    """Scratch space or an object as a file, for the libraries that seek. `fill` gets an array of bytes and the position
    of the first, and returns the part that it filled."""

    def __init__(self, size: int, fill: Callable[[np.ndarray, int], np.ndarray]) -> None:
        self._size = size
        self._fill = fill
        self._at = 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        at = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._at, os.SEEK_END: self._size}[whence]
        if at < 0:
            raise OSError(errno.EINVAL, "a position before the start")
        self._at = at
        return at

    def readinto(self, buffer: Any) -> int:
        out = np.frombuffer(buffer, np.uint8)[: max(0, self._size - self._at)]
        count = len(self._fill(out, self._at)) if len(out) else 0
        self._at += count
        return count


def _open_object(place: UrlPath, buffer_bytes: int = _BUFFER_BYTES) -> io.BufferedReader:
    """Each read is a request, and its errors have none of the URL's secrets."""

    def fill(out: np.ndarray, at: int) -> np.ndarray:
        with place.errors():
            file.seek(at)
            return out[: file.readinto(out)]

    with place.errors():
        file = place.files.open_input_file(place.path)
        return io.BufferedReader(_Ranges(file.size(), fill), buffer_bytes)


def existing_file(given: str | os.PathLike[str]) -> Path:
    path = fs.local_path(given)
    if not path.exists():
        raise NotFoundError(f"{path}: no such file")
    if not path.is_file():
        raise InvalidInputError(f"{path} is not a regular file")
    return path


@dataclass(eq=False)
class File:
    """Bytes that can be read any number of times. `origin` names them in messages."""

    work: Work
    origin: str
    opener: Callable[[], AbstractContextManager[Any]]
    known_size: int | None
    path: Path | None = None  # of a plain file
    seeker: Callable[[], Any] | None = None  # opens it for random access, if that needs no unpacking

    @classmethod
    def at(cls, work: Work, given: str | os.PathLike[str]) -> File:
        path = existing_file(given)
        opener = partial(open, path, "rb")
        return cls(work, str(path), opener, path.stat().st_size, path, opener)

    @property
    def size(self) -> int:
        return self.seekable().seek(0, os.SEEK_END) if self.known_size is None else self.known_size

    @contextmanager
    def open(self) -> Iterator[Any]:
        with damaged(self.origin, *_DAMAGE), self.opener() as stream:
            yield stream

    def head(self, byte_count: int) -> bytes:
        with self.seeker() if self.seeker else self.open() as stream:
            return stream.read(byte_count)

    def read_all(self, limit_bytes: int) -> bytes:
        if self.size > limit_bytes:
            raise InvalidInputError(f"{self.origin} has {self.size:,} bytes; the limit for its kind is {limit_bytes:,}")
        return self.head(self.size)

    def seekable(self) -> io.BufferedReader:
        """Packed bytes are unpacked to scratch space, once, and read from there from then on."""
        if self.seeker is None:
            self.work.need_disk(self.known_size or 0, f"unpacking {self.origin}")
            copy = self.work.spool()
            with self.open() as stream:
                blocks = iter(partial(stream.read, _COPY_BYTES), b"")
                for block in self.work.tracked(blocks, f"unpacking {self.origin}", self.known_size, len):
                    copy.append(np.frombuffer(block, np.uint8))
            self.opener = self.seeker = lambda: io.BufferedReader(_Ranges(copy.nbytes, copy.read_into), _BUFFER_BYTES)
        return self.seeker()

    def decompressed(self) -> File:
        """The content of a gzip, bzip2 or xz file; any other file as it is."""
        head = self.head(_MAGIC_BYTES)
        for magic, codec in _COMPRESSIONS.items():
            if re.match(magic, head):
                return File(self.work, self.origin, partial(self._open_with, codec), None)
        return self

    @contextmanager
    def _open_with(self, codec: Callable[..., Any]) -> Iterator[Any]:
        with self.open() as packed, codec(packed) as stream:
            yield io.BufferedReader(_Expanding(stream, self.origin, self.size))


@dataclass
class Folder:
    """Files by their relative path. Readers can reach nothing outside it, whatever a file names."""

    origin: str
    files: dict[str, File]

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def __getitem__(self, name: str) -> File:
        self.require(name)
        return self.files[name].decompressed()

    def require(self, *names: str, remark: str = "") -> None:
        missing = [name for name in names if name not in self.files]
        if missing:
            raise InvalidInputError(f"{self.origin} is incomplete: it lacks {', '.join(missing)}{remark}")

    def match(self, pattern: str) -> list[re.Match[str]]:
        return list(filter(None, (re.fullmatch(pattern, name) for name in sorted(self.files))))

    def under(self, prefix: str) -> Folder:
        """`prefix` is empty or ends with a slash."""
        files = {name[len(prefix) :]: file for name, file in self.files.items() if name.startswith(prefix)}
        return Folder(f"{self.origin}/{prefix}".rstrip("/"), files)


def parents(name: str) -> list[str]:
    """The folders that a file lies in, each with its slash, from the empty one on."""
    return ["", *(name[: slash.end()] for slash in re.finditer("/", name))]


def _is_hidden(name: str) -> bool:
    """Hudi's folder is not, since it says that the other files are no plain table."""
    return any((part.startswith(".") and part != ".hoodie") or part == "__MACOSX" for part in name.split("/"))


def _check_count(origin: str, count: int) -> None:
    if count > limits.FILES:
        raise InvalidInputError(f"{origin} holds over {limits.FILES:,} files, the limit; name the dataset's own folder")


def open_directory(work: Work, root: Path) -> Folder:
    files = {}
    visited = set()
    for parent, folders, names in os.walk(root, followlinks=True):
        visited.add(os.path.realpath(parent))
        folders[:] = [f for f in folders if not _is_hidden(f) and os.path.realpath(Path(parent, f)) not in visited]
        for path in (Path(parent, name) for name in names if not _is_hidden(name)):
            if path.is_file():
                files[path.relative_to(root).as_posix()] = File.at(work, path)
        _check_count(str(root), len(files))
    return Folder(str(root), files)


def _open_url(work: Work, place: UrlPath) -> File | Folder:
    """Objects are read by ranges, and never copied. One that is replaced between two reads would give parts of both, so
    that stops the import."""
    stamps = {name: stamp for name, stamp in place.stamps().items() if not _is_hidden(name)}
    if not stamps and not place.is_dir():
        raise NotFoundError(f"{place}: no such file or folder")
    _check_count(str(place), len(stamps))

    def refuse_changes() -> None:
        if not stamps.items() <= place.stamps().items():
            raise InvalidInputError(f"{place} was changed while it was read; run the import again")

    work.last_checks.append(refuse_changes)
    files = {}
    for name, (size, _) in stamps.items():
        remote = place / name
        work.url_files[str(remote)] = remote
        opener = partial(_open_object, remote, min(size + 1, _REQUEST_BYTES))
        files[name] = File(work, str(remote), opener, size, seeker=partial(_open_object, remote))
        work.url_folders |= {str(place / parent): place / parent for parent in parents(name) if name}
    return files.get("") or Folder(str(place), files)


def open_place(work: Work, place: Path | UrlPath) -> File | Folder:
    if isinstance(place, UrlPath):
        return _open_url(work, place)
    return open_directory(work, place) if place.is_dir() else File.at(work, place)


class _ArchiveMember(NamedTuple):
    name: str
    size: int
    opener: Callable[[], Any] | None  # None for what is no regular file


def _archive(file: File, members: Iterable[_ArchiveMember]) -> Folder:
    files = {}
    unpacked_bytes = 0
    for count, member in enumerate(members, 1):
        unpacked_bytes += member.size
        _check_count(file.origin, count)
        _check_expansion(file.origin, file.size, unpacked_bytes)
        name = member.name.removeprefix("./")
        if member.opener and not _is_hidden(name):
            files[name] = File(file.work, f"{file.origin}/{name}", member.opener, member.size)
    return Folder(file.origin, files)


def open_zip(file: File) -> Folder:
    with damaged(file.origin, *_DAMAGE, NotImplementedError, UnicodeError):
        archive = zipfile.ZipFile(file.work.resources.enter_context(file.seekable()))

    def open_member(member: zipfile.ZipInfo) -> Any:  # fails on a password, or a method that zipfile lacks
        with blaming(f"{file.origin}: cannot unpack {member.filename}", (RuntimeError, UnicodeError)):
            return archive.open(member)

    members = (
        _ArchiveMember(info.filename.replace("\\", "/"), info.file_size, partial(open_member, info))
        for info in archive.infolist()
        if not info.is_dir()
    )
    return _archive(file, members)


def open_tar(file: File) -> Folder:
    with damaged(file.origin, *_DAMAGE):
        archive = tarfile.open(None, "r:", file.work.resources.enter_context(file.seekable()))  # noqa: SIM115
        members = (
            _ArchiveMember(info.name, info.size, partial(archive.extractfile, info) if info.isfile() else None)
            for info in archive
        )
        return _archive(file, members)
