"""Takes a folder's event files back to a step.

TensorBoard's default loader ignores `SessionLog.START`, so what a dead run logged has to leave the files.
"""

import math
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData, SessionStartInfo

from traxel.jaxboard.event_file import EventFile, write_whole
from traxel.jaxboard.records import event_files, first_record, framed, read_records

HPARAMS_TAG = "_hparams_/session_start_info"


class _Entry(NamedTuple):
    """A record that matters to a rewind: a summary, a start, or damage. `position` counts its file's records."""

    path: Path
    position: int
    step: int = 0
    wall_time: float = 0
    tag: str | None = None
    hparams: bytes | None = None
    is_start: bool = False


def start_event(step: int) -> Event:
    """The message tells it from the bare one that begins a file of a first-release trainer."""
    return Event(step=step, session_log=SessionLog(status=SessionLog.START, msg="jaxboard"))


class Scope(NamedTuple):
    """What a rewind may take of that which other writers have logged.

    Attributes:
      prefixes: Only tags that start with one of these go by the step.
      outdated_column: HParams that have a column of this name go too, though none replace them.
    """

    prefixes: tuple[str, ...] = ("",)
    outdated_column: str | None = None


EVERY_TAG = Scope()


def rewind(file: EventFile, step: int, scope: Scope = EVERY_TAG) -> None:
    """Sets aside what other writers logged in the folder from `step` on, and HParams that later ones replace.

    Each file is replaced whole, and only once all that it loses is stored elsewhere. So a kill at any moment loses
    nothing, and the next rewind finishes the work.
    """
    with file.lock:
        file.sync()
        entries = [entry for path in event_files(file.folder) for entry in _read_entries(path)]
        dead = set(_find_dead(entries, step, file.names, scope))
        if not dead:
            return
        first_moved = _first_step_to_repeat(entries, dead, step)
        moved = {each for each in entries if each.tag and each.step >= first_moved and each not in dead}
        kept, records_moved, records_dead = _split_files(dead, moved)
        name = f"abandoned.{int(time.time())}.{zlib.crc32(records_dead):08x}"
        write_whole(file.folder / name, first_record() + records_dead)
        # The Python loader takes a folder's first start for no restart.
        file.begin(2 * framed(start_event(first_moved)) + records_moved)
        for path, records in kept.items():
            write_whole(path, records)


def _read_entries(path: Path) -> Iterator[_Entry]:
    for position, (_, event) in enumerate(read_records(path)):
        if event is None:
            yield _Entry(path, position)
        elif event.HasField("source_metadata"):
            return  # Another library's, which may have it open and would not notice that it was replaced.
        elif event.summary.value:
            value = event.summary.value[0]
            hparams = _read_hparams(value.metadata.plugin_data.content) if value.tag == HPARAMS_TAG else None
            yield _Entry(path, position, event.step, event.wall_time, value.tag, hparams)
        elif event.session_log.status == SessionLog.START:
            yield _Entry(path, position, event.step, event.wall_time, is_start=True)


def _read_hparams(content: bytes) -> bytes:
    """Returns bytes that are equal for equal settings."""
    session = HParamsPluginData.FromString(content).session_start_info
    session.ClearField("start_time_secs")
    return session.SerializeToString(deterministic=True)


def _columns_of(hparams: bytes) -> list[str]:
    return list(SessionStartInfo.FromString(hparams).hparams)


def _find_dead(entries: Sequence[_Entry], step: int, own_names: Sequence[str], scope: Scope) -> Iterator[_Entry]:
    """Goes backwards, since a start outdates what was logged before it, from its step on."""
    starts: list[_Entry] = []
    lowest_start, latest_hparams = math.inf, None
    for entry in reversed(entries):
        if entry.is_start:
            starts.append(entry)
            lowest_start = min(lowest_start, entry.step)
        elif (
            entry.tag is None
            or (
                entry.hparams
                and scope.outdated_column in _columns_of(entry.hparams)
                and entry.path.name not in own_names
            )
            or (entry.step >= step and entry.path.name not in own_names and entry.tag.startswith(scope.prefixes))
            or (entry.step >= lowest_start and any(_outdates(start, entry) for start in starts))
        ):
            yield entry
        elif entry.hparams is not None:
            latest_hparams = latest_hparams or entry.hparams
            if entry.hparams != latest_hparams:  # TensorBoard would show the first.
                yield entry


def _outdates(start: _Entry, entry: _Entry) -> bool:
    """An earlier file may have a writer that went on after the start."""
    return entry.step >= start.step and entry.wall_time <= start.wall_time


def _first_step_to_repeat(entries: Sequence[_Entry], dead: set[_Entry], step: int) -> int:
    """A TensorBoard that is running has read the dead points. It drops them on reading an earlier one of their tag."""
    last_alive: dict[str, int] = {}
    for entry in entries:
        if entry.tag and entry.hparams is None:
            if entry not in dead:
                last_alive[entry.tag] = entry.step
            else:
                step = min(step, last_alive.get(entry.tag, entry.step))
    return step


def _split_files(dead: set[_Entry], moved: set[_Entry]) -> tuple[dict[Path, bytes], bytes, bytes]:
    """Returns what stays in each file that changes, the records that move to a new one, and the dead ones."""
    records_moved: list[bytes] = []
    records_dead: list[bytes] = []
    homes = {(each.path, each.position): records_dead if each in dead else records_moved for each in dead | moved}
    kept = {}
    for path in sorted({path for path, _ in homes}, key=str):
        staying: list[bytes] = []
        for position, (record, _) in enumerate(read_records(path)):
            homes.get((path, position), staying).append(record)
        kept[path] = b"".join(staying)
    return kept, b"".join(records_moved), b"".join(records_dead)
