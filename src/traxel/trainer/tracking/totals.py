"""Reduces the metrics that train steps return to one point in an epoch."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from traxel.errors import UsageError
from traxel.trainer.named_arrays import NamedArrays
from traxel.trainer.tracking.metrics import DeclaredMetrics, Metric, of_training

_MOST_STEPS_UNFETCHED = 1024


class Totals:
    """Fetches values only when asked, so that no step waits for the device. When that is does not show in the sums."""

    def __init__(self, declared: Sequence[Metric]) -> None:
        self._declared = DeclaredMetrics(of_training(declared))
        self._unfetched: list[tuple[int, Mapping[str, Any]]] = []
        self._by_tag: NamedArrays = {}  # The sum, the count and the last value.

    def restore(self, saved: NamedArrays) -> None:
        self._unfetched, self._by_tag = [], dict(saved)

    def add(self, step: int, metrics: Mapping[str, Any] | None, learner: Any) -> None:
        if metrics is not None and not isinstance(metrics, Mapping):
            raise UsageError(f"train_step must return a dict of metrics, but returned a {type(metrics).__name__}.")
        if metrics:
            donated = set(map(id, jax.tree.leaves(learner)))  # The next step may reuse their memory.
            kept = {tag: copy.copy(value) if id(value) in donated else value for tag, value in metrics.items()}
            self._unfetched.append((step, kept))
        if len(self._unfetched) >= _MOST_STEPS_UNFETCHED:
            self.fetch()

    def fetch(self) -> None:
        """Raises for the first value that is not finite and must be."""
        unfetched, self._unfetched = self._unfetched, []
        for step, metrics in jax.device_get(unfetched) if unfetched else ():
            for tag, value in metrics.items():
                number = _one_number(tag, value)
                self._declared[tag].check(number, int(step), "Try a lower learning rate.")
                total, count, _ = self._by_tag.get(tag, (0, 0, 0))
                self._by_tag[tag] = np.array([total + number, count + 1, number], np.float64)

    def points(self) -> dict[str, dict[str, float]]:
        """Returns the epoch's so far, by mode and tag."""
        self.fetch()
        points: dict[str, dict[str, float]] = {}
        for tag, (total, count, last) in sorted(self._by_tag.items()):
            metric = self._declared[tag]
            value = {"mean": total / count, "sum": total, "last": last}[metric.reduction]
            points.setdefault(metric.mode, {})[tag] = float(value)
        return points

    def clear(self) -> None:
        self._by_tag = {}

    def state(self) -> NamedArrays:
        self.fetch()
        return dict(self._by_tag)


def _one_number(tag: str, value: Any) -> float:
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind in "OSU":
        raise UsageError(
            f"train_step's metric {tag!r} must be one number, but is {array.dtype}{list(array.shape)}. "
            "Reduce it, or write it with the trainer's writer."
        )
    return float(array.item())
