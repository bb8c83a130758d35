"""Sizes as people write them."""

import math
import numbers
import re
from fractions import Fraction

from .errors import InvalidInputError

Size = int | float | str

_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgtp", 1):
    _UNITS |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power, _prefix: 1024**_power}


def parse_size(size: Size, what: str, whole_bytes: int | None = None) -> int:
    """Bytes, from a number, "8GiB", or (where there is a whole to take it of) "10%" or "3x"."""
    units: dict[str, Fraction | int] = dict(_UNITS)
    if whole_bytes is not None:
        units |= {"%": Fraction(whole_bytes, 100), "x": whole_bytes}
    if isinstance(size, str):
        match = re.fullmatch(r"\s*([0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})\s*([a-z%]*)\s*", size.lower())
        if match and match[2] in units and (match[2] or Fraction(match[1]).denominator == 1):
            return int(Fraction(match[1]) * units[match[2]])
    elif isinstance(size, numbers.Real) and not isinstance(size, bool) and 0 <= size < math.inf and size == int(size):
        return int(size)
    shares = "" if whole_bytes is None else ', "10%" or "3x"'
    raise InvalidInputError(f'{what}={size!r} is not a size; give whole bytes, or text such as "8GiB"{shares}')


def format_size(nbytes: float) -> str:
    from humanize import naturalsize

    return naturalsize(nbytes, binary=True)
