"""Numbers texts out of core, by a sample sort.

Each chunk's values are dealt into ranges that fit in memory. The ranges are visited in order, and the
numbers that their values get are dealt back to the chunks.
"""

from __future__ import annotations

import bisect
import os
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...storage.scratch import Buckets
from ..base.lazy import INT64, LazyArray
from ..base.regroup import dealing
from ..base.texts import Texts, as_strings, from_lengths, laid_out, padded
from ..base.work import Work

RANGE_BYTES = 40 << 20
_VALUE_BYTES = 32  # what a value costs in memory beside its text
_CACHED_RANGES = 64  # up to so many ranges are smaller, which is kind to the cache
_CACHED_TIMES = 10  # by this factor
_SAMPLES = 64  # for each range
_FIRST_BYTES = np.array([2**64 - 2 ** (64 - 8 * count) for count in range(9)], np.uint64)

Assign = Callable[[pa.Array, np.ndarray], np.ndarray]
"""Gives the numbers of some distinct values, which ascend from call to call, and of which a mask marks the defined."""


def _splitters(columns: list[Texts]) -> np.ndarray:
    """Where the ranges after the first begin, each cut as short as tells it from its neighbour in the sample."""
    total = sum(texts.value_bytes + _VALUE_BYTES * texts.value_count for texts in columns)
    count = max(total // RANGE_BYTES, min(_CACHED_TIMES * total // RANGE_BYTES, _CACHED_RANGES)) + 1
    sample = []
    random = np.random.default_rng(0)
    for texts in columns if count > 1 else ():
        for values, _ in texts.encoded():
            ends = laid_out(values)[0][1:] + _VALUE_BYTES * np.arange(1, len(values) + 1)
            drawn = random.integers(0, ends[-1], random.poisson(_SAMPLES * count * int(ends[-1]) / total))
            sample += values.take(np.searchsorted(ends, drawn, side="right")).to_pylist()
    sample.sort()
    heads = []
    for value in sample[_SAMPLES::_SAMPLES]:
        before = sample[max(0, bisect.bisect_left(sample, value) - 1)]
        heads.append(value[: len(os.path.commonprefix([before, value])) + 1])  # noqa: RUF071
    return np.unique(np.array(heads, "S"))


def _ranges(values: pa.Array, splitters: np.ndarray) -> np.ndarray:
    if not len(splitters):
        return np.zeros(len(values), np.int64)
    if splitters.itemsize > 8:
        heads = map(as_strings, padded(values, splitters.itemsize))
        return np.concatenate([np.searchsorted(splitters, chunk, "right") for chunk in heads])
    bounds, data = laid_out(values)  # eight bytes compare as one number
    words = np.ndarray(len(data) + 1, ">u8", np.append(data, np.zeros(8, np.uint8)), strides=(1,))[bounds[:-1]]
    words = words & _FIRST_BYTES[np.minimum(np.diff(bounds), 8)]
    return np.searchsorted(splitters.astype("S8").view(">u8").astype(np.uint64), words, "right")


def number_texts(work: Work, columns: list[Texts], defining: int, assign: Assign) -> list[LazyArray]:
    """A number for each row of each column. A value is defined if one of the first `defining` columns has it."""
    folder = work.scratch_folder
    splitters = _splitters(columns)
    count = len(splitters) + 1
    lengths = Buckets(folder, np.uint16, count)
    data = Buckets(folder, np.uint8, count)
    orders = work.spool()  # in which each chunk's values were dealt
    offsets: list[int] = []  # of those
    firsts = [0]  # each column's first chunk
    for texts in columns:
        for values, _ in texts.encoded():
            order, cuts = dealing(_ranges(values, splitters), count)
            bounds, dealt = laid_out(values.take(order))
            lengths.add(np.diff(bounds), cuts)
            data.add(dealt, bounds[cuts])
            offsets.append(orders.append(order.astype(np.int32)))
        firsts.append(len(offsets))

    numbers = Buckets(folder, np.int64, len(offsets))
    with work.bar("numbering the ids", sum(texts.value_bytes for texts in columns)) as bar:
        for bucket in range(count):
            cuts = lengths.cuts_of(bucket)
            dealt = data.read(bucket)
            encoded = from_lengths(lengths.read(bucket), dealt).dictionary_encode()
            codes = encoded.indices.to_numpy()
            order = pc.sort_indices(encoded.dictionary).to_numpy()
            found = np.empty(len(order), np.int64)
            is_defined = np.zeros(len(order), bool)
            is_defined[codes[: cuts[firsts[defining]]]] = True
            if len(order):
                found[order] = assign(encoded.dictionary.take(order), is_defined[order])
            numbers.add(found[codes], cuts)
            bar.update(len(dealt))

    def numbered(texts: Texts, first: int) -> LazyArray:
        def read() -> Iterator[np.ndarray]:
            for chunk, (values, codes) in enumerate(texts.encoded(), first):
                found = np.empty(len(values), np.int64)
                found[orders.read_into(np.empty(len(values), np.int32), offsets[chunk])] = numbers.read(chunk)
                yield found[codes]

        return LazyArray(texts.origin, (len(texts),), INT64, read, texts.locate)

    return [numbered(texts, first) for texts, first in zip(columns, firsts, strict=False)]
