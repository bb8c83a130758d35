"""A table's codec, in the form that native code reads."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .native import ffi, lib, pointer
from .source import Source

SPAN_BITS: int = lib.FDB_SPAN_BITS


class Decoder:
    """fdb_codec. `long_rows` is the spans and the cells of a sparse table."""

    def __init__(
        self, name: str, dtype: np.dtype, columns: int, parameters: np.ndarray, long_rows: Sequence[Source] = ()
    ) -> None:
        self.row_bytes = columns * dtype.itemsize
        self.files = [file for source in long_rows for file in source.files]
        self._owned = parameters, long_rows
        self.struct = ffi.new("fdb_codec *", (getattr(lib, f"FDB_{name.upper()}"), columns, dtype.itemsize))
        self.struct.decoded = getattr(lib, f"FDB_{dtype.name.upper()}") if "float" in dtype.name else -1
        self.struct.one = int.from_bytes(np.ones(1, dtype).tobytes(), "little")
        self.struct.parameters = pointer(parameters) if parameters.size else ffi.NULL
        if long_rows:
            self.struct.spans, self.struct.cells = (source.struct for source in long_rows)
