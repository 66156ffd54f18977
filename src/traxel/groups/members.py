"""The runs of a group or a study, as a front end opens them."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any, Protocol, Self

from traxel import imports
from traxel.errors import UsageError
from traxel.groups.grid import Point
from traxel.trainer import Trainer
from traxel.trainer.running.together import run_together
from traxel.trainer.running.train_loop import TrainLoop
from traxel.trainer.settings import Budget

FOLDERS_OF_EACH_RUN = ("snapshot_dir", "trajectory_dump_dir")


@dataclasses.dataclass(frozen=True)
class Member:
    """An open run. `on_turn` is called before its trainer does anything, and `pause` is its train loop's."""

    trainer: Trainer
    budget: Budget
    on_turn: Callable[[], None] = lambda: None
    hide_progress: Callable[[], None] = lambda: None
    end_progress: Callable[[], None] = lambda: None
    pause: Budget | None = None

    def train_loop(self) -> TrainLoop:
        loop = self.trainer.train_loop(self.budget)
        loop.on_turn, loop.pause = self.on_turn, self.pause
        return loop

    def train(self) -> None:
        if self.pause:
            run_together([self.train_loop()])
        else:
            self.trainer.run_until(self.budget.steps, self.budget.n_epochs)

    def discard(self) -> None:
        """Closes it as one that was refused, which saves nothing."""
        self.__exit__(UsageError, UsageError("It was not to be trained."), None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        try:
            self.end_progress()
        finally:
            self.trainer.__exit__(*exception)


class Maker(Protocol):
    """A front end's way to open runs.

    Attributes:
      seeds_share_a_trace: Whether a point's seeds are sure to differ in nothing else.
    """

    seeds_share_a_trace: bool

    def make(self, name: str, point: Point, seed: int) -> Member:
        """Opens the run whose folder, inside that of the group or study, is `name`."""


@contextlib.contextmanager
def quietly(level: int) -> Iterator[None]:
    """Holds back Traxel's messages below this level, but for the announcements of imports, which come only once."""
    root = logging.getLogger("traxel")
    before = root.level, imports.logger.level
    imports.logger.setLevel(imports.logger.getEffectiveLevel())
    root.setLevel(max(level, root.getEffectiveLevel()))
    try:
        yield
    finally:
        root.setLevel(before[0])
        imports.logger.setLevel(before[1])
