"""The records of TensorBoard's event files: their framing, and reading them back."""

import io
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event

from traxel.urls import is_remote, retried

PREFIX = "events.out.tfevents."


def framed(event: Event) -> bytes:
    """An event that has no wall time gets the present."""
    event.wall_time = event.wall_time or time.time()
    payload = event.SerializeToString()
    length = struct.pack("<Q", len(payload))
    return length + _checksum(length) + payload + _checksum(payload)


def first_record() -> bytes:
    return framed(Event(file_version="brain.Event:2"))


def event_files(folder: Path, pattern: str = "") -> list[Path]:
    """Returns them in the order in which TensorBoard reads them. `pattern` selects subfolders, as "**/" does."""

    def find() -> list[Path]:
        return sorted(folder.glob(f"{pattern}{PREFIX}*"), key=str)

    return retried(find) if is_remote(folder) else find()


def read_records(path: Path) -> Iterator[tuple[bytes, Event | None]]:
    """Yields every byte of a file, a record at a time. What is cut off or damaged comes with no event."""
    with _open(path) as file:
        while head := file.read(12):
            if head[8:] != _checksum(head[:8]):
                yield head + file.read(), None  # Nothing tells where the next record begins.
                return
            payload, checksum = file.read(struct.unpack_from("<Q", head)[0]), file.read(4)
            yield head + payload + checksum, Event.FromString(payload) if checksum == _checksum(payload) else None


def read_events(folder: Path) -> Iterator[Event]:
    """Yields the whole events of a folder's files, in order."""
    for path in event_files(folder):
        yield from (event for _, event in read_records(path) if event is not None)


def _open(path: Any) -> BinaryIO:
    return io.BytesIO(retried(lambda: path.fs.cat_file(path.path))) if is_remote(path) else path.open("rb")


def _checksum(data: bytes) -> bytes:
    """TFRecord's masked CRC-32C."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
