"""Tells whether a library's class is still as its source has it."""

import importlib
import importlib.util
import inspect
from typing import Any

import numpy as np


def is_original(kind: type, entry_point: str) -> bool:
    """Compares the class and its module with a second copy of them, which no patch has reached.

    Args:
      kind: The class of an environment that was made.
      entry_point: Where its source is, as "module:Class".
    """
    module_name, _, name = entry_point.partition(":")
    module = importlib.import_module(module_name)
    spec: Any = module.__spec__
    original = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(original)
    pairs = (kind, getattr(original, name)), (module, original)
    return all(_behaviour(found) == _behaviour(expected) for found, expected in pairs)


def _behaviour(holder: Any) -> dict[str, Any]:
    """Returns the code of each function, and each constant."""
    parts: dict[str, Any] = {}
    for name, value in vars(holder).items():
        if inspect.isfunction(value):
            parts[name] = value.__code__, value.__defaults__
        elif isinstance(value, int | float | str | list | tuple | np.generic | np.ndarray) and name[:2] != "__":
            parts[name] = repr(value)
    return parts
