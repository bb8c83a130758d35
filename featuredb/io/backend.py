"""Choosing a back end by trying it, and measuring what the device costs."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import resource
import time
import weakref
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._arrays import one_of
from ..errors import StorageError
from . import cgroups, fs
from .buffers import aligned_bytes
from .files import CheckedFile, Descriptor, native_error
from .native import PAGE_BYTES, lib
from .readers import Backend, ring_refusal

_SMALL_BYTES = 1 << 20  # so much always fits in memory
_SAMPLE_BYTES = 32 << 20
_LONG_REQUEST_BYTES = 1 << 20
_TIMING_SECONDS = 0.1  # after which no further attempt is timed
_SLOW_BANDWIDTH = 300e6  # bytes a second; below it may be a spinning disk, which does 100 requests a second


class Device(NamedTuple):
    """A read of n bytes in r requests takes n / bandwidth + r / iops seconds."""

    bandwidth: float
    iops: float

    @property
    def request_bytes(self) -> float:
        """The bytes that cost as much as a request: a shorter gap is cheaper to read through."""
        return min(self.bandwidth / self.iops, _LONG_REQUEST_BYTES)

    def seconds(self, nbytes: float, requests: float) -> float:
        return nbytes / self.bandwidth + requests / self.iops


class ReadCost(NamedTuple):
    nbytes: Any
    requests: Any


def scattered_reads(rows: Any, runs: Any, readers: Any, area_rows: Any, row_bytes: int, gap_bytes: float) -> ReadCost:
    """For `readers` that want `rows` in `runs` between them, as numbers or arrays above zero.

    Each one's runs lie at random in `area_rows`, so the gaps between them are exponential; a short gap is read
    through, and a long one costs a request.
    """
    readers = np.minimum(readers, runs)
    edge_bytes = PAGE_BYTES - math.gcd(row_bytes, PAGE_BYTES)
    mean_gap = np.maximum((area_rows * readers - rows) * row_bytes / runs, 1e-9)
    longest = gap_bytes + PAGE_BYTES  # the pages at its two ends are read anyway
    split = np.exp(-longest / mean_gap)
    requests = readers + (runs - readers) * split
    waste = (runs - readers) * (mean_gap * (1 - split) - longest * split) + requests * edge_bytes
    return ReadCost(rows * row_bytes + waste, requests)


def check_io(io: str) -> str:
    return one_of(io, ("auto", "io_uring", "pread", "mmap"), "io")


def _memory_limits() -> list[tuple[int, str]]:
    """(bytes, what sets it) for physical memory, the address space, and our cgroups."""
    limits = [(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), "machine")]
    limits.append((resource.getrlimit(resource.RLIMIT_AS)[0], "ulimit -v"))
    limits += [(limit, "cgroup") for limit in cgroups.memory_limits()]
    return [(nbytes, cause) for nbytes, cause in limits if nbytes > 0]


def memory_limit() -> int:
    return min(nbytes for nbytes, _ in _memory_limits())


def fits_in_memory(nbytes: int) -> bool:
    """Comfortably: the model, and everything else, keep the other half."""
    return nbytes <= _SMALL_BYTES or nbytes <= memory_limit() // 2


_mapped: weakref.WeakValueDictionary[int, CheckedFile] = weakref.WeakValueDictionary()


def mapped_bytes(without: Container[int]) -> int:
    """What this process's handles have mapped, but for the files with those ids. Handles on a file share its pages."""
    held = filter(None, (reference() for reference in _mapped.valuerefs()))
    return sum({file.id: file.nbytes for file in held if file.id not in without}.values())


def _read_scattered(io: str, fd: int, nbytes: int, block_bytes: int, count: int) -> None:
    with Backend(io).reader() as reader:
        status = lib.fdb_read_scattered(reader, fd, nbytes, block_bytes, count)
    if status == -errno.ENOMEM:  # which says nothing of what the kernel or the file system allows
        raise native_error(status, None, ())
    if status and status != lib.FDB_TRUNCATED:
        raise OSError(-status, os.strerror(-status))


def _ring_refusal(fd: int | None, nbytes: int) -> str | None:
    try:
        _read_scattered("io_uring", -1 if fd is None else fd, nbytes, PAGE_BYTES, 0 if fd is None else 1)
    except OSError as error:
        return ring_refusal(error.errno or errno.EIO)
    return None


def _direct_refusal(fd: int, nbytes: int) -> str | None:
    """Turns O_DIRECT on, and leaves it on only if a read works: some file systems refuse no sooner."""
    if not fs.set_direct(fd, True):
        return "O_DIRECT is refused by the file system"
    try:
        _read_scattered("pread", fd, nbytes, PAGE_BYTES, 1)
    except OSError as error:
        if error.errno != errno.EIO:  # a bad sector is for the read that needs it to report
            fs.set_direct(fd, False)
            return f"O_DIRECT reads are refused by the file system: {error.strerror}"
    return None


