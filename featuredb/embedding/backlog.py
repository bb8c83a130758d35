"""A queue in scratch."""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from ..storage.scratch import Spool

_LENGTH_BYTES = 8


class Backlog:
    """Copies of objects, first in and first out. Only this process's own checked bytes are ever unpickled."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._older = Spool(folder)
        """What is being read. It is freed once all of it has been."""
        self._newer = Spool(folder)
        self._offset = 0

    def __bool__(self) -> bool:
        return self._offset < self._older.nbytes or self._newer.nbytes > 0

    @property
    def nbytes(self) -> int:
        return self._older.nbytes + self._newer.nbytes

    def push(self, item: Any) -> None:
        data = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
        self._newer.append(np.frombuffer(len(data).to_bytes(_LENGTH_BYTES, "little") + data, np.uint8))

    def pop(self) -> Any:
        if not self._older.nbytes:
            self._older = self._newer
            self._newer = Spool(self._folder)
        size = int(self._older.read_into(np.empty(1, np.int64), self._offset)[0])
        data = self._older.read_into(np.empty(size, np.uint8), self._offset + _LENGTH_BYTES)
        self._offset += _LENGTH_BYTES + size
        if self._offset == self._older.nbytes:
            self._older = Spool(self._folder)
            self._offset = 0
        return pickle.loads(data.data)
