"""Codecs: how the rows that users give become the rows that are stored. csrc/rows/ turns them back."""

from __future__ import annotations

import numpy as np

from .._arrays import one_of
from ..errors import InvalidInputError
from .base import Codec
from .bits import Bits
from .halves import BFloat16, Float16
from .scaled import Int4, Int8
from .sparse import SparseCodec

CODECS: dict[str, type[Codec]] = {kind.name: kind for kind in (Float16, BFloat16, Int8, Int4, Bits, SparseCodec)}


def codec_for(name: str, dtype: np.dtype, columns: int, what: str) -> Codec:
    """A codec for rows of that many values, if it takes them."""
    codec = CODECS[one_of(name, tuple(CODECS), "codec")](dtype, columns)
    reason = codec.objection()
    if reason:
        raise InvalidInputError(f"{what} cannot be stored as {name}: {reason}")
    return codec
