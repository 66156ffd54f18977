"""TensorBoard's event files: their names and the framing of their records."""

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

_PREFIX = "events.out.tfevents."


class EventFile:
    """A new event file that sorts after every other in its folder, as TensorBoard's loaders need.

    Each event goes straight to the operating system, so even a kill loses none.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        name = f"{_PREFIX}{_next_timestamp(folder):010d}.{socket.gethostname()}.{os.getpid()}"
        self._file = (folder / name).open("xb", buffering=0)
        self._lock = threading.Lock()
        self.close = weakref.finalize(self, self._file.close)
        self.write(event_pb2.Event(file_version="brain.Event:2"))

    def write(self, event: event_pb2.Event) -> None:
        event.wall_time = time.time()
        payload = event.SerializeToString()
        length = struct.pack("<Q", len(payload))
        record = length + _checksum(length) + payload + _checksum(payload)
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


def read_events(folder: Path) -> Iterator[event_pb2.Event]:
    """Yields the events of a folder's files in order. Each file counts up to its first broken record."""
    for path in sorted(folder.glob(f"{_PREFIX}*")):
        with path.open("rb") as file:
            while len(length := file.read(8)) == 8 and file.read(4) == _checksum(length):
                payload = file.read(struct.unpack("<Q", length)[0])
                if file.read(4) != _checksum(payload):
                    break
                yield event_pb2.Event.FromString(payload)


def _next_timestamp(folder: Path) -> int:
    """Returns the time, or later if a quick restart or a clock set back would break the files' order."""
    stamps = (re.match(re.escape(_PREFIX) + r"(\d+)", path.name) for path in folder.iterdir())
    return max([int(time.time()), *(int(stamp[1]) + 1 for stamp in stamps if stamp)])


def _checksum(data: bytes) -> bytes:
    """TFRecord's masked CRC-32C."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
