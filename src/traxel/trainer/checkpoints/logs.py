"""Logs: state that only grows at its end, such as a replay, saved as segments that checkpoints share.

So a save costs what is new since the one before.
"""

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

from traxel.trainer.checkpoints.background import failed_save
from traxel.trainer.checkpoints.encoding import checksum_of, encode
from traxel.trainer.checkpoints.storage import Storage
from traxel.trainer.named_arrays import NamedArrays

Segment = dict[str, Any]
"""A file's `name` and `sha256`, and the `start` and `end` of its rows."""

FOLDER = "segments"
_OWN_FILE = re.compile(r"\.?[a-z]+-\d+-[0-9a-f]{16}\.pkl(\.partial)?")


class Log(Protocol):
    """Numbered rows. A row never changes, and the oldest may be dropped."""

    def span(self) -> range:
        """Returns the rows that a resume needs."""

    def read(self, start: int) -> Iterator[NamedArrays]:
        """Yields copies of the rows from `start` on, in pieces that are small beside the machine's memory."""


class SegmentWriter:
    """Keeps one log's list of segments. All but `claim` runs on the thread that writes."""

    def __init__(self, storage: Storage, name: str, segments: Iterable[Segment]) -> None:
        self.storage, self._name = storage, name
        self.segments = [segment | {"name": posixpath.basename(segment["name"])} for segment in segments]
        self._claimed_end = self.segments[-1]["end"] if self.segments else 0

    def claim(self, log: Log) -> Iterator[tuple[int, NamedArrays]]:
        """Yields the pieces that no earlier save has taken, each with its first row."""
        self._claimed_end = max(self._claimed_end, log.span().start)
        for rows in log.read(self._claimed_end):
            start, self._claimed_end = self._claimed_end, self._claimed_end + n_rows(rows)
            yield start, rows

    def write(self, step: int, start: int, rows: NamedArrays) -> None:
        data = encode({"source": rows})
        name = f"{self._name}-{start}-{checksum_of(data)[:16]}.pkl"
        try:
            self.storage.write(f"{FOLDER}/{name}", data)
        except OSError as error:
            raise failed_save(step, self.storage.locate(""), error) from error
        self.segments.append({"name": name, "sha256": checksum_of(data), "start": start, "end": start + n_rows(rows)})

    def listing(self, span: range) -> list[Segment]:
        self.segments = [segment for segment in self.segments if segment["end"] > span.start]
        return list(self.segments)


def n_rows(rows: NamedArrays) -> int:
    return len(next(iter(rows.values())))


def located(logs: Mapping[str, list[Segment]], run_folder: str) -> dict[str, list[Segment]]:
    """Gives each segment its path from a record's own folder, in which the run's is `run_folder`."""
    return {name: [s | {"name": f"{run_folder}{FOLDER}/{s['name']}"} for s in logs[name]] for name in logs}


def file_names(logs: Mapping[str, list[Segment]]) -> set[str]:
    return {posixpath.basename(segment["name"]) for segments in logs.values() for segment in segments}


def own_files(storage: Storage) -> list[str]:
    return list(filter(_OWN_FILE.fullmatch, storage.list(FOLDER)))
