"""Reads the `info` of host environments: each one's own dict, or a vector environment's, in any of its forms."""

from collections.abc import Mapping
from typing import Any

import numpy as np

FINAL = "final_info"


def value_in(info: Any, key: str) -> Any:
    return info.get(key) if type(info) is dict or isinstance(info, Mapping) else None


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


def _row(values: Any, index: int) -> Any:
    if isinstance(values, tuple) and np.ndim(values[0]) > 1:  # A batch of Gymnasium's masks for MultiDiscrete.
        return tuple(part[index] for part in values)
    return values[index] if hasattr(values, "__len__") and not isinstance(values, Mapping) else values
