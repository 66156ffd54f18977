"""The writers of a run's subfolders, which follow the run back to its checkpoint."""

import itertools
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from traxel.errors import RunError
from traxel.jaxboard.records import event_files, read_events, read_records
from traxel.jaxboard.rewinding import EVERY_TAG, Scope
from traxel.jaxboard.writer import SummaryWriter
from traxel.secrets import redact_text


class RunWriter(SummaryWriter):
    """Writes to the subfolder `name` of `run`, or nowhere if that is None. It alters no older file until `rewind`.

    Users only borrow it, so `close` and the end of a `with` block flush it, and its owner calls `release`.
    """

    def __init__(self, run: Path | None, name: str) -> None:
        super().__init__((run or Path()) / name, run is not None)
        self._has_rewound = False
        self._write_event(Event(session_log=_mark(name)))

    def close(self) -> None:
        if not self._is_closed and sys.exception() is None:
            with self._explaining_storage_errors():
                self.flush()

    def release(self) -> None:
        super().close()

    def rewind(self, step: int, scope: Scope = EVERY_TAG) -> None:
        """Sets aside what earlier starts logged from `step` on."""
        self._rewind(step, scope)
        if scope.prefixes == EVERY_TAG.prefixes:
            self._rewind_embeddings(step)
        self._has_rewound = True

    def hand_on_to(self, successor: Callable[[], "RunWriter"]) -> None:
        """A compiled function keeps its writer. Once this is released, what that logs goes to the one of the time."""
        self._dispatcher.hand_on = lambda summaries, step: successor().take_over(summaries, step)

    def take_over(self, summaries: Mapping[str, Any], step: int) -> None:
        self._store(None, summaries, step)

    def _replace_hparams(self) -> None:
        if self._has_rewound:
            super()._replace_hparams()


def wall_times(folder: Path) -> dict[int, dict[str, float]]:
    """Returns when each summary was written, by step and tag."""
    times: dict[int, dict[str, float]] = {}
    try:
        for event in read_events(folder):
            times.setdefault(event.step, {}).update({value.tag: event.wall_time for value in event.summary.value})
    except OSError as error:
        raise RunError(redact_text(f"Cannot read the summaries in {folder}: {error.strerror}.")) from error
    return times


def find_run_subfolders(run: Path) -> list[str]:
    """Returns the names of those that a `RunWriter` of this run has written to."""
    names: set[str] = set()
    for path in event_files(run, "*/**/"):
        name = "/".join(path.parent.parts[len(run.parts) :])
        if name not in names and _is_marked(path, name):
            names.add(name)
    return sorted(names)


def _is_marked(path: Path, name: str) -> bool:
    """The mark follows the file's version. That of the first release is a start with no message."""
    marks = [_mark(name), SessionLog(status=SessionLog.START)]
    return any(event and event.session_log in marks for _, event in itertools.islice(read_records(path), 2))


def _mark(name: str) -> SessionLog:
    """TensorBoard ignores it. It tells a run's own subfolders from the user's, and from those of a run inside."""
    return SessionLog(status=SessionLog.CHECKPOINT, msg=name)
