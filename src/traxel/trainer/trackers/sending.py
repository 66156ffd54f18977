"""Brings one tracker up to a checkpoint, with each point once."""

import copy
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from traxel.trainer.storage.backends import Storage
from traxel.trainer.trackers.events import Commit, Curve, EventReader, Logged
from traxel.trainer.trackers.progress import Progress, unused
from traxel.trainer.trackers.tracker import Point, Setting, Status, TrackedRun, Tracker

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_MAX_SCALARS = 1000
_MAX_MEDIA = 20
_MAX_TAGS_SHOWN = 5


class AbandonedError(Exception):
    """The run was closed without waiting any longer, so its folder may be another trainer's by now."""


class Sender:
    """Any of its methods may raise, and the next `send` then makes up for it.

    Attributes:
      busy_since: When the call of the tracker that is under way began, by `time.monotonic`.
    """

    def __init__(self, tracker: Tracker, storage: Storage, identify: Callable[[Storage], TrackedRun]) -> None:
        self.busy_since: float | None = None
        self._tracker, self._identify = copy.copy(tracker), identify
        self._held_storage: Storage | None = storage
        self._reader = EventReader(storage.root)
        self._is_open = self._is_in_doubt = False
        self._sent_settings: dict[str, Setting] = {}
        self._start_time, self._sent_times = time.time(), dict[Curve, float]()
        self._late: set[str] = set()
        self._reported: set[str] = set()

    def send(self, commit: Commit, status: Status | None) -> None:
        """With a status, it also closes the tracker. One that has all of that already is not even opened."""
        if not self._is_open:
            run = self._identify(self._storage)
            self._progress = Progress(self._storage, self._tracker, run.id)
            if status and status == self._progress.status and not self._reader.read(commit, self._is_new)[0]:
                return
            self._progress.status = None
            self._progress.save(self._storage)
            self._call(lambda: self._tracker.open(run))
            self._is_open = self._is_in_doubt = True
        if self._is_in_doubt:
            self._ask_for_progress()
        self._is_in_doubt = True
        self._send_what_is_new(commit)
        self._is_in_doubt = False
        self._report_left_out(is_finished=status == "finished")
        if status:
            self._call(lambda: self._tracker.close(status))
            self._progress.status = status
            self._progress.save(self._storage)

    def abandon(self) -> None:
        """May come from another thread. Nothing is sent or written after the call that is under way."""
        self._held_storage = None

    @property
    def is_abandoned(self) -> bool:
        return self._held_storage is None

    @property
    def _storage(self) -> Storage:
        if (storage := self._held_storage) is None:
            raise AbandonedError
        return storage

    def _call(self, method: Callable[[], Result]) -> Result:
        if self.is_abandoned:
            raise AbandonedError
        self.busy_since = time.monotonic()
        try:
            return method()
        finally:
            self.busy_since = None

    def _ask_for_progress(self) -> None:
        """The tracker has more than was noted after a kill in between, and less if it has lost some."""
        held, noted = self._call(self._tracker.last_steps), self._progress.steps
        if held is not None:
            if any(name not in held or held[name] < step for name, step in noted.items()):
                self._reader.positions = {}
            self._progress.steps = dict(held)

    def _send_what_is_new(self, commit: Commit) -> None:
        progress = self._progress
        found, positions = self._reader.read(commit, self._is_new)
        if unnamed := {each.curve for each in found} - progress.names.keys():
            for curve in sorted(unnamed):
                progress.add_name(curve)
            progress.save(self._storage)  # Or else a curve could get another's name after a kill.
        self._send_settings()
        found = self._first_of_each_step(found)
        # Trackers keep media in another store, and its failure must not hold up the curves.
        scalars = [each for each in found if each.curve.kind == "scalar"]
        media = [each for each in found if each.curve.kind != "scalar"]
        for some, size in (scalars, _MAX_SCALARS), (media, _MAX_MEDIA):
            for start in range(0, len(some), size):
                self._send_batch(some[start : start + size], commit)
        self._reader.positions = positions

    def _send_settings(self) -> None:
        settings: dict[str, Setting] = {}
        for name, value in self._reader.settings.items():
            settings[unused(self._tracker.clean_name(name), settings)] = value
        if repr(settings) != repr(self._sent_settings):  # A NaN differs from itself.
            self._call(lambda: self._tracker.log_settings(dict(settings)))
            self._sent_settings = settings

    def _send_batch(self, batch: Sequence[Logged], commit: Commit) -> None:
        points = []
        for step, wall_time, curve, value in batch:
            phase = commit.phase_of(curve.folder)
            points.append(Point(self._progress.names[curve], curve.kind, step, value, wall_time, phase))
            self._sent_times[curve] = max(wall_time, self._sent_times.get(curve, self._start_time))
        self._call(lambda: self._tracker.log(tuple(points)))
        self._progress.steps |= {point.name: point.step for point in points}
        self._progress.save(self._storage)

    def _is_new(self, curve: Curve, step: int, wall_time: float) -> bool:
        last_step = self._progress.last_step(curve)
        if step <= last_step and wall_time > self._sent_times.get(curve, self._start_time):
            self._note_late(curve, is_same_step=step == last_step)
        return step > last_step

    def _first_of_each_step(self, found: Iterable[Logged]) -> list[Logged]:
        firsts: dict[tuple[Curve, int], Logged] = {}
        for each in found:
            if firsts.setdefault((each.curve, each.step), each).wall_time != each.wall_time:
                self._note_late(each.curve, is_same_step=True)
        return list(firsts.values())

    def _note_late(self, curve: Curve, is_same_step: bool) -> None:
        """A second number at one step is no news: the history drops it too."""
        if not (is_same_step and curve.kind == "scalar"):
            self._late.add(f"{curve.folder}/{curve.tag}")

    def _report_left_out(self, is_finished: bool) -> None:
        reasons = {
            "were logged at a step that it has already, and it cannot take a point back": self._late,
            "are of a kind that only TensorBoard shows": self._reader.unsupported,
            "lie beyond the last checkpoint's step": self._reader.ahead if is_finished else set(),
        }
        for reason, tags in reasons.items():
            if tags and reason not in self._reported:
                self._reported.add(reason)
                shown = ", ".join(sorted(tags)[:_MAX_TAGS_SHOWN]) + " and others" * (len(tags) > _MAX_TAGS_SHOWN)
                logger.warning("%r does not get some points of %s. They %s.", self._tracker, shown, reason)
