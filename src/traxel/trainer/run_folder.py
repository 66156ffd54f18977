"""A trainer's hold on one output folder, from a `reset` to the next."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path

from traxel.errors import UsageError
from traxel.trainer.checkpoints import layout
from traxel.trainer.checkpoints.encoding import Record
from traxel.trainer.checkpoints.reading import read_checkpoint, read_latest
from traxel.trainer.checkpoints.storage import LocalStorage
from traxel.trainer.checkpoints.writing import CheckpointWriter
from traxel.trainer.history import History
from traxel.trainer.settings import RunSettings
from traxel.trainer.summaries import Summaries

logger = logging.getLogger(__name__)


class RunFolder:
    """Locks the folder, reads where the run stands, and owns everything that writes there.

    Attributes:
      path: The folder, or None for a run without files.
      origin: The checkpoint in another folder that this run branched from, if any.
      kept_steps: The steps that had a checkpoint when the folder was opened.
      summaries: The writers and the history.
      checkpoints: None if none are to be saved.
    """

    def __init__(self, path: Path | None, settings: RunSettings, resume_from: Path | None) -> None:
        self.path = path
        storage = None if path is None else LocalStorage(path)
        should_save, should_write = settings.saving.should_save_checkpoints, settings.should_write_summaries
        if path and (should_save or should_write) and (path.resolve().parent / layout.SAVED_MARK).exists():
            raise UsageError(
                f"{path} is a kept checkpoint, and training there would overwrite it. "
                "Give it as resume_from, with a new output_dir."
            )
        with contextlib.ExitStack() as cleanup:
            if storage and (should_save or should_write):
                cleanup.callback(storage.lock())
            own_record = read_latest(storage) if storage else None
            self.kept_steps = layout.kept_steps(storage) if storage else []
            if path and own_record is None and should_write and any(path.glob("train/events.out.*")):
                logger.warning("%s has curves but no checkpoint, so the run starts anew and replaces them.", path)
            self.origin: str | None = own_record["origin"] if own_record else None
            self._record = self._branch(resume_from, own_record) if resume_from else own_record
            self.is_new_branch = own_record is None and self._record is not None
            self.summaries = Summaries(
                path.resolve() if path and should_write else None,
                History.from_dict(self._record["history"] if self._record else {}),
                start_step=own_record["step"] + 1 if own_record else 0,
            )
            cleanup.callback(self.summaries.close)
            self.checkpoints = None
            if storage and should_save:
                n_to_keep = settings.saving.n_checkpoints_to_keep
                self.checkpoints = CheckpointWriter(storage, n_to_keep, self.summaries.flush)
                cleanup.callback(self.checkpoints.close)
            self.close = cleanup.pop_all().close

    def take_record(self) -> Record | None:
        """Hands over the checkpoint to go on from, once, so that its arrays are not held twice."""
        record, self._record = self._record, None
        return record

    def write_notes(self, settings: dict[str, object], changes: Sequence[object], mode: str) -> None:
        """Puts what is not a metric into TensorBoard, before the first step of this start."""
        if self.is_new_branch:
            self.summaries.write_history()
        self.summaries.writer(mode).hparams(settings)
        if changes:
            self.summaries.write_text("settings_changes", "\n".join(map(str, changes)))

    def _branch(self, resume_from: Path, own_record: Record | None) -> Record:
        origin = str(resume_from)
        if own_record is None:
            self.origin = origin
            # The permanent and best checkpoints stay behind in the other folder.
            return read_checkpoint(resume_from, with_side_files=True) | {"permanent_steps": [], "best": {}}
        if self.origin != origin:
            raise UsageError(
                f"{self.path} already holds a run at step {own_record['step']}, and resume_from would "
                f"overwrite it. To go on from {origin}, give a new output_dir."
            )
        return own_record
