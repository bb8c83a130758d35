"""The file-system seam. Everything that changes a store goes through these functions, called as `fs.name`,
so that a test can fail any one of them, or drop what was not synced."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import resource
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .._sizes import format_size
from ..errors import Error, InvalidInputError, StorageError

O_DIRECT: int = getattr(os, "O_DIRECT", 0)
_SPARE_DESCRIPTORS = 16  # for LMDB, io_uring and Python, which open their own
_NEEDS_FLOCK = (
    "; a store needs flock. On Lustre, mount with flock. On NFS, start the lock service, or mount with "
    "local_lock=flock if no other host writes to the store or reads it meanwhile"
)
_HINTS: dict[int | None, str] = {
    errno.EMFILE: "; raise `ulimit -n`",
    errno.ENOLCK: _NEEDS_FLOCK,
    errno.ENOSYS: _NEEDS_FLOCK,
}


def local_path(given: str | os.PathLike[str]) -> Path:
    """Refuses a URL, also one whose two slashes `Path` has made one."""
    found = re.match(r"([A-Za-z][A-Za-z0-9+.-]+):/", os.fspath(given))
    if found:
        raise InvalidInputError(f"{found[1]}:// begins a URL, but only local paths can be used; copy the files")
    return Path(given)


@contextlib.contextmanager
def errors(action: str) -> Iterator[None]:
    """Turns an OSError into a StorageError that says what was being done."""
    try:
        yield
    except OSError as error:
        if isinstance(error, Error):
            raise
        hint = _HINTS.get(error.errno, "")
        raise StorageError(error.errno or errno.EIO, f"cannot {action}: {error.strerror or error}{hint}") from error


def _raise_limit() -> bool:
    """Each segment keeps a descriptor, and the usual soft limit of 1,024 is far below the hard one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != hard:
        resource.setrlimit(resource.RLIMIT_NOFILE, (2 * soft if hard < 0 else min(2 * soft, hard), hard))
    return soft != hard


def _open(path: Path, flags: int) -> int:
    """A file that this creates is private until `take_mode`."""
    try:
        fd = os.open(path, flags, 0o600)
    except OSError as error:
        if error.errno != errno.EMFILE or not _raise_limit():
            raise
        return os.open(path, flags, 0o600)
    if 0 < resource.getrlimit(resource.RLIMIT_NOFILE)[0] - fd <= _SPARE_DESCRIPTORS:
        _raise_limit()
    return fd


def open_read(path: Path) -> int:
    """Never blocks, even if the path has become a FIFO."""
    fd = _open(path, os.O_RDONLY | os.O_NONBLOCK)
    os.set_blocking(fd, True)
    return fd


def open_to_lock(path: Path, create: bool = False) -> int:
    """For an exclusive flock, which NFS gives only to a descriptor that may write. Other file systems take any."""
    try:
        return _open(path, os.O_RDWR | os.O_NONBLOCK | os.O_CREAT * create)
    except (PermissionError, IsADirectoryError):
        if not path.exists():
            raise
        return open_read(path)


def take_mode(target: Path | int, folder: Path, is_folder: bool = False) -> None:
    """Lets those read or write a new file or folder who may do so in `folder`, whatever the umask."""
    with contextlib.suppress(OSError):  # some file systems have no modes
        mode = stat.S_IMODE(os.stat(folder).st_mode)
        os.chmod(target, mode if is_folder else mode & 0o666)


def create(path: Path, like: Path, direct: bool = False) -> int:
    """A new file, open to read and write, with the mode of the folder `like`. It bypasses the page cache if asked,
    where the file system can."""
    fd = _open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
    take_mode(fd, like)
    if direct:
        set_direct(fd, True)
    return fd


def create_temporary(folder: Path) -> int:
    """A file with no name, which vanishes when it is closed or the process dies."""
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        return os.dup(file.fileno())


def set_direct(fd: int, direct: bool) -> bool:
    """Returns whether that changed anything."""
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    with contextlib.suppress(OSError):
        fcntl.fcntl(fd, fcntl.F_SETFL, flags | O_DIRECT if direct else flags & ~O_DIRECT)
    return fcntl.fcntl(fd, fcntl.F_GETFL) != flags


def _transfer(move: Callable[[memoryview, int], int], fd: int, data: Any, offset: int) -> None:
    rest = memoryview(data).cast("B")
    is_buffered = False
    while rest:
        try:
            moved = move(rest, offset)
        except OSError as error:
            if error.errno != errno.EINVAL or is_buffered:
                raise
            set_direct(fd, False)  # O_DIRECT was refused only on use
            is_buffered = True
            continue
        if not moved:
            raise OSError(errno.EIO, "the file ended early")
        rest = rest[moved:]
        offset += moved


def write(fd: int, data: Any, offset: int) -> None:
    _transfer(lambda rest, at: os.pwrite(fd, rest, at), fd, data, offset)


def read(fd: int, out: Any, offset: int) -> None:
    """Fills `out`."""
    _transfer(lambda rest, at: os.preadv(fd, [rest], at), fd, out, offset)


def allocate(fd: int, nbytes: int) -> None:
    """Reserves space, so that a full disk shows at once and scattered writes stay contiguous."""
    try:
        if nbytes and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(fd, 0, nbytes)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
            raise


def _flush(fd: int) -> None:
    if hasattr(fcntl, "F_FULLFSYNC"):  # macOS's fsync stops at the drive's cache
        fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
    else:
        os.fsync(fd)


def sync(fd: int) -> None:
    _flush(fd)


def sync_path(path: Path) -> None:
    """Syncs a folder's entries, or a file that is not open."""
    fd = open_read(path)
    try:
        _flush(fd)
    finally:
        os.close(fd)


def make_folder(path: Path) -> None:
    path.mkdir(exist_ok=True)


def rename(old: Path, new: Path) -> None:
    os.rename(old, new)


def remove(path: Path) -> None:
    path.unlink(missing_ok=True)


def commit(path: Path, transaction: Any) -> None:
    """Commits an LMDB transaction on the file `path`. LMDB syncs its pages, then the page that points at them."""
    transaction.commit()


def is_in_memory(folder: Path) -> bool:
    """Whether its files take RAM, as far as Linux tells."""
    device = os.stat(folder).st_dev
    mounts = Path("/proc/self/mountinfo")
    number = f"{os.major(device)}:{os.minor(device)}".encode()
    lines = (line.split() for line in mounts.read_bytes().splitlines()) if mounts.exists() else ()
    return any(line[2] == number and line[line.index(b"-") + 1] in (b"tmpfs", b"ramfs") for line in lines)


def free_bytes(folder: Path) -> int:
    info = os.statvfs(folder)
    return info.f_bavail * info.f_frsize


def require_room(folder: Path, nbytes: int, what: str, cure: str = "") -> None:
    with errors(f"measure the free space in {folder}"):
        is_told = os.statvfs(folder).f_blocks > 0  # some FUSE file systems report no size
        free = free_bytes(folder)
    if is_told and nbytes > free:
        sizes = f"{what} needs {format_size(nbytes)} on disk, but {folder} has only {format_size(free)} free"
        raise StorageError(errno.ENOSPC, f"{sizes}; {cure}" if cure else sizes)
