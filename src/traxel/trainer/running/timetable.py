"""At which steps a trainer that counts updates evaluates, and keeps a checkpoint."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Annotated, Any

import numpy as np

from traxel.errors import UsageError
from traxel.settings import checks
from traxel.settings.checks import Count, Settings


def check_steps(name: str, value: Any) -> Any:
    if not callable(value) and not isinstance(value, list | tuple | set | range | np.ndarray):
        raise UsageError(f"{name} must be a list of steps or a function of the step, but is {value!r}.")
    if callable(value) or isinstance(value, range):
        return value
    return tuple(sorted(checks.tuple_of(checks.check_count)(name, list(value))))


Steps = Annotated[Collection[int] | Callable[[int], Any] | None, checks.optional(check_steps)]


@dataclasses.dataclass(frozen=True)
class Timetable(Settings):
    """Epochs and evaluation.

    Attributes:
      eval_frequency: The updates in an epoch. Each epoch ends with a report and, unless `eval_at` is set, an
        evaluation.
      eval_at (list[int] | Callable | None): The steps to evaluate at, as a list or a function from the step to a bool.
        The first update is step 1. A run also evaluates at its end.
      checkpoint_at (list[int] | Callable | None): The steps whose checkpoints are never deleted, in the same forms. For
        periodic saves that replace each other, use `save_every_steps`.
    """

    eval_frequency: Count = 100
    eval_at: Steps = None
    checkpoint_at: Steps = None


def includes(steps: Any, step: int) -> bool:
    return bool(steps(step) if callable(steps) else step in (steps or ()))
