"""Snapshots: checkpoints cut down to what inference needs."""

import contextlib

from traxel.trainer.checkpoints import layout
from traxel.trainer.checkpoints.background import SaveError
from traxel.trainer.checkpoints.encoding import Record, encode
from traxel.trainer.checkpoints.storage import Storage

_KEPT_ENTRIES = ("step", "epoch", "n_devices", "settings", "bindings", "changes", "blueprint", "weights", "model_state")


class SnapshotWriter:
    """Writes `<step>/model.pkl`, then deletes all but the latest `n_to_keep`, if that is given."""

    def __init__(self, storage: Storage, n_to_keep: int | None) -> None:
        self._storage, self._n_to_keep = storage, n_to_keep

    def steps(self) -> list[int]:
        return layout.kept_steps(self._storage, "")

    def commit(self, record: Record) -> None:
        step = record["step"]
        latest_points = {
            mode: {tag: {part: array[-1:] for part, array in curve.items()} for tag, curve in curves.items()}
            for mode, curves in record["history"].items()
        }
        snapshot = {name: record[name] for name in _KEPT_ENTRIES} | {"history": latest_points, "side_files": {}}
        try:
            self._storage.write(f"{step}/{layout.RECORD}", encode(snapshot | {"is_snapshot": True}))
        except OSError as error:
            raise SaveError(
                f"Could not write the snapshot of step {step} in {self._storage.locate('')}: {error.strerror}. "
                "Once the folder can be written again, the same command goes on."
            ) from error
        if self._n_to_keep:
            # What cannot be deleted now is tried again after the next one.
            with contextlib.suppress(OSError):
                for old in [kept for kept in self.steps() if kept <= step][: -self._n_to_keep]:
                    layout.clear(self._storage, str(old))
