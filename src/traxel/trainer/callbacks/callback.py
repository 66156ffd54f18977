"""The hooks that every trainer calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from traxel.trainer.tracking.metrics import Metric


class TrainingStepCallback:
    """Override what you need. Give the trainer an instance, or the class, which it then calls with itself.

    In RL the step hooks come round each epoch, with the count of environment steps so far.

    Attributes:
      loop: The trainer. It has `writer`, `log_summary`, `stop`, `save`, `history` and `state`.
      declared_metrics: Those that this callback logs. Settings such as `checkpoint_highest` may then name them.
    """

    loop: Any
    declared_metrics: Sequence[Metric] = ()

    def __init__(self, loop: Any = None) -> None:
        if loop is not None:
            self.loop = loop

    def on_ready(self) -> None:
        """The trainer is built and no file has been touched. Raise here to refuse the run."""

    def on_run_begin(self, final_step: int) -> None:
        """Training towards `final_step` is about to start. If epochs vary in length, that is a guess."""

    def call_at(self, step: int) -> bool:
        """Whether to call `on_step_begin` and `on_step_end` with this step. The first update is step 1."""
        return True

    def on_step_begin(self, step: int) -> None:
        pass

    def on_step_end(self, step: int) -> None:
        """Comes after the update, and before that step's evaluation and save."""

    def on_part_begin(self, phase: Any) -> None:
        """Comes before each part of a phase: work that takes no step, such as training a world model."""

    def on_part_end(self, phase: Any) -> None:
        """Comes before that part's save. The phase has a `name`, and a `step` that is its own counter."""

    def on_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        """Gets what the trainer's `evaluate` returns."""

    def on_progress(self) -> None:
        """Comes last in every step, for display. It does not wait for the device, so `history` may be behind."""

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


Callback: TypeAlias = TrainingStepCallback | Callable[[Any], TrainingStepCallback]
Callbacks: TypeAlias = Callback | Sequence[Callback] | None
