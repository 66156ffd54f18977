"""Reads the `info` of host environments: each one's own dict, or a vector environment's, in any of its forms."""

import contextlib
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from traxel.errors import UsageError
from traxel.rl.envs.host.step_results import as_info_number
from traxel.rl.envs.reading import SUCCESS

_MERGER = "_add_info"
FINAL = "final_info"


def value_in(info: Any, key: str) -> Any:
    return info.get(key) if type(info) is dict or isinstance(info, Mapping) else None


def as_numbers(key: str, values: Iterable[Any]) -> Any:
    return np.array([as_info_number(key, value) for value in values])


def as_successes(values: Iterable[Any]) -> list[float]:
    return [math.nan if value is None else _as_success(value) for value in values]


def keys_in(info: Any) -> set[str]:
    """Takes one info, several, or a vector environment's."""
    if isinstance(info, list | tuple | np.ndarray):
        return {key for each in info for key in keys_in(each)}
    if not isinstance(info, Mapping):
        return set()
    own = {key for key in info if isinstance(key, str) and not (key.startswith("_") and key[1:] in info)}
    return own - {FINAL, "final_obs"} | keys_in(info.get(FINAL))


def of_each(info: Any, key: str, n_envs: int) -> list[Any]:
    """Returns each environment's value in a vector environment's info, or None where it gave none."""
    if isinstance(info, list | tuple | np.ndarray):
        return [value_in(each, key) for each in info]
    values, is_given = value_in(info, key), value_in(info, f"_{key}")
    if values is None:
        return [None] * n_envs
    return [_row(values, index) if is_given is None or is_given[index] else None for index in range(n_envs)]


def final_of_each(info: Any, key: str, n_envs: int) -> list[Any] | None:
    """The same for the last steps of episodes that were reset in the same step. None if the info has no such part."""
    final = of_each(info, FINAL, n_envs) if isinstance(info, list) else value_in(info, FINAL)
    return None if final is None else of_each(final, key, n_envs)


@contextlib.contextmanager
def merging_as_floats(env: Any, keys: Collection[str]) -> Iterator[None]:
    """Gymnasium gives a key the type of its first environment's value, so after a 0 it would turn 1.5 into 1."""
    merge = getattr(env, _MERGER)

    def merge_floats(merged: Any, info: Any, index: int) -> Any:
        floats = {}
        for key in keys:
            with contextlib.suppress(UsageError, KeyError):  # It is refused when it is read.
                floats[key] = as_info_number(key, info[key])
        return merge(merged, {**info, **floats}, index)

    setattr(env, _MERGER, merge_floats)
    try:
        yield
    finally:
        delattr(env, _MERGER)


def _as_success(value: Any) -> float:
    """Nobody has asked for it, so what is no number is passed over."""
    try:
        return as_info_number(SUCCESS, value)
    except UsageError:
        return math.nan


def _row(values: Any, index: int) -> Any:
    if isinstance(values, tuple) and np.ndim(values[0]) > 1:  # A batch of Gymnasium's masks for MultiDiscrete.
        return tuple(part[index] for part in values)
    return values[index] if hasattr(values, "__len__") and not isinstance(values, Mapping) else values
