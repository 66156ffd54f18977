"""Builds a trainer's callbacks, calls their hooks, and knows which hook is running."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from traxel.errors import UsageError
from traxel.trainer.callbacks.callback import Callbacks, TrainingStepCallback
from traxel.trainer.callbacks.early_stopping import EarlyStopping

Result = TypeVar("Result")

_BETWEEN_STEPS = (None, "on_run_begin", "on_progress", "on_run_end")


class CallbackList:
    """Holds the callbacks of one trainer.

    Attributes:
      named: The user's, by their class and a count, so that they can be added, dropped and reordered on a resume.
      hook: The one that is running, if any. The trainer's own `train_step` and `measure` count as hooks.
    """

    def __init__(self, trainer: object) -> None:
        self.named: dict[str, TrainingStepCallback] = {}
        self.hook: str | None = None
        self._trainer = trainer
        self._all: list[TrainingStepCallback] = []

    def add_users(self, given: Callbacks) -> None:
        counts: collections.Counter[str] = collections.Counter()
        for each in given if isinstance(given, list | tuple) else [] if given is None else [given]:
            is_maker = callable(each) and not isinstance(each, TrainingStepCallback)
            callback = self.run("__init__", each, self._trainer) if is_maker else each  # type: ignore[arg-type]
            if not isinstance(callback, TrainingStepCallback):
                raise UsageError(f"Each of callbacks must be a TrainingStepCallback or its class, but one is {each!r}.")
            kind = type(callback).__name__
            self.named[f"{kind}/{counts[kind]}"] = callback
            counts[kind] += 1
        self.add(self.named.values())

    def add_defaults(self, defaults: Iterable[TrainingStepCallback]) -> list[TrainingStepCallback]:
        """Returns those that it added: each of a class that the list did not have.

        They go first, so that the user's see what they log.
        """
        added: list[TrainingStepCallback] = []
        for default in defaults:
            if not any(isinstance(each, type(default)) for each in [*self._all, *added]):
                default.loop = self._trainer
                added.append(default)
        self._all[:0] = added
        return added

    def add(self, callbacks: Iterable[TrainingStepCallback]) -> None:
        for callback in callbacks:
            callback.loop = self._trainer
            self._all.append(callback)

    def check_are_not_shared(self) -> None:
        for callback in self._all:
            if callback.loop is not self._trainer:
                name = type(callback).__name__
                raise UsageError(
                    f"This trainer's {name} has been given to another trainer since, and can serve only one. "
                    f"Give each its own, or give the class: callbacks=[{name}], or functools.partial({name}, ...)."
                )

    def due_at(self, step: int) -> list[TrainingStepCallback]:
        return [callback for callback in self._all if callback.call_at(step)]

    def with_early_stopping_last(self) -> list[TrainingStepCallback]:
        """So that it sees what the others log of the same evaluation, wherever it is listed."""
        return sorted(self._all, key=lambda callback: isinstance(callback, EarlyStopping))

    def call(self, hook: str, *arguments: Any, among: Sequence[TrainingStepCallback] | None = None) -> None:
        for callback in self._all if among is None else among:
            self.run(hook, getattr(callback, hook), *arguments)

    def run(self, hook: str, function: Callable[..., Result], *arguments: Any) -> Result:
        outer, self.hook = self.hook, hook
        try:
            return function(*arguments)
        finally:
            self.hook = outer

    @property
    def is_between_steps(self) -> bool:
        """Whether the running hook, if any, sees a state that can be saved."""
        return self.hook in _BETWEEN_STEPS

    def refuse_inside_hook(self, method: str, fix: str = "Call it between runs.") -> None:
        if self.hook:
            raise UsageError(f"{self.hook} cannot call {method}. {fix}")
