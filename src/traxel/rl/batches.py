"""Batches of observations and actions: arrays that lead with one entry for each environment."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from traxel.errors import UsageError
from traxel.rl.spaces import ARRAY_SPACES, Space, map_space


def batch_dtype(space: Space) -> type:
    """The type in which a space's observations are held. Bytes stay bytes, since images are large."""
    if isinstance(space, spaces.Box):
        return np.uint8 if space.dtype == np.uint8 else np.float32
    return np.int32


def blank_observations(space: Space, n: int) -> Any:
    """Zeros, or for a choice its first option."""
    return map_space(lambda leaf: np.full((n, *leaf.shape), getattr(leaf, "start", 0), batch_dtype(leaf)), space)


def stack_observations(space: Space, observations: Sequence[Any]) -> Any:
    """Copies single observations into a batch."""
    try:
        if type(space) is spaces.Box:  # The usual case, at every step of a host environment.
            batch = np.array(observations)
            is_ready = batch.dtype is space.dtype and batch.dtype.char in "fB" and batch.shape[1:] == space.shape
            return batch if is_ready else conform(space, batch)
        return map_space(lambda leaf, *values: conform(leaf, np.array(values)), space, *observations)
    except (ValueError, TypeError, LookupError) as error:
        raise misfit_error(space, error) from error


def copy_observations(space: Space, batch: Any, n_envs: int) -> Any:
    """Copies a batch that a vector environment made, and may overwrite."""

    def copy(leaf: Space, values: Any) -> Any:
        if len(values) != n_envs:
            raise ValueError(f"{len(values)} of them from {n_envs} environments")
        return conform(leaf, np.array(values))

    try:
        return map_space(copy, space, batch)
    except (ValueError, TypeError, LookupError) as error:
        raise misfit_error(space, error) from error


def as_batch(space: Space, given: Any, as_array: Callable[[Any], Any] = np.asarray) -> tuple[Any, bool]:
    """Takes a user's observation or batch. Returns a batch, and whether it was one observation alone.

    For a Dict or Tuple space, a batch is either a list of observations, or one with batched parts.
    """
    if isinstance(given, list) and given and not isinstance(space, ARRAY_SPACES):
        return stack_observations(space, given), False
    batch_shapes = set()

    def add_batch_axis(leaf: Any, value: Any) -> Any:
        array = as_array(value)
        batch_shape = array.shape[: array.ndim - len(leaf.shape)]
        if array.shape != (*batch_shape, *leaf.shape) or len(batch_shape) > 1:
            raise ValueError(f"shape {array.shape} where {leaf.shape} is due")
        if batch_shape == (0,):
            raise ValueError("an empty batch")
        batch_shapes.add(batch_shape)
        return conform(leaf, array if batch_shape else array[None])

    try:
        if isinstance(space, spaces.Tuple) and not isinstance(given, tuple):
            raise TypeError("a tuple, or a list of tuples, is due")
        batch = map_space(add_batch_axis, space, given)
        if len(batch_shapes) > 1:
            raise ValueError("parts with different batch sizes")
    except (ValueError, TypeError, LookupError) as error:
        has_info = isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], dict)
        fix = " `env.reset()` returns (observation, info): pass only the first." if has_info else ""
        raise UsageError(
            f"The policy takes one observation from {space}, or a batch of them, but got something else ({error}).{fix}"
        ) from error
    return batch, batch_shapes == {()}


def conform(space: Any, batch: Any) -> Any:
    """Gives an array its space's shape and type. Raises `ValueError` where that would change its meaning.

    A Box's bounds are not held against it, but a value must be one that the space's type can hold.
    """
    if batch.shape[1:] != space.shape:
        batch = in_shape(space, batch)
    dtype = batch_dtype(space)
    if batch.dtype == space.dtype and batch.dtype.type is dtype:
        return batch
    if batch.dtype.kind in "SUc":
        raise ValueError(f"{'complex numbers' if batch.dtype.kind == 'c' else 'text'} where {space.dtype} is due")
    if not isinstance(batch, np.ndarray):
        if dtype is not np.float32 and batch.dtype.kind not in "biu":
            raise ValueError(f"{batch.dtype} where {space.dtype} is due")  # A traced value cannot be looked at.
        return batch.astype(dtype)
    exact_type = space.dtype if dtype is np.float32 else np.dtype(dtype)
    may_change = exact_type.kind != "f" and batch.dtype != exact_type
    with np.errstate(all="ignore"):
        if may_change and (is_changed := batch.astype(exact_type) != batch).any():
            raise ValueError(f"{batch.dtype} {batch[is_changed][0]!s} where {space.dtype} is due")
        return batch.astype(dtype, copy=False)


def in_shape(space: Any, batch: Any) -> Any:
    """Adds or drops axes of length 1. Raises `ValueError` for any other difference from the space's shape."""
    if [n for n in batch.shape[1:] if n != 1] != [n for n in space.shape if n != 1]:
        raise ValueError(f"shape {batch.shape[1:]} where {space.shape} is due")
    return batch.reshape(len(batch), *space.shape)


def no_choice(space: Any, values: Any) -> Any:
    """Returns where values lie outside a Discrete, MultiDiscrete or MultiBinary space."""
    if isinstance(space, spaces.MultiBinary):
        return (values < 0) | (values > 1)
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return (values < space.start) | (values - space.start >= sizes)


def check_choices(space: Space, batch: Any) -> None:
    """Refuses a choice out of range, which one-hot encoding would turn into zeros."""

    def check(leaf: Any, values: Any) -> None:
        if not isinstance(leaf, spaces.Box) and (is_outside := no_choice(leaf, values)).any():
            raise misfit_error(space, f"{values[is_outside][0]} is not in {leaf}")

    map_space(check, space, batch)


def replace_rows(space: Space, batch: Any, mask: Any, rows: Any) -> Any:
    """Returns a copy of a batch of observations, with `rows` where `mask` is true."""

    def replace(leaf: Space, old: Any, new: Any) -> Any:
        result = old.copy()
        result[mask] = new
        return result

    return map_space(replace, space, batch, rows)


def finite_rows(space: Space, batch: Any) -> Any:
    """Returns whether each observation of a NumPy or JAX batch is finite throughout."""
    parts: list[Any] = []
    map_space(lambda _, leaf: parts.append((abs(leaf) < np.inf).reshape(len(leaf), -1).all(axis=1)), space, batch)
    return functools.reduce(operator.and_, parts)


def to_space_type(space: Any, actions: Any) -> Any:
    """Returns a copy of a batch of actions, as NumPy arrays of the space's own types."""
    if space.dtype is None:  # A Dict or a Tuple.
        return map_space(to_space_type, space, actions)
    converted = np.asarray(actions).astype(space.dtype)
    # A float64 range may be so narrow that it holds no float32.
    return converted.clip(space.low, space.high) if converted.dtype.type is np.float64 else converted


def action_at(space: Space, actions: Any, row: int) -> Any:
    """Returns one action of a batch. Discrete's are scalars; the other spaces' are arrays, even without dimensions."""
    return map_space(lambda leaf, x: x[row] if isinstance(leaf, spaces.Discrete) else x[row, ...], space, actions)


def misfit_error(space: Space, problem: object) -> UsageError:
    return UsageError(f"An observation does not fit the space {space}: {problem}. Fix one or the other.")
