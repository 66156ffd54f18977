"""Code that a `Loop` calls between its steps."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from traxel.errors import UsageError
from traxel.settings import checks
from traxel.settings.flat import flat_settings
from traxel.trainer.schedules.control import Plateau
from traxel.trainer.tracking.curves import name_of
from traxel.urls import is_remote


class TrainingStepCallback:
    """Override what you need. Give the loop an instance, or the class, which it then calls with itself.

    Attributes:
      loop: Has `writer`, `log_summary`, `stop`, `save`, `predict` and `state`.
    """

    loop: Any

    def __init__(self, loop: Any = None) -> None:
        if loop is not None:
            self.loop = loop

    def on_ready(self) -> None:
        """The loop is built and no file has been touched. Raise here to refuse the run."""

    def call_at(self, step: int) -> bool:
        """Whether to call `on_step_begin` and `on_step_end` at this step. The first is 1."""
        return True

    def on_step_begin(self, step: int) -> None:
        pass

    def on_step_end(self, step: int) -> None:
        """Comes after the update, and before that step's evaluation and save."""

    def on_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        """Gets what `Loop.evaluate` returns."""

    def on_run_end(self) -> None:
        """Training has paused, for whatever reason."""

    def get_state(self) -> Any:
        """Returns what a resume needs: numbers, text and arrays, in lists, tuples and dicts."""
        return None

    def set_state(self, state: Any) -> None:
        """Gets what `get_state` gave when the checkpoint was taken."""

    def settings(self) -> Any:
        """Returns what the run records of this callback, to report changes on a resume."""
        return type(self).__name__


class EarlyStopping(TrainingStepCallback):
    """Ends the run at the first `Plateau`."""

    @flat_settings
    def __init__(self, loop: Any = None, *, plateau: Plateau) -> None:
        super().__init__(loop)
        self._plateau = plateau

    def on_ready(self) -> None:
        if not self.loop.eval_curves:
            raise UsageError("EarlyStopping follows evaluations, and this run has none. Give it evaluation data.")
        self._curve, _ = self._plateau.curve_among(self.loop.eval_curves)

    def call_at(self, step: int) -> bool:
        return False

    def on_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        n_stalled = self._plateau.progress(self.loop.history, self.loop.eval_curves).n_stalled
        if n_stalled >= self._plateau.patience:
            self.loop.stop(f"{name_of(self._curve)} has not improved in {n_stalled} evaluations.")

    def settings(self) -> Any:
        return {"EarlyStopping": dataclasses.asdict(self._plateau)}


class Profile(TrainingStepCallback):
    """Writes a trace of `n_steps` steps to the run's folder `profile`, for TensorBoard, XProf or Perfetto."""

    def __init__(self, loop: Any = None, *, first_step: int = 10, n_steps: int = 5) -> None:
        super().__init__(loop)
        first_step = checks.check_count("first_step", first_step)
        self._steps = range(first_step, first_step + checks.check_count("n_steps", n_steps))
        self._is_tracing = False

    def call_at(self, step: int) -> bool:
        return step in self._steps

    def on_step_begin(self, step: int) -> None:
        if self.loop.output_dir is None or is_remote(self.loop.output_dir):
            raise UsageError("Profile has nowhere to write. Give the loop a local output_dir.")
        if not self._is_tracing:
            jax.block_until_ready(self.loop.weights)
            jax.profiler.start_trace(self.loop.output_dir / "profile", create_perfetto_trace=True)
            self._is_tracing = True

    def on_step_end(self, step: int) -> None:
        if step == self._steps[-1]:
            jax.block_until_ready(self.loop.weights)
            self.on_run_end()

    def on_run_end(self) -> None:
        if self._is_tracing:
            self._is_tracing = False
            jax.profiler.stop_trace()

    def settings(self) -> Any:
        return {"Profile": [self._steps[0], self._steps[-1]]}
