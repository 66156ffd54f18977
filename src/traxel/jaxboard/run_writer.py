"""The writers of a run's subfolders, which follow the run back to its checkpoint."""

import itertools
import sys
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from traxel.errors import RunError
from traxel.jaxboard import rewinding
from traxel.jaxboard.records import event_files, read_events, read_records
from traxel.jaxboard.writer import SummaryWriter
from traxel.secrets import redact_text


class RunWriter(SummaryWriter):
    """Writes to the subfolder `name` of `run`, or nowhere if that is None. It alters no older file until `rewind`.

    Users only borrow it, so `close` and the end of a `with` block flush it, and its owner calls `release`.
    With an `own_prefix` it shares the folder: a rewind then takes only the tags that start with that.
    """

    def __init__(self, run: Path | None, name: str, own_prefix: str = "") -> None:
        super().__init__((run or Path()) / name, run is not None)
        self._has_rewound, self._own_prefix = False, own_prefix
        self._write_event(Event(session_log=_mark(name)))

    def close(self) -> None:
        if not self._is_closed and sys.exception() is None:
            with self._explaining_storage_errors():
                self.flush()

    def release(self) -> None:
        super().close()

    def rewind(self, step: int) -> None:
        """Sets aside what earlier starts logged from `step` on."""
        self._rewind(step)
        if not self._own_prefix:
            self._rewind_embeddings(step)
        self._has_rewound = True

    def _rewind(self, step: int) -> None:
        if self._file is not None:
            with self._explaining_storage_errors():
                rewinding.rewind(self._file, step, self._own_prefix)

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
