"""The JSON files of GraphSAGE and GraphSAINT, streamed: Reddit's graph takes over a gigabyte as JSON."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ijson
import numpy as np

from ...errors import InvalidInputError
from ..assemble.labels import with_missing
from ..assemble.numbering import within
from ..base.lazy import INT64, LazyArray, Spill, converted
from ..base.regroup import arranged
from ..sources.files import File


@contextmanager
def batches(file: File, path: str, keyed: bool = False) -> Iterator[Iterator[list[Any]]]:
    """Lists of the values at `path`, or with `keyed` of the (key, value) pairs of the object there.

    A lookup or conversion that fails inside the block is reported as a fault of the file.
    """
    with file.open() as stream, file.work.bar(file.origin, file.known_size) as bar:
        values = (ijson.kvitems if keyed else ijson.items)(stream, path, use_float=True)

        def read() -> Iterator[list[Any]]:
            while batch := list(itertools.islice(values, 20_000)):
                bar.update(stream.tell() - bar.n if file.known_size else 0)
                yield batch

        try:
            yield read()
        except ijson.JSONError as error:
            raise InvalidInputError(f"{file.origin} is truncated or damaged ({str(error).splitlines()[0]})") from None
        except InvalidInputError:
            raise
        except KeyError as error:
            raise InvalidInputError(f"{file.origin}: {error} is missing or names no node") from None
        except (ValueError, TypeError, IndexError, AttributeError, OverflowError) as error:
            raise InvalidInputError(f"{file.origin} does not have the expected layout ({error})") from None


def read_class_map(file: File, count: int, row_of: Callable[[str], int]) -> LazyArray:
    """Labels from an object that maps each node to a class, or to a list of zeros and ones."""
    positions, values = Spill(file.work), Spill(file.work)
    shapes = set()
    with batches(file, "", keyed=True) as entries:
        for batch in entries:
            chunk = np.array([value for _, value in batch]).astype(INT64)
            shapes.add(chunk.shape[1:])
            if len(shapes) > 1:
                raise ValueError("nodes differ in their number of labels")
            positions.append(np.array([row_of(key) for key, _ in batch], INT64))
            values.append(chunk)
    labels = values.rows(file.origin, INT64)
    labels, missing = with_missing(converted(labels, np.dtype(np.int8)) if len(labels.shape) > 1 else labels)
    rows = within(positions.rows(file.origin, INT64), count, "of the graph")
    return arranged(file.work, labels, rows, count, missing)
