"""A run's summary writers and its history, fed together."""

from collections.abc import Mapping
from pathlib import Path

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
                self.log_timing(mode, tag, step, value)

    def log_timing(self, mode: str, tag: str, step: int, value: float) -> None:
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
                self.log_timing(mode, tag, step, value)

    def flush(self) -> None:
        for writer in list(self._writers.values()):
            writer.flush()

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()
        self._writers.clear()
        self._folder = None
