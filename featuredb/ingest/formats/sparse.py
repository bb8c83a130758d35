"""Sparse matrices, which become edges or feature rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..._arrays import run_starts, stable_order
from ...codecs.entries import Entries
from ...errors import InvalidInputError
from ..base import regroup
from ..base.lazy import CHUNK_BYTES, INT64, LazyArray, integers, is_storable, paired, refuse, together
from ..base.work import Work
from ..sources.files import File, open_zip
from .npy import read_npz

_GRAINS = 1 << 20  # entries are counted in at most so many runs of rows
_BUCKET_ROWS = _BUCKET_ENTRIES = 1 << 20
_DESCRIPTION_BYTES = 64  # of the arrays that hold a matrix's shape and format


@dataclass(frozen=True)
class Sparse:
    shape: tuple[int, int]
    pairs: LazyArray  # (entries, 2): row and column
    values: LazyArray

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def origin(self) -> str:
        return self.values.origin

    def transposed(self) -> Sparse:
        return Sparse(self.shape[::-1], self.pairs.flipped(), self.values)

    def weights(self) -> LazyArray | None:
        return None if self.values.all(lambda chunk: chunk == 1) else self.values

    def _checked(self) -> Iterator[tuple[np.ndarray, ...]]:
        cause = f"the index {{}} is outside a matrix of shape {self.shape}"
        return together(self.pairs.refusing(lambda pairs: (pairs < 0) | (pairs >= self.shape), cause), self.values)

    def _bounds(self) -> np.ndarray:
        """Of runs of rows whose entries fit in memory together."""
        count = self.shape[0]
        grain = min(max(1, -(-count // _GRAINS)), _BUCKET_ROWS)
        sizes = np.zeros(-(-count // grain), np.int64)
        for pairs, _ in self._checked():
            np.add.at(sizes, pairs[:, 0] // grain, 1)
        firsts = np.arange(len(sizes)) * grain
        buckets = (np.cumsum(sizes) - sizes) // _BUCKET_ENTRIES + firsts // _BUCKET_ROWS
        return np.append(firsts[run_starts(buckets)], count)

    def rows(self, work: Work) -> LazyArray:
        """As feature rows, which are made dense only if they are read so. Entries given twice add up, as in SciPy."""
        width = self.shape[1]
        dtype = self.values.dtype

        def entries() -> Iterator[Entries]:
            bounds = self._bounds()
            dealt = ((np.searchsorted(bounds, p[:, 0], "right") - 1, (p, v)) for p, v in self._checked())
            for bucket, pieces in enumerate(regroup.regroup(work, dealt, len(bounds) - 1)):
                places = np.empty(0, np.int64)
                sums = np.empty(0, dtype)
                waiting = []
                for pairs, values in pieces:
                    waiting.append(((pairs[:, 0] - bounds[bucket]) * width + pairs[:, 1], values))
                    if sum(len(piece) for piece, _ in waiting) > max(2 * _BUCKET_ENTRIES, len(places)):  # many repeats
                        places, sums = _added_up([(places, sums), *waiting])
                        waiting = []
                places, sums = _added_up([(places, sums), *waiting])
                yield Entries.at(places, sums, int(bounds[bucket + 1] - bounds[bucket]), (width,))

        def read() -> Iterator[np.ndarray]:
            step = max(1, CHUNK_BYTES // max(1, width * dtype.itemsize))
            return (chunk[at : at + step].dense() for chunk in entries() for at in range(0, len(chunk), step))

        return LazyArray(self.origin, self.shape, dtype, read, entries=entries)


def _added_up(pieces: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """The distinct places, ascending, and the sum of the values at each, in the order given."""
    places, values = (np.concatenate(column) for column in zip(*pieces, strict=True))
    order = stable_order(places)
    places = places[order]
    firsts = run_starts(places)
    sums = np.zeros(np.count_nonzero(firsts), values.dtype)
    np.add.at(sums, np.cumsum(firsts) - 1, values[order])
    return places[firsts], sums


def from_dense(work: Work, matrix: LazyArray) -> Sparse:
    if len(matrix.shape) != 2 or not is_storable(matrix.dtype):
        raise InvalidInputError(f"{matrix.origin} holds {matrix.dtype} of shape {matrix.shape}, which is no matrix")
    pairs = work.spill()
    values = work.spill()
    cause = "{} in a matrix could be an edge or none; write 0 for none"
    for start, chunk in matrix.refusing(lambda chunk: chunk != chunk, cause).numbered():
        pairs.append(np.argwhere(chunk) + np.array([start, 0]))
        values.append(chunk[chunk != 0])
    shape = matrix.shape[0], matrix.shape[1]
    return Sparse(shape, pairs.rows(matrix.origin, INT64, (2,)), values.rows(matrix.origin, matrix.dtype))


def _expand(indptr: LazyArray, entry_count: int) -> LazyArray:
    """The row of each entry."""
    cause = f"the offset {{}} does not rise from 0 to the {entry_count:,} entries"

    def read() -> Iterator[np.ndarray]:
        done = 0
        for start, offsets in indptr.numbered():
            bad = (np.diff(offsets, prepend=done) < 0) | (offsets > entry_count)
            bad[0] |= start == 0 and offsets[0] != 0
            refuse(offsets, bad, cause, indptr.rows_from(start))
            while done < offsets[-1]:
                entries = np.arange(done, min(done + CHUNK_BYTES // INT64.itemsize, offsets[-1]))
                yield np.searchsorted(offsets, entries, side="right") + (start - 1)
                done += len(entries)
        if done != entry_count:
            raise InvalidInputError(f"{indptr.origin} ends at {done:,}, but there are {entry_count:,} entries")

    return LazyArray(indptr.origin, (entry_count,), INT64, read)


def _small(rows: LazyArray) -> np.ndarray:
    if len(rows) * rows.row_bytes > _DESCRIPTION_BYTES:
        raise InvalidInputError(f"{rows.origin} is too large to describe a sparse matrix")
    return rows.load()


def gather_sparse(arrays: dict[str, LazyArray]) -> dict[str, LazyArray | Sparse]:
    """Join parts such as `adj_data`, `adj_indices`, `adj_indptr` and `adj_shape` into one matrix, `adj`.

    The unprefixed parts of `scipy.sparse.save_npz` give a matrix with the empty name.
    """
    rest = dict(arrays)
    matrices: dict[str, LazyArray | Sparse] = {}
    for prefix in [key.removesuffix("shape") for key in arrays if key.endswith("shape")]:
        parts = {key.removeprefix(prefix) for key in rest if key.startswith(prefix)}
        if not (parts >= {"data", "indices", "indptr"} or parts >= {"data", "row", "col"}):
            continue
        sizes = _small(integers(rest.pop(prefix + "shape")))
        values = rest.pop(prefix + "data")
        layout = _small(rest.pop(prefix + "format")).astype(str)[0] if "format" in parts else "csr"
        rest.pop(prefix + "_is_array", None)
        if sizes.shape != (2,) or sizes.min() < 0 or len(values.shape) != 1 or layout not in ("csr", "csc", "coo"):
            raise InvalidInputError(f"{values.origin} is not part of a two-dimensional CSR, CSC or COO matrix")
        shape = int(sizes[0]), int(sizes[1])
        if "indptr" in parts:
            indptr = integers(rest.pop(prefix + "indptr"))
            indices = rest.pop(prefix + "indices")
            if len(indptr) != (shape[1] if layout == "csc" else shape[0]) + 1:
                raise InvalidInputError(f"{indptr.origin} has {len(indptr):,} offsets, which do not fit shape {shape}")
            pairs = paired(_expand(indptr, len(indices)), indices)
            matrix = Sparse(shape, pairs.flipped() if layout == "csc" else pairs, values)
        else:
            matrix = Sparse(shape, paired(rest.pop(prefix + "row"), rest.pop(prefix + "col")), values)
        matrices[prefix.rstrip("_./")] = matrix
    return {**rest, **matrices}


def read_sparse_npz(file: File) -> Sparse:
    matrix = gather_sparse(read_npz(open_zip(file))).get("")
    if not isinstance(matrix, Sparse):
        raise InvalidInputError(f"{file.origin} is not a matrix saved by scipy.sparse.save_npz")
    return matrix
