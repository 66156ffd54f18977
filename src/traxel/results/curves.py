"""A run's curves, from its checkpoint and its event files."""

import bisect
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tensorboard.compat.proto.event_pb2 import SessionLog

from traxel.errors import UsageError
from traxel.jaxboard.records import read_events
from traxel.results.groups import has_begun, read_group
from traxel.secrets import redact_text
from traxel.settings.checks import path_or_url
from traxel.trainer.checkpoints.finding import find_weights
from traxel.trainer.storage import layout
from traxel.trainer.tracking.curves import Curve
from traxel.trainer.tracking.history import History
from traxel.trainer.tracking.overview import BAND_PREFIX, PREFIX
from traxel.trainer.tracking.stock_metrics import EPOCH_SECONDS

Points = list[tuple[int, float]]


class RunCurves(NamedTuple):
    """A history, with what the run's checkpoint says of it.

    Attributes:
      kind: "policy", "model", or "custom" for a trainer of the user's own.
      phases: The modes whose curves go by a counter of their own.
    """

    history: History
    kind: str = ""
    phases: Collection[str] = ()
    settings: Mapping[str, Any] = {}
    bindings: Mapping[str, str] = {}

    @property
    def curves(self) -> list[Curve]:
        return [(mode, tag) for mode in self.history.modes for tag in self.history.metrics_for_mode(mode)]

    @property
    def environment(self) -> str:
        return redact_text(str(self.settings.get("env_name") or ""))

    @property
    def is_timed(self) -> bool:
        return bool(self.history.latest(*EPOCH_SECONDS.curve))

    def last_step(self, mode: str) -> int:
        return max(self.history.get(mode, tag)[-1][0] for tag in self.history.metrics_for_mode(mode))

    def seconds_at(self, steps: Sequence[Any]) -> list[float]:
        """The time spent training up to each step; NaN past the run's end. Pauses and redone steps do not count."""
        ends, seconds = zip((0, 0.0), *self.history.get(*EPOCH_SECONDS.curve), strict=True)
        return np.interp(steps, ends, np.cumsum(seconds), right=np.nan).tolist()


def load_history(path: str | os.PathLike[str]) -> History:
    """Returns every scalar of a run, even of one that is training or saves no checkpoints.

    The checkpoint gives its own points in full precision. The event files add the timings, the user's own
    scalars and the points since. A group gives the curves of all its runs, with modes such as "seed_0/eval".

    Args:
      path: The folder of a run or a group.
    """
    place = path_or_url("The run", path)
    if (group := read_group(place)) is None:
        return load_run(place).history
    begun = [name for name in group.folders() if has_begun(place, name)]
    histories = {name: load_run(place / name).history.to_dict() for name in begun}
    return History.from_dict({f"{name}/{mode}": run[mode] for name, run in histories.items() for mode in run})


def load_run(run: Path) -> RunCurves:
    try:
        logged = {mode: read_scalars(run / mode) for mode in _summary_folders(run)}
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from error
    try:
        checkpoint = find_weights(run)
        history = History() if checkpoint.is_snapshot and logged else History.from_dict(checkpoint.history)
        run_curves = RunCurves(
            history,
            checkpoint.network_spec["kind"],
            set(checkpoint.phase_steps),
            checkpoint.settings,
            checkpoint.bindings,
        )
    except UsageError:
        if not logged:
            raise
        run_curves = RunCurves(history := History())
    for mode, curves in logged.items():
        for tag, points in curves.items():
            last_step, _ = history.latest(mode, tag) or (-1, None)
            for step, value in () if tag.startswith((PREFIX, BAND_PREFIX)) else points:
                if step > last_step:
                    history.append(mode, tag, step, value)
    return run_curves


def _summary_folders(run: Path) -> set[str]:
    """A task's folders lie one level down, and so do those of a run that was started inside this one."""
    folders = {file.parent for pattern in ("*", "*/*") for file in run.glob(f"{pattern}/events.out.*")}
    return {
        folder.relative_to(run).as_posix()
        for folder in folders
        if not any((each / layout.RECORD).exists() for each in {folder, folder.parent} - {run})
    }


def read_scalars(folder: Path) -> dict[str, Points]:
    """As in TensorBoard, a step that is logged again replaces what was there from that step on."""
    curves: dict[str, Points] = {}

    def cut(points: Points, step: int) -> None:
        del points[bisect.bisect_left(points, step, key=lambda point: point[0]) :]

    for event in read_events(folder):
        if event.session_log.status == SessionLog.START:
            for points in curves.values():
                cut(points, event.step)
        for value in event.summary.value:
            if value.HasField("simple_value"):
                cut(points := curves.setdefault(value.tag, []), event.step)
                points.append((event.step, value.simple_value))
    return curves
