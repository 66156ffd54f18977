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
    """One logged value, as a tracker gets it.

    Attributes:
      name: The name of its curve: the subfolder and the tag, such as `eval/metrics/loss`.
      kind: What sort of value it is.
      step: Its place on the x axis.
      value (float | dict | str | bytes): A number; a histogram's `edges` and `counts`; text; or a PNG, GIF or WAV file.
      wall_time: When it was logged, in seconds since 1970.
      phase: The phase whose counter `step` is, or None if it is the run's own step.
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
      name: The name of its folder, with the group's in front for a member of a group.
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
      timeout_seconds: How long closing a run waits for this tracker to send what is left.
    """

    timeout_seconds = 30.0

    def __init__(self, timeout_seconds: float = 30.0) -> None:
        self.timeout_seconds = checks.check_positive("timeout_seconds", timeout_seconds)

    @property
    def destination(self) -> str:
        """Tells two trackers of one class apart. A run sends its whole past to a destination that is new to it."""
        return ""

    def check(self, folder: Path) -> None:  # noqa: B027
        """May refuse a run's folder with a `UsageError`, before any file is touched.

        Args:
          folder: The run's `output_dir`.
        """

    @abc.abstractmethod
    def open(self, run: TrackedRun) -> None:
        """Finds the tracked run, or else makes it.

        Args:
          run: Says which. Its `id` is the same on every start.
        """

    def last_steps(self) -> Mapping[str, int] | None:
        """Returns the last step that the tracked run holds of each curve, by name. It is asked again after a failure.

        With None the run goes by its own record, so a kill or an error in `log` can repeat the points of that call.
        """
        return None

    def clean_name(self, name: str) -> str:
        """Returns a name that the tracker accepts. By default that is a relative path of plain characters.

        Args:
          name: A curve's subfolder and tag, joined by a slash.
        """
        parts = re.sub(r"[^\w./ -]", "_", name).encode()[:_MAX_NAME_LENGTH].decode(errors="ignore").split("/")
        return "/".join(part if part.strip(". ") else "_" for part in parts)

    def log_settings(self, settings: Mapping[str, Setting]) -> None:  # noqa: B027
        """Stores the run's settings. It is called on each start.

        Args:
          settings: The columns of the HParams tab. They may differ from those of the start before.
        """

    @abc.abstractmethod
    def log(self, points: Sequence[Point]) -> None:
        """Stores points before it returns.

        Args:
          points: Up to 1,000 of them. Each curve's steps rise, and none comes twice.
        """

    def close(self, status: Status) -> None:  # noqa: B027
        """Is called when this start of the run has ended.

        Args:
          status: How it ended. 'killed' means interrupted short of its budget.
        """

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
