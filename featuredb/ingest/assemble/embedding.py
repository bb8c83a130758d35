"""A column of prose, through the user's encoder."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from ..._arrays import as_array
from ...errors import InvalidInputError
from ..base.lazy import FLOAT32, LazyArray, converted, is_float, is_storable
from ..base.texts import Texts
from ..base.work import Work

BATCH_TEXTS = 1024


def _batches(texts: Texts) -> Iterator[list[str]]:
    for chunk in texts.chunks():
        for first in range(0, len(chunk), BATCH_TEXTS):
            yield chunk[first : first + BATCH_TEXTS].cast(pa.string()).to_pylist()


def embedded(
    work: Work, texts: Texts, heading: str, encode: Callable[[list[str]], Any], keep_precision: bool
) -> LazyArray:
    """The encoder sees each row once, since it may be slow. For a table without rows, it says only their shape."""
    spill = work.spill()
    first = None
    done = 0
    with work.bar(f"encoding {heading}", None) as bar:
        for batch in _batches(texts) if len(texts) else [[""]]:
            rows = as_array(encode(batch), f"what the encoder of {heading} returned")
            first = rows if first is None else first
            expected = (len(batch), *first.shape[1:])
            if rows.shape != expected or rows.dtype != first.dtype or not is_storable(rows.dtype):
                raise InvalidInputError(
                    f"{texts.where(done)}: for {len(batch):,} texts of {heading}, the encoder returned {rows.dtype} of "
                    f"shape {rows.shape}; it must return a row of numbers for each, all of one shape and dtype"
                )
            spill.append(rows[: len(texts)].copy(order="C"))
            done += len(batch)
            bar.update(rows.nbytes)
    assert first is not None
    table = spill.rows(texts.origin, first.dtype)
    return converted(table, FLOAT32) if is_float(table.dtype) and not keep_precision else table
