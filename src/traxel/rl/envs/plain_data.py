"""The bytes in which a checkpoint holds what environments were told and what they saved. Reading them runs no code."""

import collections
import io
import pickle
from typing import Any

import numpy as np
import numpy.typing as npt

from traxel.errors import UsageError, summarize

_RULE = "None, numbers, strings, bytes and arrays of numbers, in lists, tuples, sets, deques and dicts"
_NUMBER_KINDS = "biufc"


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickle handles the built-in types without asking. The classes named here are only tags for the reader."""
        if any(value is tag for tag in (str, np.ndarray, np.generic)):
            return NotImplemented
        if value is collections.deque or type(value) is collections.deque:
            return NotImplemented
        if type(value) is np.str_:
            return str, (str(value),)
        if not (hasattr(type(value), "__array_namespace__") or isinstance(value, np.generic)):
            raise pickle.PicklingError(f"a {type(value).__name__}")
        array = np.asarray(value)
        if array.dtype.kind not in _NUMBER_KINDS:
            raise pickle.PicklingError(f"an array of type {array.dtype}")
        return np.generic if isinstance(value, np.generic) else np.ndarray, (
            array.dtype.str,
            array.shape,
            array.tobytes(),
        )


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (builder := _BUILDERS.get(f"{module}.{name}")) is None:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return builder


def _array(dtype: str, shape: tuple[int, ...], data: bytes) -> npt.NDArray[Any]:
    if np.dtype(dtype).kind not in _NUMBER_KINDS:
        raise pickle.UnpicklingError(f"it holds an array of type {dtype}")
    return np.frombuffer(data, dtype).reshape(shape).copy()


_BUILDERS = {
    "builtins.str": str,
    "collections.deque": collections.deque,
    "numpy.generic": lambda *parts: _array(*parts)[()],
    "numpy.ndarray": _array,
}


def encode(value: Any, what: str = "The value") -> bytes:
    """Equal values give equal bytes. `what` names the value at the start of a refusal."""
    file = io.BytesIO()
    pickler = _PlainPickler(file, protocol=4)
    pickler.fast = True  # Otherwise the bytes tell which parts are one object, which a resume changes.
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError, ValueError, RecursionError) as error:
        found = error if isinstance(error, pickle.PicklingError) else summarize(error)
        raise UsageError(f"{what} cannot go into a checkpoint ({found}). Use only {_RULE}.") from None
    return file.getvalue()


def decode(data: bytes) -> Any:
    try:
        return _PlainUnpickler(io.BytesIO(data)).load()
    except Exception as error:  # A malformed pickle may raise anything.
        raise UsageError(
            f"The checkpoint's record of the environments is not plain data ({summarize(error)}). "
            "Nothing in it was run. To keep the weights, start a new run with init_checkpoint."
        ) from error


def to_array(value: Any) -> npt.NDArray[np.uint8]:
    return np.frombuffer(encode(value), np.uint8)


def from_array(array: npt.NDArray[Any]) -> Any:
    return decode(array.tobytes())
