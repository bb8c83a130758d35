"""Fetching blobs into a pull's own folder, where every page is checked before the store gets them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..errors import CorruptionError
from ..io import fs
from ..io.files import first_mismatch
from ..io.native import PAGE_BYTES
from ..storage.blobs import SUM_BYTES, data_path, sums_path
from ..storage.records import Blob
from . import transfers
from .bucket import Bucket
from .records import BlobPiece, IndexRecord, pieces_of


@contextlib.contextmanager
def _writable(path: Path) -> Iterator[int]:
    fd = fs.open_to_lock(path)
    try:
        yield fd
    finally:
        os.close(fd)


def _files(folder: Path, blob: Blob) -> dict[Path, int]:
    """With their sizes."""
    sums_bytes = blob.file_bytes // PAGE_BYTES * SUM_BYTES
    return {data_path(folder, blob.id): blob.file_bytes, sums_path(folder, blob.id): sums_bytes}


def is_in(folder: Path, blob: Blob) -> bool:
    """By its files' sizes."""
    with fs.errors(f"list {folder}"):
        return all(path.is_file() and path.stat().st_size == nbytes for path, nbytes in _files(folder, blob).items())


def _prepare(folder: Path, blobs: list[Blob]) -> None:
    """Gives each file its size. It keeps what an earlier pull left of them, and nothing else."""
    files = {path: nbytes for blob in blobs for path, nbytes in _files(folder, blob).items()}
    fs.make_folder(folder)
    fs.take_mode(folder, folder.parent, is_folder=True)
    for path in folder.iterdir():
        if files.get(path) != path.stat().st_size:
            fs.remove(path)
    lacking = {path: nbytes for path, nbytes in files.items() if not path.exists()}
    fs.require_room(folder, sum(lacking.values()), "the pull")
    for path, nbytes in lacking.items():
        fd = fs.create(path, folder.parent)
        try:
            fs.allocate(fd, nbytes)
            os.ftruncate(fd, nbytes)
        finally:
            os.close(fd)


def _fetch(bucket: Bucket, name: str, folder: Path, piece: BlobPiece, buffer: np.ndarray) -> None:
    blob_id = piece.blob.id
    pages = buffer[: piece.data_bytes]
    sums = buffer[piece.data_bytes :]
    sums_offset = piece.first_page * SUM_BYTES
    with _writable(data_path(folder, blob_id)) as data_fd, _writable(sums_path(folder, blob_id)) as sums_fd:
        fs.read(sums_fd, sums, sums_offset)
        if sums.any():  # an earlier pull came this far
            fs.read(data_fd, pages, piece.offset)
            if first_mismatch(pages, blob_id, piece.offset, sums.view(np.uint64)) is None:
                return
        bucket.read_into(name, buffer)
        page = first_mismatch(pages, blob_id, piece.offset, sums.view(np.uint64))
        if page is not None:
            where = f"{bucket.url}/{name}"
            page -= piece.first_page
            raise CorruptionError(f"page {page} of {where} does not match its checksum", where, page)
        fs.set_direct(data_fd, True)
        fs.write(data_fd, pages, piece.offset)
        fs.write(sums_fd, sums, sums_offset)


def download(
    bucket: Bucket, index: IndexRecord, folder: Path, blobs: list[Blob], threads: int, progress: bool | None
) -> None:
    """Leaves them whole and durable in `folder`."""

    def fetch(piece: BlobPiece, buffer: np.ndarray) -> None:
        _fetch(bucket, index.name_of(piece.blob.id, piece.number), folder, piece, buffer)

    with fs.errors(f"write to {folder}"):
        _prepare(folder, blobs)
        transfers.move(fetch, [piece for blob in blobs for piece in pieces_of(blob)], "pulling", threads, progress)
        for _ in transfers.in_threads(fs.sync_path, (path for blob in blobs for path in _files(folder, blob)), threads):
            pass


def has_arrivals(folder: Path) -> bool:
    """Whether any blob's first piece has arrived."""
    for path in folder.glob("*.sum"):
        with path.open("rb") as file:
            if any(file.read(SUM_BYTES)):
                return True
    return False


def hand_over(folder: Path, data: Path, blobs: list[Blob]) -> None:
    """The caller holds the writer's lock until it has committed, so gc cannot take them."""
    with fs.errors(f"move the pulled files to {data}"):
        for blob in blobs:
            for path in _files(folder, blob):
                fs.rename(path, data / path.name)
        fs.sync_path(data)
