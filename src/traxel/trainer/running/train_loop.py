"""The order of things between a trainer's steps. It reaches the trainer by its public methods alone."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from traxel.errors import UsageError
from traxel.trainer.callbacks.callback_list import CallbackList
from traxel.trainer.distributed import hosts
from traxel.trainer.run import Run
from traxel.trainer.running.stepping import Stepping, Trainable
from traxel.trainer.schedules.decay_watch import DecayWatch
from traxel.trainer.schedules.scheduled import Clock
from traxel.trainer.settings import Budget
from traxel.trainer.starting.provenance import Provenance
from traxel.trainer.storage.background import SaveError
from traxel.trainer.tracking.curves import Curve

logger = logging.getLogger(__name__)


class SaveRequest(NamedTuple):
    """How the train loop wants a save made. The defaults are those of the user's own call."""

    with_snapshot: bool = False
    is_joint: bool = False
    waits: bool = True


class Parts(NamedTuple):
    """What a trainer lends its train loop.

    Attributes:
      clock: Returns the clock of the next step.
      evaluated_step: The latest that has an evaluation.
      is_warm_start: Whether the run began from other weights, so that step 0 is evaluated.
      runs_user_code: Whether anything might stop or save on one host alone.
      prefers_whole_epochs: An override of `train_epoch` would begin again on a resume in mid-epoch, so the clock and
        signals wait for the epoch's end.
      measure: Evaluates, and neither logs the result nor tells anyone.
      finish: Writes results, once the run has reached its budget and is saved.
      attach: Tells the trainer which train loop is running it, if any.
    """

    trainer: Trainable
    run: Run
    provenance: Provenance
    callbacks: CallbackList
    stepping: Stepping
    watches: Sequence[DecayWatch]
    clock: Callable[[], Clock]
    evaluated_step: int | None
    is_warm_start: bool
    runs_user_code: bool
    prefers_whole_epochs: bool
    measure: Callable[[], dict[Curve, Any]]
    finish: Callable[[], None]
    attach: Callable[["TrainLoop | None"], None]


class Interrupted(BaseException):
    """Leaves `train_epoch`, and any override of it, once a signal in mid-epoch has had its save."""


