"""Commits checkpoints."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from traxel.errors import UsageError
from traxel.trainer.checkpoints import logs
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint, SideFile
from traxel.trainer.checkpoints.format.encoding import DamagedFileError, checksum_of, decode, encode
from traxel.trainer.storage import layout
from traxel.trainer.storage.backends import Storage
from traxel.trainer.storage.background import failed_save

SIDE_FILE_BYTES = 1 << 20
"""A section that inference does not need gets a file of its own from this size on."""

_TRAINING_ONLY_SECTIONS = ("slots", "extras", "source", "components")

SideFiles = dict[str, tuple[str, list[bytes]]]


class _Staged(NamedTuple):
    step: int
    permanent_steps: list[int]
    latest: list[bytes]
    folders: list[str]
    files_of_each: list[str]


class CheckpointWriter:
    """Writes side files, then the kept copies of the record, then `model.pkl`, and only then deletes.

    Args:
      storage: The run's folder.
      n_to_keep: How many of the latest checkpoints stay.
      flush_summaries: Called first, so that no checkpoint is ahead of the curves on disk.
    """

    def __init__(self, storage: Storage, n_to_keep: int, flush_summaries: Callable[[], None]) -> None:
        self.storage = storage
        self._n_to_keep = n_to_keep
        self._flush_summaries = flush_summaries
        self._segments_by_folder: dict[str, set[str]] = {}

    def write_initial(self, checkpoint: Checkpoint) -> None:
        """Nothing is lost with this one, so it has no kept copy and the first real save replaces it."""
        try:
            self.storage.write(layout.RECORD, *encode(checkpoint.to_stored()))
        except OSError as error:
            raise failed_save(checkpoint.step, self.storage.locate(""), error) from error

    def withdraw(self) -> None:
        """Takes back what this writer has saved in a folder that had no checkpoint."""
        with contextlib.suppress(OSError):
            self.storage.delete(layout.RECORD)
            for folder in self._segments_by_folder:
                layout.clear(self.storage, folder)
            self._delete_unlisted_segments()
            for name in (f"{layout.KEPT}/{layout.SAVED_MARK}", layout.KEPT, layout.SEGMENTS):
                self.storage.delete(name)

    def stage(self, checkpoint: Checkpoint, best_labels: Sequence[str]) -> None:
        """Writes all that a resume needs. The segments that the record's `logs` list are written already."""
        step, step_folder = checkpoint.step, layout.kept_folder(checkpoint.step)
        # A run may resume from the step's folder alone, so that comes after the best ones that it names.
        folders = [*map(layout.kept_folder, best_labels), step_folder]
        side_files = _side_files_of(checkpoint)
        try:
            self._flush_summaries()
            kept_record = _encode(checkpoint, side_files, own_folder="", run_folder="../../")
            for folder in folders:
                for name, data in side_files.values():
                    self.storage.write(f"{folder}/{name}", *data)
                self.storage.write(f"{folder}/{layout.RECORD}", *kept_record)
                self._segments_by_folder[folder] = logs.file_names(checkpoint.logs)
        except OSError as error:
            with contextlib.suppress(OSError):
                if layout.RECORD not in self.storage.list(step_folder):
                    layout.clear(self.storage, step_folder)
            raise failed_save(step, self.storage.locate(""), error) from error
        names_files = side_files or checkpoint.logs
        latest = _encode(checkpoint, side_files, f"{step_folder}/", "") if names_files else kept_record
        files = [layout.RECORD, *(name for name, _ in side_files.values())]
        self._staged = _Staged(step, checkpoint.permanent_steps, latest, folders, files)

    def publish(self) -> None:
        """Makes the staged checkpoint `model.pkl`, and deletes what that outdates."""
        step, permanent_steps, latest, folders, files = self._staged
        try:
            self.storage.write(layout.RECORD, *latest)
            if layout.SAVED_MARK not in self.storage.list(layout.KEPT):
                self.storage.write(f"{layout.KEPT}/{layout.SAVED_MARK}", b"")
        except OSError as error:
            raise failed_save(step, self.storage.locate(""), error) from error
        del self._staged
        # What cannot be deleted now is tried again after the next save.
        with contextlib.suppress(OSError, UsageError):
            for folder in folders:
                layout.clear(self.storage, folder, but=files)
            # Later steps go too. They are damaged or half written, since whole ones were set aside.
            recent = [kept for kept in layout.kept_steps(self.storage) if kept <= step][-self._n_to_keep :]
            for old in set(layout.numbered_folders(self.storage)).difference(recent, permanent_steps):
                layout.clear(self.storage, layout.kept_folder(old))
            self._delete_unlisted_segments()

    def _delete_unlisted_segments(self) -> None:
        if stored := logs.own_files(self.storage):
            labels: list[int | str] = [*layout.kept_steps(self.storage), *layout.BEST_LABELS]
            folders = [*map(layout.kept_folder, labels)]
            folders += [f"{layout.SET_ASIDE}/{name}" for name in self.storage.list(layout.SET_ASIDE)]
            self._segments_by_folder = {folder: self._segments_of(folder) for folder in folders}
            for name in set(stored).difference(*self._segments_by_folder.values()):
                self.storage.delete(f"{layout.SEGMENTS}/{name}")

    def _segments_of(self, folder: str) -> set[str]:
        if folder in self._segments_by_folder:
            return self._segments_by_folder[folder]
        try:
            return logs.file_names(decode(self.storage.read(f"{folder}/{layout.RECORD}"), folder).get("logs", {}))
        except (FileNotFoundError, NotADirectoryError, DamagedFileError):
            return set()


def _side_files_of(checkpoint: Checkpoint) -> SideFiles:
    """A side file is named after its content, so one that a checkpoint names is never changed."""
    side_files = {}
    for section in _TRAINING_ONLY_SECTIONS:
        arrays = getattr(checkpoint, section)
        if sum(array.nbytes for array in arrays.values()) >= SIDE_FILE_BYTES:
            data = encode({section: arrays})
            side_files[section] = layout.side_file_name(section, checksum_of(*data)), data
    return side_files


def _encode(checkpoint: Checkpoint, side_files: SideFiles, own_folder: str, run_folder: str) -> list[bytes]:
    """The folders lead from where the file will lie to its side files, and to the run."""
    index = {
        section: SideFile(name=own_folder + name, sha256=checksum_of(*data))
        for section, (name, data) in side_files.items()
    }
    return encode(checkpoint.replace(side_files=index, logs=logs.located(checkpoint.logs, run_folder)).to_stored())
