"""Feeds a run's trackers in the background, so that none can hold up or end the run."""

import logging
import os
import queue
import threading
import time
import urllib.parse
import weakref
from collections.abc import Callable, Sequence

from traxel.errors import summarize
from traxel.secrets import HIDDEN, redact_text
from traxel.trainer.storage.backends import Storage
from traxel.trainer.trackers.events import Commit
from traxel.trainer.trackers.identity import identify
from traxel.trainer.trackers.sending import Sender
from traxel.trainer.trackers.tracker import Status, TrackedRun, Tracker

logger = logging.getLogger(__name__)

_EXIT_POLL_SECONDS = 0.2


class TrackerFeeds:
    """The trackers of one open run. They are closed at the latest when it is collected, or when the program ends.

    Args:
      trackers: At least one.
      storage: The run's folder.
      restored: The checkpoint that the run starts from. What is owed of it goes with the next commit, or on closing.
    """

    def __init__(self, trackers: Sequence[Tracker], storage: Storage, restored: Commit | None) -> None:
        identify_once = _once(identify)
        self._feeds = [_Feed(tracker, Sender(tracker, storage, identify_once), restored) for tracker in trackers]
        is_closed = threading.Event()
        self._close = weakref.finalize(self, _close_all, self._feeds, is_closed, os.getpid())
        threading.Thread(
            target=_close_at_exit, args=(self._close, is_closed), name="traxel-trackers", daemon=False
        ).start()

    def commit(self, commit: Commit) -> None:
        """Returns at once."""
        for feed in self._feeds:
            feed.commit(commit)

    def note_ending(self, status: Status) -> None:
        """For a run that ends early. Any other goes by its last checkpoint."""
        for feed in self._feeds:
            feed.early_status = status

    def close(self) -> None:
        """Waits for each tracker, for up to its `timeout_seconds`. They all work meanwhile."""
        self._close()


class _Feed:
    """One tracker's thread. It is a daemon, since a call that hangs cannot be ended."""

    def __init__(self, tracker: Tracker, sender: Sender, restored: Commit | None) -> None:
        self.early_status: Status | None = None
        self._tracker, self._sender, self._commit = tracker, sender, restored
        self._has_committed = self._has_warned = False
        self._requests: queue.SimpleQueue[tuple[Commit | None, Status | None, bool]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=f"traxel-{type(tracker).__name__}", daemon=True)
        self._thread.start()

    def commit(self, commit: Commit) -> None:
        self._commit, self._has_committed = commit, True
        self._requests.put((commit, None, False))
        if self._seconds_left(time.monotonic()) <= 0:
            self._warn_once(f"has not answered for {self._tracker.timeout_seconds:g} seconds")

    def end(self) -> None:
        """A start that has failed before it saved, as a refused one does, leaves the tracker as it was."""
        commit = self._commit if self._has_committed or not self.early_status else None
        status: Status = "finished" if commit and commit.is_finished else "killed"
        self._requests.put((commit, self.early_status or status, True))

    def wait(self, since: float) -> None:
        if threading.current_thread() is not self._thread:  # The garbage collector may close a run from there.
            self._thread.join(self._seconds_left(since))
        self._sender.abandon()
        if self._thread.is_alive():
            logger.warning(
                "%r has not caught up in its timeout_seconds (%g). The next start of the run sends the rest.",
                self._tracker,
                self._tracker.timeout_seconds,
            )

    def _seconds_left(self, since: float) -> float:
        """A call that was hanging before has used up some of the time already."""
        return min(since, self._sender.busy_since or since) + self._tracker.timeout_seconds - time.monotonic()

    def _work(self) -> None:
        is_last = False
        while not is_last:
            commit, status, is_last = self._requests.get()
            if commit and self._requests.empty():
                self._send(commit, status)

    def _send(self, commit: Commit, status: Status | None) -> None:
        try:
            self._sender.send(commit, status)
        except BaseException as error:  # Some clients call sys.exit.
            if self._sender.is_abandoned:
                return
            reason = f"has failed ({_without_secrets(summarize(error), self._tracker)})"
            if status:
                logger.warning("%r %s. The next start of the run sends the rest.", self._tracker, reason)
            else:
                self._warn_once(reason)
        else:
            if self._has_warned:
                logger.info("%r has caught up, to step %d.", self._tracker, commit.step)
            self._has_warned = False

    def _warn_once(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("%r %s. The run goes on, and it catches up after a later save.", self._tracker, reason)


def _close_all(feeds: Sequence[_Feed], is_closed: threading.Event, owner: int) -> None:
    if os.getpid() == owner:
        since = time.monotonic()
        is_closed.set()
        for feed in feeds:
            feed.end()
        for feed in feeds:
            feed.wait(since)


def _close_at_exit(close: Callable[[], object], is_closed: threading.Event) -> None:
    """Python waits for this thread before it runs exit handlers, in which the clients shut themselves down."""
    while not is_closed.wait(_EXIT_POLL_SECONDS):
        if not threading.main_thread().is_alive():
            close()


def _once(find: Callable[[Storage], TrackedRun]) -> Callable[[Storage], TrackedRun]:
    """The trackers' threads must agree on a new run's id."""
    lock, found = threading.Lock(), list[TrackedRun]()

    def find_once(storage: Storage) -> TrackedRun:
        with lock:
            if not found:
                found.append(find(storage))
            return found[0]

    return find_once


def _without_secrets(message: str, tracker: Tracker) -> str:
    """A client may quote a URL's password by itself."""
    credentials = tracker.destination.partition("://")[2].rpartition("@")[0]
    if password := credentials.partition(":")[2] or credentials:
        message = message.replace(password, HIDDEN).replace(urllib.parse.unquote(password), HIDDEN)
    return redact_text(message)