class TrainLoop:
    """One trainer on its way to a budget, where it is evaluated and gets a snapshot; or through `one_epoch` alone.

    A step is the update, its evaluation and then its save, so that a checkpoint holds all that was logged at its step.
    The save of an epoch's last step waits for `train_epoch` to return, so that it also holds what an override did.
    Phases run between the calls of `train_epoch`, in parts that can each be saved.

    Attributes:
      on_turn: Where trainers take turns, it is called before each of this one's.
      pause: Where it only saves and returns, as on a signal. The run goes on from there as if it had never paused.
      is_in_step: While it is, the trainer's state cannot be saved.
    """

    def __init__(self, parts: Parts, budget: Budget, one_epoch: Callable[[], object] | None = None) -> None:
        self.trainer, self.clock, self.start_timing = parts.trainer, parts.clock, parts.stepping.start_timing
        self.on_turn: Callable[[], None] = _do_nothing
        self.pause: Budget | None = None
        self.is_in_step = False
        self._parts, self._budget, self._one_epoch = parts, budget, one_epoch
        self._run, self._checkpoints, self._callbacks = parts.run, parts.run.checkpoints, parts.callbacks
        self._end_step_alone: Callable[[], None] = _do_nothing
        self._request: SaveRequest | None = None
        self._evaluated_step = parts.evaluated_step
        self._has_unended_step = self._is_in_one_epoch = False

    @property
    def is_over(self) -> bool:
        return self._has_ended or self._is_paused

    @property
    def can_be_interrupted(self) -> bool:
        return not self._is_in_override or self.is_over

    @property
    def wants_save(self) -> bool:
        return self._checkpoints.plan.is_due

    @property
    def wants_snapshot(self) -> bool:
        return self._checkpoints.plan.is_snapshot_due

    def check_budget(self) -> None:
        """Refuses, before anything is written, to end a run with a result that is not what its settings say."""
        step, provenance = self.trainer.step, self._parts.provenance
        if self._has_ended:
            provenance.refuse_untrained_changes(step)
            return
        final_step = min(self._parts.stepping.final_step(self._budget), self._budget.steps or sys.maxsize)
        _, n_done, n_planned = self._parts.stepping.pretraining
        is_begun = final_step == provenance.budget_step
        for watch in self._parts.watches:
            watch.check(n_done + step, n_planned + final_step, provenance.bindings, is_begun)
        provenance.budget_step = final_step

    @contextlib.contextmanager
    def running(self, end_step_alone: Callable[[], None]) -> Iterator[None]:
        """Takes what ends a step in mid-epoch: it saves if that is due, and may raise `Interrupted`."""
        self.on_turn()
        self._callbacks.check_are_not_shared()
        self._end_step_alone = end_step_alone
        self._parts.attach(self)
        self._parts.stepping.compile_meter.resume()
        try:
            self._announce()
            yield
        finally:
            self._parts.stepping.compile_meter.pause()
            self._parts.attach(None)
            self.on_turn()
            self._callbacks.call("on_run_end")

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """A step that was cut short leaves a state that must never be saved or trained further."""
        self.on_turn()
        try:
            yield
        except (SaveError, Interrupted):
            raise
        except BaseException:
            self._run.why_unusable = "failed in mid-step. Call reset to go back to the last checkpoint"
            raise

    def begin(self) -> None:
        self._agree_on_stopping()
        is_at_step_zero = not (self.trainer.step or self._is_pretraining)
        if self._parts.is_warm_start and is_at_step_zero and self._evaluated_step is None and not self.is_over:
            self._run.owes_ending = True
            self._conclude_step(should_evaluate=True)
        if self._checkpoints.needs_repair:
            self._checkpoints.plan.is_requested = True
        self._save_what_is_left()

    def take_epoch(self) -> None:
        """Takes an epoch, or a part of a phase that is due first. It leaves the last step for the caller to end."""
        if self._parts.stepping.is_phase_due:
            self._take_step()
            return
        self._is_in_one_epoch = not self._ends_run
        (self._one_epoch or self.trainer.train_epoch)()
        self._is_in_one_epoch = False
        if not (self._has_unended_step or self.is_over):
            raise UsageError(
                f"{type(self.trainer).__name__}.train_epoch has trained nothing. Call super().train_epoch() in it; "
                "what one step does is train_step's to say."
            )
        self._agree_on_stopping()
        self._conclude_step(should_evaluate=False)

    def train_epoch(self) -> None:
        epoch = self.trainer.epoch
        while self.trainer.epoch == epoch and not self.is_over:
            if self._has_unended_step:
                self._end_step_alone()
            if self._parts.runs_user_code:  # Since the last step's save, it may have stopped or found a new best.
                self._agree_on_stopping()
                self._save_what_is_left()
            if not self.is_over:
                self._take_step()

    def save(self, request: SaveRequest) -> None:
        self._request = request
        self.trainer.save()
        if self.take_save_request():
            raise UsageError(
                f"{type(self.trainer).__name__}.save has saved nothing. Call super().save() in it; to save less, set "
                "save_every_seconds or should_save_checkpoints."
            )

    def take_save_request(self) -> SaveRequest | None:
        request, self._request = self._request, None
        return request

    def wait_for_save(self) -> None:
        self._checkpoints.wait()

    def publish_save(self) -> None:
        self._checkpoints.publish()

    def report_progress(self) -> None:
        self._has_unended_step = False
        self._checkpoints.raise_if_failed()
        self._callbacks.call("on_progress")
        self._agree_on_stopping()

    def end(self, is_interrupted: bool) -> None:
        if not is_interrupted:
            self._conclude_step(should_evaluate=False)
            self._save_what_is_left()
        self._parts.stepping.flush_metrics()
        self._checkpoints.wait()
        if self._ends_run and self._has_ended and not is_interrupted:
            self._parts.finish()

    def score(self, curve: Curve) -> tuple[int, float] | None:
        """Returns a curve's latest point. A pause is measured off the record, since plateaus count evaluations."""
        self.on_turn()
        is_stale = not self._has_ended and self._evaluated_step != self.trainer.step
        if is_stale and curve in (measured := self._parts.measure()):
            return self.trainer.step, float(measured[curve])
        return self._run.summaries.history.latest(*curve)

    def report_interruption(self) -> None:
        saved = " and saved: the same command goes on from there" if self._checkpoints.saves_checkpoints else ""
        logger.warning("Stopped at step %d%s.", self.trainer.step, saved)

    def _announce(self) -> None:
        trainer = self.trainer
        if self._ends_run:
            self.check_budget()
        if not self.is_over:
            self._callbacks.call("on_run_begin", self._parts.stepping.final_step(self._budget))
            self._run.summaries.write_notes()
            self._run.summaries.rewind()
        elif not self._run.owes_ending:
            fix = f"{trainer.stop_reason} Change a setting" if trainer.stop_reason else "Raise its budget"
            logger.info("The run is already finished, at step %d. %s to go on.", trainer.step, fix)

    def _take_step(self) -> None:
        trainer, run, stepping = self.trainer, self._run, self._parts.stepping
        previous_step, previous_epoch, pretraining = trainer.step, trainer.epoch, stepping.pretraining
        run.has_unsaved_work = run.owes_ending = self._has_unended_step = self.is_in_step = True
        run.trained = None
        stepping.advance(self.clock())
        run.trained = trainer.learner
        self._agree_on_stopping()
        ended_epoch = trainer.epoch if trainer.epoch > previous_epoch else None
        ends_pretraining = pretraining.is_under_way and not self._is_pretraining
        self._conclude_step(ends_pretraining or stepping.is_evaluation_due(ended_epoch))
        # From its first save on, the run needs nothing of what it began from.
        self._checkpoints.plan.is_requested |= ends_pretraining or (pretraining.is_under_way and not pretraining.n_done)
        is_kept = stepping.is_kept(trainer.step)
        self._checkpoints.note_step(previous_step, trainer.step, ended_epoch, is_kept, self.can_be_interrupted)

    def _conclude_step(self, should_evaluate: bool) -> None:
        """Evaluates if that is due, and gives a run's last step its metrics, its evaluation and its snapshot."""
        self.is_in_step = True
        if should_evaluate or self._is_last:
            self._parts.stepping.flush_metrics(ends_run=self._is_last)
            if self._evaluated_step != self.trainer.step and not self._is_pretraining:
                self._evaluated_step = self.trainer.step
                self.trainer.evaluate()
                self._agree_on_stopping()
        if self._is_last:  # The evaluation may have made it so.
            self._parts.stepping.flush_metrics(ends_run=True)
            self._checkpoints.plan.is_snapshot_due, self._run.owes_ending = True, False
        self._checkpoints.plan.is_requested |= self._is_paused and self._run.has_unsaved_work
        self.is_in_step = False

    def _save_what_is_left(self) -> None:
        to_save, to_snapshot = hosts.any_says(self.wants_save, self.wants_snapshot)
        if to_save or to_snapshot:
            self.save(SaveRequest(to_snapshot, waits=self.is_over))

    def _agree_on_stopping(self) -> None:
        """The user's code may stop on one host alone."""
        trainer = self.trainer
        if self._parts.runs_user_code and hosts.any_says(bool(trainer.stop_reason))[0]:
            self._run.owes_ending |= not trainer.stop_reason
            trainer.stop_reason = next(filter(None, hosts.gather(trainer.stop_reason)))

    @property
    def _has_ended(self) -> bool:
        is_spent = self._budget.is_spent(self.trainer.step, self.trainer.epoch) and not self._is_in_one_epoch
        return bool(self.trainer.stop_reason) or (is_spent and not self._is_pretraining)

    @property
    def _is_paused(self) -> bool:
        is_due = self.pause is not None and self.pause.is_spent(self.trainer.step, self.trainer.epoch)
        return is_due and not (self._is_pretraining or self._is_in_override)

    @property
    def _is_in_override(self) -> bool:
        return self._parts.prefers_whole_epochs and self._parts.stepping.is_in_mid_epoch

    @property
    def _ends_run(self) -> bool:
        return self._one_epoch is None

    @property
    def _is_pretraining(self) -> bool:
        return self._parts.stepping.pretraining.is_under_way

    @property
    def _is_last(self) -> bool:
        return self._run.owes_ending and self._has_ended and (self._ends_run or bool(self.trainer.stop_reason))


def _do_nothing() -> None:
    pass
