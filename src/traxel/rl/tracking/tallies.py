"""Turns the values of a key of `info` into one number for each episode. Every function takes NumPy's arrays or JAX's.

A tally is [..., 2]: what the values so far come to, and how many there were. A step that gave none has NaN for its
value. An episode whose earlier steps were not read has NaN for its count, and is left out.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from traxel.rl.envs.reading import SUCCESS, Reading
from traxel.trainer.named_arrays import NamedArrays

Tallies = dict[str, Any]
"""[env, 2] for each key of `log_info`, by its reduction and the key."""

FIELD = "tallies"
"""Their place in a collector's state."""


def empty(reading: Reading, n_envs: int, xp: Any = np) -> Tallies:
    return {name: xp.zeros((n_envs, 2)) for name in _names(reading)}


def restored(fresh: Tallies, saved: NamedArrays, length: Any) -> Tallies:
    """A key may be new since the checkpoint, or have another reduction."""
    unread = np.where(length[:, None] > 0, [0, np.nan], 0)
    return {name: saved.get(f"{FIELD}/{name}", unread).astype(tally.dtype) for name, tally in fresh.items()}


def add(reading: Reading, tallies: Tallies, values: Mapping[str, Any]) -> Tallies:
    """Takes one step's values, as [env] by key."""
    return {name: _add(reading.log_info[key], tallies[name], values[key]) for name, key in _names(reading).items()}


def in_columns(reading: Reading, tallies: Tallies, successes: Any) -> Any:
    """Returns [env, column, 2], as if every episode ended now. `successes` are the latest step's."""
    xp = successes.__array_namespace__()
    columns = [tallies[name] for name in _names(reading)]
    if reading.finds_success:
        columns.append(_add("last", xp.zeros((len(successes), 2), successes.dtype), successes))
    return xp.stack(columns, axis=1)


def totals(reading: Reading, columns: Any, has_ended: Any = True) -> Any:
    """Takes [episode, column, 2], and returns three numbers for each column, in one row.

    They are the sum of the episodes' numbers, the episodes that gave the key, and those that are left out.
    """
    xp, value, count = columns.__array_namespace__(), columns[..., 0], columns[..., 1]
    is_mean = np.array([[reduction == "mean" for reduction in reading.reductions.values()]])
    number = xp.where(count > 0, xp.where(is_mean, value / xp.maximum(count, 1), value), 0)
    parts = xp.stack([number, count > 0, xp.isnan(count)], axis=-1)
    return xp.where(xp.reshape(xp.asarray(has_ended), (-1, 1, 1)), parts, 0).sum(axis=0).ravel()


def means(reading: Reading, totals: Any, n_episodes: float) -> dict[str, tuple[float | None, bool]]:
    """Returns for each key the mean over episodes, if there is one, and whether any of them gave the key.

    An episode without the key has a sum of 0 and is no success. It has no mean, last or extreme, and is left out.
    """
    found = {}
    for key, (total, n_given, n_left_out) in _by_key(reading, totals).items():
        n = n_episodes - n_left_out if reading.reductions[key] == "sum" or key == SUCCESS else n_given
        found[key] = total / n if n else None, n_given > 0
    return found


def n_read(reading: Reading, totals: Any, n_episodes: float) -> dict[str, float]:
    """Returns for each key how many of the episodes were read from their first step."""
    return {key: n_episodes - n_left_out for key, (_, _, n_left_out) in _by_key(reading, totals).items()}


def _by_key(reading: Reading, totals: Any) -> dict[str, list[float]]:
    rows = np.reshape(totals, (-1, 3)).tolist() or [[0, 0, 0]] * len(reading.reductions)
    return dict(zip(reading.reductions, rows, strict=True))


def _names(reading: Reading) -> dict[str, str]:
    return {f"{reduction}/{key}": key for key, reduction in reading.log_info.items()}


def _add(reduction: str, tally: Any, values: Any) -> Any:
    xp, so_far, count = tally.__array_namespace__(), tally[:, 0], tally[:, 1]
    if reduction in ("sum", "mean"):
        new = so_far + values
    elif reduction == "last":
        new = values
    else:
        new = xp.where(count > 0, (xp.maximum if reduction == "max" else xp.minimum)(so_far, values), values)
    is_given = ~xp.isnan(values)
    return xp.stack([xp.where(is_given, new, so_far), count + is_given], axis=1)
