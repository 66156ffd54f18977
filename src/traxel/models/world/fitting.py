"""What a world model takes from its data before it trains. The last axis has the entries of a range's bounds."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from traxel.models.model import Tree
from traxel.models.world.ranges import Range, ValueRange

_MARGIN = 0.1
_MOST_IMAGES = 256


def range_of(values: Tree, value_range: Range) -> Any:
    """Returns the lowest and the highest, with a margin for what the data has not seen."""

    def extremes(leaf: ValueRange, rows: Any) -> Any:
        low, high = rows.min(axis=0), rows.max(axis=0)
        margin = np.where(high > low, _MARGIN * (high - low), 1)
        return np.stack([low - margin, high + margin]).astype(np.float32)

    return _per_entry(extremes, value_range, values)


def bounds_exceeded(values: Tree, value_range: Range) -> Any:
    """Returns whether the data passes each lower and upper bound, or lies wholly beyond the other."""

    def exceeded(leaf: ValueRange, rows: Any) -> Any:
        is_below, is_above = _outside(leaf, rows)
        return np.stack([is_below.any(axis=0) | is_above.all(axis=0), is_above.any(axis=0) | is_below.all(axis=0)])

    return _per_entry(exceeded, value_range, values)


def shares_outside(values: Tree, value_range: Range) -> Any:
    """Returns the share of the values that lies beyond the bounds, the lowest value, and the highest."""

    def share(leaf: ValueRange, rows: Any) -> Any:
        return np.stack([np.logical_or(*_outside(leaf, rows)).mean(axis=0), rows.min(axis=0), rows.max(axis=0)])

    return _per_entry(share, value_range, values)


def usual_change(before: Tree, after: Tree, value_range: Range) -> Any:
    """Returns the root mean square of the differences, or 1 where nothing changes."""

    def size(leaf: ValueRange, earlier: Any, later: Any) -> Any:
        sizes = np.sqrt(np.mean(np.square(later - earlier, dtype=np.float64), axis=0))
        return np.where(sizes > 0, sizes, 1).astype(np.float32)

    return _per_entry(size, value_range, before, after)


def moments_of(values: Tree, value_range: Range) -> Any:
    """Returns the mean and the standard deviation, which is 1 for a constant."""

    def moments(leaf: ValueRange, rows: Any) -> Any:
        deviation = np.where(np.ptp(rows, axis=0) > 0, rows.std(axis=0, dtype=np.float64), 1)
        return np.stack([rows.mean(axis=0, dtype=np.float64), deviation]).astype(np.float32)

    return _per_entry(moments, value_range, values)


def _per_entry(statistic: Callable[..., Any], value_range: Range, *trees: Tree) -> Any:
    leaves = zip(value_range.leaves, *map(value_range.flatten, trees), strict=True)
    return np.concatenate([statistic(leaf, *(_rows(leaf, x) for x in arrays)) for leaf, *arrays in leaves], axis=-1)


def _rows(leaf: ValueRange, values: Any) -> Any:
    """All pixels of an image share an entry, so a few images tell enough."""
    stride = math.ceil(len(values) / _MOST_IMAGES) if leaf.is_image else 1
    return np.reshape(values[::stride], (-1, len(leaf.low))).astype(np.float32)


def _outside(leaf: ValueRange, rows: Any) -> tuple[Any, Any]:
    return rows < np.array([leaf.low], np.float32), rows > np.array([leaf.high], np.float32)
