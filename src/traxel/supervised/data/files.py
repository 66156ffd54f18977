"""Reads data files of any size without holding them in memory."""

import contextlib
import gzip
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
import numpy.typing as npt

from traxel.errors import TraxelError, UsageError, summarize

CHUNK_SIZE = 2**22
_GZIP_MAGIC = b"\x1f\x8b"


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Words whatever goes wrong with the file."""
    try:
        yield
    except TraxelError:
        raise
    except (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile) as error:
        reason = getattr(error, "strerror", None) or f"it is damaged or of another format ({summarize(error)})"
        raise UsageError(f"Cannot read {path}: {reason}. Check the path and the file.") from error


def open_unpacked(path: Path) -> IO[bytes]:
    """Goes by the content, since browsers unpack a download and keep its name."""
    with path.open("rb") as file:
        is_gzipped = file.read(2) == _GZIP_MAGIC
    return cast(IO[bytes], gzip.open(path)) if is_gzipped else path.open("rb")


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
