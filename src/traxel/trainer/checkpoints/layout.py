"""Where checkpoints lie in a run's folder."""

from traxel.trainer.checkpoints.storage import Storage

RECORD = "model.pkl"
KEPT = "checkpoints"


def kept_folder(label: int | str) -> str:
    """`label` is a step, or "highest" or "lowest" for the best checkpoints."""
    return f"{KEPT}/{label}"


def kept_steps(storage: Storage) -> list[int]:
    """Returns the steps that have a folder, whole or not, oldest first."""
    return sorted(int(name) for name in storage.list(KEPT) if name.isdecimal() and name == str(int(name)))
