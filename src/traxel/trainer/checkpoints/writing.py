"""Commits checkpoints."""

import contextlib
from collections.abc import Callable, Sequence

from traxel.trainer.checkpoints import layout
from traxel.trainer.checkpoints.background import SaveError
from traxel.trainer.checkpoints.encoding import Record, checksum_of, encode
from traxel.trainer.checkpoints.storage import Storage

SIDE_FILE_BYTES = 1 << 20
"""A section that inference does not need gets a file of its own from this size on."""

_TRAINING_ONLY_SECTIONS = ("slots", "extras", "source")


class CheckpointWriter:
    """Writes side files, then the kept copies of the record, then `model.pkl`, and only then deletes.

    Args:
      storage: The run's folder.
      n_to_keep: How many of the latest checkpoints stay.
      flush_summaries: Called first, so that no checkpoint is ahead of the curves on disk.
    """

    def __init__(self, storage: Storage, n_to_keep: int, flush_summaries: Callable[[], None]) -> None:
        self._storage = storage
        self._n_to_keep = n_to_keep
        self._flush_summaries = flush_summaries

    def commit(self, record: Record, best_labels: Sequence[str]) -> None:
        step, step_folder = record["step"], layout.kept_folder(record["step"])
        # A run may resume from the step's folder alone, so that comes after the best ones that it names.
        folders = [*map(layout.kept_folder, best_labels), step_folder]
        inline, side_files = _split_off_side_files(record)
        try:
            self._flush_summaries()
            kept_record = _encode_record(inline, side_files, folder="")
            for folder in folders:
                for name, data in side_files.values():
                    self._storage.write(f"{folder}/{name}", data)
                self._storage.write(f"{folder}/{layout.RECORD}", kept_record)
            latest = _encode_record(inline, side_files, f"{step_folder}/") if side_files else kept_record
            self._storage.write(layout.RECORD, latest)
            if layout.SAVED_MARK not in self._storage.list(layout.KEPT):
                self._storage.write(f"{layout.KEPT}/{layout.SAVED_MARK}", b"")
        except OSError as error:
            with contextlib.suppress(OSError):
                if layout.RECORD not in self._storage.list(step_folder):
                    layout.clear(self._storage, step_folder)
            raise SaveError(
                f"Could not save step {step} in {self._storage.locate('')}: {error.strerror}. The last "
                "checkpoint is whole: once the folder can be written again, the run resumes from it."
            ) from error
        # What cannot be deleted now is tried again after the next save.
        with contextlib.suppress(OSError):
            for folder in folders:
                layout.clear(self._storage, folder, but=[layout.RECORD, *(name for name, _ in side_files.values())])
            # Later steps go too: they are damaged or half written, or the run would have resumed from them.
            recent = [kept for kept in layout.kept_steps(self._storage) if kept <= step][-self._n_to_keep :]
            for old in set(layout.numbered_folders(self._storage)).difference(recent, record["permanent_steps"]):
                layout.clear(self._storage, layout.kept_folder(old))


def _split_off_side_files(record: Record) -> tuple[Record, dict[str, tuple[str, bytes]]]:
    """A side file is named after its content, so one that a record names is never changed."""
    inline, side_files = dict(record), {}
    for section in _TRAINING_ONLY_SECTIONS:
        if sum(array.nbytes for array in record[section].values()) >= SIDE_FILE_BYTES:
            data = encode({section: inline.pop(section)})
            side_files[section] = layout.side_file_name(section, checksum_of(data)), data
    return inline, side_files


def _encode_record(inline: Record, side_files: dict[str, tuple[str, bytes]], folder: str) -> bytes:
    index = {
        section: {"name": folder + name, "sha256": checksum_of(data)} for section, (name, data) in side_files.items()
    }
    return encode(inline | {"side_files": index})
