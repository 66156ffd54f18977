"""Takes the arrays with D4RL's names out of a dict, a .npz file or an HDF5 file."""

import contextlib
import dataclasses
import difflib
import functools
import math
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from traxel.errors import TraxelError, UsageError, import_extra, summarize
from traxel.rl.spaces import MAX_NESTING
from traxel.settings.memory import check_fits_in_memory

Columns = dict[str, Any]
"""Arrays by name. A part of a Dict is named as in a file: 'observations/arm/angle'."""

OBSERVATIONS, MASKS, NEXT = "observations", "action_masks", "next_"
FIELDS_WITH_PARTS = (OBSERVATIONS, NEXT + OBSERVATIONS, "actions")
_REQUIRED = (OBSERVATIONS, "actions", "rewards", "terminals")
_OTHER_NAMES = {
    OBSERVATIONS: ("obs", "state", "states"),
    "actions": ("act", "acts"),
    "rewards": ("rew", "rews"),
    "terminals": ("terminated", "terminateds", "termination", "terminations", "is_terminal", "done", "dones"),
    "timeouts": ("truncated", "truncateds", "truncation", "truncations", "is_last", "done", "dones", "episode_starts"),
    NEXT + OBSERVATIONS: ("next_obs", "obs_next", "new_obs", "obs2", "next_state", "next_states"),
    MASKS: (),
    NEXT + MASKS: (),
}
_LEAST_LIKENESS = 0.85
_BYTES_THAT_ALWAYS_FIT = 1 << 20
_N_COPIES = 2  # As it is read, and as it is laid out.


def field_of(name: str) -> str:
    return name.partition("/")[0]


def read_columns(owner: str, given: Mapping[Any, Any]) -> Columns:
    """Takes a dict, or an open file. Nothing is loaded before its type and size have been checked."""
    with _blaming(owner):
        if isinstance(given, np.lib.npyio.NpzFile):
            given = _members_of(owner, given.zip)
        _check_names(owner, frozenset(field_of(str(key)) for key in given))
        columns: Columns = {}
        for key in given:
            if field_of(str(key)) in _OTHER_NAMES:
                columns |= _parts_of(owner, str(key), given[key])
        check_size(owner, columns.values())
        return {name: np.asarray(column) for name, column in columns.items()}


def read_file(path: Path) -> Columns:
    """Tells the format by the contents."""
    with _blaming(str(path)):
        if zipfile.is_zipfile(path) or path.suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                return read_columns(str(path), _members_of(str(path), archive))
        h5py = import_extra("h5py", "offline", f"{path} is no .npz file, and HDF5")
        if not h5py.is_hdf5(path):
            raise UsageError(f"{path} is neither a .npz file nor HDF5. Load it yourself, and give a dict of arrays.")
        with h5py.File(path) as file:
            if "episode_0" in file:
                raise UsageError(f"{path} is a part of a Minari dataset. Give the folder that holds it.")
            return read_columns(str(path), file)


def check_size(owner: str, columns: Iterable[Any]) -> None:
    n_bytes = sum(math.prod(column.shape) * column.dtype.itemsize for column in columns)
    if n_bytes > _BYTES_THAT_ALWAYS_FIT:  # Asking for each of many short episodes would double their time.
        check_fits_in_memory(f"Reading {owner}", _N_COPIES * n_bytes, "Give a part of the data.")


def _check_names(owner: str, names: frozenset[str]) -> None:
    if problem := _problem_with_names(names):
        raise UsageError(f"{owner} {problem}")


