"""Reads a text file, as blocks or as lines."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path

from traxel.errors import UsageError
from traxel.supervised.data.files.reading import open_unpacked, reading

_BLOCK_SIZE = 2**18
# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def read_blocks(path: Path, encoding: str) -> Iterator[str]:
    """Drops a byte-order mark and makes every line end in \\n. A block ends with a line, unless that is as long."""
    with reading(path), open_unpacked(path) as file:
        start = file.read(4)
        file.seek(0)
        encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), encoding)
        try:
            text = io.TextIOWrapper(file, encoding)
            while block := text.read(_BLOCK_SIZE) + text.readline(_BLOCK_SIZE):
                if "\0" in block:
                    raise UsageError(
                        f"{path} holds a null character. If it is text, set encoding, such as 'utf-16-le'."
                    )
                yield block
        except (UnicodeError, LookupError) as error:
            found = (
                error.object[max(error.start - 20, 0) : error.end + 20]
                if isinstance(error, UnicodeDecodeError)
                else error
            )
            raise UsageError(
                f"Cannot read {path} as {encoding}: {found!r}. Save it as UTF-8, or set encoding, such as 'cp1252'."
            ) from error


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """A line of over 262,144 characters is refused."""
    rest = ""
    for block in read_blocks(path, encoding):
        *lines, rest = (rest + block).split("\n")
        if max(map(len, [*lines, rest])) > _BLOCK_SIZE:
            raise UsageError(f"{path} has a line of over {_BLOCK_SIZE:,} characters. Give each sequence its own line.")
        yield from lines
    yield from [rest] if rest else ()
