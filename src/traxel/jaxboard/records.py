"""The records of TensorBoard's event files: their framing, and reading them back."""

import functools
import io
import math
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

from traxel.urls import is_remote, retried

PREFIX = "events.out.tfevents."


def framed(event: Event) -> bytes:
    """An event that has no wall time gets the present."""
    event.wall_time = event.wall_time or time.time()
    return frame(event.SerializeToString())


def frame(payload: bytes) -> bytes:
    return _header(len(payload)) + payload + _checksum(payload)


def scalar_payload(tag: str, value: float) -> bytes:
    """Returns an event with only this summary. Serialized messages merge when joined, so a step can go before it."""
    try:
        return _scalar_start(tag) + struct.pack("<f", value)
    except (OverflowError, struct.error):  # It is beyond float32.
        return scalar_payload(tag, math.inf if value > 0 else -math.inf)


def first_record() -> bytes:
    return framed(Event(file_version="brain.Event:2"))


def event_files(folder: Path, pattern: str = "") -> list[Path]:
    """Returns them in the order in which TensorBoard reads them. `pattern` selects subfolders, as "**/" does."""

    def find() -> list[Path]:
        return sorted(folder.glob(f"{pattern}{PREFIX}*"), key=str)

    return retried(find) if is_remote(folder) else find()


def read_records(path: Path) -> Iterator[tuple[bytes, Event | None]]:
    with _open(path) as file:
        yield from records_in(file)


def records_in(file: BinaryIO) -> Iterator[tuple[bytes, Event | None]]:
    """Yields every byte of a file, a record at a time. What is cut off or damaged comes with no event."""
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


@functools.lru_cache(maxsize=4096)
def _scalar_start(tag: str) -> bytes:
    """Building the message takes longer than writing it, and only its last four bytes depend on the value."""
    value = Summary.Value(tag=tag.encode(errors="replace"), simple_value=0)
    return Event(summary=Summary(value=[value])).SerializeToString()[:-4]


@functools.lru_cache(maxsize=1024)
def _header(n_bytes: int) -> bytes:
    length = struct.pack("<Q", n_bytes)
    return length + _checksum(length)


def _open(path: Any) -> BinaryIO:
    return io.BytesIO(retried(lambda: path.fs.cat_file(path.path))) if is_remote(path) else path.open("rb")


def _checksum(data: bytes) -> bytes:
    """TFRecord's masked CRC-32C."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
