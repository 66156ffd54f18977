"""Where checkpoints lie in a run's folder."""

import re

from traxel.trainer.checkpoints.storage import Storage

RECORD = "model.pkl"
KEPT = "checkpoints"
BEST_LABELS = ("highest", "lowest")
SAVED_MARK = ".saved"
"""Lies in `KEPT` once a save has ended, to tell lost checkpoints from a kill during the first save."""

_OWN_FILE = re.compile(r"\.?(model|[a-z]+-[0-9a-f]{16})\.pkl(\.partial)?")


def kept_folder(label: int | str) -> str:
    """`label` is a step, or one of `BEST_LABELS`."""
    return f"{KEPT}/{label}"


def side_file_name(section: str, checksum: str) -> str:
    return f"{section}-{checksum[:16]}.pkl"


def numbered_folders(storage: Storage) -> list[int]:
    """Returns the steps that have a folder, oldest first."""
    return sorted(int(name) for name in storage.list(KEPT) if name.isdecimal() and name == str(int(name)))


def kept_steps(storage: Storage) -> list[int]:
    """Leaves out what an interrupted save left behind."""
    return [step for step in numbered_folders(storage) if RECORD in storage.list(kept_folder(step))]


def own_files(storage: Storage, folder: str) -> list[str]:
    """Returns the files that Traxel wrote, the record first. It deletes no others."""
    return sorted(filter(_OWN_FILE.fullmatch, storage.list(folder)), key=lambda name: name != RECORD)
