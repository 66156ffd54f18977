"""Rows as CSV, Markdown or JSON, in which users' text stays text."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from traxel.text import printable

# An underscore between letters marks nothing, and names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>|~$&!#]|(?<![^\W_])_|_(?![^\W_])")


def as_csv(rows: Iterable[Sequence[Any]]) -> bytes:
    csv.writer(text := io.StringIO()).writerows(map(_without_formula, row) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def _without_formula(cell: Any) -> Any:
    """A spreadsheet would take these for the start of one."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def as_markdown(rows: Sequence[Sequence[str]]) -> str:
    header, *body = ([escape_markdown(cell) for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *body])


def escape_markdown(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def as_json(data: Any, indent: int | None = None) -> str:
    return json.dumps(_without_non_finite(data), allow_nan=False, indent=indent)


def _without_non_finite(data: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(data, dict):
        return {key: _without_non_finite(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return list(map(_without_non_finite, data))
    return None if isinstance(data, float) and not math.isfinite(data) else data
