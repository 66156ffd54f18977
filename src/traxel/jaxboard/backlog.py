"""The summaries that wait for their arrays, and the thread that writes them."""

import collections
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterator

from traxel.errors import RunError, TraxelError, summarize

MOST_BYTES_WAITING = 1 << 28
_BYTES_PER_JOB = 1 << 12

_backlogs: "weakref.WeakSet[Backlog]" = weakref.WeakSet()


class Backlog:
    """Runs jobs in order, on a thread that lives only while there are any. So Python waits for them as it exits.

    Attributes:
      tags: How many jobs each has.
      error: The first that a job has raised and no caller has seen.
    """

    def __init__(self) -> None:
        self.clear()
        _backlogs.add(self)

    def clear(self) -> None:
        self.tags: collections.Counter[str] = collections.Counter()
        self.error: TraxelError | None = None
        self._jobs: collections.deque[tuple[Collection[str], int, Callable[[], None]]] = collections.deque()
        self._n_bytes = self._n_done = 0
        self._is_running = False
        self._changed = threading.Condition()  # Reentrant, since a signal handler may write.

    def make_room(self, n_bytes: int) -> None:
        self._wait_until(lambda: self._n_bytes + n_bytes <= MOST_BYTES_WAITING)

    def put(self, tags: Collection[str], n_bytes: int, job: Callable[[], None]) -> None:
        with self._changed:
            self._jobs.append((tags, n_bytes + _BYTES_PER_JOB, job))
            self._n_bytes += n_bytes + _BYTES_PER_JOB
            self.tags.update(tags)
        self._start()

    def wait(self) -> None:
        """Waits for the jobs so far, and not for those that other threads go on adding."""
        with self._changed:
            goal = self._n_done + len(self._jobs)
        self._wait_until(lambda: self._n_done >= goal)

    def raise_error(self) -> None:
        if error := self.error:
            self.error = None
            raise error

    @contextlib.contextmanager
    def keeping_errors(self, tags: Collection[str]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, TraxelError):
                kept = type(error)(f"{error} This is from an earlier call, whose arrays were still on their device.")
            else:
                kept = RunError(f"An earlier call could not write {next(iter(tags), '{}')!r} ({summarize(error)}).")
            kept.__cause__ = error
            self.error = self.error or kept

    def _wait_until(self, is_done: Callable[[], bool]) -> None:
        if not is_done():
            self._start()  # Ctrl-C may have kept `put` from it.
            with self._changed:
                self._changed.wait_for(lambda: is_done() or not self._jobs)

    def _start(self) -> None:
        if self._is_running:
            return
        if threading.main_thread().is_alive():
            threading.Thread(target=self._run, name="jaxboard", daemon=False).start()
        else:  # Nothing would wait for a thread that an exit handler starts.
            self._run()

    def _run(self) -> None:
        with self._changed:
            if self._is_running:
                return
            self._is_running = True
        while True:
            with self._changed:
                if not self._jobs:
                    self._is_running = False
                    return
                tags, n_bytes, job = self._jobs[0]
            with self.keeping_errors(tags):
                job()
            with self._changed:
                self._jobs.popleft()
                self._n_bytes -= n_bytes
                self._n_done += 1
                for tag in tags:
                    self.tags[tag] -= 1
                    if not self.tags[tag]:
                        del self.tags[tag]
                self._changed.notify_all()


def _leave_jobs_to_parent() -> None:
    for backlog in _backlogs:
        backlog.clear()


os.register_at_fork(after_in_child=_leave_jobs_to_parent)
