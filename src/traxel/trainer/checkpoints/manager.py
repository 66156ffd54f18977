"""Saves a run: when that is due, in the background, and in an order that a kill cannot harm."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

from traxel.trainer.checkpoints import history_log, recovery
from traxel.trainer.checkpoints.best_weights import BestWeights
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.checkpoints.logs import Log, LogWriter
from traxel.trainer.checkpoints.plan import BestCurves, SavePlan
from traxel.trainer.checkpoints.snapshots import SnapshotWriter, describe_place
from traxel.trainer.checkpoints.starting_point import StartingPoint
from traxel.trainer.checkpoints.writing import CheckpointWriter
from traxel.trainer.distributed import hosts
from traxel.trainer.named_arrays import NamedArrays
from traxel.trainer.settings import RunSettings
from traxel.trainer.storage.backends import Storage
from traxel.trainer.storage.background import BackgroundWriter
from traxel.trainer.tracking.curves import Scores
from traxel.trainer.tracking.summaries import Summaries

Write = Callable[[], None]


class CheckpointManager:
    """Owns every write of a checkpoint, a snapshot or a log's segment. It knows nothing of trainers.

    Args:
      storage: The run's folder, if it has one.
      snapshots: None if the run takes none.
      start: Where the run stands.
      settings: When to save, and what to keep.
      best_curves: The curves by which the best are chosen.
      summaries: Their history goes into each checkpoint, and they are flushed before it.
      on_commit: Is given each checkpoint once it is `model.pkl`, on the thread that writes.

    Attributes:
      plan: Says whether a save is due.
    """

    def __init__(
        self,
        storage: Storage | None,
        snapshots: SnapshotWriter | None,
        start: StartingPoint,
        settings: RunSettings,
        best_curves: BestCurves,
        summaries: Summaries,
        on_commit: Callable[[Checkpoint], None],
    ) -> None:
        own = start.own
        self.plan = SavePlan(settings, best_curves.by_label, start)
        self._storage, self._snapshots, self._summaries, self._origin = storage, snapshots, summaries, start.origin
        self._snapshot_place = describe_place(storage.root if storage else None, settings.snapshots.snapshot_dir)
        self._history_log = history_log.HistoryLog(summaries.history, start.checkpoint)
        self._logs = storage and LogWriter(storage, own.logs if own else {})
        self._writer = self._best_weights = None
        if storage and settings.saving.should_save_checkpoints:
            self._writer = CheckpointWriter(storage, settings.saving.n_checkpoints_to_keep, summaries.flush)
            self._best_weights = best_curves.main and BestWeights(storage, *best_curves.main, is_new_run=own is None)
        self._background, self._on_commit = BackgroundWriter(), on_commit
        self._held_back: list[Write] = []
        self._unrecovered_step = start.stored.step if start.stored else None
        self._can_withdraw = start.stored is None
        self._is_fallback = bool(own and own.reading.is_fallback)
        # A kill can come between a checkpoint and its snapshot.
        lacks_snapshot = bool(own and snapshots and own.has_snapshot and own.step not in snapshots.steps())
        self._owes_snapshot = hosts.gather(lacks_snapshot)[0]

    @property
    def saves_checkpoints(self) -> bool:
        return self._writer is not None

    @property
    def needs_repair(self) -> bool:
        """Whether the restored step must be saved again, since a file of it is missing here."""
        return self._is_fallback or self._owes_snapshot or self._summaries.owes_curves

    def would_write(self, with_snapshot: bool) -> bool:
        return bool(self._writer or (self._snapshots and (with_snapshot or self._owes_snapshot)))

    def note_step(
        self, previous_step: int, step: int, ended_epoch: int | None, is_kept: bool, heeds_clock: bool
    ) -> None:
        """What is due by the clock waits until no other save is being written."""
        self.plan.note_step(previous_step, step, ended_epoch, is_kept, heeds_clock and not self._background.is_busy())

    def note_weights(self, scores: Scores, make_snapshot: Callable[[], Checkpoint]) -> None:
        """Keeps a copy if they are the best so far."""
        if self._best_weights:
            self._best_weights.note_scores(scores, lambda: self._history_log.add_to(make_snapshot()))

    def forget_scores_up_to(self, step: int) -> None:
        if self._best_weights:
            self._best_weights.forget_up_to(step)

    def save_initial(self, checkpoint: Checkpoint) -> None:
        """Gives a new run's folder its seed and first weights, before anything else is written there."""
        assert self._writer
        self._writer.write_initial(self._completed(checkpoint, has_snapshot=False))

    def save_branch(self, checkpoint: Checkpoint, logs: Mapping[str, Log]) -> None:
        """Gives a new branch's folder the step that it goes on from. That too can still be withdrawn."""
        can_withdraw = self._can_withdraw
        self.start_save(checkpoint, logs)
        self.wait()
        self._can_withdraw = can_withdraw

    def withdraw_start(self) -> None:
        """Takes back the first checkpoint of a folder that has nothing else."""
        if self._can_withdraw and self._writer and not self._summaries.has_written:
            self._writer.withdraw()

    def start_save(
        self,
        checkpoint: Checkpoint,
        logs: Mapping[str, Log],
        best_labels: Sequence[str] = (),
        with_snapshot: bool = False,
        is_joint: bool = False,
    ) -> None:
        """No write may be under way. A joint save stops short of `model.pkl`, until `publish`.

        A snapshot comes after its checkpoint, so none is ever from a step that a resume will take again.
        """
        snapshots = self._snapshots if with_snapshot or self._owes_snapshot else None
        checkpoint = self._completed(checkpoint, has_snapshot=bool(snapshots))
        if self._history_log.span():
            logs = {**logs, history_log.NAME: self._history_log}
        staging = self._staging_writes(self._writer, checkpoint, logs, best_labels) if self._writer else ()
        publishing: list[Write] = [functools.partial(self._publish, self._writer, checkpoint)] if self._writer else []
        publishing += [functools.partial(snapshots.commit, checkpoint)] if snapshots else []
        self._can_withdraw = self._is_fallback = self._owes_snapshot = False
        self._held_back = publishing if is_joint else []
        self._background.start(itertools.chain(self._recovery_writes(), staging, () if is_joint else publishing))

    def publish(self) -> None:
        """Starts what a joint save has held back."""
        publishing, self._held_back = self._held_back, []
        self._background.start(iter(publishing))

    def wait(self) -> None:
        self._background.wait()

    def raise_if_failed(self) -> None:
        self._background.raise_if_failed()

    def retry_failed_writes(self) -> None:
        self._background.try_again()

    def saved_rows(self, log: str) -> Iterator[tuple[int, NamedArrays]]:
        """Yields what this folder holds of a log, once the saves under way have ended."""
        self.wait()
        yield from self._logs.read(log) if self._logs else ()

    def close(self) -> None:
        self._background.close()

    def _publish(self, writer: CheckpointWriter, checkpoint: Checkpoint) -> None:
        writer.publish()
        self._on_commit(checkpoint)

    def _completed(self, checkpoint: Checkpoint, has_snapshot: bool) -> Checkpoint:
        return self._history_log.add_to(checkpoint).replace(
            permanent_steps=list(self.plan.permanent_steps),
            best_checkpoints=dict(self.plan.best),
            origin=self._origin,
            snapshot_dir=self._snapshot_place.folder,
            snapshot_owner=self._snapshot_place.owner,
            has_snapshot=has_snapshot,
            owes_curves=self._summaries.owes_curves,
        )

    def _recovery_writes(self) -> list[Write]:
        step, self._unrecovered_step = self._unrecovered_step, None
        if step is None or self._storage is None:
            return []
        writes: list[Write] = []
        if self._writer:
            writes.append(functools.partial(recovery.set_aside_checkpoints, self._storage, step))
        if self._snapshots:
            writes.append(functools.partial(recovery.set_aside_snapshots, self._snapshots.storage, self._storage, step))
        return writes

    def _staging_writes(
        self, writer: CheckpointWriter, checkpoint: Checkpoint, logs: Mapping[str, Log], best_labels: Sequence[str]
    ) -> Iterator[Write]:
        log_writer = self._logs
        assert log_writer
        spans = {name: log.span() for name, log in logs.items()}
        yield from log_writer.take_writes(checkpoint.step, logs)
        yield from self._best_weights.take_writes() if self._best_weights else ()
        yield lambda: writer.stage(checkpoint.replace(logs=log_writer.listing(spans)), best_labels)
