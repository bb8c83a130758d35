"""Columns of ids and names, which take as much room as their text, however long the longest is."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.lib.stride_tricks import sliding_window_view

from .lazy import CHUNK_BYTES, LazyArray
from .work import Work

_SLICE_ROWS = 4096  # whose hash table stays in the cache, which makes it four times as fast


def laid_out(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Where each text starts and the last ends, and their bytes."""
    if not len(texts):
        return np.zeros(1, np.int32), np.empty(0, np.uint8)
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int32)[texts.offset : texts.offset + len(texts) + 1]
    return bounds - bounds[0], np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]]


def from_lengths(lengths: np.ndarray, data: np.ndarray) -> pa.Array:
    bounds = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=bounds[1:])
    return pa.Array.from_buffers(pa.binary(), len(lengths), [None, pa.py_buffer(bounds), pa.py_buffer(data)])


def padded(texts: pa.Array, width: int) -> Iterator[np.ndarray]:
    """Chunks of (n, width) uint8: each text cut to that width, or filled with zeros."""
    step = max(1, CHUNK_BYTES // width)
    for first in range(0, len(texts), step):
        bounds, data = laid_out(texts[first : first + step])
        rows = sliding_window_view(np.concatenate([data, np.zeros(width, np.uint8)]), width)[bounds[:-1]]
        rows *= np.arange(width, dtype=np.int32) < np.diff(bounds)[:, None]
        yield rows


def as_strings(rows: np.ndarray) -> np.ndarray:
    return rows.view(f"S{rows.shape[1]}")[:, 0]


def longest(texts: pa.Array) -> int:
    return max(1, pc.max(pc.binary_length(texts)).as_py() or 0)


class Texts:
    """Byte strings in scratch space, as values and a code for each row. Rows that are close share equal values, so
    that a hub's id comes up only now and then."""

    def __init__(self, work: Work, origin: str, locate: Callable[[int], str] | None = None) -> None:
        self.origin = origin
        self.locate = locate
        self.are_numbers = False  # whole numbers, kept as text for their leading zeros
        self.value_count = self.value_bytes = self._count = 0
        self._spill = work.spill()  # for each chunk: the values' lengths, their bytes, and the codes

    def __len__(self) -> int:
        return self._count

    def where(self, row: int) -> str:
        return self.locate(row) if self.locate else f"{self.origin}, row {row}"

    def append(self, texts: pa.Array) -> None:
        if not len(texts):
            return
        texts = texts.cast(pa.binary())
        slices = [texts[at : at + _SLICE_ROWS].dictionary_encode() for at in range(0, len(texts), _SLICE_ROWS)]
        firsts = itertools.accumulate((len(piece.dictionary) for piece in slices), initial=0)
        bounds, data = laid_out(pa.concat_arrays([piece.dictionary for piece in slices]))
        codes = np.concatenate([piece.indices.to_numpy() + at for piece, at in zip(slices, firsts, strict=False)])
        for array in (np.diff(bounds), data, codes):
            self._spill.append(array)
        self._count += len(texts)
        self.value_count += len(bounds) - 1
        self.value_bytes += len(data)

    def extend(self, chunks: Iterable[pa.Array]) -> Texts:
        for chunk in chunks:
            self.append(chunk)
        return self

    def encoded(self) -> Iterator[tuple[pa.Array, np.ndarray]]:
        """Each chunk's values and codes."""
        arrays = self._spill.chunks()
        return ((from_lengths(lengths, next(arrays)), next(arrays)) for lengths in arrays)

    def chunks(self) -> Iterator[pa.Array]:
        return (values.take(codes) for values, codes in self.encoded())

    def map(self, change: Callable[[pa.Array], np.ndarray], dtype: np.dtype) -> LazyArray:
        """A number for each row, from a function of the values."""
        return LazyArray(
            self.origin, (len(self),), dtype, lambda: (change(v)[codes] for v, codes in self.encoded()), self.locate
        )


Ids = LazyArray | Texts
"""Node ids as a file gives them: int64 in any shape, or text."""


def as_texts(work: Work, ids: Ids) -> Texts:
    """From numbers, or NumPy's strings, in C order."""
    if isinstance(ids, Texts):
        return ids
    arrays = (pa.array(chunk.reshape(-1)) for chunk in ids.chunks())
    texts = Texts(work, ids.origin, lambda index: ids.where(index // ids.width))
    return texts.extend(array if ids.dtype.kind == "S" else array.cast(pa.string()) for array in arrays)
