"""TensorBoard's event files: their names and the framing of their records."""

import logging
import os
import re
import socket
import struct
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

import google_crc32c
from tensorboard.compat.proto import event_pb2

from traxel.urls import retried, upload

logger = logging.getLogger(__name__)

_PREFIX = "events.out.tfevents."
_VERSION = "brain.Event:2"
_LARGE_OBJECT_BYTES = 1 << 20
_MOST_SECONDS_UNSENT = 60


class EventFile:
    """A new event file that sorts after every other in its folder, as TensorBoard's loaders need.

    Each event goes straight to the operating system, so even a kill loses none.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file = (folder / _name(_next_timestamp(folder))).open("xb", buffering=0)
        self._lock = threading.Lock()
        self.close = weakref.finalize(self, self._file.close)
        self.write(event_pb2.Event(file_version=_VERSION))

    def write(self, event: event_pb2.Event) -> None:
        record = _framed(event)
        with self._lock:
            n_written = 0
            try:
                while n_written < len(record):
                    n_written += self._file.write(record[n_written:])
            except OSError:
                # TensorBoard would read whatever follows half a record as garbage.
                self._file.truncate(self._file.seek(-n_written, os.SEEK_CUR))
                raise

    def sync(self) -> None:
        os.fsync(self._file.fileno())


class RemoteEventFile:
    """An object cannot be appended to, so each `sync` uploads it anew. Once it is large, another is begun."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock, self._n_sent = folder, threading.Lock(), 0
        self._begin(retried(lambda: _next_timestamp(folder) if folder.is_dir() else int(time.time())))
        self._last_sync = time.monotonic()

    def write(self, event: event_pb2.Event) -> None:
        with self._lock:
            self._data += _framed(event)
        if time.monotonic() - self._last_sync > _MOST_SECONDS_UNSENT:
            self.sync()

    def sync(self) -> None:
        with self._lock:
            self._last_sync = time.monotonic()
            if len(self._data) > self._n_sent:
                upload(self._folder / _name(self._timestamp), bytes(self._data))
                self._n_sent = len(self._data)
            if self._n_sent > _LARGE_OBJECT_BYTES:
                self._begin(self._timestamp + 1)

    def close(self) -> None:
        """All up to the last checkpoint is there already, so a failure loses little."""
        try:
            self.sync()
        except OSError as error:
            logger.warning("The last summaries for %s are lost: %s.", self._folder, error.strerror)

    def _begin(self, timestamp: int) -> None:
        self._timestamp, self._data = timestamp, bytearray(_framed(event_pb2.Event(file_version=_VERSION)))
        self._n_sent = len(self._data)


def read_events(folder: Path) -> Iterator[event_pb2.Event]:
    """Yields the events of a folder's files in order. Each file counts up to its first broken record."""
    for path in sorted(folder.glob(f"{_PREFIX}*")):
        with path.open("rb") as file:
            while len(length := file.read(8)) == 8 and file.read(4) == _checksum(length):
                payload = file.read(struct.unpack("<Q", length)[0])
                if file.read(4) != _checksum(payload):
                    break
                yield event_pb2.Event.FromString(payload)


def _name(timestamp: int) -> str:
    return f"{_PREFIX}{timestamp:010d}.{socket.gethostname()}.{os.getpid()}"


def _framed(event: event_pb2.Event) -> bytes:
    event.wall_time = time.time()
    payload = event.SerializeToString()
    length = struct.pack("<Q", len(payload))
    return length + _checksum(length) + payload + _checksum(payload)


def _next_timestamp(folder: Path) -> int:
    """Returns the time, or later if a quick restart or a clock set back would break the files' order."""
    stamps = (re.match(re.escape(_PREFIX) + r"(\d+)", path.name) for path in folder.iterdir())
    return max([int(time.time()), *(int(stamp[1]) + 1 for stamp in stamps if stamp)])


def _checksum(data: bytes) -> bytes:
    """TFRecord's masked CRC-32C."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
