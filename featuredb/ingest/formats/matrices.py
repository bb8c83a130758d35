"""Matrix Market and MATLAB files, which SciPy reads whole."""

from __future__ import annotations

import io
from typing import Any

import scipy  # which loads `scipy.io` only once it is used

from ...errors import InvalidInputError
from ..base.faults import blaming, damaged
from ..base.lazy import LazyArray
from ..sources.files import File
from .objects import flatten
from .sparse import Sparse

_MATLAB_NAMES = dict.fromkeys(["network", "net", "a", "w", "homo"], "adj") | dict.fromkeys(["group", "gnd"], "labels")


def read_matrix_market(file: File) -> dict[str, LazyArray | Sparse]:
    """A symmetric matrix gets both of its halves."""
    data = b"%%" + file.head(file.size).lstrip(b"%")  # Network Repository often writes one sign
    with blaming(f"{file.origin} is a truncated or damaged Matrix Market file"):
        _, _, entries, *_ = scipy.io.mminfo(io.BytesIO(data))
        if entries > len(data):
            raise ValueError(f"it declares {entries:,} entries")
        matrix = scipy.io.mmread(io.BytesIO(data))
    return flatten(file.work, matrix, file.origin)


def read_matlab(file: File) -> dict[str, LazyArray | Sparse]:
    if file.head(10) == b"MATLAB 7.3":
        raise InvalidInputError(f"{file.origin} is a MATLAB 7.3 file, which is HDF5; save it again with -v7")
    with damaged(f"the MATLAB file {file.origin}", Exception), file.seekable() as stream:  # SciPy fails in many ways
        found: dict[str, Any] = scipy.io.loadmat(stream, simplify_cells=True)
        found = found["Problem"] if isinstance(found.get("Problem"), dict) else found  # SuiteSparse's wrapper
        for value in found.values():
            if hasattr(value, "check_format"):
                value.check_format(full_check=True)
    arrays = {key: value for key, value in found.items() if not key.startswith("__")}
    for key in list(arrays):
        usual = _MATLAB_NAMES.get(key.lower())
        if usual and usual not in arrays:
            arrays[usual] = arrays.pop(key)
            file.work.note(f"{file.origin}: read {key} as {usual}")
    return flatten(file.work, arrays, file.origin)
