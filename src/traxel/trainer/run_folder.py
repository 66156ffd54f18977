"""A trainer's hold on one output folder, from a `reset` to the next."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

from traxel.errors import UsageError
from traxel.trainer import hosts
from traxel.trainer.checkpoints import layout, logs
from traxel.trainer.checkpoints.background import BackgroundWriter
from traxel.trainer.checkpoints.encoding import Record
from traxel.trainer.checkpoints.reading import read_checkpoint, read_latest, read_log
from traxel.trainer.checkpoints.snapshots import describe_place, open_snapshots
from traxel.trainer.checkpoints.storage import storage_at, writable_by_chief
from traxel.trainer.checkpoints.trax_files import holds_trax_checkpoint
from traxel.trainer.checkpoints.writing import CheckpointWriter
from traxel.trainer.history import History
from traxel.trainer.named_arrays import NamedArrays
from traxel.trainer.settings import RunSettings, SaveSettings, SnapshotSettings
from traxel.trainer.summaries import Summaries
from traxel.urls import is_remote

logger = logging.getLogger(__name__)


class RunFolder:
    """Locks the folder, reads where the run stands, and owns everything that writes there.

    Attributes:
      path: The folder, or None for a run without files.
      origin: The checkpoint in another folder that this run branched from, if any.
      kept_steps: The steps that had a checkpoint when the folder was opened.
      summaries: The writers and the history.
      checkpoints: None if none are to be saved.
      needs_repair: The restored step must be saved again, since a file of it is missing here.
    """

    def __init__(self, path: Path | None, settings: RunSettings, resume_from: Path | None) -> None:
        self.path = path
        storage = None if path is None else writable_by_chief(path)
        should_save, should_write = settings.saving.should_save_checkpoints, settings.should_write_summaries
        if path and (should_save or should_write) and _is_kept_checkpoint(path):
            raise UsageError(
                f"{path} is a kept checkpoint, and training there would overwrite it. "
                "Give it as resume_from, with a new output_dir."
            )
        if path and holds_trax_checkpoint(path) and path.is_dir():
            raise UsageError(
                f"{path} holds a run of Trax's, which is left alone. Give it as init_checkpoint, with a new output_dir."
            )
        with contextlib.ExitStack() as cleanup:
            if storage and (should_save or should_write):
                cleanup.callback(storage.lock())
            own_record = read_latest(storage) if storage else None
            self.kept_steps = layout.kept_steps(storage) if storage else []
            self.origin: str | None = own_record["origin"] if own_record else None
            self._record = self._branch(resume_from, own_record) if resume_from else own_record
            self.is_new_branch = own_record is None and self._record is not None
            self._snapshot_place = describe_place(path, settings.snapshots.snapshot_dir)
            self._snapshots = open_snapshots(path, settings, own_record, cleanup)
            if storage and own_record is None and should_write and storage.list("train"):
                logger.warning("%s has curves but no checkpoint, so the run starts anew and replaces them.", path)
            self._owes_snapshot = hosts.gather(self._lacks_snapshot_of(own_record))[0]
            is_fallback = bool(own_record and own_record["is_fallback"])
            self.needs_repair = is_fallback or self.is_new_branch or self._owes_snapshot
            self.summaries = Summaries(
                path.resolve() if path and should_write and hosts.is_chief() else None,
                History.from_dict(self._record["history"] if self._record else {}),
                start_step=own_record["step"] + 1 if own_record else 0,
            )
            cleanup.callback(self.summaries.close)
            self.checkpoints = None
            saved_logs = own_record["logs"] if own_record else {}
            self._segment_writers = {n: logs.SegmentWriter(storage, n, saved_logs[n]) for n in saved_logs if storage}
            if storage and should_save:
                n_to_keep = settings.saving.n_checkpoints_to_keep
                self.checkpoints = CheckpointWriter(storage, n_to_keep, self.summaries.flush)
            self.background = BackgroundWriter()
            self._held_back: list[Callable[[], None]] = []
            cleanup.callback(self.background.close)
            self.close = cleanup.pop_all().close

    @classmethod
    def nowhere(cls) -> Self:
        return cls(None, RunSettings(SaveSettings(), SnapshotSettings()), None)

    def take_record(self) -> Record | None:
        """Hands over the checkpoint to go on from, once, so that its arrays are not held twice."""
        record, self._record = self._record, None
        return record

    def keeps(self, with_snapshot: bool) -> bool:
        """Whether a save would write anything."""
        return bool(self.checkpoints or (self._snapshots and (with_snapshot or self._owes_snapshot)))

    def start_save(
        self,
        record: Record,
        run_logs: Mapping[str, logs.Log],
        best_labels: Sequence[str],
        with_snapshot: bool,
        is_joint: bool,
    ) -> None:
        """A snapshot comes after its checkpoint, so none is ever from a step that a resume will take again.

        A joint save stops short of `model.pkl`, until `finish_joint_save`.
        """
        snapshots = self._snapshots if with_snapshot or self._owes_snapshot else None
        record = record | self._snapshot_place | {"origin": self.origin, "has_snapshot": bool(snapshots)}
        staging = self._checkpoint_writes(self.checkpoints, record, run_logs, best_labels) if self.checkpoints else ()
        publishing: list[Callable[[], None]] = [self.checkpoints.publish] if self.checkpoints else []
        publishing += [functools.partial(snapshots.commit, record)] if snapshots else []
        self.needs_repair = self._owes_snapshot = False
        self._held_back = publishing if is_joint else []
        self.background.start(itertools.chain(staging, () if is_joint else publishing))

    def finish_joint_save(self) -> None:
        publishing, self._held_back = self._held_back, []
        self.background.start(iter(publishing))

    def saved_rows(self, name: str) -> Iterator[tuple[int, NamedArrays]]:
        """Yields what this folder holds of a log, once the saves under way have ended."""
        self.background.wait()
        if writer := self._segment_writers.get(name):
            listed = logs.located({name: writer.segments}, "")
            yield from read_log({"logs": listed, "read_from": (writer.storage, "")}, name)

    def _checkpoint_writes(
        self, checkpoints: CheckpointWriter, record: Record, run_logs: Mapping[str, logs.Log], labels: Sequence[str]
    ) -> Iterator[Callable[[], None]]:
        spans, writers = {name: log.span() for name, log in run_logs.items()}, self._segment_writers
        for name, log in run_logs.items():
            writer = writers.setdefault(name, logs.SegmentWriter(checkpoints.storage, name, []))
            for start, rows in writer.claim(log):
                yield functools.partial(writer.write, record["step"], start, rows)
        yield lambda: checkpoints.stage(record | {"logs": {n: writers[n].listing(spans[n]) for n in spans}}, labels)

    def write_notes(self, settings: dict[str, object], changes: Sequence[object], mode: str) -> None:
        """Puts what is not a metric into TensorBoard, before the first step of this start."""
        if self.is_new_branch:
            self.summaries.write_history()
        self.summaries.writer(mode).hparams(settings)
        if changes:
            self.summaries.write_text("settings_changes", "\n".join(map(str, changes)))

    def _lacks_snapshot_of(self, record: Record | None) -> bool:
        """A kill can come between a checkpoint and its snapshot."""
        if not (record and self._snapshots and record["has_snapshot"]):
            return False
        return record["step"] not in self._snapshots.steps()

    def _branch(self, resume_from: Path, own_record: Record | None) -> Record:
        origin = str(resume_from)
        if own_record is None:
            self.origin = origin
            # The permanent and best checkpoints stay behind in the other folder.
            return read_checkpoint(resume_from, with_side_files=True) | {"permanent_steps": [], "best_checkpoints": {}}
        if self.origin != origin:
            raise UsageError(
                f"{self.path} already holds a run at step {own_record['step']}, and resume_from would "
                f"overwrite it. To go on from {origin}, give a new output_dir."
            )
        return own_record


def _is_kept_checkpoint(path: Path) -> bool:
    parent = path.resolve().parent
    return (
        layout.SAVED_MARK in storage_at(parent).list("") if is_remote(path) else (parent / layout.SAVED_MARK).exists()
    )
