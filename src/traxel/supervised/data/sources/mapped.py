"""Arrays that are mapped from a file, which another program may rewrite in mid-run."""

import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from numpy.lib.array_utils import byte_bounds

from traxel.errors import RunError
from traxel.supervised.data.batch import Indices

MAX_BYTES_COPIED = 2**28


def guarded(column: Any) -> Any:
    """Returns a mapped array as a copy if it is small, and otherwise as `FileRows`. Anything else stays as it is."""
    whole = _map_behind(column) if isinstance(column, np.ndarray) and column.ndim else None
    if whole is None or whole.filename is None:  # Nobody can rewrite a file that has no name.
        return column
    if extent(column) <= MAX_BYTES_COPIED:
        return np.array(column)
    return FileRows(column, whole) if Path(whole.filename).is_file() else column


def extent(array: npt.NDArray[Any]) -> int:
    """The bytes that a copy takes or has to read through, whichever are more."""
    low, high = byte_bounds(array)
    return max(array.nbytes, high - low)


class FileRows:
    """Reads rows through the file, since touching the map of one that was cut short kills the process.

    Attributes:
      array: The map.
    """

    def __init__(self, array: npt.NDArray[Any], whole: np.memmap[Any, Any]) -> None:
        self.array, self.dtype, self._path = np.asarray(array), array.dtype, str(whole.filename)
        self._file = os.open(self._path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        self._version = self._current_version()
        self._start = whole.offset + array.ctypes.data - whole.ctypes.data
        # Only the map has what was written to it privately, or what the file held before another took its name.
        first = self.array[:1]
        is_plain = first.flags.c_contiguous and whole.mode != "c"
        self._reads_file = is_plain and os.pread(self._file, first.nbytes, self._start) == first.tobytes()

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, numbers: int | Indices) -> Any:
        self._require_unchanged()
        rows = self._read(np.atleast_1d(numbers)) if self._reads_file else self.array[np.atleast_1d(numbers)]
        self._require_unchanged()
        return rows if np.ndim(numbers) else rows[0]

    def _read(self, numbers: Indices) -> npt.NDArray[Any]:
        rows = np.empty((len(numbers), *self.array.shape[1:]), self.dtype)
        offsets = (self._start + numbers * self.array.strides[0]).tolist()
        for row, offset in zip(rows.reshape(len(rows), -1).view(np.uint8), offsets, strict=True):
            os.preadv(self._file, [row.data], offset)
        return rows

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._file)
        return status.st_size, status.st_mtime_ns

    def _require_unchanged(self) -> None:
        if self._current_version() != self._version:
            raise RunError(
                f"{self._path} was changed while the run was reading from it. Put it back as it was and resume, "
                "and write new data under another name."
            )


def _map_behind(array: Any) -> np.memmap[Any, Any] | None:
    """A view of a `np.memmap` is one too, but only the innermost knows its place in the file."""
    found = None
    while array is not None:
        found = array if isinstance(array, np.memmap) else found
        array = getattr(array, "base", None)
    return found
