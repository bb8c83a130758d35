"""The edge lists that NetworkX writes: two ids and a dictionary, as in `0 1 {'weight': 2.5}`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InvalidInputError
from ..sources.files import File
from .arrow import ArrowSheet
from .kinds import column_kind
from .lines import blocks

_LINE = r"^(?P<source>[^\s,]+)[ \t,](?P<target>[^\s,]+)[ \t,](?P<values>\{(?:'.*)?\})\s*$"
_KEY = r"[{ ]'([^']+)': "


def has_dictionaries(head: str) -> bool:
    return bool(re.match(_LINE, re.sub(r"(?m)^#.*\n", "", head).partition("\n")[0]))


def read_dictionaries(file: File) -> ArrowSheet:
    """Each key of the first block of lines is a column."""
    keys = list(dict.fromkeys(re.findall(_KEY, re.sub(r"(?m)^#.*\n", "", next(blocks(file)).text))))

    def batches(step: int, wanted: Sequence[int]) -> Iterator[dict[int, pa.Array]]:
        for first, block in blocks(file):
            lines = pc.split_pattern(pa.array([block]), "\n").flatten()
            is_row = pc.match_substring_regex(lines, r"^\s*[^#\s]")
            *columns, values = pc.extract_regex(lines, _LINE).flatten()
            rest = values
            for key in map(re.escape, keys):
                cells = pc.extract_regex(values, rf"[{{ ]'{key}': (?:np\.\w+\()?(?P<v>'[^']*'|\[[^\]]*\]|[^,)}}]*)")
                columns.append(pc.utf8_trim(cells.flatten()[0], "'").fill_null(""))
                rest = pc.replace_substring_regex(rest, f"'{key}': ", "")
            is_odd = pc.and_(is_row, pc.match_substring_regex(rest, _KEY).fill_null(True))
            at = pc.index(is_odd, True).as_py()
            if at >= 0:
                raise InvalidInputError(
                    f"{file.origin}, line {first + at}: {lines[at].as_py()[:60]!r} is not two ids and the keys above; "
                    "save the graph with nx.to_pandas_edgelist"
                )
            for batch in filter(len, pa.table(columns, names=schema.names).filter(is_row).to_batches(step)):
                yield dict(enumerate(batch.columns))

    schema = pa.schema((name, pa.string()) for name in ["source", "target", *keys])
    sheet = ArrowSheet(file.work, file.origin, schema, batches)
    sheet.kinds = [column_kind(sheet.sample(column)) for column in range(len(schema))]
    return sheet
