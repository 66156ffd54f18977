"""Traces some steps with JAX's profiler."""

from typing import Any

import jax

from traxel.errors import UsageError
from traxel.settings import checks
from traxel.settings.documentation import documented
from traxel.trainer.callbacks.callback import TrainingStepCallback
from traxel.urls import is_remote


@documented()
class Profile(TrainingStepCallback):
    """A callback that writes a trace to the run's folder `profile`, for Perfetto or TensorBoard's XProf plugin.

    Args:
      first_step: The step at which the trace begins. In RL it begins with the first epoch from there.
      n_steps: How many steps to trace. RL traces whole epochs, until so many steps have passed.
    """

    def __init__(self, loop: Any = None, *, first_step: int = 10, n_steps: int = 5) -> None:
        super().__init__(loop)
        self._first_step = checks.check_count("first_step", first_step)
        self._last_step = self._first_step + checks.check_count("n_steps", n_steps) - 1
        self._is_pending = self._is_tracing = False

    def on_run_begin(self, final_step: int) -> None:
        self._is_pending = self.loop.step < self._last_step

    def call_at(self, step: int) -> bool:
        return self._is_pending and step >= self._first_step

    def on_step_begin(self, step: int) -> None:
        if self.loop.output_dir is None or is_remote(self.loop.output_dir):
            raise UsageError("Profile has nowhere to write. Give the trainer a local output_dir.")
        if not self._is_tracing:
            jax.block_until_ready(self.loop.learner)
            jax.profiler.start_trace(self.loop.output_dir / "profile", create_perfetto_trace=True)
            self._is_tracing = True

    def on_step_end(self, step: int) -> None:
        if self._is_tracing and step >= self._last_step:
            jax.block_until_ready(self.loop.learner)
            self.on_run_end()

    def on_run_end(self) -> None:
        self._is_pending = False
        if self._is_tracing:
            self._is_tracing = False
            jax.profiler.stop_trace()

    def settings(self) -> Any:
        return {"Profile": [self._first_step, self._last_step]}
