"""What a user sets of a replay buffer, and what an algorithm asks of one."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from traxel.errors import UsageError
from traxel.settings import checks
from traxel.settings.checks import Count, Fraction, Natural, OptionalCount, Settings
from traxel.trainer.schedules.scheduled import Schedulable

DatasetLike = Path | Mapping[str, Any] | Sequence[Mapping[str, Any]]
"""A file or folder, a dict of arrays, or a list of episodes. It is checked where it is opened."""

GoalStrategy = Annotated[str | None, checks.optional(checks.one_of(["future", "final", "episode"]))]

DEFAULT_N_SAMPLED_GOALS = 4
_MOST_RETURN_STEPS = 100


@dataclasses.dataclass(frozen=True)
class ReplaySettings(Settings):
    """What the replay buffer holds.

    Attributes:
      replay_capacity: In observations: one for each step, and one more for each episode.
      replay_location: Where the observations are: 'device', 'host', or 'auto' for the host if they are large.
      dataset: Trains on this alone, with no collection: a path, a dict of arrays or a list of episodes.
      prefill_dataset: Fills the replay buffer before collection starts.
      n_resident_shards: How many shards of a DQN Replay dataset are in memory at once; 2 by default.
      redraw_every_n: The period, in epochs, at which others take their place; 250 by default.
      replay: A subclass of `Replay`, or one that is ready-made, to change what is added or how batches are drawn.
    """

    replay_capacity: OptionalCount = None
    replay_location: Annotated[str, checks.one_of(["auto", "device", "host"])] = "auto"
    dataset: DatasetLike | None = None
    prefill_dataset: DatasetLike | None = None
    n_resident_shards: OptionalCount = None
    redraw_every_n: OptionalCount = None
    replay: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dataset is not None and self.prefill_dataset is not None:
            raise UsageError("prefill_dataset is for a run that collects, and with a dataset none does. Give only one.")


@dataclasses.dataclass(frozen=True)
class ReplaySpec(Settings):
    """The replay buffer that a `ReplayAlgorithm` asks for.

    Attributes:
      batch_size: Transitions in one update.
      gamma, n_step_return: A batch's discount, and how many rewards it sums.
      min_replay_size: The buffer is ready once it holds this many observations, or a whole dataset.
      priority_exponent: Above 0, draws are in proportion to |error| to this power.
      importance_exponent: How fully a batch's weights correct for that, from 0 to 1.
      default_capacity: For a user who gives no `replay_capacity`.
      default_replay: A `Replay` that the algorithm needs. A user's own must then be of its class.
      hindsight: Which achieved goals replace the desired ones in a batch: 'future', 'final' or 'episode'.
      n_sampled_goals: How many transitions are so relabelled for each one that is not.
    """

    batch_size: Count
    gamma: Fraction = 0.99
    n_step_return: Count = 1
    min_replay_size: Natural = 0
    priority_exponent: Fraction = 0.0
    importance_exponent: Schedulable = 0.5
    default_capacity: Count = 100_000
    default_replay: Any = None
    hindsight: GoalStrategy = None
    n_sampled_goals: Count = DEFAULT_N_SAMPLED_GOALS

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_step_return > _MOST_RETURN_STEPS:
            raise UsageError(f"n_step_return must be at most {_MOST_RETURN_STEPS}, but is {self.n_step_return:,}.")
        if isinstance(self.importance_exponent, float):
            checks.number(0, 1)("importance_exponent", self.importance_exponent)
