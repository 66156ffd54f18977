"""Writes files while training goes on."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from traxel.errors import RunError

_BATCH = 4


class SaveError(RunError):
    """A write failed. The trainer is unharmed, and its next save tries this one again first."""


def failed_save(step: int, place: str, error: OSError) -> SaveError:
    return SaveError(
        f"Could not save step {step} in {place}: {error.strerror}. Nothing that was saved before is harmed: "
        "once the folder can be written again, the same command goes on."
    )


class BackgroundWriter:
    """Runs writes in order, on one thread."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "traxel-checkpoints")
        self._writing: Future[None] | None = None
        self._unwritten: list[Callable[[], None]] = []

    def start(self, writes: Iterator[Callable[[], None]]) -> None:
        """Starts them once those before have ended. It takes a few at a time, since each may hold much memory."""
        while batch := list(itertools.islice(writes, _BATCH)):
            try:
                self.wait()
            except BaseException:
                batch += writes
                raise
            finally:
                self._unwritten += batch
            self._writing = self._thread.submit(self._write_all)

    def is_busy(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def raise_if_failed(self) -> None:
        if not self.is_busy():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def try_again(self) -> None:
        """Gives writes whose failure was reported already one more chance."""
        self.wait()
        with contextlib.suppress(RunError):
            self._write_all()

    def close(self) -> None:
        self._thread.shutdown()
        self.wait()

    def _write_all(self) -> None:
        while self._unwritten:
            self._unwritten[0]()
            del self._unwritten[0]
