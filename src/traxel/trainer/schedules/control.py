"""Settings that follow the run's own evaluations."""

import dataclasses
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from traxel.errors import UsageError
from traxel.settings import checks, signatures
from traxel.settings.checks import Count, Fraction, Settings
from traxel.settings.documentation import documented
from traxel.settings.flat import flat_settings, typed_as
from traxel.trainer.schedules.scheduled import Clock, Controlled, Schedule
from traxel.trainer.tracking.curves import Curve, choose_score, evaluated_curves
from traxel.trainer.tracking.history import History
from traxel.trainer.tracking.metrics import Metric
from traxel.trainer.tracking.stock_metrics import control_factor
from traxel.trainer.tracking.summaries import Summaries

logger = logging.getLogger(__name__)

_MOST_ITEMS_SEARCHED = 100  # A longer list is data.


class Progress(NamedTuple):
    """The best score so far, the evaluations since the last gain, and the plateaus in all."""

    best: float = -math.inf
    n_stalled: int = 0
    n_plateaus: int = 0


@dataclasses.dataclass(frozen=True)
class Plateau(Settings):
    """The plateau.

    It says when a metric has stopped improving.

    Attributes:
      highest: The evaluation metric to watch, if higher is better. With neither this nor `lowest`, it watches the
        return in RL, and otherwise the first evaluation task's loss.
      lowest: The evaluation metric to watch, if lower is better.
      patience: How many evaluations in a row without an improvement make a plateau.
      min_improvement: The least change that counts as an improvement, as a fraction of the best value so far.
    """

    highest: str | None = None
    lowest: str | None = None
    patience: Count = 5
    min_improvement: Fraction = 0.001

    def curve_among(self, curves: Sequence[Curve]) -> tuple[Curve, bool]:
        """Also returns whether it is best when high."""
        return choose_score(self.highest, self.lowest, curves)

    def progress(self, history: History, curves: Sequence[Curve]) -> Progress:
        curve, is_high = self.curve_among(curves)
        # What the start scored is no evaluation of training.
        return history.fold(*curve, self._after if is_high else self._after_negated, Progress(), first_step=1)

    def _after(self, progress: Progress, score: float) -> Progress:
        best, n_stalled = progress.best, progress.n_stalled + 1
        if score > (best + self.min_improvement * abs(best) if math.isfinite(best) else best):
            return Progress(score, 0, progress.n_plateaus)
        return Progress(best, n_stalled, progress.n_plateaus + (n_stalled % self.patience == 0))

    def _after_negated(self, progress: Progress, loss: float) -> Progress:
        return self._after(progress, -loss)


@dataclasses.dataclass(frozen=True)
class _Reduction(Settings):
    """The reduction.

    Attributes:
      factor: What the value is multiplied by at each plateau.
      min_factor: The floor for the product of all these factors.
    """

    plateau: Plateau
    factor: Fraction = 0.5
    min_factor: Fraction = 0.0

    def __call__(self, history: History, curves: Sequence[Curve] = ()) -> float:
        n_plateaus = self.plateau.progress(history, curves or evaluated_curves(history)).n_plateaus
        return max(self.factor**n_plateaus, self.min_factor)


@documented()
@typed_as(signatures.reduce_on_plateau)
@flat_settings
def reduce_on_plateau(value: float | Schedule, *, reduction: _Reduction) -> Controlled:
    """Returns a schedule that lowers a value, such as the learning rate, whenever a metric stops improving.

    Args:
      value (float | schedule): The number or schedule to scale.
    """
    return Controlled(value, reduction)


class Controls:
    """The `Controlled` among a trainer's settings and attributes. Their factors are curves, and so are saved."""

    def __init__(
        self, settings: Mapping[str, Any], attributes: Mapping[str, Any], eval_curves: Sequence[Curve]
    ) -> None:
        self._eval_curves = eval_curves
        self._settings = dict(_controlled_in(settings))
        known = list(self._settings.values())
        self._settings |= {name: each for name, each in _controlled_in(attributes) if each not in known}
        self._metrics = {name: control_factor(name) for name in self._settings}
        for name, setting in self._settings.items():
            if not eval_curves:
                raise UsageError(f"{name} follows evaluations, and this run has none. Turn evaluation on.")
            if isinstance(setting.control, _Reduction):
                setting.control.plateau.curve_among(eval_curves)

    @property
    def metrics(self) -> list[Metric]:
        return list(self._metrics.values())

    def clock(self, step: int, history: History) -> Clock:
        factors = {
            setting.key: np.float32(_factor(self._metrics[name], history)) for name, setting in self._settings.items()
        }
        return Clock(np.float32(step), factors)

    def update(self, step: int, summaries: Summaries) -> None:
        for name, setting in self._settings.items() if step else ():
            metric = self._metrics[name]
            old = _factor(metric, summaries.history)
            control, history = setting.control, summaries.history
            factor = control(history, self._eval_curves) if isinstance(control, _Reduction) else control(history)
            new = checks.number(0)(f"The factor that controls {name}", factor)
            summaries.log(metric.mode, step, {metric.tag: new})
            if new != old:
                logger.info("At step %d, %s goes to %.4g times its set value.", step, name, new)


def _controlled_in(values: Mapping[Any, Any], prefix: str = "", depth: int = 2) -> Iterator[tuple[str, Controlled]]:
    for name, value in values.items():
        if isinstance(value, Controlled):
            yield f"{prefix}{name}", value
        elif depth and isinstance(value, dict | list | tuple) and len(value) <= _MOST_ITEMS_SEARCHED:
            items = value if isinstance(value, dict) else dict(enumerate(value))
            yield from _controlled_in(items, f"{prefix}{name}/", depth - 1)


def _factor(metric: Metric, history: History) -> float:
    return (history.latest(*metric.curve) or (0, 1.0))[1]
