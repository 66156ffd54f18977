"""The hooks that every trainer calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from traxel.settings.documentation import documented_methods
from traxel.trainer.tracking.metrics import Metric

_HOOK_ARGUMENTS = """
Args:
  step: The number of the update, from 1. In RL it is the count of environment steps so far.
  phase (Phase): It has a `name`, and a `step` that is its own counter.
"""


@documented_methods(_HOOK_ARGUMENTS)
class TrainingStepCallback:
    """Code that a trainer calls between steps. Subclass it, and override the hooks that you need.

    In RL the step hooks come before and after each epoch.

    Args:
      loop (Trainer | None): The trainer, which hooks reach as `self.loop`. The trainer sets it, so leave it out.

    Attributes:
      declared_metrics (list[Metric]): The metrics that this callback logs. Settings such as `checkpoint_highest` can
        then name them.
    """

    loop: Any
    declared_metrics: Sequence[Metric] = ()

    def __init__(self, loop: Any = None) -> None:
        if loop is not None:
            self.loop = loop

    def on_ready(self) -> None:
        """Is called once, when the trainer is built and no file has been touched. Raise here to refuse the run."""

    def on_run_begin(self, final_step: int) -> None:
        """Is called whenever training starts or resumes.

        Args:
          final_step: The step at which it is to end. If epochs vary in length, this is an estimate.
        """

    def call_at(self, step: int) -> bool:
        """Returns whether `on_step_begin` and `on_step_end` are called at this step. By default they always are."""
        return True

    def on_step_begin(self, step: int) -> None:
        """Is called before an update, if `call_at(step)` is true."""
        pass

    def on_step_end(self, step: int) -> None:
        """Is called after an update, if `call_at(step)` is true, and before that step's evaluation and save."""

    def on_part_begin(self, phase: Any) -> None:
        """Is called before each part of a phase: work that takes no real step, such as training a world model."""

    def on_part_end(self, phase: Any) -> None:
        """Is called after each part of a phase, before its save."""

    def on_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        """Is called after each evaluation.

        Args:
          metrics: The results by tag, as the trainer's `evaluate` returns them.
        """

    def on_progress(self) -> None:
        """Is called last in every step, for a display. It does not wait for the device, so `history` may lag."""

    def on_run_end(self) -> None:
        """Is called whenever training ends or pauses, for any reason."""

    def get_state(self) -> Any:
        """Returns what a resume needs: numbers, text and arrays, in lists, tuples and dicts."""
        return None

    def set_state(self, state: Any) -> None:
        """Restores the callback on a resume.

        Args:
          state (data): What `get_state` returned when the checkpoint was saved.
        """

    def settings(self) -> Any:
        """Returns what the run records of this callback, to report changes on a resume."""
        return type(self).__name__


Callback: TypeAlias = TrainingStepCallback | Callable[[Any], TrainingStepCallback]
Callbacks: TypeAlias = Callback | Sequence[Callback] | None
