"""Reads data files, also those that are packed or that memory cannot hold."""

import bz2
import contextlib
import gzip
import lzma
import re
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import numpy.typing as npt

from traxel.errors import TraxelError, UsageError, summarize
from traxel.settings.memory import host_memory

CHUNK_SIZE = 2**22
_UNPACKERS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh[1-9]1AY&SY": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
# NumPy parses an array's header as Python.
_FAILURES = (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tokenize.TokenError)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Words whatever goes wrong with the file."""
    try:
        yield
    except TraxelError:
        raise
    except _FAILURES as error:
        reason = getattr(error, "strerror", None) or f"it is damaged or of another format ({summarize(error)})"
        raise UsageError(f"Cannot read {path}: {reason}. Check the path and the file.") from error


def open_unpacked(path: Path) -> IO[bytes]:
    """Goes by the content, since browsers unpack a download and keep its name."""
    with path.open("rb") as file:
        start = file.read(10)
    return next((unpack(path) for magic, unpack in _UNPACKERS.items() if re.match(magic, start)), None) or path.open(
        "rb"
    )


def is_worth_loading(n_bytes: int) -> bool:
    """Leaves room for another set, and for training."""
    return n_bytes <= host_memory() // 4


def chunks_of(file: IO[bytes], n_bytes: int) -> Iterator[bytes]:
    """Stops early only if the file does."""
    while n_bytes and (chunk := file.read(min(n_bytes, CHUNK_SIZE))):
        n_bytes -= len(chunk)
        yield chunk


def spooled(chunks: Iterable[bytes]) -> npt.NDArray[Any]:
    """Returns the bytes, mapped from a temporary file that has no name, so that no kill leaves it behind."""
    with tempfile.TemporaryFile() as file:
        for chunk in chunks:
            try:
                file.write(chunk)
                file.flush()
            except OSError as error:
                raise UsageError(
                    f"Cannot unpack the data in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a larger disk."
                ) from error
        return np.asarray(np.memmap(file, mode="r")) if file.tell() else np.zeros(0, np.uint8)
