"""A run's summary writers and its history, fed together."""

import contextlib
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from traxel.errors import RunError, UsageError
from traxel.jaxboard import SummaryWriter, media
from traxel.jaxboard.dispatch import naming
from traxel.jaxboard.rewinding import Scope
from traxel.jaxboard.run_writer import RunWriter, find_run_subfolders, wall_times
from traxel.secrets import redact_text
from traxel.trainer.storage import layout
from traxel.trainer.storage.backends import storage_at
from traxel.trainer.tracking.curves import Curve, is_evaluated
from traxel.trainer.tracking.history import History
from traxel.trainer.tracking.metrics import Metric, is_subfolder
from traxel.trainer.tracking.overview import PREFIX, ROOT, Overview
from traxel.urls import is_remote


class Notes(NamedTuple):
    """What TensorBoard shows of a start, beside its metrics."""

    hparams: Mapping[str, Any]
    texts: Mapping[Metric, str]


class Summaries:
    """Opens one writer for each subfolder, on first use.

    Args:
      folder: The run's folder, or None to write nothing.
      history: The curves so far.
      start_step: The first step that this start will log.
      owes_curves: Whether the history comes from another folder, and is not in this one's event files yet.
      origin: For a new branch, the run or kept checkpoint that its history comes from.
      phase_start_steps: The same as `start_step` for each phase's subfolder, whose curves go by its own counter.

    Attributes:
      has_written: Whether any file was made or changed.
    """

    def __init__(
        self,
        folder: Path | None,
        history: History,
        start_step: int,
        owes_curves: bool = False,
        origin: Path | None = None,
        phase_start_steps: Mapping[str, int] | None = None,
    ) -> None:
        self.history, self.owes_curves = history, owes_curves
        self._make_notes: Callable[[], Notes] | None = None
        self._descriptions: dict[Curve, str] = {}
        self._overview = Overview()
        self.has_written = False
        self._folder, self._start_step = folder, start_step
        self._phase_start_steps = phase_start_steps or {}
        self._origin = origin and _run_of(origin)
        self._has_rewound = False
        self._writers: dict[str, RunWriter] = {}
        self._opening = threading.RLock()

    def writer(self, name: str) -> RunWriter:
        if not is_subfolder(name):
            raise UsageError(f"A writer is named by a subfolder of the run, such as 'samples', but got {name!r}.")
        return self._writer(name)

    def declare(self, metrics: Sequence[Metric], overview: Overview) -> None:
        """Gives the tags their descriptions and the overview its curves. Call it before anything is logged."""
        self._overview = overview
        self._descriptions = {each.curve: each.description for each in metrics} | overview.descriptions()

    def rewind(self) -> None:
        """Sets aside what earlier starts logged from `start_step` on, in every subfolder. Call it before training."""
        if self._has_rewound or self._folder is None:
            return
        try:
            names = [name for name in find_run_subfolders(self._folder) if not _is_in_other_run(self._folder, name)]
        except OSError as error:
            raise RunError(redact_text(f"Cannot read the summaries in {self._folder}: {error.strerror}.")) from error
        for name in names:
            self.writer(name)
        for name, writer in list(self._writers.items()):
            self._rewind(name, writer)
        self._has_rewound = True

    def log(self, mode: str, step: int, metrics: Mapping[str, float]) -> None:
        """Adds to the history and the mode's writer. A curve never gets a second point at one step."""
        new = {tag: value for tag, value in metrics.items() if (self.history.latest(mode, tag) or [None])[0] != step}
        for (folder, tag), value in self._overview.points(mode, new).items():
            self._writer(folder).scalar(tag, value, step)
        for tag, value in new.items():
            self.write_scalar(mode, tag, step, value)
            self.history.append(mode, tag, step, value)

    def write_media(self, mode: str, step: int, values: Mapping[str, Any]) -> dict[str, float]:
        """Writes arrays as images and strings as text. Returns the rest, as numbers for `log`."""
        writer, numbers = self.writer(mode), {}
        for tag, value in values.items():
            if isinstance(value, str):
                writer.text(tag, value, step, markdown=False)
                continue
            with naming(tag):
                if media.as_array(value).dtype.kind in "OSU":
                    raise UsageError(f"It must be a number, an image or a string, but is a {type(value).__name__}.")
                array = media.as_numbers(value)
            if array.size == 1:
                numbers[tag] = float(array.item())
            else:
                writer.image(tag, array, step)
        return numbers

    def write_scalar(self, mode: str, tag: str, step: int, value: float) -> None:
        """Skips the history, which must not depend on the clock."""
        self.writer(mode).scalar(tag, value, step)

    def write_text(self, note: Metric, text: str, step: int | None = None) -> None:
        """Shows it in the Text tab, exactly as given. By default it is about this start."""
        writer = self.writer(note.mode)
        if note.description:
            writer.describe(note.tag, note.description)
        writer.text(note.tag, text, self._start_step if step is None else step, markdown=False)

    def has_logged(self, note: Metric) -> bool:
        """Whether the event files have the tag. It reads them all."""
        times = wall_times(self._folder / note.mode) if self._folder else {}
        return any(note.tag in tags for tags in times.values())

    def hold_notes(self, make_notes: Callable[[], Notes]) -> None:
        """They wait for `write_notes`, so that only looking at a run changes nothing."""
        self._make_notes = make_notes

    def write_notes(self) -> None:
        """Also writes the curves that a new branch brought along. Each writer does so as it opens."""
        if self._make_notes is None:
            return
        for inherited in self.history.modes if self.owes_curves else ():
            self.writer(inherited)
        self.owes_curves = False
        if self._folder is not None:
            hparams, texts = self._make_notes()
            self._writer(ROOT).hparams(hparams)
            self._writer(ROOT).layout(self._overview.layout())
            for note, text in texts.items():
                self.write_text(note, text)
        self._make_notes = None

    def flush(self) -> None:
        for writer in list(self._writers.values()):
            writer.flush()

    def close(self) -> None:
        writers, self._writers, self._folder = self._writers, {}, None
        with contextlib.ExitStack() as closing:
            for writer in writers.values():
                closing.callback(writer.release)

    def _writer(self, name: str) -> RunWriter:
        if name not in self._writers:
            with self._opening:
                self._writers[name] = self._writers.get(name) or self._open(name)
        return self._writers[name]

    def _start_step_of(self, name: str) -> int:
        return self._phase_start_steps.get(name.partition("/")[0], self._start_step)

    def _open(self, name: str) -> RunWriter:
        if self._folder is None:
            return RunWriter(None, name)
        if not is_remote(self._folder) and not self._folder.is_dir():
            raise RunError(
                f"{self._folder} was moved or deleted while the run was training. Resume it where it is now."
            )
        if name != ROOT and _is_in_other_run(self._folder, name):
            raise UsageError(f"The subfolder {name!r} belongs to another run. Give the writer another name.")
        self.has_written = True
        if name == ROOT:
            return self._open_root(self._folder)
        writer = RunWriter(self._folder, name)
        self._prepare(writer, name)
        if self._start_step == 0 and (past := self.history.by_step(name)):
            times = wall_times(self._origin / name) if self._origin else {}
            for step, numbers in past.items():
                for tag, number in numbers.items():
                    writer.scalar(tag, number, step, wall_time=times.get(step, {}).get(tag))
        return writer

    def _open_root(self, folder: Path) -> RunWriter:
        """Writes whatever the overview lacks of the history, as all of it in a branch or a run of the first release."""
        logged = functools.cache(lambda name: wall_times(folder / name) if self._start_step else {})
        writer = RunWriter(folder, ROOT)
        self._prepare(writer, ROOT)
        origin_times = functools.cache(lambda mode: wall_times((self._origin or folder) / mode))
        for mode, step, points in self._overview.points_of(self.history):
            if any(name == ROOT and tag not in logged(ROOT).get(step, ()) for name, tag in points):
                wall_time = min(origin_times(mode).get(step, {}).values(), default=None)
                for (name, tag), number in points.items():
                    if tag not in logged(name).get(step, ()):
                        (writer if name == ROOT else self._writer(name)).scalar(tag, number, step, wall_time=wall_time)
        return writer

    def _prepare(self, writer: RunWriter, name: str) -> None:
        for (mode, tag), description in self._descriptions.items():
            if mode == name and description:
                writer.describe(tag, description)
        if self._has_rewound:
            self._rewind(name, writer)

    def _rewind(self, name: str, writer: RunWriter) -> None:
        """The first release kept a run's HParams beside its metrics, where they would now make a second row."""
        outdated = "should_write_summaries" if is_evaluated(name) or name == "train" else None
        writer.rewind(self._start_step_of(name), Scope((PREFIX,)) if name == ROOT else Scope(outdated_column=outdated))


class LaterWriter:
    """Stands for a writer before any folder is open, and follows the trainer into whichever it opens."""

    def __init__(self, current: Callable[[], SummaryWriter]) -> None:
        self._current = current

    def __getattr__(self, name: str) -> Any:
        return getattr(self._current(), name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._current().close()


def _run_of(checkpoint: Path) -> Path:
    folder = checkpoint.parent if checkpoint.name == layout.RECORD else checkpoint
    return folder.parent.parent if folder.parent.name == layout.KEPT else folder


def _is_in_other_run(run: Path, name: str) -> bool:
    parts = name.split("/")
    return any(layout.RECORD in storage_at(run).list("/".join(parts[:depth])) for depth in range(1, len(parts) + 1))
