"""The order of things between a trainer's steps. It is a part of `Trainer`, and so uses its private members."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from traxel.trainer.settings import Budget
from traxel.trainer.storage.background import SaveError

if TYPE_CHECKING:
    from traxel.trainer.trainer import Trainer

logger = logging.getLogger(__name__)


class Wish(NamedTuple):
    """What a trainer wants after a step. The clock has a say, so this may differ between its peers."""

    to_save: bool
    to_snapshot: bool


class Stretch:
    """One trainer on its way to a budget. If it `ends_run`, its last step is evaluated and gets a snapshot.

    Where trainers take turns, `on_turn` is called before each of this one's.
    """

    def __init__(
        self, trainer: "Trainer", budget: Budget, ends_run: bool, on_turn: Callable[[], None] = lambda: None
    ) -> None:
        self.trainer, self._budget, self._ends_run = trainer, budget, ends_run
        self._on_turn = on_turn
        on_turn()
        trainer._require_usable()
        if ends_run:
            trainer._check_budget(budget)
        if not self.is_over:
            trainer._monitor.on_start(trainer, trainer._final_step(budget))
            trainer._write_notes()
            trainer._folder.summaries.rewind()
        elif ends_run and trainer._owes_ending:  # `train_epoch` has brought it this far.
            self._report(ended_epoch=None)
            trainer._start_save(with_snapshot=True)
        else:
            fix = f"{trainer.stop_reason} Change a setting" if trainer.stop_reason else "Raise its budget"
            logger.info("The run is already finished, at step %d. %s to go on.", trainer.step, fix)
        if trainer._folder.needs_repair:
            trainer._start_save()

    @property
    def is_over(self) -> bool:
        return bool(self.trainer.stop_reason) or self._budget.is_spent(self.trainer.step, self.trainer.epoch)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """A step that was cut short leaves a state that must never be saved or trained further."""
        self._on_turn()
        try:
            yield
        except SaveError:
            raise
        except BaseException:
            self.trainer._why_unusable = "failed in mid-step. Call reset to go back to the last checkpoint"
            raise

    def advance(self) -> Wish:
        """Evaluating comes before saving, so that a checkpoint holds all that was logged at its step."""
        trainer = self.trainer
        previous_step, previous_epoch = trainer.step, trainer.epoch
        trainer._has_unsaved_work, trainer._training_has_changed = True, False
        trainer._trained = None
        trainer._advance()
        trainer._trained = trainer._learner
        ended_epoch = trainer.epoch if trainer.epoch > previous_epoch else None
        self._report(ended_epoch)
        plan, is_writing = trainer._plan, trainer._folder.background.is_busy()
        is_named = trainer._is_step_named(trainer.step)
        is_due = plan.note_progress(previous_step, trainer.step, ended_epoch, is_writing, is_named)
        return Wish(
            trainer._wants_save() or is_due,
            self._is_last or plan.is_snapshot_due(previous_step, trainer.step, is_writing),
        )

    def start_save(self, with_snapshot: bool, is_joint: bool) -> None:
        self.trainer._start_save(with_snapshot, is_joint)

    def wait_for_save(self) -> None:
        self.trainer._folder.background.wait()

    def finish_joint_save(self) -> None:
        self.trainer._folder.finish_joint_save()

    def show_progress(self) -> None:
        self.trainer._folder.background.raise_if_failed()
        self.trainer._monitor.on_progress(self.trainer)

    def end(self, is_interrupted: bool) -> None:
        trainer = self.trainer
        trainer._settle()
        trainer._folder.background.wait()
        if is_interrupted:
            saved = " and saved: the same command goes on from there" if trainer._folder.checkpoints else ""
            logger.warning("Stopped at step %d%s.", trainer.step, saved)
        elif self._ends_run:
            trainer._finish()

    def _report(self, ended_epoch: int | None) -> None:
        trainer = self.trainer
        if self._is_last:
            trainer._settle(ends_run=True)
        if trainer._eval_curves and (self._is_last or trainer._is_evaluation_due(ended_epoch)):
            trainer._evaluate_and_log()
            trainer._settle(ends_run=self._is_last)  # The evaluation may have stopped the run.
        trainer._owes_ending = not self._is_last

    @property
    def _is_last(self) -> bool:
        return self.is_over and (self._ends_run or bool(self.trainer.stop_reason))
