"""Prints results, as tables for people or JSON for programs."""

import contextlib
import ctypes
import errno
import io
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from traxel.errors import RunError
from traxel.results.tables import as_json
from traxel.secrets import redact_text
from traxel.text import printable

# A cell is never folded, so that a path can be copied and a row found by grep.
_TABLE_WIDTH = 1 << 20


def show(text: str, *, to_stderr: bool = False) -> None:
    """Prints a message. A closed pipe or terminal, or a full disk, is no reason to lose a run."""
    _write(sys.stderr if to_stderr else sys.stdout, f"{redact_text(text)}\n")


def show_text(text: str) -> None:
    """Prints a result. Its reader may have left, as `head` does, but it must not be cut short unnoticed."""
    error = _write(sys.stdout, f"{text}\n")
    if error and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        raise RunError(f"Could not print the result: {error.strerror}. Make room, then try again.") from error


def show_table(rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    table, drawn = Table.grid(padding=(0, 2)), io.StringIO()
    for row in rows:
        table.add_row(*(Text(_shown(cell)) for cell in row))
    Console(file=drawn, width=_TABLE_WIDTH, color_system=None, force_jupyter=False).print(table)
    lines = [f"  {line}".rstrip() for line in drawn.getvalue().splitlines()]
    show_text("\n".join([_shown(title), *lines] if title else lines))


def show_json(data: Any) -> None:
    show_text(as_json(data))


@contextlib.contextmanager
def keeping_stdout_clean() -> Iterator[None]:
    """Sends all that is printed to stderr, even by an environment's C code, so that stdout is only the result."""
    flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(original, 1)
        os.close(original)


def flush() -> None:
    """Sends on what others have printed, which Python would otherwise try at its exit, with a traceback."""
    for stream in (sys.stdout, sys.stderr):
        _write(stream, "")


def _shown(cell: object) -> str:
    return printable(redact_text(str(cell)))


def _write(stream: TextIO, text: str) -> OSError | None:
    """A stream that has failed is given up, with what its buffer still holds."""
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(printable(text, keep="\n\t").encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError as error:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        return error
    return None
