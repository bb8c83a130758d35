"""The importer's messages name keywords, as in `dim=128`. The command shows the flags for them."""

from __future__ import annotations

import ast
import re
import shlex

_QUOTED = r"""(?<!\w)'[^']*'(?!\w)|"[^"]*\""""  # the user's own text, which stays as it is
_KEYWORD = re.compile(rf"`(?P<name>[a-z_]+)=(?P<value>[^`]*)`|`source\['(?P<part>\w+)'\]`|{_QUOTED}")
_REPEATED = {"columns": "--column", "keys": "--key"}


def _flag(found: re.Match[str]) -> str:
    name = found["name"]
    if name is None:
        return f"--{found['part']}" if found["part"] else found[0]
    flag = _REPEATED.get(name, "--" + name.replace("_", "-"))
    try:
        value = ast.literal_eval(found["value"] or "True")
    except (ValueError, SyntaxError):
        return found[0]
    if isinstance(value, bool):
        return flag if value else "--no-" + flag.removeprefix("--")
    if not isinstance(value, dict):
        return f"{flag} {shlex.quote(str(value))}"
    return " ".join(f"{flag} {shlex.quote(f'{key}={item}')}" for key, item in value.items())


def as_flags(message: str) -> str:
    return _KEYWORD.sub(_flag, message)
