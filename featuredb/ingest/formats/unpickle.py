"""Reads pickled NumPy arrays and CSR matrices without running anything that the pickle names.

Each allowed name resolves to an inert stand-in that only records its arguments. NumPy's own constructors never see
them, as those can be made to treat bytes as object pointers.
"""

from __future__ import annotations

import io
import pickle
import re
from typing import Any

import numpy as np
import scipy

from ...errors import InvalidInputError
from ..base import limits
from ..base.faults import damaged
from ..sources.files import File


class _Record:
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: File) -> None:
        super().__init__(io.BytesIO(file.read_all(limits.PICKLE_BYTES)), encoding="latin1")
        self._origin = file.origin

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on what it is given, so it gets nothing that outlives this call.
        qualified = f"{module}.{name}"
        if re.fullmatch(
            r"numpy\.(dtype|ndarray|_?core\.(multiarray\._reconstruct|numeric\._frombuffer))"
            r"|scipy\.sparse\._?csr\.csr_(matrix|array)|(__builtin__|builtins)\.list",
            qualified,
        ):
            return type(name, (_Record,), {})
        if qualified == "collections.defaultdict":
            return lambda *_: {}
        if qualified == "_codecs.encode":
            return lambda text, _: str.encode(text, "latin1")
        raise InvalidInputError(f"{self._origin} asks for {qualified[:80]}, which is not allowed: it could run code")


def _array(record: Any) -> np.ndarray:
    if type(record).__name__ == "_frombuffer":
        data, described, shape, order = record.arguments
    else:
        _, shape, described, is_fortran, data = record.state
        order = "F" if is_fortran else "C"
    if not re.fullmatch(r"[biuf][1248]", described.arguments[0]):
        raise ValueError("an array does not hold numbers")
    dtype = np.dtype(described.arguments[0]).newbyteorder(described.state[1])
    return np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, dtype).reshape(shape, order=order)


def load_pickle(file: File) -> Any:
    """An array, a CSR matrix, or plain containers."""
    unpickler = _Unpickler(file)
    with damaged(file.origin, Exception):  # a pickle can raise nearly anything
        value = unpickler.load()
        if type(value).__name__.startswith("csr_"):
            parts = tuple(_array(value.state[key]) for key in ("data", "indices", "indptr"))
            matrix = scipy.sparse.csr_matrix(parts, shape=value.state.get("_shape") or value.state["shape"], copy=True)
            matrix.check_format(full_check=True)
            return matrix
        return _array(value) if isinstance(value, _Record) else value
