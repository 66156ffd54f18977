"""What a `model.pkl` holds. docs/reference/run-folder.md describes each entry."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import field
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, Self, TypedDict

from traxel.trainer.named_arrays import NamedArrays
from traxel.trainer.storage import layout
from traxel.trainer.storage.backends import Storage


class Change(NamedTuple):
    """A setting that was given a new value when the run resumed.

    Attributes:
      step: The step at which the run resumed.
      name: The setting's name.
      old: The value before, as text.
      new: The value after, as text.
    """

    step: int
    name: str
    old: str
    new: str

    def __str__(self) -> str:
        return f"At step {self.step}, {self.name} changed from {self.old} to {self.new}."


class BestScore(TypedDict):
    metric: str
    value: float
    step: int


class SideFile(TypedDict):
    name: str
    sha256: str


class Segment(SideFile):
    """The rows of a log from `start` to `end`. One that `is_lost` stays listed as a gap."""

    start: int
    end: int
    is_lost: NotRequired[bool]


class LostRows(TypedDict):
    step: int
    log: str
    n_rows: int


@dataclasses.dataclass(frozen=True)
class Reading:
    """What only reading a checkpoint can tell. None of it is stored.

    Attributes:
      storage, folder: Where the file lies, from which its side files and segments are found.
      path: The place as the user named it.
      is_fallback: It stands in for the run's `model.pkl`, which is damaged or behind.
      lost_files: The log, the segment and the problem of each that is newly found missing or damaged.
      logged_points: The pieces of the history's log, which `history` includes.
    """

    storage: Storage | None = None
    folder: str = ""
    path: Path | None = None
    format_version: int | None = None
    is_fallback: bool = False
    lost_files: Sequence[tuple[str, Segment, str]] = ()
    logged_points: Sequence[NamedArrays] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A field's default is also its value in a file that predates the field, and in a snapshot that leaves it out."""

    step: int
    epoch: int = 0
    n_devices: int = 1
    settings: dict[str, Any] = field(default_factory=dict)
    bindings: dict[str, str] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)
    network_spec: dict[str, Any] = field(default_factory=dict)
    weights: NamedArrays = field(default_factory=dict)
    model_state: NamedArrays = field(default_factory=dict)
    history: dict[str, Any] = field(default_factory=dict)
    side_files: dict[str, SideFile] = field(default_factory=dict)

    # A snapshot's alone.
    is_snapshot: bool = False
    best: BestScore | None = None

    # What it takes to go on training.
    slots: NamedArrays = field(default_factory=dict)
    extras: NamedArrays = field(default_factory=dict)
    source: NamedArrays = field(default_factory=dict)
    components: NamedArrays = field(default_factory=dict)
    phase_steps: dict[str, int] = field(default_factory=dict)
    logs: dict[str, list[Segment]] = field(default_factory=dict)
    logged_curves: list[list[str]] = field(default_factory=list)
    callbacks: dict[str, Any] = field(default_factory=dict)
    stop_reason: str | None = None
    budget_step: int | None = None
    is_initial: bool = False

    # What tells whether a resume is exact.
    traxel_version: str | None = None
    libraries: str | None = None
    is_plain_jax: bool = False
    fingerprints: dict[str, str] = field(default_factory=dict)
    prefill_fingerprint: str | None = None
    losses: list[LostRows] = field(default_factory=list)

    # The state of the folder.
    permanent_steps: list[int] = field(default_factory=list)
    best_checkpoints: dict[str, BestScore] = field(default_factory=dict)
    origin: str | None = None
    snapshot_dir: str = layout.SNAPSHOTS
    snapshot_owner: str | None = None
    has_snapshot: bool = False
    owes_curves: bool = False

    reading: Reading = Reading()

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def with_reading(self, **facts: Any) -> Self:
        return self.replace(reading=dataclasses.replace(self.reading, **facts))

    def as_snapshot(self) -> "Checkpoint":
        """Cuts it down to what inference needs, and each curve to its latest point."""
        latest_points = {
            mode: {tag: {part: array[-1:] for part, array in curve.items()} for tag, curve in curves.items()}
            for mode, curves in self.history.items()
        }
        kept = Checkpoint(**{name: getattr(self, name) for name in _OF_INFERENCE})
        return kept.replace(history=latest_points, side_files={}, is_snapshot=True)

    def last_data_change(self) -> int:
        """Returns the step up to which the scores are those of other data, or -1."""
        return last_data_change(self.changes, self.fingerprints)

    def to_stored(self) -> dict[str, Any]:
        """Returns built-in types and arrays alone, without the sections that are in side files."""
        own = ("is_snapshot", *["best"] * bool(self.best)) if self.is_snapshot else _OF_TRAINING
        names = [name for name in (*_OF_INFERENCE, *own) if name not in self.side_files]
        stored = {_KEYS.get(name, name): getattr(self, name) for name in names}
        return stored | {"changes": [change._asdict() for change in self.changes]}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """Takes what `validation.checked` has passed."""
        values = {name: stored[key] for name in _STORED if (key := _KEYS.get(name, name)) in stored}
        values["changes"] = [Change(*map(change.get, Change._fields)) for change in values["changes"]]
        return cls(**values, reading=Reading(format_version=stored["format_version"]))


_KEYS = {"network_spec": "blueprint"}
"""The file's key, where that is not the field's name."""

_STORED = [each.name for each in dataclasses.fields(Checkpoint) if each.name != "reading"]
_OF_INFERENCE = (
    *("step", "epoch", "n_devices", "settings", "bindings", "changes"),
    *("network_spec", "weights", "model_state", "history", "side_files"),
)
_OF_TRAINING = tuple(name for name in _STORED if name not in (*_OF_INFERENCE, "is_snapshot", "best"))


def last_data_change(changes: Sequence[Change], fingerprints: Mapping[str, str]) -> int:
    return max((change.step for change in changes if change.name in fingerprints), default=-1)
