"""Snapshots: checkpoints cut down to what inference needs."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from traxel.errors import UsageError
from traxel.secrets import redact_text
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.checkpoints.format.encoding import encode
from traxel.trainer.settings import RunSettings
from traxel.trainer.storage import layout
from traxel.trainer.storage.backends import Storage, writable_by_chief
from traxel.trainer.storage.background import SaveError
from traxel.urls import is_remote


class SnapshotWriter:
    """Writes `<step>/model.pkl`, then deletes all but the latest `n_to_keep`, if that is given."""

    def __init__(self, storage: Storage, n_to_keep: int | None) -> None:
        self.storage, self._n_to_keep = storage, n_to_keep

    def steps(self) -> list[int]:
        return layout.kept_steps(self.storage, "")

    def commit(self, checkpoint: Checkpoint) -> None:
        step = checkpoint.step
        try:
            self.storage.write(f"{step}/{layout.RECORD}", *encode(checkpoint.as_snapshot().to_stored()))
        except OSError as error:
            raise SaveError(
                f"Could not write the snapshot of step {step} in {self.storage.locate('')}: {error.strerror}. "
                "Once the folder can be written again, the same command goes on."
            ) from error
        if self._n_to_keep:
            # What cannot be deleted now is tried again after the next one.
            with contextlib.suppress(OSError):
                for old in [kept for kept in self.steps() if kept <= step][: -self._n_to_keep]:
                    layout.clear(self.storage, str(old))


class SnapshotPlace(NamedTuple):
    """What a checkpoint records: a folder inside the run moves with it, and one outside has an owner."""

    folder: str = layout.SNAPSHOTS
    owner: str | None = None


def describe_place(run: Path | None, snapshot_dir: Path | None) -> SnapshotPlace:
    if run is None or snapshot_dir is None:
        return SnapshotPlace()
    run, folder = run.resolve(), snapshot_dir.resolve()
    if not is_remote(run) and folder.is_relative_to(run):
        return SnapshotPlace(str(folder.relative_to(run)))
    return SnapshotPlace(str(folder), redact_text(str(run)))


def open_snapshots(
    run: Path | None, settings: RunSettings, own_checkpoint: Checkpoint | None, cleanup: contextlib.ExitStack
) -> SnapshotWriter | None:
    """Returns None if the run takes none. It refuses a folder in which it would overwrite another's."""
    wanted = settings.snapshots
    folder = wanted.snapshot_dir or (run and run / layout.SNAPSHOTS)
    is_on = wanted.n_snapshots_to_keep != 0 and (wanted.are_asked_for or settings.saving.should_save_checkpoints)
    if folder is None or not is_on:
        return None
    storage, place = writable_by_chief(folder, "snapshot_dir"), describe_place(run, wanted.snapshot_dir)
    if wanted.snapshot_dir:
        is_runs_own = Path(place.folder).parts[:1] in ((), (layout.KEPT,), (layout.SET_ASIDE,))
        if is_runs_own or {layout.RECORD, layout.SAVED_MARK} & set(storage.list("")):
            raise UsageError(f"snapshot_dir {folder} is a place for checkpoints. Give snapshots one of their own.")
        cleanup.callback(storage.lock())
    writer = SnapshotWriter(storage, wanted.n_snapshots_to_keep)
    if writer.steps() and not (own_checkpoint and _is_owner(place, own_checkpoint)):
        raise UsageError(
            f"{folder} holds the snapshots of an earlier run, which this one would overwrite. "
            "Move them, or choose another output_dir or snapshot_dir."
        )
    return writer


def _is_owner(place: SnapshotPlace, checkpoint: Checkpoint) -> bool:
    """A run that was moved is still the owner. A copy is not, while the original is there."""
    if place.owner is None:
        return True
    if place.folder != checkpoint.snapshot_dir:
        return False
    owner = checkpoint.snapshot_owner
    return owner == place.owner or not Path(str(owner), layout.RECORD).exists()
