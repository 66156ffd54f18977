"""A trainer's hold on one output folder, from a `reset` to the next."""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

import jax

from traxel.errors import UsageError
from traxel.trainer import occupants
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.checkpoints.logs import Log
from traxel.trainer.checkpoints.manager import CheckpointManager
from traxel.trainer.checkpoints.plan import BestCurves
from traxel.trainer.checkpoints.snapshots import open_snapshots
from traxel.trainer.checkpoints.starting_point import StartingPoint, find_starting_point
from traxel.trainer.distributed import hosts
from traxel.trainer.settings import RunSettings, SaveSettings, SnapshotSettings
from traxel.trainer.state import Learner
from traxel.trainer.storage.backends import writable_by_chief
from traxel.trainer.trackers.events import Commit
from traxel.trainer.trackers.feeding import TrackerFeeds
from traxel.trainer.tracking.curves import Scores
from traxel.trainer.tracking.history import History
from traxel.trainer.tracking.summaries import Summaries

NOT_STARTED = "has no run yet"


class Run:
    """Locks the folder, reads where the run stands, and owns everything that writes there.

    Args:
      path: The folder, or None for a run without files.
      settings: What is to be written.
      resume_from: The checkpoint that a new folder goes on from.
      best_curves: The curves by which the best checkpoints are chosen.

    Attributes:
      summaries: The writers and the history.
      checkpoints: Their manager.
      why_unusable: Set until the trainer has started from this run, and again if its state must not be used.
      has_unsaved_work: Whether closing would lose a step or an evaluation.
      trained: What the latest step left, to tell it from weights that the user has put in.
      owes_ending: Whether steps were taken since the evaluation and the snapshot that end a run.
    """

    def __init__(
        self, path: Path | None, settings: RunSettings, resume_from: Path | None, best_curves: BestCurves
    ) -> None:
        self.why_unusable: str | None = NOT_STARTED
        self.has_unsaved_work = self.owes_ending = False
        self.trained: Learner | None = None
        self._unsaved_best: tuple[int, list[object]] | None = None
        self._storage = storage = None if path is None else writable_by_chief(path)
        would_write = settings.saving.should_save_checkpoints or settings.should_write_summaries
        if path:
            occupants.refuse_other_kinds_of_folder(path, would_write)
            for tracker in settings.trackers:
                tracker.check(path)
        elif settings.trackers:
            raise UsageError("trackers are fed from a run's folder, so they need an output_dir. Give one.")
        self._feeds: TrackerFeeds | None = None
        with contextlib.ExitStack() as cleanup:
            if storage and would_write:
                cleanup.callback(storage.lock())
            self._start = start = find_starting_point(storage, resume_from)
            snapshots = open_snapshots(path, settings, start.own, cleanup)
            if storage and would_write and start.stored is None:
                occupants.refuse_leftovers(storage)
            if storage and settings.trackers and hosts.is_chief():
                self._feeds = TrackerFeeds(settings.trackers, storage, _commit_of(start.own))
                cleanup.callback(self._feeds.close)
                cleanup.push(functools.partial(_note_error, self._feeds))
            self.summaries = _open_summaries(path, settings.should_write_summaries, start, resume_from)
            cleanup.callback(self.summaries.close)
            self.checkpoints = CheckpointManager(
                storage, snapshots, start, settings, best_curves, self.summaries, functools.partial(_feed, self._feeds)
            )
            cleanup.callback(self.checkpoints.close)
            self._cleanup, self._is_open = cleanup.pop_all(), True

    @classmethod
    def nowhere(cls) -> Self:
        return cls(None, RunSettings(SaveSettings(), SnapshotSettings()), None, BestCurves())

    def is_at(self, path: Path | None) -> bool:
        return bool(path and self._storage and writable_by_chief(path).root == self._storage.root)

    def take_starting_point(self) -> StartingPoint:
        """Hands it over once, so that its arrays are not held twice."""
        start, self._start = self._start, StartingPoint()
        return start

    def require_usable(self) -> None:
        if self.why_unusable:
            raise UsageError(f"This trainer {self.why_unusable}.")

    def note_unsaved_work(self, learner: Learner) -> None:
        """Weights that the user has only put in to try them must not replace the trained ones on closing."""
        self.has_unsaved_work |= learner is self.trained

    def note_scores(
        self, step: int, scores: Scores, learner: Learner, make_snapshot: Callable[[], Checkpoint], is_start: bool
    ) -> None:
        self.checkpoints.note_weights(scores, make_snapshot)
        if not is_start and self.checkpoints.plan.note_scores(step, scores):
            self._unsaved_best = step, _arrays_that_score(learner)

    def check_best_is_unchanged(self, step: int, learner: Learner) -> None:
        """The save that is about to start must hold the very weights that made a new best."""
        scored, self._unsaved_best = self._unsaved_best, None
        if scored and (scored[0], [*map(id, scored[1])]) != (step, [*map(id, _arrays_that_score(learner))]):
            self.why_unusable = "has lost its best weights. Call reset to go back to the last checkpoint"
            raise UsageError(
                f"The weights that scored best at step {scored[0]} have changed before they could be saved as "
                "checkpoint_highest or checkpoint_lowest. Change weights in train_step or on_step_end, which come "
                "before the evaluation, and log a metric that chooses after them; to score averaged weights, keep "
                "them in the Learner and read them in measure."
            )

    def start_save(
        self, make_checkpoint: Callable[[], Checkpoint], logs: Mapping[str, Log], with_snapshot: bool, is_joint: bool
    ) -> None:
        """Makes the checkpoint only if anything is to be written, and once the save before has ended."""
        self.checkpoints.wait()
        best_labels = self.checkpoints.plan.note_save(with_snapshot)
        if self.checkpoints.would_write(with_snapshot):
            self.summaries.write_notes()
            checkpoint, self.has_unsaved_work = make_checkpoint(), False
            self.checkpoints.start_save(checkpoint, logs, best_labels, with_snapshot, is_joint)

    def withdraw_start(self) -> None:
        """Leaves a run that was refused before it began with the folder that it found, if that is still locked."""
        if self._is_open:
            self.checkpoints.withdraw_start()

    def close(self, why_unusable: str) -> None:
        if self._feeds and self.why_unusable:
            self._feeds.note_ending(
                "killed" if isinstance(sys.exception(), SystemExit | KeyboardInterrupt) else "failed"
            )
        self.why_unusable, self._is_open = why_unusable, False
        self._cleanup.close()


