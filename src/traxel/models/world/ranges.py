"""A space as plain numbers, which a network can hold and a checkpoint can store."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from traxel.errors import UsageError
from traxel.models.model import Tree

_WIDEST_BOUND = 1e6  # Wider ones, such as the largest float, mean "unbounded".


class ValueRange(NamedTuple):
    """The space of one array.

    Attributes:
      low, high: An entry for each element, or for an image one for all. For choices, the first and the last.
      kind: 'image' for a Box of bytes with two axes or more that is taken as one, and 'binary' for a MultiBinary.
    """

    shape: tuple[int, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    is_discrete: bool
    kind: str | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_image(self) -> bool:
        return self.kind == "image"

    @property
    def has_fixed_bounds(self) -> bool:
        """Choices and bytes cannot leave theirs, so no range is given or fitted for them."""
        return self.is_discrete or self.is_image

    @property
    def is_bounded(self) -> bool:
        return all(map(math.isfinite, self.low + self.high))

    @property
    def dtype(self) -> Any:
        return np.int32 if self.is_discrete else np.uint8 if self.is_image else np.float32

    @property
    def leaves(self) -> tuple["ValueRange", ...]:
        return (self,)

    def flatten(self, values: Any) -> list[Any]:
        return [values]

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        return next(iter(leaves))

    def space(self) -> spaces.Space[Any]:
        if self.is_image:
            return spaces.Box(int(self.low[0]), int(self.high[0]), self.shape, np.uint8)
        if self.kind == "binary":
            return spaces.MultiBinary(self.size if len(self.shape) == 1 else self.shape)
        low, high = (np.reshape(bounds, self.shape) for bounds in (self.low, self.high))
        if not self.is_discrete:
            return spaces.Box(low.astype(np.float32), high.astype(np.float32), self.shape)
        sizes, starts = (high - low + 1).astype(int), low.astype(int)
        return (
            spaces.MultiDiscrete(sizes, start=starts) if self.shape else spaces.Discrete(int(sizes), start=int(starts))
        )

    def blank(self, *batch_shape: int) -> Any:
        first = np.reshape(self.low, self.shape) if self.is_discrete else 0
        return np.full((*batch_shape, *self.shape), first, self.dtype)

    def cast(self, values: Any) -> Any:
        return values.astype(self.dtype)

    def with_bounds(self, pairs: Iterable[tuple[float, float]]) -> "ValueRange":
        low, high = zip(*itertools.islice(pairs, len(self.low)), strict=True)
        return self._replace(low=low, high=high)


class NestedRange(NamedTuple):
    """A Dict, or without `keys` a Tuple. It offers what a `ValueRange` does, for the `leaves` in JAX's order."""

    keys: tuple[Any, ...] | None
    parts: tuple[Any, ...]

    @property
    def leaves(self) -> tuple[ValueRange, ...]:
        return tuple(leaf for part in self.parts for leaf in part.leaves)

    @property
    def low(self) -> tuple[float, ...]:
        return tuple(bound for part in self.parts for bound in part.low)

    @property
    def high(self) -> tuple[float, ...]:
        return tuple(bound for part in self.parts for bound in part.high)

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def is_bounded(self) -> bool:
        return all(part.is_bounded for part in self.parts)

    def flatten(self, values: Tree) -> list[Any]:
        """Returns what stands in the place of each leaf."""
        if self.keys is None:
            children = list(values) if isinstance(values, tuple) and len(values) == len(self.parts) else None
        else:
            fits = isinstance(values, Mapping) and set(values) == set(self.keys)
            children = [values[key] for key in self.keys] if fits else None
        if children is None:
            due = f"a tuple of {len(self.parts)}" if self.keys is None else f"a dict with the keys {list(self.keys)}"
            raise UsageError(f"Values of {self.space()} must be {due}, with a batch in each part.")
        return [leaf for part, child in zip(self.parts, children, strict=True) for leaf in part.flatten(child)]

    def unflatten(self, leaves: Iterable[Any]) -> Tree:
        remaining = iter(leaves)
        return self._nest(part.unflatten(remaining) for part in self.parts)

    def space(self) -> spaces.Space[Any]:
        children = self._nest(part.space() for part in self.parts)
        return spaces.Tuple(children) if self.keys is None else spaces.Dict(children)

    def blank(self, *batch_shape: int) -> Tree:
        return self._nest(part.blank(*batch_shape) for part in self.parts)

    def cast(self, values: Tree) -> Tree:
        return self.unflatten(map(ValueRange.cast, self.leaves, self.flatten(values)))

    def with_bounds(self, pairs: Iterable[tuple[float, float]]) -> "NestedRange":
        remaining = iter(pairs)
        return self._replace(parts=tuple(part.with_bounds(remaining) for part in self.parts))

    def _nest(self, children: Iterable[Any]) -> Any:
        return tuple(children) if self.keys is None else dict(zip(self.keys, children, strict=True))


