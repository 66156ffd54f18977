"""Where checkpoints and snapshots lie in a run's folder."""

import posixpath
import re
from collections.abc import Sequence

from traxel.trainer.storage.backends import Storage

STUDY = "study.json"
RECORD = "model.pkl"
KEPT = "checkpoints"
SNAPSHOTS = "snapshots"
SEGMENTS = "segments"
SET_ASIDE = "set_aside"
TRACKERS = "trackers"
TRACKED_RUN = f"{TRACKERS}/run.json"
BEST_LABELS = ("highest", "lowest")
BEST_WEIGHTS = "best"
SAVED_MARK = ".saved"
"""Lies in `KEPT` once a save has ended, to tell lost checkpoints from a kill during the first save."""

_OWN_FILE = re.compile(r"\.?(model|[a-z]+-[0-9a-f]{16})\.pkl(\.partial)?")


def kept_folder(label: int | str) -> str:
    """`label` is a step, one of `BEST_LABELS`, or `BEST_WEIGHTS`."""
    return f"{KEPT}/{label}"


def side_file_name(section: str, checksum: str) -> str:
    return f"{section}-{checksum[:16]}.pkl"


def numbered_folders(storage: Storage, parent: str = KEPT) -> list[int]:
    """Returns the steps that have a folder, oldest first."""
    return sorted(int(name) for name in storage.list(parent) if name.isdecimal() and name == str(int(name)))


def kept_steps(storage: Storage, parent: str = KEPT) -> list[int]:
    """Leaves out what an interrupted save left behind."""
    steps = numbered_folders(storage, parent)
    return [step for step in steps if RECORD in storage.list(posixpath.join(parent, str(step)))]


def own_files(storage: Storage, folder: str) -> list[str]:
    return list(filter(_OWN_FILE.fullmatch, storage.list(folder)))


def clear(storage: Storage, folder: str, but: Sequence[str] = ()) -> None:
    """Deletes the files that Traxel wrote, the record first, and the folder if that empties it."""
    for name in sorted(own_files(storage, folder), key=lambda name: name != RECORD):
        if name not in but:
            storage.delete(f"{folder}/{name}")
    if not storage.list(folder):
        storage.delete(folder)
