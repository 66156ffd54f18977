"""A run's summary writers and its history, fed together."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from traxel.errors import UsageError
from traxel.jaxboard import SummaryWriter
from traxel.trainer.history import History


class Summaries:
    """Opens one writer for each subfolder, on first use.

    Args:
      folder: The run's folder, or None to write nothing.
      history: The curves so far.
      start_step: The first step that this start will log. TensorBoard drops older points from there on.
    """

    def __init__(self, folder: Path | None, history: History, start_step: int) -> None:
        self.history = history
        self._folder = folder
        self._start_step = start_step
        self._writers: dict[str, SummaryWriter] = {}

    def writer(self, name: str) -> SummaryWriter:
        if not is_subfolder(name):
            raise UsageError(f"A writer is named by a subfolder of the run, such as 'samples', but got {name!r}.")
        if name not in self._writers:
            log_dir = (self._folder or Path()) / name
            self._writers[name] = SummaryWriter(log_dir, self._folder is not None, start_step=self._start_step)
        return self._writers[name]

    def log(self, mode: str, step: int, metrics: Mapping[str, float]) -> None:
        """Adds to the history and the mode's writer. A curve never gets a second point at one step."""
        for tag, value in metrics.items():
            latest = self.history.latest(mode, tag)
            if latest is None or latest[0] != step:
                self.history.append(mode, tag, step, value)
                self.write_scalar(mode, tag, step, value)

    def log_any(self, mode: str, step: int, values: Mapping[str, Any]) -> dict[str, float]:
        """Writes each value in the form that suits it. Returns those that are numbers."""
        writer, numbers = self.writer(mode), {}
        for tag, value in values.items():
            if isinstance(value, str):
                writer.text(tag, value, step, markdown=False)
            elif (array := np.asarray(value)).dtype.kind in "OSU":
                raise UsageError(f"{tag!r} must be a number, an image or a string, but is a {type(value).__name__}.")
            elif array.size == 1:
                numbers[tag] = float(array.item())
            else:
                writer.image(tag, array, step)
        self.log(mode, step, numbers)
        return numbers

    def write_scalar(self, mode: str, tag: str, step: int, value: float) -> None:
        """Skips the history, which must not depend on the clock."""
        self.writer(mode).scalar(tag, value, step)

    def write_text(self, tag: str, text: str) -> None:
        """Shows a note about this start in the Text tab, exactly as given."""
        self.writer("train").text(tag, text, self._start_step, markdown=False)

    def write_history(self) -> None:
        """Writes out the curves that a run brought along from another folder."""
        for mode in self.history.modes:
            tags = self.history.metrics_for_mode(mode)
            points = [(step, tag, value) for tag in tags for step, value in self.history.get(mode, tag)]
            for step, tag, value in sorted(points):
                self.write_scalar(mode, tag, step, value)

    def flush(self) -> None:
        for writer in list(self._writers.values()):
            writer.flush()

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()
        self._writers.clear()
        self._folder = None


def is_subfolder(name: Any) -> bool:
    return isinstance(name, str) and name.isprintable() and not {"", ".", ".."}.intersection(name.split("/"))
