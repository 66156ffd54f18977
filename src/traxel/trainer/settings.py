"""The settings that every trainer takes."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any

from traxel.errors import UsageError
from traxel.settings import checks
from traxel.settings.checks import Count, Flag, OptionalCount, OptionalNatural, OptionalPath, OptionalPositive
from traxel.trainer.callbacks.callback import Callbacks
from traxel.trainer.callbacks.monitor import Monitor
from traxel.trainer.trackers.tracker import Tracker, check_trackers


def _check_prefixes(name: str, value: Any) -> dict[str, str]:
    listed = [value] if isinstance(value, str) else value
    pairs = {prefix: prefix for prefix in map(str, listed)} if isinstance(listed, list | tuple) else listed
    if not pairs or not isinstance(pairs, Mapping) or not all(type(x) is str for x in (*pairs, *pairs.values())):
        raise UsageError(
            f"{name} must be a list of name prefixes or patterns, or a dict from the checkpoint's prefixes to "
            f"this model's, but is {value!r}."
        )
    return {old.strip("/"): new.strip("/") for old, new in pairs.items()}


@dataclasses.dataclass(frozen=True)
class SaveSettings(checks.Settings):
    """When to save, and what to keep. A run also saves at its start and end, after its first epoch and on a signal.

    Attributes:
      should_save_checkpoints: If false, a checkpoint in the folder is restored but none is written.
      save_every_n: A period in epochs.
      save_every_steps: A period in steps.
      save_every_seconds: A period in wall time.
      n_checkpoints_to_keep: How many of the latest stay under `checkpoints/`.
      checkpoints_at: Steps whose checkpoints stay for good. RL saves at the first epoch's end from there.
      checkpoint_highest: An evaluation metric; its best checkpoint stays in `checkpoints/highest`.
      checkpoint_lowest: The same for a metric that is best when low, in `checkpoints/lowest`.
    """

    should_save_checkpoints: Flag = True
    save_every_n: OptionalCount = None
    save_every_steps: OptionalCount = None
    save_every_seconds: OptionalPositive = 10.0
    n_checkpoints_to_keep: Count = 3
    checkpoints_at: Annotated[tuple[int, ...], checks.tuple_of(checks.check_count)] = ()
    checkpoint_highest: str | None = None
    checkpoint_lowest: str | None = None


@dataclasses.dataclass(frozen=True)
class SnapshotSettings(checks.Settings):
    """Copies of the weights, for inference. A run also takes one at its end.

    Attributes:
      snapshot_dir: The folder for them; by default `snapshots` in the run's.
      snapshot_every_steps: A period in steps. RL takes each at the first epoch's end from there.
      snapshot_every_seconds: A period in wall time.
      n_snapshots_to_keep: How many of the latest stay. None keeps all, and 0 takes none.
    """

    snapshot_dir: OptionalPath = None
    snapshot_every_steps: OptionalCount = None
    snapshot_every_seconds: OptionalPositive = None
    n_snapshots_to_keep: OptionalNatural = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_snapshots_to_keep == 0 and dataclasses.replace(self, n_snapshots_to_keep=None).are_asked_for:
            raise UsageError("n_snapshots_to_keep is 0, so the other snapshot settings would be ignored. Raise it.")

    @property
    def are_asked_for(self) -> bool:
        """Whether the user has set anything. If not, a run takes snapshots only if it saves checkpoints."""
        return any(dataclasses.astuple(self))


@dataclasses.dataclass(frozen=True)
class RunSettings(checks.Settings):
    """How a run starts and what it writes.

    Attributes:
      random_seed: None stands for the checkpoint's seed, or for a drawn one in a new run.
      n_devices: How many local devices to use; all of them by default.
      should_write_summaries: If false, no event file is written. The history is kept all the same.
      histograms_every_n: A period in epochs, at which each layer's weights and gradients get histograms and norms.
      init_checkpoint: A run or checkpoint whose weights a new run starts from, at step 0.
      init_prefixes: Limits the copied weights to these name prefixes; a dict renames them too.
      resume_from: A checkpoint that a new folder goes on from, with its step, optimizer and curves.
      allow_new_data: Lets a run go on with other data than its checkpoint's. The change is recorded.
      callbacks: `TrainingStepCallback`s, or their classes, which are called with the trainer.
      trackers: Each `Tracker` gets the settings, curves and media as checkpoints commit. They never change training.
      monitor: The front end that runs the trainer.
    """

    saving: SaveSettings
    snapshots: SnapshotSettings
    random_seed: OptionalNatural = None
    n_devices: OptionalCount = None
    should_write_summaries: Flag = True
    init_checkpoint: checks.OptionalPlace = None
    init_prefixes: Annotated[dict[str, str] | None, checks.optional(_check_prefixes)] = None
    resume_from: checks.OptionalPlace = None
    callbacks: Callbacks = ()
    monitor: Monitor | None = None
    allow_new_data: Flag = False
    trackers: Annotated[tuple[Tracker, ...], check_trackers] = ()
    histograms_every_n: OptionalCount = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.init_prefixes and not self.init_checkpoint:
            raise UsageError("init_prefixes has no effect without init_checkpoint. Set that too.")
        if self.histograms_every_n and not self.should_write_summaries:
            raise UsageError(
                "histograms_every_n would be ignored, since should_write_summaries is False. Leave it out."
            )
        if self.trackers and not self.should_write_summaries:
            raise UsageError("trackers are fed from the event files, so they need should_write_summaries=True.")
        if self.trackers and not self.saving.should_save_checkpoints:
            raise UsageError("trackers are fed when a checkpoint commits, so they need should_save_checkpoints=True.")


@dataclasses.dataclass(frozen=True)
class Budget(checks.Settings):
    """Totals for a run, which ends at whichever it reaches first."""

    steps: OptionalNatural = None
    n_epochs: OptionalNatural = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps is None and self.n_epochs is None:
            raise UsageError("The run has no budget. Set steps or n_epochs.")

    def is_spent(self, step: int, epoch: int) -> bool:
        return (self.steps is not None and step >= self.steps) or (self.n_epochs is not None and epoch >= self.n_epochs)