def _commit_of(checkpoint: Checkpoint | None) -> Commit | None:
    """A new branch's first checkpoint has no curves yet, and may still be withdrawn."""
    if checkpoint is None or checkpoint.owes_curves:
        return None
    is_finished = bool(checkpoint.stop_reason) or checkpoint.step >= (checkpoint.budget_step or 0)
    return Commit(checkpoint.step, checkpoint.phase_steps, is_finished)


def _feed(feeds: TrackerFeeds | None, checkpoint: Checkpoint) -> None:
    if feeds and (commit := _commit_of(checkpoint)):
        feeds.commit(commit)


def _note_error(feeds: TrackerFeeds, kind: object, error: BaseException | None, traceback: object) -> None:
    """For a run that fails as it is opened, or in its last save."""
    if error:
        feeds.note_ending("failed")


def _arrays_that_score(learner: Learner) -> list[object]:
    return jax.tree.leaves((learner.weights, learner.model_state))


def _open_summaries(path: Path | None, should_write: bool, start: StartingPoint, resume_from: Path | None) -> Summaries:
    own = start.own
    owes_curves = should_write and (start.is_new_branch or bool(own and own.owes_curves))
    logged = None if owes_curves else own
    return Summaries(
        path.resolve() if path and should_write and hosts.is_chief() else None,
        History.from_dict(start.checkpoint.history if start.checkpoint else {}),
        start_step=logged.step + 1 if logged else 0,
        phase_start_steps={name: step + 1 for name, step in logged.phase_steps.items()} if logged else {},
        owes_curves=owes_curves,
        origin=resume_from if owes_curves else None,
    )
