"""A space as plain numbers, which a network can hold and a checkpoint can store."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces

from traxel.errors import UsageError

_WIDEST_BOUND = 1e6  # Wider ones, such as the largest float, mean "unbounded".
_MARGIN = 0.1


class ValueRange(NamedTuple):
    """`low` and `high` have an entry for each element. For choices they are the first and the last."""

    shape: tuple[int, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    is_discrete: bool

    @classmethod
    def of(cls, space: Any) -> Self:
        if isinstance(space, tuple):
            return cls(*space)
        low: Any
        high: Any
        if isinstance(space, spaces.Box):
            low, high = (
                np.where(abs(x) > _WIDEST_BOUND, np.copysign(np.inf, x), x)
                for x in np.array([space.low, space.high], float)
            )
        elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            low, high = space.start, space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
        else:
            raise UsageError(
                f"A world model takes Box, Discrete and MultiDiscrete values, and not {space}. "
                "Wrap the environment, as in gymnasium.wrappers.FlattenObservation."
            )
        return cls(tuple(space.shape), _floats(low), _floats(high), not isinstance(space, spaces.Box))

    @property
    def size(self) -> int:
        return len(self.low)

    @property
    def is_bounded(self) -> bool:
        return all(map(math.isfinite, self.low + self.high))

    def space(self) -> spaces.Space[Any]:
        low, high = (np.reshape(bounds, self.shape) for bounds in (self.low, self.high))
        if not self.is_discrete:
            return spaces.Box(low.astype(np.float32), high.astype(np.float32), self.shape)
        sizes, starts = (high - low + 1).astype(int), low.astype(int)
        return (
            spaces.MultiDiscrete(sizes, start=starts) if self.shape else spaces.Discrete(int(sizes), start=int(starts))
        )

    def blank(self, *batch_shape: int) -> Any:
        first = (
            np.reshape(self.low, self.shape).astype(np.int32) if self.is_discrete else np.zeros(self.shape, np.float32)
        )
        return np.broadcast_to(first, (*batch_shape, *self.shape)).copy()

    def narrowed(self, name: str, ranges: Any) -> Self:
        """Takes what `check_ranges` returns."""
        if ranges is None:
            return self
        if self.is_discrete:
            raise UsageError(f"{name} is for Box values, and these are {self.space()}. Leave it out.")
        if len(ranges) not in (1, self.size):
            raise UsageError(f"{name} has {len(ranges)} ranges, for {self.size} values. Give one, or one for each.")
        pairs = [
            given or own
            for given, own in zip(
                ranges * (self.size // len(ranges)), zip(self.low, self.high, strict=True), strict=True
            )
        ]
        return self._replace(low=tuple(low for low, _ in pairs), high=tuple(high for _, high in pairs))


class Spaces(NamedTuple):
    observation: ValueRange
    action: ValueRange


def check_spaces(name: str, value: Any) -> Spaces | None:
    return None if value is None else Spaces(*map(ValueRange.of, value))


def check_ranges(name: str, value: Any) -> Any:
    """Takes (low, high) for all elements, or a list with that or None for each. Returns a tuple of such."""
    if value is None:
        return None
    try:
        listed = [value] if np.isscalar(value[0]) else value
        ranges = tuple(None if pair is None else _floats(pair) for pair in listed)
        if all(pair is None or (len(pair) == 2 and -math.inf < pair[0] < pair[1] < math.inf) for pair in ranges):
            return ranges
    except (TypeError, ValueError, LookupError):
        pass
    raise UsageError(f"{name} must be (low, high), or a list with that or None for each element, but is {value!r}.")


def range_of(values: Any, value_range: ValueRange) -> Any:
    """Returns [2, size]: the lowest and highest of each element, with a margin for what the data has not seen."""
    flat = np.reshape(values, (-1, value_range.size)).astype(np.float32)
    low, high = flat.min(axis=0), flat.max(axis=0)
    margin = np.where(high > low, _MARGIN * (high - low), 1)
    return np.stack([low - margin, high + margin]).astype(np.float32)


def bounds_exceeded(values: Any, value_range: ValueRange) -> Any:
    """Returns [2, size]: whether the data passes each lower and upper bound, or lies wholly beyond the other."""
    is_below, is_above = outside(values, value_range)
    return np.stack([is_below.any(axis=0) | is_above.all(axis=0), is_above.any(axis=0) | is_below.all(axis=0)])


def outside(values: Any, value_range: ValueRange) -> tuple[Any, Any]:
    """Returns which are too low and which too high, each [value, size]."""
    flat = np.reshape(values, (-1, value_range.size)).astype(np.float32)
    return flat < np.array([value_range.low], np.float32), flat > np.array([value_range.high], np.float32)


def _floats(values: Any) -> tuple[float, ...]:
    return tuple(np.ravel(values).astype(float).tolist())
