"""A tracker that needs no library."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from traxel.errors import RunError, UsageError
from traxel.secrets import redact_text
from traxel.settings import checks
from traxel.settings.checks import PathLike
from traxel.settings.documentation import documented
from traxel.trainer.trackers.tracker import SUFFIXES, Point, Setting, TrackedRun, Tracker
from traxel.urls import is_remote

FILE_NAME = "metrics.jsonl"
_MEDIA = "media"
_LINE_STARTS = (b'{"name": ', b'{"kind": "settings"')


@documented()
class JSONLines(Tracker):
    """Appends a line for each point to `metrics.jsonl`, and keeps images, videos and sound in `media/` beside it.

    Args:
      folder: A local folder, in which each run gets a subfolder named by its id. None means the run's own folder.
    """

    def __init__(self, folder: PathLike | None = None, timeout_seconds: float = 30.0) -> None:
        super().__init__(timeout_seconds)
        self._folder = None if folder is None else checks.local_path("JSONLines' folder", folder).resolve()

    @property
    def destination(self) -> str:
        return str(self._folder or "")

    def check(self, folder: Path) -> None:
        if is_remote(folder) and not self._folder:
            raise UsageError(
                f"JSONLines cannot append to a file in {redact_text(str(folder))}. Give it a local folder, as in "
                "JSONLines('metrics')."
            )

    def open(self, run: TrackedRun) -> None:
        self._path = (self._folder / run.id if self._folder else run.folder) / FILE_NAME
        self._settings: object = None
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._append([])

    def last_steps(self) -> dict[str, int]:
        """Also drops a last line that a kill has cut off."""
        steps = {}
        with self._path.open("rb+") as file:
            for number, line in enumerate(file, 1):
                if not (line.startswith(_LINE_STARTS) or any(start.startswith(line) for start in _LINE_STARTS)):
                    raise RunError(f"Line {number} of {self._path} is not one of JSONLines'. Move the file away.")
                if not line.endswith(b"\n"):
                    file.truncate(file.tell() - len(line))
                elif (row := json.loads(line))["kind"] == "settings":
                    self._settings = row["value"]
                else:
                    steps[row["name"]] = row["step"]
        return steps

    def log_settings(self, settings: Mapping[str, Setting]) -> None:
        if (plain := {name: _plain(value) for name, value in settings.items()}) != self._settings:
            self._append([{"kind": "settings", "value": plain}])
            self._settings = plain

    def log(self, points: Sequence[Point]) -> None:
        self._append([point._asdict() | {"value": self._stored(point)} for point in points])

    def _stored(self, point: Point) -> Any:
        if point.kind not in SUFFIXES:
            return _plain(point.value)
        name = f"{_MEDIA}/{point.name}/{point.step}.{SUFFIXES[point.kind]}"
        (path := self._path.parent / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(point.value)
        return name

    def _append(self, rows: Sequence[Mapping[str, Any]]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
            file.flush()
            os.fsync(file.fileno())


def _plain(value: Any) -> Any:
    """JSON has no such numbers, so they become the strings "NaN", "Infinity" and "-Infinity"."""
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
