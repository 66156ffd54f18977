"""What a `Loop` does at which step."""

import dataclasses
from typing import Annotated, Any

import numpy as np

from traxel.errors import UsageError
from traxel.settings import checks
from traxel.settings.checks import Count, OptionalCount, Settings


def check_steps(name: str, value: Any) -> Any:
    if not callable(value) and not isinstance(value, list | tuple | set | range | np.ndarray):
        raise UsageError(f"{name} must be a list of steps or a function of the step, but is {value!r}.")
    if callable(value) or isinstance(value, range):
        return value
    return tuple(sorted(checks.tuple_of(checks.check_count)(name, list(value))))


Steps = Annotated[Any, checks.optional(check_steps)]


@dataclasses.dataclass(frozen=True)
class Timetable(Settings):
    """Steps count from 1.

    Attributes:
      eval_frequency: The steps in an epoch. Each epoch ends with a report and, unless `eval_at` is set, an evaluation.
      eval_at: The steps to evaluate at, as a list or a predicate. A run also evaluates at its end.
      checkpoint_at: The same for checkpoints that stay for good, beside the saves that `SaveSettings` make due.
      which_task: Maps a step to the index of its task. By default that is the step modulo their number.
      train_sample_size: Each evaluation also measures this many training examples, always the same.
    """

    eval_frequency: Count = 100
    eval_at: Steps = None
    checkpoint_at: Steps = None
    which_task: checks.OptionalFunction = None
    train_sample_size: OptionalCount = None

    def task_at(self, step: int, n_tasks: int) -> int:
        index = self.which_task(step) if self.which_task else step % n_tasks
        if index not in range(n_tasks):
            raise UsageError(f"which_task gives {index!r} at step {step}. Give an index from 0 to {n_tasks - 1}.")
        return int(index)


def includes(steps: Any, step: int) -> bool:
    return bool(steps(step) if callable(steps) else step in (steps or ()))
