"""Prints results, as tables for people or JSON for programs."""

import contextlib
import ctypes
import json
import math
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any


def show(text: str, *, to_stderr: bool = False) -> None:
    with contextlib.suppress(OSError):  # A closed pipe or terminal is no reason to lose a run.
        print(text, file=sys.stderr if to_stderr else sys.stdout, flush=True)


def show_table(rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    cells = [[_printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    show("\n".join([_printable(title), *lines] if title else lines))


def show_text(text: str) -> None:
    """Keeps line breaks and tabs, and spells out what else a terminal would obey or could not show."""
    harmless = "".join(char if char in "\n\t" else _printable(char) for char in text)
    encoding = sys.stdout.encoding or "utf-8"
    show(harmless.encode(encoding, "backslashreplace").decode(encoding))


def show_json(data: Any) -> None:
    show(json.dumps(_without_non_finite(data), allow_nan=False))


@contextlib.contextmanager
def keeping_stdout_clean() -> Iterator[None]:
    """Sends all that is printed to stderr, even by an environment's C code, so that stdout is only the result."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(original, 1)
        os.close(original)


def _printable(cell: object) -> str:
    """Text from a file must not reach the terminal as control codes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(cell))


def _without_non_finite(data: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(data, dict):
        return {key: _without_non_finite(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return list(map(_without_non_finite, data))
    return None if isinstance(data, float) and not math.isfinite(data) else data
