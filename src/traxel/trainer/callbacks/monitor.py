"""How a front end follows a run."""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from traxel.trainer.trainer import Trainer


class Monitor:
    """A front end's hooks into a run. The binaries check their config and draw their progress bar here.

    Attributes:
      worker_setup: Is pickled and called first in each environment worker, to repeat the front end's set-up.
    """

    worker_setup: Callable[[], object] | None = None

    def on_ready(self, trainer: "Trainer") -> None:
        """The trainer is built and no file has been touched. Raise here to refuse the run."""

    def bindings(self, trainer: "Trainer") -> dict[str, str]:
        """Returns the front end's names and values for the settings, to word changes on resume."""
        return {}

    def defaults(self, trainer: "Trainer") -> Collection[str]:
        """Returns the names among `bindings` that the user did not bind. One that a checkpoint lacks is no change."""
        return ()

    def train(self, trainer: "Trainer", steps: int | None, n_epochs: int | None) -> None:
        """`train` and `train_rl` hand over the trainer that they have built, to be run and closed."""
        with trainer:
            trainer.run_until(steps, n_epochs)

    def on_start(self, trainer: "Trainer", final_step: int) -> None:
        """Training towards `final_step` is about to start."""

    def on_progress(self, trainer: "Trainer") -> None:
        """Called after each update or RL epoch, so it should be quick."""
