"""Turns any setting into plain data that is equal between two processes given the same setting."""

import contextlib
import copy
import dataclasses
import fnmatch
import functools
import glob
import inspect
import math
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from traxel.secrets import redact
from traxel.urls import is_remote

_MAX_DEPTH = 8
_MAX_PLAIN_DEPTH = 4
_MAX_ITEMS_SHOWN = 16
_MAX_CHARACTERS_SHOWN = 1000
_MAX_ITEMS_HASHED = 1 << 24
_BARE_TYPE = re.compile("'(?:list|tuple|dict|set|frozenset|range|ndarray)'")
_MAX_CLOSURE_DEPTH = 8
_MAX_CAPTURED_ITEMS = 8
_FLAX_BOOKKEEPING = ("parent", "name")


def describe(value: Any) -> Any:
    """Returns numbers, text, lists and dicts as they are, and anything else as a line of text. Secrets are hidden."""
    return redact(_describe(value, 0, None))


def condensed(value: Any, depth: int = 0) -> Any:
    """Returns a setting with a line of text in place of any bulk of data in it. Other data gives another line."""
    if hasattr(value, "__array__") and not isinstance(value, type):
        return _condensed_array(value)
    if isinstance(value, bytes):
        return f"{len(value):,} bytes with CRC {zlib.crc32(value):08x}"
    if depth < _MAX_DEPTH and isinstance(value, Mapping):
        value = {key: condensed(item, depth + 1) for key, item in value.items()}
    elif depth < _MAX_DEPTH and isinstance(value, list | tuple):
        value = [condensed(item, depth + 1) for item in value] if _holds_data(value) else copy.copy(value)
    if len(text := repr(describe(value))) <= _MAX_CHARACTERS_SHOWN or not isinstance(value, Sized):
        return value
    return f"{type(value).__name__} of {len(value):,} with CRC {zlib.crc32(text.encode(errors='replace')):08x}"


def _holds_data(items: Iterable[Any]) -> bool:
    return any(hasattr(item, "__array__") or isinstance(item, Mapping | list | tuple | bytes) for item in items)


def _condensed_array(value: Any) -> Any:
    """Of a very large array, which may lie on a disk, it reads evenly spaced rows."""
    shape = tuple(getattr(value, "shape", ()))
    stride = math.prod(shape) // _MAX_ITEMS_HASHED + 1
    try:
        array = np.asarray(value[::stride] if stride > 1 else value)
    except (TypeError, RuntimeError):  # A random key, or an array that is spread over hosts.
        return value
    if array.size <= _MAX_ITEMS_SHOWN:
        return condensed(array.tolist())
    data = repr(describe(array.tolist())).encode(errors="replace") if array.dtype.hasobject else array.tobytes()
    return f"{array.dtype}{list(shape or array.shape)} with CRC {zlib.crc32(data):08x}"


def is_described_by(value: Any, stored: Any) -> bool:
    """Whether a checkpoint's description could be of this value, though an earlier release wrote it.

    That one lacks the fields that were added since, and may give only the type of what it could not describe.
    """
    return _matches(stored, redact(_describe(value, 0, repr(stored))))


def _matches(stored: Any, new: Any) -> bool:
    if isinstance(stored, list) and isinstance(new, list):
        return len(stored) == len(new) and all(map(_matches, stored, new))
    if isinstance(stored, dict) and isinstance(new, dict):
        return stored.keys() == new.keys() and all(_matches(stored[key], new[key]) for key in stored)
    if isinstance(stored, str) and _BARE_TYPE.fullmatch(repr(stored)):
        return stored == new or not str(new).isidentifier()
    if isinstance(stored, str) and isinstance(new, str):
        return fnmatch.fnmatchcase(new, "*".join(map(glob.escape, _BARE_TYPE.split(stored))))
    return repr(stored) == repr(new)


def _describe(value: Any, depth: int, stored: str | None) -> Any:
    """With `stored`, it leaves out the fields that this text lacks and that have their defaults."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if is_remote(value):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, range):
        return repr(value)
    if isinstance(value, np.ndarray):  # A JAX array is more often a module's first weights than a setting.
        return _describe_array(value)
    if depth < _MAX_DEPTH:
        if type(value) in (list, tuple, set, frozenset):
            items = [_describe(item, depth + 1, stored) for item in value]
            return items if type(value) in (list, tuple) else sorted(items, key=repr)
        if isinstance(value, Mapping):
            return {str(key): _describe(item, depth + 1, stored) for key, item in value.items()}
        if arguments := _telling_parts(value):
            added = _defaults_missing_from(stored, value) if stored else ()
            parts = {key: redact(_describe(item, depth + 1, stored), key) for key, item in arguments.items()}
            return f"{_name_of(value)}({', '.join(f'{key}={parts[key]!r}' for key in parts if key not in added)})"
    return _name_of(value)


def _describe_array(array: Any) -> Any:
    if array.dtype.kind not in "biuf":
        return "ndarray"
    if array.size <= _MAX_ITEMS_SHOWN:
        return array.tolist()
    return f"{array.dtype}{list(array.shape)} with CRC {zlib.crc32(array.tobytes()):08x}"


def _defaults_missing_from(stored: str, value: Any) -> list[str]:
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    missing = [field for field in fields if not re.search(rf"\b{field.name}=", stored)]
    return [field.name for field in missing if describe(getattr(value, field.name, None)) == describe(field.default)]


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether a checkpoint can hold the value itself."""
    if type(value) in (list, tuple, dict):
        items = [*value, *value.values()] if type(value) is dict else value
        return depth < _MAX_PLAIN_DEPTH and all(is_plain(item, depth + 1) for item in items)
    return value is None or type(value) in (bool, int, float, str)


def arguments_of(instance: Any) -> dict[str, Any]:
    """Returns the fields of a dataclass, such as a Flax module."""
    names = [field.name for field in dataclasses.fields(instance) if field.name not in _FLAX_BOOKKEEPING]
    return {name: getattr(instance, name, None) for name in names}


def named_arguments(value: Any) -> Mapping[str, Any]:
    """Returns those of a partial or a dataclass. Only a name tells a secret, so one given by position is left out."""
    if isinstance(value, functools.partial):
        return value.keywords
    return arguments_of(value) if dataclasses.is_dataclass(value) and not isinstance(value, type) else {}


def _telling_parts(value: Any) -> Mapping[str, Any]:
    if arguments := named_arguments(value):
        return arguments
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
