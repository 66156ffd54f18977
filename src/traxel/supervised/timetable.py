"""What a `Loop` does at which step."""

import dataclasses

from traxel.errors import UsageError
from traxel.settings.checks import OptionalCount, OptionalFunction
from traxel.trainer.running.timetable import Timetable


@dataclasses.dataclass(frozen=True)
class TaskTimetable(Timetable):
    """Epochs, evaluation and tasks.

    Attributes:
      which_task (Callable | None): Maps a step to the index of the task that it trains. None takes the tasks in turn.
      train_sample_size: Each evaluation also measures this many training examples: always the same, and without
        augmentation.
    """

    which_task: OptionalFunction = None
    train_sample_size: OptionalCount = None

    def task_at(self, step: int, n_tasks: int) -> int:
        index = self.which_task(step) if self.which_task else step % n_tasks
        if index not in range(n_tasks):
            raise UsageError(f"which_task gives {index!r} at step {step}. Give an index from 0 to {n_tasks - 1}.")
        return int(index)
