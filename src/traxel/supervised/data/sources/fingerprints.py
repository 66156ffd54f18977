"""A checksum of data's values, by which a resume notices other data. Checkpoints hold it, so it must never change."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import google_crc32c
import jax
import numpy as np
import numpy.typing as npt

from traxel.supervised.data.sources.mapped import FileRows, extent

MAX_EXAMPLE_BYTES = 2**24
"""About how much is read of examples that are made one by one."""

_MAX_BYTES_READ_WHOLE = 2**30
_N_SAMPLED_BLOCKS = 2**8
_BLOCK_SIZE = 2**18


def fingerprint(arrays: Iterable[npt.NDArray[Any] | FileRows]) -> str:
    """Takes the values as training does, so neither their width, their byte order nor their place matters."""
    checksum = 0
    with np.errstate(all="ignore"):
        for each in arrays:
            array = each.array if isinstance(each, FileRows) else each
            checksum = google_crc32c.extend(checksum, str(array.shape).encode())
            for block in _blocks_of(array):
                checksum = google_crc32c.extend(checksum, block.astype(_narrow(block.dtype), copy=False).tobytes())
    return f"{checksum:08x}"


def _blocks_of(array: npt.NDArray[Any]) -> Iterator[npt.NDArray[Any]]:
    if array.ndim > 1 and min(array.shape[:2]) > 1 and array.strides[0] == array.strides[1]:
        # Windows from every offset: their first entries and the last window hold each value.
        yield from _blocks_of(array[:, 0])
        yield array[-1]
    elif array.size < 2 or (array.flags.c_contiguous and array.nbytes <= _BLOCK_SIZE):
        yield array
    else:
        n, is_large = len(array), extent(array) > _MAX_BYTES_READ_WHOLE
        n_rows = max(_BLOCK_SIZE * n // extent(array), 1)
        n_blocks = min(_N_SAMPLED_BLOCKS, max(_MAX_BYTES_READ_WHOLE * n // array.nbytes // n_rows, 2))
        spread = (index * (n - n_rows) // (n_blocks - 1) for index in range(n_blocks))
        yield from (array[start : start + n_rows] for start in (spread if is_large else range(0, n, n_rows)))


@functools.cache
def _narrow(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return jax.dtypes.canonicalize_dtype(dtype.newbyteorder("="))
