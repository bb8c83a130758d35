"""Turning what users pass (arrays, tensors, lists, iterators) into checked NumPy arrays, and back."""

from __future__ import annotations

import contextlib
import mmap
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from .errors import InvalidInputError, OutOfRangeError

DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64"),
)
_FILTER_BITS = 20  # the most low bits by which `among` sifts values, so that its table stays in the cache


def dtype_named(name: str) -> np.dtype:
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def storable_dtype(dtype: np.dtype, what: str) -> np.dtype:
    """The little-endian form of `dtype`, if a store can hold it."""
    if dtype.name not in DTYPES:
        raise InvalidInputError(f"{what} has dtype {dtype}; a store holds only {', '.join(DTYPES)}")
    return dtype_named(dtype.name)


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # nobody can hold a tensor before torch is imported
    return torch is not None and isinstance(value, torch.Tensor)


def as_array(value: Any, what: str) -> np.ndarray:
    """`value` as an ndarray, sharing its memory where possible."""
    if type(value).__name__ == "MaskedArray":
        raise InvalidInputError(f"{what} is a masked array; fill it first, since the mask would be lost")
    try:
        if not is_tensor(value):
            return np.asarray(value)
        torch = sys.modules["torch"]
        tensor = value.detach().cpu()
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(dtype_named("bfloat16"))
        return tensor.numpy()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidInputError(f"{what} is not a dense, rectangular array: {error}") from error


def as_tensor(array: np.ndarray) -> Any:
    """A tensor that shares the memory of `array`, and keeps it alive. Unlike `torch.from_numpy`, it takes bfloat16.

    Example:
        rows = as_tensor(db["x"][:10])
    """
    import torch

    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_bytes(array: np.ndarray) -> np.ndarray:
    """The array's bytes in C order, flat; a view if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def as_ids(ids: Any, what: str = "ids") -> np.ndarray:
    """Contiguous int64, in the shape given."""
    array = as_array(ids, what)
    if array.dtype.kind not in "iu":
        if isinstance(ids, list | tuple | range) and not array.size:
            return np.empty(array.shape, np.int64)  # NumPy calls an empty list float64
        values = np.asarray(ids, object).ravel() if isinstance(ids, int | list | tuple | range) else ()
        if len(values) and all(isinstance(value, int | np.integer) and type(value) is not bool for value in values):
            worst = max(map(int, values), key=abs)
            if abs(worst) >= 2**63:
                raise OutOfRangeError(f"id {worst} is out of range")
            return np.array(ids, np.int64)
        hint = "; for a mask, pass np.flatnonzero(mask)" if array.dtype.kind == "b" else ""
        example = f" such as {array.flat[0]!s:.40}" if array.size else ""
        raise InvalidInputError(f"{what} must be integers, not {array.dtype} values{example}{hint}")
    if array.dtype.kind == "u" and array.itemsize == 8 and array.size and array.max() >= 2**63:
        raise OutOfRangeError(f"id {array.max()} is out of range")
    return np.require(array, np.int64, ["C", "A"])


def as_flat_ids(ids: Any, what: str = "ids") -> np.ndarray:
    array = as_ids(ids, what)
    if array.ndim > 1:
        raise InvalidInputError(f"{what} must be one-dimensional, not of shape {array.shape}")
    return array.reshape(-1)


def out_of_range(value: int, count: int, where: str) -> OutOfRangeError:
    return OutOfRangeError(f"id {value} is out of range for {where}: it must be at least 0 and below {count}")


def check_range(ids: np.ndarray, count: int, where: str) -> None:
    if ids.size and int(ids.view(np.uint64).max()) >= count:
        raise out_of_range(int(ids[(ids < 0) | (ids >= count)][0]), count, where)


def whole_number(value: Any, what: str, minimum: int | None = 0) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidInputError(f"{what} must be a whole number, not {value!r}") from None
    if isinstance(value, bool) or (minimum is not None and number < minimum):
        raise InvalidInputError(f"{what} must be a whole number of at least {minimum}, not {value!r}")
    return number


def one_of(value: Any, choices: tuple[str, ...], what: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InvalidInputError(f"{what} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def chunks_of(data: Any, what: str, ndim: int = 1, convert: Callable[[Any, str], Any] = as_array) -> Iterator[Any]:
    """The arrays in `data`: itself, or its items if it is an iterator or a list of arrays of `ndim` or more."""
    if isinstance(data, list | tuple):
        is_whole = not data or getattr(data[0], "ndim", 0) < ndim
    else:
        is_whole = hasattr(data, "__array__") or not isinstance(data, Iterable) or isinstance(data, str | bytes)
    for chunk in [data] if is_whole else data:
        yield convert(chunk, what)


def slices_of(array: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """`array`, `count` rows at a time. The pages of a memmap are let go as it is read, so it is never all resident."""
    mapping = _shared_mapping(array)
    for start in range(0, len(array), count):
        yield array[start : start + count]
        if mapping is not None:
            with contextlib.suppress(OSError):
                mapping.madvise(mmap.MADV_DONTNEED)


def _shared_mapping(array: Any) -> mmap.mmap | None:
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array.base if array.mode != "c" else None  # a private map's changes would be lost
        array = array.base
    return None


def stable_order(keys: np.ndarray) -> np.ndarray:
    """A stable argsort of integers that span less than 2^63.

    Sorting the keys with their positions packed in is several times as fast as NumPy's argsort.
    """
    if not len(keys):
        return np.empty(0, np.int64)
    low = keys.min()
    shift = len(keys).bit_length()
    packed = (keys - low).astype(np.int64, copy=False)
    if int(packed.max()).bit_length() + shift > 63:  # sort by the low bits, then by the high ones
        if shift > 31:
            return np.argsort(keys, kind="stable")
        key_bits = 63 - shift
        order = stable_order(packed & ((1 << key_bits) - 1))
        return order[stable_order(packed[order] >> key_bits)]
    packed <<= shift
    packed |= np.arange(len(keys))
    packed.sort()
    packed &= (1 << shift) - 1
    return packed


def last_occurrences(keys: np.ndarray) -> np.ndarray:
    """The position of each distinct key's last occurrence, by ascending key."""
    order = stable_order(keys)
    return order[np.roll(run_starts(keys[order]), -1)]


def run_starts(values: np.ndarray) -> np.ndarray:
    """True where a value differs from the one before it."""
    marks = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=marks[1:])
    return marks


def among(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """`np.isin` for integers, where `known` ascends. Its time follows `values`, and is least where few are known."""
    if not len(known):
        return np.zeros(len(values), bool)
    mask = (1 << min(_FILTER_BITS, len(values).bit_length())) - 1
    if len(known) > mask // 2:
        return known[np.searchsorted(known[:-1], values)] == values
    low_bits = np.zeros(mask + 1, bool)
    low_bits[known & mask] = True
    found = low_bits[values & mask]
    maybe = np.flatnonzero(found)
    found[maybe] = known[np.searchsorted(known[:-1], values[maybe])] == values[maybe]
    return found
