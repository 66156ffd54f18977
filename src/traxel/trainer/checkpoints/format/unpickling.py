"""Unpickles built-in types and arrays of numbers, and runs nothing that a file names."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np


def _plain_dtype(*arguments: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(*arguments)
    if dtype.kind not in "biufc":
        raise pickle.UnpicklingError(f"it holds an array of type {dtype}")
    return dtype


def empty_array(*ignored: Any) -> Any:
    """Stands for `numpy.ndarray` and `_reconstruct`, which could be called to lay objects over raw bytes."""
    return np.empty(0, np.int8)


ARRAY_GLOBALS: dict[str, Any] = {
    "numpy.dtype": _plain_dtype,
    "numpy.ndarray": empty_array,
    "numpy._core.multiarray._reconstruct": empty_array,
}


def unpickle(data: bytes, stand_ins: Mapping[str, Any] = ARRAY_GLOBALS) -> Any:
    """Raises `pickle.UnpicklingError` at any global that has no stand-in."""

    class Restricted(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            full_name = f"{module}.{name}".replace("numpy.core.", "numpy._core.")
            if full_name not in stand_ins:
                raise pickle.UnpicklingError(f"it refers to {module}.{name}")
            return stand_ins[full_name]

    return Restricted(io.BytesIO(data)).load()
