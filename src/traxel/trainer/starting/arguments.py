"""All that a trainer was constructed with, by the names that users give it."""

import inspect
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from traxel.settings.constructors import own_settings
from traxel.settings.flat import flat_values
from traxel.trainer.callbacks.callback import TrainingStepCallback
from traxel.trainer.callbacks.monitor import Monitor
from traxel.trainer.settings import RunSettings
from traxel.trainer.starting.changes import Given


class Arguments:
    """Joins a stock trainer's settings, those of every run, the callbacks' and a subclass's own.

    Attributes:
      values: As they were given.
    """

    def __init__(
        self,
        trainer: object,
        settings: Mapping[str, Any],
        defaults: Mapping[str, Any],
        run: RunSettings,
        callbacks: Iterable[TrainingStepCallback],
    ) -> None:
        self._trainer, self._run = trainer, run
        self.values = {"trainer": type(trainer).__name__, **settings, **flat_values(run)}
        self.values["callbacks"] = [callback.settings() for callback in callbacks]
        del self.values["monitor"]
        of_subclass = own_settings(trainer, self.values)
        self.values |= of_subclass
        del self.values["trackers"]  # They are no part of the run, and an address may hold a password.
        signatures = [inspect.signature(kind.__init__) for kind in reversed(type(trainer).__mro__)]  # type: ignore[misc]
        self._defaults = {name: each.default for some in signatures for name, each in some.parameters.items()}
        # A checkpoint that lacks a subclass's own settings is from before they were recorded, so any value is right.
        self._defaults |= {**defaults, **of_subclass}

    def for_start(self, seed: int, init_checkpoint: Path | None, resume_from: Path | None, monitor: Monitor) -> Given:
        """Adds what each `reset` chooses anew, and what the front end calls the settings."""
        trainer = self._trainer
        values = self.values | {
            "random_seed": seed,
            "init_checkpoint": init_checkpoint,
            "init_prefixes": init_checkpoint and self._run.init_prefixes,
            "init_mapping": init_checkpoint and self._run.init_mapping,
            "resume_from": resume_from,
        }
        owners = {"train", "train_rl", *(kind.__name__ for kind in type(trainer).__mro__)}
        return Given(values, self._defaults, monitor.bindings(trainer), monitor.defaults(trainer), owners)
