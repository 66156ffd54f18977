"""Stops a run that no longer improves."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from traxel.errors import UsageError
from traxel.settings import signatures
from traxel.settings.documentation import documented
from traxel.settings.flat import flat_settings, typed_as
from traxel.trainer.callbacks.callback import TrainingStepCallback
from traxel.trainer.schedules.control import Plateau
from traxel.trainer.tracking.curves import name_of


@documented()
class EarlyStopping(TrainingStepCallback):
    """A callback that ends the run once an evaluation metric stops improving."""

    @typed_as(signatures.EarlyStopping)
    @flat_settings
    def __init__(self, loop: Any = None, *, plateau: Plateau) -> None:
        super().__init__(loop)
        self._plateau = plateau

    def on_ready(self) -> None:
        if not self.loop.eval_curves:
            raise UsageError(
                "EarlyStopping follows evaluations, and this run has none. Give it evaluation data or episodes."
            )
        self.curve, _ = self._plateau.curve_among(self.loop.eval_curves)

    def call_at(self, step: int) -> bool:
        return False

    def on_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        n_stalled = self._plateau.progress(self.loop.history, self.loop.eval_curves).n_stalled
        if n_stalled >= self._plateau.patience:
            self.loop.stop(f"{name_of(self.curve)} has not improved in {n_stalled} evaluations.")

    def settings(self) -> Any:
        return {"EarlyStopping": dataclasses.asdict(self._plateau)}
