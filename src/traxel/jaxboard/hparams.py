"""Turns settings into columns of the HParams tab, which takes only numbers, booleans and text."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from traxel.secrets import HIDDEN, is_secret, redact
from traxel.settings.describe import arguments_of, describe, named_arguments

Cell = bool | int | float | str

_MAX_DEPTH = 6
_MAX_ITEMS = 16  # Of a list.
_MAX_PARTS = 256  # That are looked at in one value.
_MAX_VARIABLES = 4096


def to_columns(values: Mapping[Any, Any]) -> dict[str, Cell]:
    """A dict gives a column for each entry. Any other value gives one, and one more for each number inside it.

    An object shows as its name, since a cell is narrow, and each of its arguments has a column.
    """
    return dict(column for name, value in values.items() for column in _columns(str(name), value, depth=0))


def _columns(name: str, value: Any, depth: int) -> Iterator[tuple[str, Cell]]:
    plain = redact(describe(value), name)
    if isinstance(plain, dict) and plain and depth < _MAX_DEPTH:
        for key, item in value.items():
            yield from _columns(f"{name}.{key}", item, depth + 1)
        return
    yield name, _cell(value, plain)
    if plain != HIDDEN:
        for key, argument in itertools.islice(named_arguments(value).items(), _MAX_PARTS):
            yield f"{name}.{key}", _cell(argument, redact(describe(argument), str(key)))
        parts = itertools.islice(_walk(name, value, depth), _MAX_PARTS)
        yield from ((inner, number) for inner, part in parts if isinstance(number := _as_python(part), int | float))


def _cell(value: Any, plain: Any) -> Cell:
    if isinstance(plain, int | float):
        return plain
    is_object = callable(value) or dataclasses.is_dataclass(value)
    return str(plain).partition("(")[0] if is_object else str(plain)


def _walk(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    yield name, value
    for key, part in _parts(value).items() if depth < _MAX_DEPTH else ():
        if not is_secret(key):
            yield from _walk(f"{name}.{key}", part, depth + 1)


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, type | str | bytes):
        return {}
    if isinstance(value, functools.partial):
        return {**_parts(value.func), **_parts(value.args), **value.keywords}
    if inspect.isfunction(value) or (isinstance(value, tuple) and all(map(inspect.isfunction, value))):
        return _numbers_in_closures(value)
    if isinstance(value, Sequence):
        return dict(zip(getattr(value, "_fields", range(_MAX_ITEMS)), value, strict=False))
    if dataclasses.is_dataclass(value):
        return arguments_of(value)
    # Any other model or schedule, such as an NNX module, keeps its arguments as attributes.
    attributes = getattr(value, "__dict__", {}) if callable(value) and not hasattr(value, "__wrapped__") else {}
    return {key: part for key, part in attributes.items() if not key.startswith("_")}


def _numbers_in_closures(value: Any) -> dict[str, Any]:
    """Optax nests functions deeply, so each number goes by its variable alone. A second of one name gets a prime."""
    numbers: dict[str, Any] = {}
    waiting, seen = [("", value)], set()
    for name, item in itertools.islice(waiting, _MAX_VARIABLES):
        if isinstance(item, int | float | np.number) and not is_secret(name):
            while numbers.setdefault(name, item) not in (item,):  # `in` takes a NaN for itself.
                name += "'"
        elif isinstance(item, list | tuple):
            waiting += [(name, each) for each in item[:_MAX_ITEMS]]
        elif inspect.isfunction(item) and item not in seen and not hasattr(item, "__wrapped__"):
            seen.add(item)
            for variable, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # It is not set yet.
                    waiting.append((variable, cell.cell_contents))
    return numbers


def _as_python(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
