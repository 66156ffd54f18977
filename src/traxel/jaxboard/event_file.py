"""Writes event files, in a folder or at a URL."""

import abc
import collections
import contextlib
import itertools
import os
import re
import socket
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

from traxel.jaxboard.records import PREFIX, event_files, first_record
from traxel.urls import is_remote, upload

_LARGE_OBJECT_BYTES = 1 << 20
_MOST_SECONDS_UNSENT = 60

_serial_numbers = itertools.count()  # Threads may begin files in the same second.
_locks: "dict[str, threading.RLock]" = collections.defaultdict(threading.RLock)
_remote_files: "weakref.WeakSet[_RemoteEventFile]" = weakref.WeakSet()


class EventFile(abc.ABC):
    """One writer's events. Each file that it begins sorts after every other in the folder, as TensorBoard needs.

    Attributes:
      names: Of the files that it has begun.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self._lock_name = folder, str(folder)
        self.names: list[str] = []

    @property
    def lock(self) -> "threading.RLock":
        """Keeps other threads from writing in the folder. It is reentrant, since a signal handler may write."""
        return _locks[self._lock_name]

    @contextlib.contextmanager
    def unlocked(self) -> Iterator[None]:
        """Lets other threads write, for a signal handler that has interrupted a write and now waits for them."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(RuntimeError):  # This thread holds it no more.
                while True:
                    self.lock.release()
                    stack.callback(self.lock.acquire)
            yield

    @abc.abstractmethod
    def begin(self, records: bytes = b"") -> None:
        """Goes on in a new file, which appears with all these records or not at all."""

    @abc.abstractmethod
    def write(self, records: bytes) -> None: ...

    @abc.abstractmethod
    def sync(self) -> None:
        """Returns once all that was written is stored."""

    @abc.abstractmethod
    def release(self) -> None:
        """Leaves nothing open or unsent. An exit handler may still write afterwards."""

    def _name_next(self) -> Path:
        """The stamp is the time, or later if a quick restart or a clock set back would break the files' order."""
        names = [*self.names, *(path.name for path in event_files(self.folder))]
        stamps = [int(stamp[1]) + 1 for name in names if (stamp := re.match(re.escape(PREFIX) + r"(\d+)", name))]
        writer = f"{socket.gethostname()}.{os.getpid()}.{next(_serial_numbers)}"
        self.names.append(f"{PREFIX}{max([int(time.time()), *stamps]):010d}.{writer}")
        return self.folder / self.names[-1]


class _LocalEventFile(EventFile):
    """Each event goes straight to the operating system, so even a kill loses none."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder.resolve())  # The working directory may change.
        folder.mkdir(parents=True, exist_ok=True)
        self._open(self._name_next())
        self._append(first_record())

    def begin(self, records: bytes = b"") -> None:
        with self.lock:
            self.folder.mkdir(exist_ok=True)
            write_whole(path := self._name_next(), first_record() + records)
            self._file.close()
            self._open(path)

    def write(self, records: bytes) -> None:
        with self.lock:
            # Another writer that rewinds the folder replaces this file.
            if self._file.closed or os.fstat(self._file.fileno()).st_nlink < self._n_links:
                self.begin()
            self._append(records)

    def sync(self) -> None:
        # Outside the lock and on a copy of the descriptor, so that the disk never holds up a write.
        with self.lock:
            if self._file.closed:
                return
            descriptor = os.dup(self._file.fileno())
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def release(self) -> None:
        with self.lock:
            self._file.close()

    def _open(self, path: Path) -> None:
        self._file = path.open("ab", buffering=0)
        self._n_links = os.fstat(self._file.fileno()).st_nlink

    def _append(self, record: bytes) -> None:
        n_written = 0
        try:
            while n_written < len(record):
                n_written += self._file.write(record[n_written:])
        except OSError:
            # TensorBoard would read whatever follows half a record as garbage.
            self._file.truncate(self._file.seek(-n_written, os.SEEK_END))
            raise


class _RemoteEventFile(EventFile):
    """An object cannot be appended to, so each `sync` uploads it anew. Once it is large, another is begun."""

    _path: Path | None
    _data: bytearray
    _n_sent: int

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._most_seconds_unsent: float = _MOST_SECONDS_UNSENT
        self._last_sync = time.monotonic()
        self._forget_object()
        self._path = self._name_next()
        _remote_files.add(self)

    def begin(self, records: bytes = b"") -> None:
        with self.lock:
            self.sync()
            self._forget_object()
            self._data += records
            self.sync()

    def write(self, records: bytes) -> None:
        with self.lock:
            self._data += records
            if time.monotonic() - self._last_sync >= self._most_seconds_unsent:
                self.sync()

    def sync(self) -> None:
        with self.lock:
            self._last_sync = time.monotonic()
            if len(self._data) > self._n_sent:
                self._path = self._path or self._name_next()
                upload(self._path, bytes(self._data))
                self._n_sent = len(self._data)
            if self._n_sent > _LARGE_OBJECT_BYTES:
                self._forget_object()

    def release(self) -> None:
        self._most_seconds_unsent = 0
        self.sync()

    def leave_to_parent(self) -> None:
        """The object is the parent's, and a child may end without running its exit handlers."""
        self._forget_object()
        self._most_seconds_unsent = 0

    def _forget_object(self) -> None:
        self._path, self._data = None, bytearray(first_record())
        self._n_sent = len(self._data)


def open_event_file(folder: Path) -> EventFile:
    return _RemoteEventFile(folder) if is_remote(folder) else _LocalEventFile(folder)


def write_whole(path: Path, data: bytes) -> None:
    """Replaces the file whole or not at all, and returns once that would survive a power cut."""
    if is_remote(path):
        upload(path, data)
        return
    # TensorBoard reads any file with "tfevents" in its name.
    partial = path.with_name(f".{os.getpid()}.{next(_serial_numbers)}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _let_child_write() -> None:
    _locks.clear()  # A thread that held one is not in the child.
    for file in _remote_files:
        file.leave_to_parent()


os.register_at_fork(after_in_child=_let_child_write)
