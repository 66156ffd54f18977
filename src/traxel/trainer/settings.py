"""The settings that every trainer takes."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Self

from traxel.errors import UsageError
from traxel.settings import checks
from traxel.settings.checks import Count, Flag, OptionalCount, OptionalNatural, OptionalPath, OptionalPositive
from traxel.trainer.callbacks.callback import Callbacks
from traxel.trainer.callbacks.monitor import Monitor
from traxel.trainer.trackers.tracker import Tracker, check_trackers

_BYTES_SAVED_PER_SECOND = 2e6  # Under a hundredth of what a disk takes.


def _check_period(name: str, value: Any) -> float | str:
    return checks.one_of(["auto"])(name, value) if isinstance(value, str) else checks.check_positive(name, value)


def _check_prefixes(name: str, value: Any) -> dict[str, str]:
    listed = [value] if isinstance(value, str) else value
    pairs = {prefix: prefix for prefix in map(str, listed)} if isinstance(listed, list | tuple) else listed
    if not pairs or not isinstance(pairs, Mapping) or not all(type(x) is str for x in (*pairs, *pairs.values())):
        raise UsageError(
            f"{name} must be a list of name prefixes or patterns, or a dict from the checkpoint's prefixes to "
            f"this model's, but is {value!r}."
        )
    if any(x.startswith("!") for x in (*pairs, *pairs.values())) and list(pairs) != list(pairs.values()):
        raise UsageError(f"{name} cannot both rename and leave out with '!'. Rename in init_mapping.")
    return {old.strip("/"): new.strip("/") for old, new in pairs.items()}


@dataclasses.dataclass(frozen=True)
class SaveSettings(checks.Settings):
    """Checkpoints.

    A run also saves at step 0, after its first epoch, at its end and on SIGTERM or Ctrl-C.

    Attributes:
      should_save_checkpoints: Whether to write checkpoints. One that is in the folder is restored either way.
      save_every_n: Saves every so many epochs.
      save_every_steps: Saves every so many steps.
      save_every_seconds (float | str | None): Saves every so many seconds of wall time. 'auto' is a second for every
        2 MB of weights and optimizer state, from 10 seconds to 15 minutes. None turns that off.
      n_checkpoints_to_keep: How many of the latest checkpoints stay under `checkpoints/`.
      checkpoints_at: Steps whose checkpoints are never deleted. An RL run saves at the end of the first epoch that
        reaches each. A step that is past and was not kept is refused.
      checkpoint_highest: Keeps the checkpoint at which this evaluation metric was highest, in `checkpoints/highest`.
        Name a tag with or without its first part, such as 'accuracy' or 'raw_reward_mean/temperature_0.0'.
      checkpoint_lowest: Keeps the checkpoint at which this evaluation metric was lowest, in `checkpoints/lowest`.
    """

    should_save_checkpoints: Flag = True
    save_every_n: OptionalCount = None
    save_every_steps: OptionalCount = None
    save_every_seconds: Annotated[float | str | None, checks.optional(_check_period)] = "auto"
    n_checkpoints_to_keep: Count = 3
    checkpoints_at: Annotated[tuple[int, ...], checks.tuple_of(checks.check_count)] = ()
    checkpoint_highest: str | None = None
    checkpoint_lowest: str | None = None

    def sized(self, n_bytes: int) -> Self:
        """Returns them with a number in place of 'auto', for a learner of that size."""
        seconds = min(max(n_bytes / _BYTES_SAVED_PER_SECOND, 10), 15 * 60)
        return dataclasses.replace(self, save_every_seconds=seconds) if self.save_every_seconds == "auto" else self


@dataclasses.dataclass(frozen=True)
class SnapshotSettings(checks.Settings):
    """Snapshots.

    A snapshot is a copy of the weights for inference. A run also takes one at its end.

    Attributes:
      snapshot_dir: The folder for snapshots. None means `snapshots` in the run's folder. One that holds another run's
        snapshots is refused.
      snapshot_every_steps: Takes a snapshot every so many steps; in RL, at the end of the epoch that reaches them.
      snapshot_every_seconds: Takes a snapshot every so many seconds of wall time.
      n_snapshots_to_keep: How many of the latest snapshots stay. None keeps all, and 0 takes none.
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
    """Starting and logging.

    Attributes:
      random_seed: The seed of all randomness. None takes the checkpoint's, or draws one for a new run.
      n_devices: How many of this host's devices to train on. None uses all.
      should_write_summaries: Whether to write TensorBoard's event files. `history` is kept either way.
      histograms_every_n: Logs histograms and norms of each layer's weights and gradients every so many epochs.
      init_checkpoint: A run, checkpoint or snapshot to warm-start or fine-tune from, a checkpoint of Trax's, or a
        safetensors file. A new run takes its weights and model state, and begins at step 0 with a fresh optimizer.
      init_mapping (Callable | None): Gives other names and layouts to the arrays of `init_checkpoint`. It gets the dict
        that `read_arrays` returns, and returns this model's arrays by name, flat or nested.
      init_prefixes (str | list[str] | dict[str, str] | None): Copies only the layers of `init_checkpoint` that these
        name prefixes or patterns match, such as `['torso', 'normalizer']`; `'!head'` is all but the head. A dict also
        renames them: `{'dense_0': 'torso/dense_0'}`. A prefix that matches nothing is an error.
      resume_from: A checkpoint that a new folder branches from, with its step, optimizer, environments and curves.
      allow_new_data: Lets a run resume with other data than it was trained on. The change is recorded.
      callbacks (list[TrainingStepCallback | type]): Code to call between steps. A class is called with the trainer.
      trackers: Experiment trackers, such as `MLflow` or `WandB`, which get the settings, curves and media.
      monitor: The front end that runs the trainer, as the `traxel` command does. It cannot be bound in gin.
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
    init_mapping: checks.OptionalFunction = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("init_prefixes", "init_mapping"):
            if getattr(self, name) and not self.init_checkpoint:
                raise UsageError(f"{name} has no effect without init_checkpoint. Set that too.")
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