def choose_backend(io: str, files: Sequence[CheckedFile], *, may_map: bool) -> Backend:
    """Settles what `io` means for these freshly opened files, and prepares them for it."""
    if io == "mmap" or (io == "auto" and may_map):
        nbytes = sum(file.nbytes for file in files)
        if io == "mmap" or nbytes <= _SMALL_BYTES or fits_in_memory(nbytes + mapped_bytes({file.id for file in files})):
            for file in files:
                with fs.errors(f"map {file.path}"):
                    file.map(fits_in_memory(nbytes))
                _mapped[id(file)] = file
            return Backend("mmap")
    filled = [file for file in files if file.nbytes]
    reason = None
    for file in filled:
        refusal = _direct_refusal(file.data.fd, file.nbytes)
        if refusal:
            reason = f"{refusal}, at {file.path}"
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.data.fd, 0, 0, os.POSIX_FADV_RANDOM)
    if io != "pread" and not reason:
        reason = _ring_refusal(filled[0].data.fd, filled[0].nbytes) if filled else _ring_refusal(None, 0)
    if io == "io_uring" and reason:
        raise StorageError(f'{reason}; io="auto" falls back to pread')
    return Backend("pread" if reason or io == "pread" else "io_uring", reason, may_fall_back=io == "auto")


def _time_device(io: str, fd: int, nbytes: int) -> Device:
    def seconds_per_request(block_bytes: int, count: int) -> float:
        best = float("inf")
        deadline = time.perf_counter() + _TIMING_SECONDS
        for attempt in range(4):  # the best of a few, each at other offsets
            start = time.perf_counter()
            _read_scattered(io, fd, nbytes, block_bytes, count + attempt)
            best = min(best, (time.perf_counter() - start) / (count + attempt))
            if time.perf_counter() > deadline:
                break
        return best

    long = seconds_per_request(_LONG_REQUEST_BYTES, 32)
    slow = long > _LONG_REQUEST_BYTES / _SLOW_BANDWIDTH
    short = seconds_per_request(PAGE_BYTES, 64 if slow else 1024)
    return Device(_LONG_REQUEST_BYTES / long, 1 / short)


def _sample_file(folder: Path) -> Descriptor:
    sample = Descriptor(fs.create_temporary(folder))
    noise = aligned_bytes(_SAMPLE_BYTES // 8)
    noise[:] = np.frombuffer(os.urandom(len(noise)), np.uint8)  # so that no layer can compress it away
    fs.set_direct(sample.fd, True)
    for offset in range(0, _SAMPLE_BYTES, len(noise)):
        fs.write(sample.fd, noise, offset)
    fs.set_direct(sample.fd, False)
    return sample


_measured: dict[int, Device] = {}


def device_of(file: CheckedFile, io: str) -> Device | None:
    """The cost of the file's device, measured once a process; None if the file is too small to measure on."""
    device = os.fstat(file.data.fd).st_dev
    if device not in _measured and file.nbytes >= _SAMPLE_BYTES and io != "mmap":
        with contextlib.suppress(OSError):
            _measured[device] = _time_device(io, file.data.fd, file.nbytes)
    return _measured.get(device)


def device_at(folder: Path) -> Device:
    """The cost of the folder's device, measured once a process, on a temporary file."""
    device = os.stat(folder).st_dev
    if device not in _measured:
        found = probe(folder)
        _measured[device] = Device(found["bandwidth"], found["iops"])
    return _measured[device]


def probe(folder: str | os.PathLike[str] = ".") -> dict[str, Any]:
    """Try the file system at `folder` with a temporary file of 32 MiB.

    Returns `io_uring` and `o_direct` (None where they work, or else why they do not), `memory_limit` in bytes,
    `memory_limit_by` ("machine", "cgroup" or "ulimit -v"), `bandwidth` in bytes a second, and `iops` for scattered 4
    KiB reads.

    Raises:
        StorageError: the folder cannot be written to.

    Example:
        print(featuredb.probe(".")["io_uring"] or "io_uring works")
    """
    with fs.errors(f"measure the device at {folder}"):
        sample = _sample_file(Path(folder))
        direct = _direct_refusal(sample.fd, _SAMPLE_BYTES)
        ring = _ring_refusal(sample.fd, _SAMPLE_BYTES)
        device = _time_device("pread" if direct or ring else "io_uring", sample.fd, _SAMPLE_BYTES)
    limit, cause = min(_memory_limits())
    return {"io_uring": ring, "o_direct": direct, "memory_limit": limit, "memory_limit_by": cause, **device._asdict()}
