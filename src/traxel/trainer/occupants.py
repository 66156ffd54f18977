"""Refuses a folder in which a run would overwrite, or pass off as its own, what something else has left."""

from pathlib import Path

from traxel.errors import UsageError
from traxel.trainer.checkpoints.format.trax_files import holds_trax_checkpoint
from traxel.trainer.storage import layout
from traxel.trainer.storage.backends import Storage, storage_at
from traxel.urls import is_remote

# A task with a name has these inside a folder of that name.
_FOLDERS_OF_A_TASK = ("train", "eval", "train_sample")


def refuse_other_kinds_of_folder(path: Path, would_write: bool) -> None:
    if would_write and _is_kept_checkpoint(path):
        raise UsageError(
            f"{path} is a kept checkpoint, and training there would overwrite it. "
            "Give it as resume_from, with a new output_dir."
        )
    if holds_trax_checkpoint(path) and path.is_dir():
        raise UsageError(
            f"{path} holds a run of Trax's, which is left alone. Give it as init_checkpoint, with a new output_dir."
        )


def refuse_leftovers(storage: Storage) -> None:
    """For a folder with no checkpoint. A run saves before it logs, so nothing there is this run's."""
    best = layout.kept_folder(layout.BEST_WEIGHTS)
    if layout.STUDY in storage.list(""):
        left = "a study"
    elif layout.RECORD in storage.list(best):
        left = f"the best weights of an earlier run, in {storage.locate(best)},"
    elif curves := _find_curves(storage):
        left = f"curves, in {curves},"
    elif layout.TRACKED_RUN in (f"{layout.TRACKERS}/{name}" for name in storage.list(layout.TRACKERS)):
        left = f"what an earlier run sent to its trackers, in {storage.locate(layout.TRACKERS)},"
    else:
        return
    raise UsageError(
        f"{storage.locate('')} has {left} but no checkpoint to go on from, and nothing was changed. "
        "Choose another output_dir, or move those away."
    )


def _find_curves(storage: Storage) -> str | None:
    """Returns a folder with event files. It passes over the folders of other runs."""
    folders = [""]
    for folder in folders:
        try:
            names = storage.list(folder)
        except PermissionError:  # Such as lost+found.
            continue
        if folder and layout.RECORD in names:
            continue
        if any("tfevents" in name for name in names):
            return storage.locate(folder)
        if not folder:
            folders += names
        elif "/" not in folder:
            folders += [f"{folder}/{name}" for name in _FOLDERS_OF_A_TASK if name in names]
    return None


def _is_kept_checkpoint(path: Path) -> bool:
    parent = path.resolve().parent
    if parent.name == layout.SET_ASIDE:
        return (path / layout.RECORD).exists() and (parent.parent / layout.KEPT).is_dir()
    if is_remote(path):
        return layout.SAVED_MARK in storage_at(parent).list("")
    return (parent / layout.SAVED_MARK).exists()
