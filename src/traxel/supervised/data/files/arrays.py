"""IDX and `.npz` files: read whole if they fit in memory, and otherwise mapped from the disk."""

import io
import math
import os
import struct
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from traxel.errors import UsageError
from traxel.settings.checks import local_path
from traxel.supervised.data.files.reading import chunks_of, is_worth_loading, open_unpacked, reading, spooled

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_ZIP_HEADER = struct.Struct("<26xHH")  # The lengths of the member's name and of its extra field.


class PickledError(UsageError):
    """An array of objects, which cannot be loaded without running code."""


def read_idx(path: str | os.PathLike[str]) -> npt.NDArray[Any]:
    """Returns the array in a file of MNIST's format.

    Args:
      path: The file, gzipped or not.
    """
    place = local_path("The IDX file", path)
    with reading(place), open_unpacked(place) as file:
        magic = file.read(4)
        sizes = file.read(4 * magic[3]) if len(magic) == 4 else b""
        if not sizes or len(sizes) < 4 * magic[3] or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES:
            raise UsageError(f"{place} is not an IDX file: it starts with {magic!r}. Give one in MNIST's format.")
        shape, dtype = tuple(np.frombuffer(sizes, ">u4").tolist()), np.dtype(_IDX_TYPES[magic[2]])
        n_bytes = math.prod(shape) * dtype.itemsize
        if is_worth_loading(n_bytes):
            data = np.frombuffer(file.read(n_bytes + 1), np.uint8)
        elif isinstance(file, io.BufferedReader):
            data = np.asarray(np.memmap(place, mode="r"))[file.tell() :]
        else:
            data = spooled(chunks_of(file, n_bytes + 1))
    _check_size(str(place), len(data), shape, dtype)
    return data.view(dtype).reshape(shape)


def read_npz(path: str | os.PathLike[str]) -> Mapping[str, npt.NDArray[Any]]:
    place = local_path("The data", path)
    with reading(place), place.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise UsageError(f"{place} is not a whole .npz file. For other files, see read_idx and text_files.")
        return _Npz(place)


class _Npz(Mapping[str, npt.NDArray[Any]]):
    """Reads an array only when it is asked for."""

    def __init__(self, path: Path) -> None:
        self._path, self._n_bytes_loaded = path, 0
        with zipfile.ZipFile(path) as archive:
            arrays = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        self._members = {member.filename.removesuffix(".npy"): member for member in arrays}

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, key: object) -> bool:
        return key in self._members

    def __getitem__(self, key: str) -> npt.NDArray[Any]:
        member, what = self._members[key], f"{key!r} in {self._path}"
        with reading(self._path), zipfile.ZipFile(self._path) as archive, archive.open(member) as file:
            is_first_version = np.lib.format.read_magic(file) == (1, 0)
            read_header = (
                np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            )
            shape, is_fortran, dtype = read_header(file)
            if dtype.hasobject:
                raise PickledError(
                    f"{what} holds pickled objects, which are not loaded. Save padded arrays of numbers."
                )
            _check_size(what, member.file_size - file.tell(), shape, dtype)
            if is_worth_loading(self._n_bytes_loaded + member.file_size):
                self._n_bytes_loaded += member.file_size
                with np.load(self._path) as arrays:
                    return arrays[key]
            if member.compress_type == zipfile.ZIP_STORED:
                data = self._mapped(member)[file.tell() :]
            else:
                data = spooled(chunks_of(file, member.file_size))
            return data.view(dtype).reshape(shape, order="F" if is_fortran else "C")

    def _mapped(self, member: zipfile.ZipInfo) -> npt.NDArray[Any]:
        whole = np.asarray(np.memmap(self._path, mode="r"))
        start = member.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack_from(whole.data, member.header_offset))
        return whole[start : start + member.file_size]


def _check_size(what: str, n_held: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if n_held != (n_bytes := math.prod(shape) * dtype.itemsize):
        found = f"only {n_held:,}" if n_held < n_bytes else "more"
        raise UsageError(f"{what} should hold {n_bytes:,} bytes for shape {shape}, but holds {found}. Fetch it again.")
