"""The bytes of a checkpoint file: a pickle of plain data, a marker, and the pickle's SHA-256."""

import contextlib
import hashlib
import itertools
import pickle
import pickletools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from traxel.errors import UsageError, summarize
from traxel.trainer.checkpoints.format.unpickling import unpickle

FORMAT_VERSION = 1
ARRAY_SECTIONS = ("weights", "model_state", "slots", "extras", "source", "components")

_EMPTY_ARRAY = np.empty(0).__reduce__()[:2]
_FORMAT = "traxel"
_MARKER = b"\nTRAXEL-SHA256:"
_TRAILER_SIZE = len(_MARKER) + hashlib.sha256().digest_size


class DamagedFileError(UsageError):
    """A file of ours that was cut short, altered or lost. An older checkpoint may stand in for it."""


class _Parts(list[Any]):
    """A file for the pickler, which keeps what it is given without copying it."""

    def write(self, part: Any) -> None:
        self.append(part)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Gives what NumPy gives for protocol 4, which every release reads, but with a view in place of the bytes."""
        if type(value) is not np.ndarray or value.dtype.kind not in "biufc":
            return value.__reduce_ex__(4) if isinstance(value, np.ndarray) else NotImplemented
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data.toreadonly()
        return *_EMPTY_ARRAY, (1, value.shape, value.dtype, False, pickle.PickleBuffer(data))


def encode(record: Mapping[str, Any]) -> list[bytes]:
    """Returns the file in parts, of which the large ones are views of the arrays. The last has the checksum."""
    stored = {"format": _FORMAT, "format_version": FORMAT_VERSION, **record, "dtypes": {}}
    for section in ARRAY_SECTIONS:
        if section in record:
            stored[section] = dict(record[section])
            for name, array in record[section].items():
                if array.dtype.isbuiltin == 2:  # From ml_dtypes, which a reader may not have.
                    stored["dtypes"][f"{section}/{name}"] = array.dtype.name
                    stored[section][name] = array.view(f"u{array.itemsize}")
    parts, digest = _Parts(), hashlib.sha256()
    _Pickler(parts, protocol=5).dump(stored)
    # Only protocol 5 takes a view, but it writes a read-only one as plain bytes, so the result is protocol 4.
    parts[0] = pickle.PROTO + b"\x04" + parts[0][2:]
    for part in parts:
        digest.update(part)
    return [*parts, _MARKER + digest.digest()]


def decode(data: bytes, name: str) -> dict[str, Any]:
    """Unpickles nothing until the checksum holds, and then only arrays and built-in types."""
    body, trailer = memoryview(data)[:-_TRAILER_SIZE], data[-_TRAILER_SIZE:]
    if trailer != _MARKER + hashlib.sha256(body).digest():
        _refuse_unsigned(data, name)
    _check_header(data, name)
    try:
        record: dict[str, Any] = unpickle(data)
        for path, dtype in record.pop("dtypes").items():
            section, _, array_name = path.partition("/")
            record[section][array_name] = record[section][array_name].view(jnp.dtype(dtype))
    except Exception as error:  # Anyone can sign a pickle, and a malformed one may raise anything.
        reason = error if isinstance(error, pickle.UnpicklingError) else summarize(error)
        raise UsageError(f"{name} is not a Traxel checkpoint: {reason}. Nothing in it was run.") from error
    return record


def checksum_of(*parts: bytes) -> str:
    return parts[-1][len(_MARKER) - _TRAILER_SIZE :].hex()


def _check_header(body: bytes, name: str) -> None:
    """Reads the first two entries from the opcodes, since a later format may hold objects unknown here."""
    header = []
    with contextlib.suppress(ValueError):
        values = (value for op, value, _ in pickletools.genops(body) if op.stack_after and value is not None)
        header = list(itertools.islice(values, 4))
    if len(header) < 4 or header[:3] != ["format", _FORMAT, "format_version"]:
        raise _foreign(name)
    if type(header[3]) is not int or header[3] < 1:
        raise _foreign(name)
    if header[3] > FORMAT_VERSION:
        raise UsageError(
            f"{name} has format_version {header[3]}, and this Traxel reads up to {FORMAT_VERSION}. "
            "Upgrade Traxel to open it."
        )


def _refuse_unsigned(data: bytes, name: str) -> None:
    """Tells damage, which allows a fallback, from somebody else's file, which must be left alone."""
    has_marker = data[-_TRAILER_SIZE:].startswith(_MARKER)
    if not has_marker and _is_whole_pickle(data):
        _check_header(data, name)
    raise DamagedFileError(f"{name} is damaged, or not a Traxel checkpoint: its checksum is missing or wrong")


def _is_whole_pickle(data: bytes) -> bool:
    try:
        return max(position or 0 for _, _, position in pickletools.genops(data)) == len(data) - 1
    except (ValueError, OverflowError, MemoryError):
        return False


def _foreign(name: str) -> UsageError:
    return UsageError(f"{name} is not a Traxel checkpoint, so it is left alone. Choose another folder or file.")
