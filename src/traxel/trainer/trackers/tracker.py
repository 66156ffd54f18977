"""What a tracker is given, and what it has to do."""

import abc
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from traxel.errors import UsageError
from traxel.secrets import redact, redact_text
from traxel.settings import checks

Kind = Literal["scalar", "histogram", "text", "image", "video", "audio"]
Status = Literal["finished", "killed", "failed"]
Setting = bool | int | float | str

SUFFIXES = {"image": "png", "video": "gif", "audio": "wav"}
"""The file format of each kind whose value is bytes."""

_MAX_NAME_LENGTH = 200


class Point(NamedTuple):
    """One summary of a run.

    Attributes:
      name: That of its curve: the subfolder and the tag, such as `eval/metrics/loss`. No other curve has it.
      kind: 'scalar', 'histogram', 'text', 'image', 'video' or 'audio'.
      step: Its place on the x axis.
      value: A float; a dict of `edges` and `counts`; a string; or the bytes of a PNG, a GIF or a WAV file.
      wall_time: When it was logged, in seconds since 1970.
      phase: The phase whose counter `step` is, or None if it is the run's.
    """

    name: str
    kind: Kind
    step: int
    value: Any
    wall_time: float
    phase: str | None = None


class TrackedRun(NamedTuple):
    """Says which run a tracker is opened for.

    Attributes:
      id: 32 hexadecimal digits, the same on every start of the run and for all its trackers.
      name: That of its folder, with the group's in front for a member of one.
      group: The name of its group's folder, if it is in one.
      folder: The run's `output_dir`.
    """

    id: str
    name: str
    group: str | None
    folder: Path


class Tracker(abc.ABC):
    """A place that gets a run's settings, curves and media, once a checkpoint has made them final.

    Each run works with a shallow copy, on a thread of its own. So `open` may set attributes, one tracker can serve many
    runs, and any method may be slow or raise: what it failed to take is given again later.

    Args:
      timeout_seconds: How long closing a run waits for this tracker.
    """

    timeout_seconds = 30.0

    def __init__(self, timeout_seconds: float = 30.0) -> None:
        self.timeout_seconds = checks.check_positive("timeout_seconds", timeout_seconds)

    @property
    def destination(self) -> str:
        """Tells two trackers of one class apart. A run sends its whole past to a destination that is new to it."""
        return ""

    def check(self, folder: Path) -> None:  # noqa: B027
        """May refuse a run's folder with a `UsageError`, before any file is touched."""

    @abc.abstractmethod
    def open(self, run: TrackedRun) -> None:
        """Finds the tracked run that has `run.id`, or else makes it."""

    def last_steps(self) -> Mapping[str, int] | None:
        """Returns the last step that the tracked run holds of each curve, by name. It is asked again after a failure.

        With None the run goes by its own record, so a kill or an error in `log` can repeat the points of that call.
        """
        return None

    def clean_name(self, name: str) -> str:
        """Returns a name that the tracker accepts. By default that is a relative path of plain characters."""
        parts = re.sub(r"[^\w./ -]", "_", name).encode()[:_MAX_NAME_LENGTH].decode(errors="ignore").split("/")
        return "/".join(part if part.strip(". ") else "_" for part in parts)

    def log_settings(self, settings: Mapping[str, Setting]) -> None:  # noqa: B027
        """Takes the columns of the HParams tab, on each start. They may differ from those of the start before."""

    @abc.abstractmethod
    def log(self, points: Sequence[Point]) -> None:
        """Stores up to 1,000 points before it returns. Each curve's steps rise, and none comes twice."""

    def close(self, status: Status) -> None:  # noqa: B027
        """This start of the run has ended: 'finished', 'killed' short of its budget, or 'failed'."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({redact_text(self.destination)})"


def check_trackers(name: str, value: Any) -> tuple[Tracker, ...]:
    trackers = tuple(value) if isinstance(value, list | tuple) else () if value is None else (value,)
    for index, tracker in enumerate(trackers):
        if not isinstance(tracker, Tracker):
            raise UsageError(
                f"{name} must be a list of trackers, such as [trainer.JSONLines()], but holds {redact(tracker)!r}. "
                "In gin: [@JSONLines()]."
            )
        if repr(tracker) in map(repr, trackers[:index]):
            raise UsageError(f"{name} holds {tracker!r} twice. Leave one out, or give each its own destination.")
    return trackers
