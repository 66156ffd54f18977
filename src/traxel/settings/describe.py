"""Turns any setting into plain data that is equal between two processes given the same setting."""

import contextlib
import dataclasses
import functools
import inspect
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from traxel.secrets import redact
from traxel.urls import is_remote

_MAX_DEPTH = 4
_MAX_CLOSURE_DEPTH = 8
_MAX_CAPTURED_ITEMS = 8
_FLAX_BOOKKEEPING = ("parent", "name")


def describe(value: Any) -> Any:
    """Returns numbers, text, lists and dicts as they are, and anything else as a line of text. Secrets are hidden."""
    return redact(_describe(value, 0))


def _describe(value: Any, depth: int) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if is_remote(value):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if depth < _MAX_DEPTH:
        if type(value) in (list, tuple):
            return [_describe(item, depth + 1) for item in value]
        if isinstance(value, Mapping):
            return {str(key): _describe(item, depth + 1) for key, item in value.items()}
        if arguments := _telling_parts(value):
            listed = ", ".join(f"{key}={_describe(item, depth + 1)!r}" for key, item in arguments.items())
            return f"{_name_of(value)}({listed})"
    return _name_of(value)


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether a checkpoint can hold the value itself."""
    if type(value) in (list, tuple, dict):
        items = [*value, *value.values()] if type(value) is dict else value
        return depth < _MAX_DEPTH and all(is_plain(item, depth + 1) for item in items)
    return value is None or type(value) in (bool, int, float, str)


def arguments_of(instance: Any) -> dict[str, Any]:
    """Returns the fields of a dataclass, such as a Flax module."""
    names = [field.name for field in dataclasses.fields(instance) if field.name not in _FLAX_BOOKKEEPING]
    return {name: getattr(instance, name, None) for name in names}


def _telling_parts(value: Any) -> Mapping[str, Any]:
    if isinstance(value, functools.partial):
        return value.keywords
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return arguments_of(value)
    numbers: dict[str, Any] = {}
    for name, number in _captured_numbers("", value, depth=0):
        while numbers.setdefault(name, number) != number:
            name += "'"
    return numbers


def _captured_numbers(name: str, value: Any, depth: int) -> Iterator[tuple[str, float]]:
    """Optax's schedules and finished transformations are closures, often nested, over their numbers."""
    if isinstance(value, int | float) and math.isfinite(value):
        yield name, value
    elif isinstance(value, list | tuple) and depth < _MAX_CLOSURE_DEPTH:
        for item in value[:_MAX_CAPTURED_ITEMS]:
            yield from _captured_numbers(name, item, depth + 1)
    elif inspect.isfunction(value) and not hasattr(value, "__wrapped__") and depth < _MAX_CLOSURE_DEPTH:
        for inner_name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable is not set yet.
                yield from _captured_numbers(inner_name, cell.cell_contents, depth + 1)


def _name_of(value: Any) -> str:
    if isinstance(value, functools.partial):
        return _name_of(value.func)
    name = getattr(value, "__qualname__", type(value).__qualname__)
    return name.partition(".<locals>")[0] if inspect.isfunction(value) else name.rpartition(".")[2]