@functools.lru_cache(maxsize=1)  # A list's episodes have the same ones.
def _problem_with_names(names: frozenset[str]) -> str | None:
    """Other entries are passed over, but not one that seems to stand for a missing field."""
    unknown, missing = sorted(names - _OTHER_NAMES.keys()), [name for name in _OTHER_NAMES if name not in names]
    near_misses = [f"{name!r} where {due} is due" for name in unknown if (due := _meant_by(name, missing))]
    if near_misses:
        return (
            f"has {', and '.join(near_misses)}. Use D4RL's names. "
            "terminals marks where the task ended, and timeouts where an episode was cut."
        )
    if lacking := [name for name in _REQUIRED if name in missing]:
        found = ", ".join(sorted(names)[:10]) or "nothing"
        return f"has no {' and no '.join(lacking)}; it holds {found}. Give {', '.join(_REQUIRED)}, a row for each step."
    return None


def _meant_by(name: str, missing: list[str]) -> str:
    known = [due for due in missing if name.lower() in _OTHER_NAMES[due]]
    nearest = difflib.get_close_matches(name.lower(), _OTHER_NAMES, n=1, cutoff=_LEAST_LIKENESS)
    return " or ".join(repr(due) for due in known or nearest if due in missing)


def _parts_of(owner: str, name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields arrays, or what has the shape and type of one that is still in its file."""
    if name.count("/") > MAX_NESTING:
        raise UsageError(f"{owner}: {field_of(name)} nests deeper than {MAX_NESTING} levels. Flatten it.")
    if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        if any(not isinstance(row, Mapping) or row.keys() != value[0].keys() for row in value):
            raise UsageError(f"{owner}: the rows of {name} differ in their keys. Give each the same ones.")
        value = {key: [row[key] for row in value] for key in value[0]}
    if isinstance(value, Mapping):
        if not value:
            raise UsageError(f"{owner}: {name} is an empty dict. Give it arrays.")
        for key in value:
            yield from _parts_of(owner, f"{name}/{key}", value[key])
    elif "/" in name and field_of(name) not in FIELDS_WITH_PARTS:
        raise UsageError(f"{owner}: {field_of(name)} has parts, such as {name}. Give one array.")
    else:
        yield name, _as_numbers(owner, name, value)


def _as_numbers(owner: str, name: str, value: Any) -> Any:
    try:
        column = value if isinstance(getattr(value, "dtype", None), np.dtype) else np.asarray(value)
    except ValueError as error:
        raise UsageError(f"{owner}: the rows of {name} differ in shape. Give each the same one.") from error
    if column.dtype.hasobject:
        raise UsageError(
            f"{owner}: {name} holds Python objects, which are never loaded. Give numbers; in a file, a dict's parts "
            f"are arrays of their own, named '{name}/key', and episodes lie end to end."
        )
    if column.dtype.kind not in "biuf":
        raise UsageError(f"{owner}: {name} holds values of the type {column.dtype}. Give numbers.")
    if not column.shape:
        raise UsageError(f"{owner}: {name} is a single value. Give a row for each step.")
    if 0 in column.shape[1:]:
        raise UsageError(f"{owner}: the rows of {name} hold no values, since its shape is {column.shape}. Fill it.")
    return column


@dataclasses.dataclass
class _Member:
    """An array in a .npz file, of which only the header is read until it is converted."""

    archive: zipfile.ZipFile
    name: str

    @functools.cached_property
    def _header(self) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
        with self.archive.open(self.name) as file:
            return read_npy_header(file)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._header[0]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._header[2]

    def __array__(self, dtype: None = None, copy: None = None) -> Any:
        with self.archive.open(self.name) as file:
            return np.lib.format.read_array(file, allow_pickle=False)


def read_npy_header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Returns the shape, whether the order is Fortran's, and the type."""
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0)(file)


def _members_of(owner: str, archive: zipfile.ZipFile | None) -> dict[str, _Member]:
    if archive is None:
        raise UsageError(f"{owner} is a .npz file that has been closed. Give its path.")
    return {name.removesuffix(".npy"): _Member(archive, name) for name in archive.namelist()}


@contextlib.contextmanager
def _blaming(owner: str) -> Iterator[None]:
    try:
        yield
    except TraxelError:
        raise
    except Exception as error:
        raise UsageError(f"{owner} cannot be read ({summarize(error)}). Restore it, or save it again.") from error
