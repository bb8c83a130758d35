"""Times and weights: checked as they are read, and compared without rounding."""

from __future__ import annotations

import numpy as np

from ..errors import InvalidInputError

_LOWEST = np.iinfo(np.int64).min
_HIGHEST = np.iinfo(np.int64).max
_HIGHEST_FLOAT = float(np.nextafter(2.0**63, 0))


def _refuse(wrong: np.ndarray, values: np.ndarray, ids: np.ndarray | None, what: str, rule: str) -> None:
    if wrong.any():
        at = int(wrong.argmax())
        raise InvalidInputError(f"row {at if ids is None else ids[at]} of {what} is {values[at]}, but {rule}")


def as_weights(rows: np.ndarray, ids: np.ndarray, what: str) -> np.ndarray:
    weights = rows.reshape(-1).astype(np.float64)
    _refuse(~((weights >= 0) & (weights < np.inf)), weights, ids, what, "a weight must be finite, and not negative")
    return weights


def as_times(rows: np.ndarray, ids: np.ndarray | None, what: str) -> np.ndarray:
    """As int64 or float64, either of which holds them exactly."""
    rows = rows.reshape(-1)
    if rows.dtype.kind in "iub":
        if rows.dtype == np.uint64:
            _refuse(rows > np.uint64(_HIGHEST), rows, ids, what, "a time must be below 2^63")
        return rows.astype(np.int64, copy=False)
    times = rows.astype(np.float64, copy=False)
    _refuse(np.isnan(times), times, ids, what, "a time must be a number")
    return times


def _whole(times: np.ndarray) -> np.ndarray:
    whole = np.clip(times, _LOWEST, _HIGHEST_FLOAT).astype(np.int64)
    return np.where(times > _HIGHEST_FLOAT, _HIGHEST, whole)


def limits(
    times: np.ndarray, window: float | None, is_whole: bool, scale: int = 1
) -> tuple[np.ndarray | None, np.ndarray]:
    """The earliest and latest that seeds with these times may see: int64 for a column that `is_whole`, else float64.
    One of the column's units is `scale` of theirs."""
    if scale > 1:
        earliest, latest = limits(times, window, is_whole)
        latest = latest // scale if is_whole else latest / scale
        if earliest is None:
            return None, latest
        if is_whole:
            return earliest // scale + (earliest % scale > 0), latest  # rounded up
        return earliest / scale, latest
    if not is_whole:
        latest = times.astype(np.float64)
        if times.dtype == np.int64:
            latest = np.where(_whole(latest) > times, np.nextafter(latest, -np.inf), latest)
        earliest = None if window is None else latest - window
        return earliest, latest
    if times.dtype != np.int64:
        earliest = None if window is None else _whole(np.ceil(times - window))
        return earliest, _whole(np.floor(times))
    if window is None:
        return None, times
    span = min(int(window), _HIGHEST)
    return np.maximum(times, _LOWEST + span) - span, times


def in_order(times: np.ndarray) -> np.ndarray:
    """As int64 that sort the same way."""
    if times.dtype == np.int64:
        return times
    bits = (times + 0.0).view(np.int64)  # adding makes the two zeros one
    return bits ^ (bits >> 63 & _HIGHEST)