Range = ValueRange | NestedRange


class Spaces(NamedTuple):
    observation: Range
    action: ValueRange


def as_range(space: Any, takes_image: bool = True) -> Range:
    """Takes a Gymnasium space, a range, or the plain tuples that a checkpoint holds of one.

    Without `takes_image`, a lone Box of bytes is numbers like any other. In a Dict or Tuple it is still an image.
    """
    if isinstance(space, tuple):
        is_nested = len(space) == len(NestedRange._fields)
        return NestedRange(space[0], tuple(map(as_range, space[1]))) if is_nested else ValueRange(*space)
    if isinstance(space, spaces.Dict) and space:
        keys = tuple(sorted(space.keys()))
        return NestedRange(keys, tuple(as_range(space[key]) for key in keys))
    if isinstance(space, spaces.Tuple) and space:
        return NestedRange(None, tuple(map(as_range, space)))
    if isinstance(space, spaces.Box):
        return _box_range(space, takes_image)
    if isinstance(space, spaces.MultiBinary):
        return ValueRange(space.shape, _floats(np.zeros(space.shape)), _floats(np.ones(space.shape)), True, "binary")
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        last = space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
        return ValueRange(tuple(space.shape or ()), _floats(space.start), _floats(last), True)
    raise UsageError(
        f"A world model takes Box, Discrete, MultiDiscrete and MultiBinary values, and not {space}. "
        "Wrap the environment, as in gymnasium.wrappers.FlattenObservation."
    )


def as_spaces(observation_space: Any, action_space: Any, takes_image: bool = True) -> Spaces:
    action = as_range(action_space, takes_image=False)
    if isinstance(action, NestedRange):
        raise UsageError(
            f"A world model takes actions that are one array, and not {action.space()}. "
            "Wrap the environment in gymnasium.wrappers.TransformAction."
        )
    return Spaces(as_range(observation_space, takes_image), action)


def check_spaces(name: str, value: Any) -> Spaces | None:
    return None if value is None else as_spaces(*value)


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


def fixed_entries(value_range: Range) -> list[bool]:
    """Returns `has_fixed_bounds` for each entry of `low` and `high`."""
    return [leaf.has_fixed_bounds for leaf in value_range.leaves for _ in leaf.low]


def given_entries(value_range: Range, name: str, ranges: Any) -> list[tuple[float, float] | None]:
    """Takes what `check_ranges` returns, and gives a range or None for each entry of `low` and `high`."""
    is_fixed = fixed_entries(value_range)
    if ranges is None:
        return [None] * len(is_fixed)
    if not (n_free := is_fixed.count(False)):
        raise UsageError(
            f"{name} is for Box values other than images, and these are {value_range.space()}. Leave it out."
        )
    if len(ranges) not in (1, n_free):
        raise UsageError(f"{name} has {len(ranges)} ranges, for {n_free} values. Give one, or one for each.")
    given = itertools.cycle(ranges)
    return [None if fixed else next(given) for fixed in is_fixed]


def narrowed(value_range: Range, name: str, ranges: Any) -> Any:
    """Returns the range with the user's in place of its bounds."""
    if ranges is None:
        return value_range
    own = zip(value_range.low, value_range.high, strict=True)
    return value_range.with_bounds(
        given or bounds for given, bounds in zip(given_entries(value_range, name, ranges), own, strict=True)
    )


def by_leaf(value_range: Range, entries: Any) -> list[Any]:
    """Splits an array whose last axis has the entries of `low` and `high`."""
    ends = itertools.accumulate((len(leaf.low) for leaf in value_range.leaves), initial=0)
    return [entries[..., start:end] for start, end in itertools.pairwise(ends)]


def _box_range(space: spaces.Box, takes_image: bool) -> ValueRange:
    if takes_image and space.dtype == np.uint8 and len(space.shape) >= 2:
        return ValueRange(space.shape, _floats(space.low.min()), _floats(space.high.max()), False, "image")
    low, high = (
        np.where(abs(x) > _WIDEST_BOUND, np.copysign(np.inf, x), x) for x in np.array([space.low, space.high], float)
    )
    return ValueRange(space.shape, _floats(low), _floats(high), False)


def _floats(values: Any) -> tuple[float, ...]:
    return tuple(np.ravel(values).astype(float).tolist())
