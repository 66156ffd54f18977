"""What a front end, such as the binaries, tells a trainer and is told."""

from collections.abc import Callable, Collection
from typing import Any

from traxel.settings.documentation import documented_methods
from traxel.trainer.callbacks.callback import TrainingStepCallback

_HOOK_ARGUMENTS = """
Args:
  trainer (Trainer): The trainer that the front end runs.
"""


@documented_methods(_HOOK_ARGUMENTS)
class Monitor:
    """A front end, such as the one with which the `traxel` command checks its config and draws its progress bar.

    Unlike a callback it is no part of the run: it has no state, and a checkpoint does not record it.

    Attributes:
      worker_setup (Callable | None): A function that is pickled and called first in each environment worker, to repeat
        the front end's set-up.
    """

    worker_setup: Callable[[], object] | None = None

    def on_ready(self, trainer: Any) -> None:
        """The trainer is built and no file has been touched. Raise here to refuse the run."""

    def bindings(self, trainer: Any) -> dict[str, str]:
        """Returns the front end's names and values for the settings, to word changes on resume."""
        return {}

    def defaults(self, trainer: Any) -> Collection[str]:
        """Returns the names among `bindings` that the user did not bind. One that a checkpoint lacks is no change."""
        return ()

    def train(self, trainer: Any, steps: int | None, n_epochs: int | None) -> None:
        """Runs and closes the trainer that `train` or `train_rl` has built.

        Args:
          steps: The total of steps, or None.
          n_epochs: The total of epochs, or None.
        """
        with trainer:
            trainer.run_until(steps, n_epochs)

    def on_start(self, trainer: Any, final_step: int) -> None:
        """Is called when training is about to start.

        Args:
          final_step: The step at which it is to end.
        """

    def on_progress(self, trainer: Any) -> None:
        """Called after each update or RL epoch, so it should be quick."""


class MonitorCallback(TrainingStepCallback):
    """The callback through which a monitor follows its run."""

    def __init__(self, monitor: Monitor) -> None:
        super().__init__()
        self._monitor = monitor

    def on_ready(self) -> None:
        self._monitor.on_ready(self.loop)

    def on_run_begin(self, final_step: int) -> None:
        self._monitor.on_start(self.loop, final_step)

    def call_at(self, step: int) -> bool:
        return False

    def on_progress(self) -> None:
        self._monitor.on_progress(self.loop)
