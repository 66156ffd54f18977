"""Turns any setting into plain data that is equal between two processes given the same setting."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

_MAX_DEPTH = 4
_FLAX_BOOKKEEPING = ("parent", "name")


def describe(value: Any, depth: int = 0) -> Any:
    """Returns numbers, text, lists and dicts as they are, and anything else as a line of text."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if depth < _MAX_DEPTH:
        if type(value) in (list, tuple):
            return [describe(item, depth + 1) for item in value]
        if isinstance(value, Mapping):
            return {str(key): describe(item, depth + 1) for key, item in value.items()}
        if arguments := _arguments_of(value):
            listed = ", ".join(f"{key}={describe(item, depth + 1)!r}" for key, item in arguments.items())
            return f"{_name_of(value)}({listed})"
    return _name_of(value)


def _arguments_of(value: Any) -> Mapping[str, Any]:
    if isinstance(value, functools.partial):
        return value.keywords
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.name not in _FLAX_BOOKKEEPING]
        return {name: getattr(value, name, None) for name in names}
    if inspect.isfunction(value) and not hasattr(value, "__wrapped__"):
        # An Optax schedule is a closure over its numbers.
        captured = inspect.getclosurevars(value).nonlocals
        return {name: item for name, item in captured.items() if isinstance(item, int | float)}
    return {}


def _name_of(value: Any) -> str:
    if isinstance(value, functools.partial):
        return _name_of(value.func)
    name = getattr(value, "__qualname__", type(value).__qualname__)
    return name.partition(".<locals>")[0] if inspect.isfunction(value) else name.rpartition(".")[2]
