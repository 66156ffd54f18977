"""The metrics by which a run is judged: those of its evaluation, and those that the user's code declares."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from traxel.errors import UsageError
from traxel.trainer.checkpoints.plan import find_best_curves
from traxel.trainer.settings import SaveSettings
from traxel.trainer.tracking.curves import EVAL, Curve, name_of
from traxel.trainer.tracking.history import History
from traxel.trainer.tracking.metrics import Metric

logger = logging.getLogger(__name__)


class ScoreCurves:
    """Knows them before the first step, so that a setting which names another is refused at once.

    Attributes:
      curves: The mode and tag of each.
      best: Those that choose the best checkpoints.
    """

    def __init__(self, evaluated: Sequence[Curve], declared: Sequence[Metric], saving: SaveSettings) -> None:
        self._declared = {metric.curve: metric for metric in declared}
        self.curves = list(dict.fromkeys([*evaluated, *self._declared]))
        self.best = find_best_curves(saving, self.curves)
        self._by_name = {name_of(curve): curve for curve in self.curves}

    def by_mode(self, measured: Any) -> dict[str, dict[str, Any]]:
        """Sorts what `measure` has returned. A name that is no curve's is a tag in `eval`."""
        if not isinstance(measured, Mapping):
            raise UsageError(f"measure must return a dict of metrics, but returned a {type(measured).__name__}.")
        values: dict[str, dict[str, Any]] = {}
        for name, value in measured.items():
            mode, tag = self._by_name.get(name, (EVAL, name))
            values.setdefault(mode, {})[tag] = value
        return values

    def check(self, mode: str, numbers: Mapping[str, float], step: int, hook: str | None) -> None:
        for tag, value in numbers.items():
            curve = mode, tag
            if curve in self._declared:
                self._declared[curve].check(value, step, "Try a lower learning rate.")
            for label, chosen in self.best.by_label.items():
                if curve == chosen and hook == "on_step_begin":
                    raise UsageError(
                        f"{name_of(curve)} chooses checkpoint_{label}, and the weights that on_step_begin sees are "
                        "never saved. Log it in on_step_end or on_evaluation."
                    )
                if tag == chosen[1] and chosen in self._declared and curve not in self.curves:
                    raise UsageError(
                        f"checkpoint_{label} follows {tag!r} in the mode {chosen[0]!r}, and it is logged in "
                        f"{mode!r}. Declare it as Metric({tag!r}, mode={mode!r}), or declare both."
                    )

    def warn_if_never_logged(self, history: History) -> None:
        for label, curve in self.best.by_label.items():
            if history.modes and history.latest(*curve) is None:
                logger.warning("checkpoint_%s has had no effect: nothing has logged %s yet.", label, name_of(curve))
