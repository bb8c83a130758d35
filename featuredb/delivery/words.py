"""A batch's arrays as one run of int64 words, which native code can fill, squeeze and restore in one operation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

INT64 = np.dtype(np.int64)
Span = tuple[tuple[int, ...], np.dtype, int]
"""An array's shape, dtype, and first byte among the words. A plain tuple, since a batch makes one for each array."""


def packed(arrays: Mapping[Any, np.ndarray]) -> tuple[np.ndarray, dict[Any, Span]]:
    """A copy of the arrays, and where each lies in it. Keys that share an array share its span."""
    distinct = {id(array): array for array in arrays.values()}
    words = np.empty(sum([-(-array.nbytes // 8) for array in distinct.values()]), INT64)
    spans = {}
    first = 0
    for identity, array in distinct.items():
        spans[identity] = array.shape, array.dtype, 8 * first
        end = first + -(-array.nbytes // 8)
        words[first:end][-1:] = 0  # the padding
        np.ndarray(array.shape, array.dtype, words, 8 * first)[...] = array
        first = end
    return words, {key: spans[id(array)] for key, array in arrays.items()}


def unpacked(words: np.ndarray, spans: Mapping[Any, Span]) -> dict[Any, np.ndarray]:
    """Views of the words."""
    return {key: np.ndarray(shape, dtype, words, start) for key, (shape, dtype, start) in spans.items()}
