"""Logs: state that only grows at its end, such as a replay, saved as segments that checkpoints share.

So a save costs what is new since the one before.
"""

import functools
import itertools
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Protocol

import numpy as np

from traxel.errors import RunError
from traxel.trainer.checkpoints.format.checkpoint import Segment
from traxel.trainer.checkpoints.format.encoding import checksum_of, encode
from traxel.trainer.checkpoints.reading import read_segments
from traxel.trainer.distributed import hosts
from traxel.trainer.named_arrays import NamedArrays
from traxel.trainer.storage import layout
from traxel.trainer.storage.backends import Storage
from traxel.trainer.storage.background import failed_save

_OWN_FILE = re.compile(r"\.?[a-z]+-\d+-[0-9a-f]{16}\.pkl(\.partial)?")


class Log(Protocol):
    """Numbered rows. A row never changes, and the oldest may be dropped."""

    def span(self) -> range:
        """Returns the rows that a resume needs."""

    def read(self, start: int) -> Iterator[NamedArrays]:
        """Yields copies of the rows from `start` on, in pieces that are small beside the machine's memory.

        It yields nothing if it no longer holds `start`.
        """


class SegmentWriter:
    """Keeps one log's list of segments. `write` and `listing` run on the thread that writes."""

    def __init__(self, storage: Storage, name: str, segments: Iterable[Segment]) -> None:
        self.storage, self._name = storage, name
        self.segments = [_renamed(segment, posixpath.basename(segment["name"])) for segment in segments]
        self._claimed_end = self.segments[-1]["end"] if self.segments else 0

    def claim(self, log: Log) -> Iterator[tuple[int, NamedArrays]]:
        """Yields the pieces that no earlier save has taken, each with its first row."""
        self._claimed_end = max(self._claimed_end, log.span().start)
        for rows in log.read(self._claimed_end):
            start, self._claimed_end = self._claimed_end, self._claimed_end + n_rows(rows)
            yield start, rows

    def reclaim(self, log: Log, missing: Collection[str]) -> Iterator[tuple[int, NamedArrays]]:
        """Yields again the rows of the segments whose files are missing."""
        first_row = log.span().start
        needed = [s for s in self.segments if s["name"] in missing and s["end"] > first_row and not s.get("is_lost")]
        for segment in needed:
            start = max(segment["start"], first_row)
            if (rows := _read_rows(log, start, segment["end"] - start)) is None:
                path = self.storage.locate(f"{layout.SEGMENTS}/{segment['name']}")
                raise RunError(
                    f"{path} was deleted while the run was training, and its rows are no longer in memory. "
                    "The same command goes on without them, unless you put it back."
                )
            yield start, rows

    def write(self, step: int, start: int, rows: NamedArrays) -> None:
        data = encode({"source": rows})
        name = f"{self._name}-{start}-{checksum_of(*data)[:16]}.pkl"
        try:
            self.storage.write(f"{layout.SEGMENTS}/{name}", *data)
        except OSError as error:
            raise failed_save(step, self.storage.locate(""), error) from error
        written = Segment(name=name, sha256=checksum_of(*data), start=start, end=start + n_rows(rows))
        others = [segment for segment in self.segments if segment["end"] != written["end"]]
        self.segments = sorted([*others, written], key=lambda segment: segment["end"])

    def listing(self, span: range) -> list[Segment]:
        self.segments = [segment for segment in self.segments if segment["end"] > span.start]
        return list(self.segments)


class LogWriter:
    """Keeps the segments of all the logs in one folder."""

    def __init__(self, storage: Storage, saved: Mapping[str, list[Segment]]) -> None:
        self._storage = storage
        self._writers = {name: SegmentWriter(storage, name, segments) for name, segments in saved.items()}

    def take_writes(self, step: int, logs: Mapping[str, Log]) -> Iterator[Callable[[], None]]:
        """Yields the writes of the rows that are new, or whose files have gone."""
        missing = self._missing_files()
        for name, log in logs.items():
            writer = self._writers.setdefault(name, SegmentWriter(self._storage, name, []))
            for start, rows in itertools.chain(writer.reclaim(log, missing), writer.claim(log)):
                yield functools.partial(writer.write, step, start, rows)

    def listing(self, spans: Mapping[str, range]) -> dict[str, list[Segment]]:
        return {name: self._writers[name].listing(span) for name, span in spans.items()}

    def read(self, name: str) -> Iterator[tuple[int, NamedArrays]]:
        segments = self._writers[name].segments if name in self._writers else []
        return read_segments(self._storage, "", located({name: segments}, "")[name])

    def _missing_files(self) -> set[str]:
        """The chief's view counts, since all hosts must read the same rows."""
        listed = file_names({name: writer.segments for name, writer in self._writers.items()})
        try:
            missing = listed.difference(own_files(self._storage)) if listed else listed
        except OSError:
            missing = set()  # The writes that follow report it, and are tried again.
        return hosts.gather(missing)[0]


def n_rows(rows: NamedArrays) -> int:
    return len(next(iter(rows.values())))


def _read_rows(log: Log, start: int, count: int) -> NamedArrays | None:
    pieces = []
    for rows in log.read(start):
        pieces.append(rows)
        if sum(map(n_rows, pieces)) >= count:
            return {name: np.concatenate([piece[name] for piece in pieces])[:count] for name in rows}
    return None


def located(logs: Mapping[str, list[Segment]], run_folder: str) -> dict[str, list[Segment]]:
    """Gives each segment its path from a record's own folder, in which the run's is `run_folder`."""
    return {log: [_renamed(s, f"{run_folder}{layout.SEGMENTS}/{s['name']}") for s in logs[log]] for log in logs}


def _renamed(segment: Segment, name: str) -> Segment:
    return {**segment, "name": name}


def file_names(logs: Mapping[str, list[Segment]]) -> set[str]:
    return {posixpath.basename(segment["name"]) for segments in logs.values() for segment in segments}


def own_files(storage: Storage) -> list[str]:
    return list(filter(_OWN_FILE.fullmatch, storage.list(layout.SEGMENTS)))
