"""What a run has sent to one tracker."""

import contextlib
import itertools
import json
import re
import zlib
from collections.abc import Container

from traxel.trainer.storage import layout
from traxel.trainer.storage.backends import Storage
from traxel.trainer.trackers.events import Curve
from traxel.trainer.trackers.tracker import Tracker


class Progress:
    """It is a small file in the run's folder. If that is lost or is another run's, nothing counts as sent.

    Attributes:
      names: What the tracker calls each curve.
      steps: The last step that was sent, by name.
      status: What the tracker was closed with, unless it has been opened since.
    """

    def __init__(self, storage: Storage, tracker: Tracker, run_id: str) -> None:
        self.names: dict[Curve, str] = {}
        self.steps: dict[str, int] = {}
        self.status: str | None = None
        self._tracker, self._run_id = tracker, run_id
        kind = re.sub(r"\W", "_", type(tracker).__name__.lower())
        self._file = f"{layout.TRACKERS}/{kind}-{zlib.crc32(repr(tracker).encode()):08x}.json"
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            stored = json.loads(storage.read(self._file))
            if stored["id"] == run_id:
                # A name may become a path, and the file may have come from anyone.
                names = {Curve(*curve): name for *curve, name in stored["names"] if _is_relative(name)}
                steps = {name: int(step) for name, step in stored["steps"].items()}
                self.names, self.steps, self.status = names, steps, stored["status"]

    def last_step(self, curve: Curve) -> float:
        return self.steps.get(self.names.get(curve, ""), float("-inf"))

    def add_name(self, curve: Curve) -> None:
        """`train/entropy` in the folder `train` needs no second `train/`."""
        name = curve.tag if curve.tag.startswith(f"{curve.folder}/") else f"{curve.folder}/{curve.tag}"
        self.names[curve] = unused(self._tracker.clean_name(name), set(self.names.values()))

    def save(self, storage: Storage) -> None:
        names = [[*curve, name] for curve, name in self.names.items()]
        record = {"id": self._run_id, "status": self.status, "names": names, "steps": self.steps}
        storage.write(self._file, json.dumps(record).encode())


def unused(name: str, taken: Container[str]) -> str:
    numbered = (f"{name}_{number}" for number in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


def _is_relative(name: str) -> bool:
    return not name.startswith("/") and ".." not in name.split("/")
