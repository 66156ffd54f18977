"""A trainer's hold on one output folder, from a `reset` to the next."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from traxel.errors import UsageError
from traxel.secrets import redact_text
from traxel.trainer import occupants
from traxel.trainer.checkpoints import history_log, logs, recovery
from traxel.trainer.checkpoints.best_weights import BestWeights
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.checkpoints.reading import read_checkpoint, read_latest, read_segments
from traxel.trainer.checkpoints.snapshots import describe_place, open_snapshots
from traxel.trainer.checkpoints.writing import CheckpointWriter
from traxel.trainer.distributed import hosts
from traxel.trainer.named_arrays import NamedArrays
from traxel.trainer.settings import RunSettings, SaveSettings, SnapshotSettings
from traxel.trainer.storage import layout
from traxel.trainer.storage.backends import writable_by_chief
from traxel.trainer.storage.background import BackgroundWriter
from traxel.trainer.tracking.curves import Curve
from traxel.trainer.tracking.history import History
from traxel.trainer.tracking.summaries import Summaries

Write = Callable[[], None]


class RunFolder:
    """Locks the folder, reads where the run stands, and owns everything that writes there.

    Args:
      path: The folder, or None for a run without files.
      settings: What is to be written.
      resume_from: The checkpoint that a new folder goes on from.
      main_curve: The curve by which the best weights are kept, and whether it is best when high.

    Attributes:
      origin: The checkpoint in another folder that this run branched from, if any.
      kept_steps: The steps that had a checkpoint when the folder was opened; in a new branch, its first.
      summaries: The writers and the history.
      checkpoints: None if none are to be saved.
      best_weights: None if they are not to be kept.
    """

    def __init__(
        self, path: Path | None, settings: RunSettings, resume_from: Path | None, main_curve: tuple[Curve, bool] | None
    ) -> None:
        self.path = path
        self._storage = storage = None if path is None else writable_by_chief(path)
        should_save, should_write = settings.saving.should_save_checkpoints, settings.should_write_summaries
        if path:
            occupants.refuse_other_kinds_of_folder(path, should_save or should_write)
        with contextlib.ExitStack() as cleanup:
            if storage and (should_save or should_write):
                cleanup.callback(storage.lock())
            stored = read_latest(storage) if storage else None
            own = None if stored and stored.is_initial else stored
            self.kept_steps = layout.kept_steps(storage) if storage else []
            self.origin: str | None = own.origin if own else None
            self._checkpoint = self._branch(resume_from, own) if resume_from else stored
            self.is_new_branch = own is None and resume_from is not None
            self._snapshot_place = describe_place(path, settings.snapshots.snapshot_dir)
            self._snapshots = open_snapshots(path, settings, own, cleanup)
            if storage and stored is None and (should_save or should_write):
                occupants.refuse_leftovers(storage)
            self._holds_only_its_start, self._n_saves = stored is None, 0
            self._owes_snapshot = hosts.gather(self._lacks_snapshot_of(own))[0]
            self._owes_curves = should_write and (self.is_new_branch or bool(own and own.owes_curves))
            self._is_fallback = bool(own and own.reading.is_fallback)
            self._unrecovered_step: int | None = stored.step if stored else None
            self.summaries = Summaries(
                path.resolve() if path and should_write and hosts.is_chief() else None,
                History.from_dict(self._checkpoint.history if self._checkpoint else {}),
                start_step=own.step + 1 if own and not self._owes_curves else 0,
                origin=resume_from if self._owes_curves else None,
            )
            cleanup.callback(self.summaries.close)
            self._history_log = history_log.HistoryLog(self.summaries.history, self._checkpoint)
            saved_logs = own.logs if own else {}
            self._segment_writers = {n: logs.SegmentWriter(storage, n, saved_logs[n]) for n in saved_logs if storage}
            self.checkpoints = self.best_weights = None
            if storage and should_save:
                n_to_keep = settings.saving.n_checkpoints_to_keep
                self.checkpoints = CheckpointWriter(storage, n_to_keep, self.summaries.flush)
                self.best_weights = main_curve and BestWeights(storage, *main_curve, is_new_run=own is None)
            self.background = BackgroundWriter()
            self._held_back: list[Write] = []
            cleanup.callback(self.background.close)
            self.close = cleanup.pop_all().close

    @classmethod
    def nowhere(cls) -> Self:
        return cls(None, RunSettings(SaveSettings(), SnapshotSettings()), None, None)

    @property
    def needs_repair(self) -> bool:
        """Whether the restored step must be saved again, since a file of it is missing here."""
        return self._is_fallback or self._owes_snapshot or self._owes_curves

    def is_at(self, path: Path | None) -> bool:
        return bool(path and self._storage and writable_by_chief(path).root == self._storage.root)

    def take_record(self) -> Checkpoint | None:
        """Hands over the checkpoint to go on from, once, so that its arrays are not held twice."""
        checkpoint, self._checkpoint = self._checkpoint, None
        return checkpoint

    def keeps(self, with_snapshot: bool) -> bool:
        """Whether a save would write anything."""
        return bool(self.checkpoints or (self._snapshots and (with_snapshot or self._owes_snapshot)))

    def save_initial(self, checkpoint: Checkpoint) -> None:
        """Gives a new run's folder its seed and first weights, before anything else is written there."""
        assert self.checkpoints
        self.checkpoints.write_initial(self._completed(checkpoint, has_snapshot=False))

    def withdraw_start(self) -> None:
        """Leaves a run that was refused before it began with the folder that it found."""
        if self._holds_only_its_start and self.checkpoints and not self.summaries.has_written:
            self.checkpoints.withdraw()

    def start_save(
        self,
        checkpoint: Checkpoint,
        run_logs: Mapping[str, logs.Log],
        best_labels: Sequence[str] = (),
        with_snapshot: bool = False,
        is_joint: bool = False,
    ) -> None:
        """No write may be under way. A joint save stops short of `model.pkl`, until `finish_joint_save`.

        A snapshot comes after its checkpoint, so none is ever from a step that a resume will take again.
        """
        snapshots = self._snapshots if with_snapshot or self._owes_snapshot else None
        checkpoint = self._completed(checkpoint, has_snapshot=bool(snapshots))
        if self._history_log.span():
            run_logs = {**run_logs, history_log.NAME: self._history_log}
        staging = (
            self._checkpoint_writes(self.checkpoints, checkpoint, run_logs, best_labels) if self.checkpoints else ()
        )
        publishing: list[Write] = [self.checkpoints.publish] if self.checkpoints else []
        publishing += [functools.partial(snapshots.commit, checkpoint)] if snapshots else []
        self._holds_only_its_start &= self.is_new_branch and not self._n_saves
        self._n_saves += 1
        self._is_fallback = self._owes_snapshot = False
        self._held_back = publishing if is_joint else []
        self.background.start(itertools.chain(self._recovery_writes(), staging, () if is_joint else publishing))

    def finish_joint_save(self) -> None:
        publishing, self._held_back = self._held_back, []
        self.background.start(iter(publishing))

    def with_history(self, checkpoint: Checkpoint) -> Checkpoint:
        """Returns the entries for the part of the history that a record holds itself."""
        return self._history_log.add_to(checkpoint)

    def saved_rows(self, name: str) -> Iterator[tuple[int, NamedArrays]]:
        """Yields what this folder holds of a log, once the saves under way have ended."""
        self.background.wait()
        if writer := self._segment_writers.get(name):
            listed = logs.located({name: writer.segments}, "")
            yield from read_segments(writer.storage, "", listed[name])

    def write_notes(
        self, settings: Mapping[str, Any], bindings: Mapping[str, str], changes: Sequence[object], mode: str
    ) -> None:
        """Puts what is not a metric into TensorBoard, before the first step of this start."""
        if self._owes_curves:
            self.summaries.write_history()
            self._owes_curves = False
        self.summaries.write_settings(mode, settings, bindings)
        if changes:
            self.summaries.write_text("settings_changes", "\n".join(map(str, changes)))

    def _completed(self, checkpoint: Checkpoint, has_snapshot: bool) -> Checkpoint:
        own = {"origin": self.origin, "has_snapshot": has_snapshot, "owes_curves": self._owes_curves}
        return checkpoint.replace(**self._snapshot_place, **own)

    def _recovery_writes(self) -> list[Write]:
        step, self._unrecovered_step = self._unrecovered_step, None
        if step is None or self._storage is None:
            return []
        writes: list[Write] = []
        if self.checkpoints:
            writes.append(functools.partial(recovery.set_aside_checkpoints, self._storage, step))
        if self._snapshots:
            writes.append(functools.partial(recovery.set_aside_snapshots, self._snapshots.storage, self._storage, step))
        return writes

    def _checkpoint_writes(
        self,
        checkpoints: CheckpointWriter,
        checkpoint: Checkpoint,
        run_logs: Mapping[str, logs.Log],
        labels: Sequence[str],
    ) -> Iterator[Write]:
        spans, writers = {name: log.span() for name, log in run_logs.items()}, self._segment_writers
        for name in run_logs:
            writers.setdefault(name, logs.SegmentWriter(checkpoints.storage, name, []))
        missing = self._missing_segments(checkpoints)
        for name, log in run_logs.items():
            for start, rows in itertools.chain(writers[name].reclaim(log, missing), writers[name].claim(log)):
                yield functools.partial(writers[name].write, checkpoint.step, start, rows)
        yield from self.best_weights.take_writes() if self.best_weights else ()
        yield lambda: checkpoints.stage(
            checkpoint.replace(logs={n: writers[n].listing(spans[n]) for n in spans}), labels
        )

    def _missing_segments(self, checkpoints: CheckpointWriter) -> set[str]:
        """The chief's view counts, since all hosts must read the same rows."""
        listed = logs.file_names({name: writer.segments for name, writer in self._segment_writers.items()})
        try:
            missing = listed.difference(logs.own_files(checkpoints.storage)) if listed else listed
        except OSError:
            missing = set()  # The writes that follow report it, and are tried again.
        return hosts.gather(missing)[0]

    def _lacks_snapshot_of(self, checkpoint: Checkpoint | None) -> bool:
        """A kill can come between a checkpoint and its snapshot."""
        if not (checkpoint and self._snapshots and checkpoint.has_snapshot):
            return False
        return checkpoint.step not in self._snapshots.steps()

    def _branch(self, resume_from: Path, own_checkpoint: Checkpoint | None) -> Checkpoint:
        origin = redact_text(str(resume_from))
        if own_checkpoint is None:
            self.origin = origin
            checkpoint = read_checkpoint(resume_from, with_side_files=True)
            if checkpoint.is_initial:
                raise UsageError(f"The run in {origin} has not trained yet. Give it as init_checkpoint.")
            self.kept_steps = [checkpoint.step]
            # The other permanent checkpoints, and the best ones, stay behind in that folder.
            permanent = [step for step in checkpoint.permanent_steps if step == checkpoint.step]
            return checkpoint.replace(permanent_steps=permanent, best_checkpoints={})
        if self.origin != origin:
            raise UsageError(
                f"{self.path} already holds a run at step {own_checkpoint.step}, and resume_from would "
                f"overwrite it. To go on from {origin}, give a new output_dir."
            )
        return own_checkpoint
