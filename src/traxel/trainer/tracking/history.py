"""The curves of a run."""

import array
import bisect
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

import numpy as np

from traxel.settings.documentation import documented_methods

Summary = TypeVar("Summary")

_CURVE_ARGUMENTS = """
Args:
  mode: The curve's subfolder, such as 'train' or 'eval'.
  tag: The curve's name, such as 'metrics/loss'.
"""


@documented_methods(_CURVE_ARGUMENTS)
class History:
    """Every metric that a run logged, by mode (`train`, `eval`, ...) and tag. Timings are left out."""

    def __init__(self) -> None:
        self._curves: dict[str, dict[str, tuple[array.array[int], array.array[float]]]] = {}
        self._folds: dict[object, tuple[int, Any]] = {}

    def append(self, mode: str, tag: str, step: int, value: float) -> None:
        """Adds a point to a curve.

        Args:
          step: The point's place on the x axis.
          value: The point's value.
        """
        curves = self._curves.setdefault(mode, {})
        if tag not in curves:
            curves[tag] = array.array("q"), array.array("d")
        steps, values = curves[tag]
        steps.append(step)
        values.append(value)

    def get(self, mode: str, tag: str) -> list[tuple[int, float]]:
        """Returns the (step, value) pairs, oldest first; none for an unknown tag."""
        return list(zip(*self._curves.get(mode, {}).get(tag, ()), strict=True))

    def fold(
        self, mode: str, tag: str, update: Callable[[Summary, float], Summary], first: Summary, first_step: int = 0
    ) -> Summary:
        """Reduces a curve's values to one result. It remembers how far it got, so a call costs only what is new.

        Args:
          update: A function of the result so far and the next value, which returns the new result.
          first (any): The result before any value.
          first_step: Points before this step are left out.
        """
        steps, values = self._curves.get(mode, {}).get(tag, ((), ()))
        key = mode, tag, update, first_step
        n_seen, summary = self._folds.get(key, (0, first))
        n_seen = max(n_seen, bisect.bisect_left(steps, first_step))
        summary = functools.reduce(update, values[n_seen:], summary)
        self._folds[key] = len(values), summary
        return summary

    def by_step(self, mode: str) -> dict[int, dict[str, float]]:
        """Returns the values of all a mode's tags at each step, oldest first."""
        values: dict[int, dict[str, float]] = {}
        for tag in self.metrics_for_mode(mode):
            for step, value in self.get(mode, tag):
                values.setdefault(step, {})[tag] = value
        return dict(sorted(values.items()))

    def latest(self, mode: str, tag: str) -> tuple[int, float] | None:
        """Returns a curve's last (step, value) pair, or None if it has none."""
        steps, values = self._curves.get(mode, {}).get(tag, ((), ()))
        return (steps[-1], values[-1]) if steps and values else None

    @property
    def modes(self) -> list[str]:
        """The modes in which something has been logged."""
        return sorted(self._curves)

    def metrics_for_mode(self, mode: str) -> list[str]:
        """Returns the tags that have been logged in a mode."""
        return sorted(self._curves.get(mode, {}))

    def to_dict(self, n_skipped: Mapping[tuple[str, ...], int] | None = None) -> dict[str, Any]:
        """Returns `{mode: {tag: {"steps": array, "values": array}}}`, without each curve's first `n_skipped`."""
        stored: dict[str, Any] = {mode: {} for mode in self.modes}
        for mode, curves in self._curves.items():
            for tag, (steps, values) in sorted(curves.items()):
                rest = slice((n_skipped or {}).get((mode, tag), 0), None)
                stored[mode][tag] = {"steps": np.array(steps[rest], np.int64), "values": np.array(values[rest])}
        return stored

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        history = cls()
        for mode, curves in stored.items():
            history._curves[mode] = {
                tag: (
                    array.array("q", curve["steps"].tolist()),
                    array.array("d", curve["values"].tolist()),
                )
                for tag, curve in curves.items()
            }
        return history
