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
    """The replay buffer and datasets.

    Attributes:
      replay_capacity: The size of the replay buffer in observations: one for each step, and one more for each episode.
        None means 100,000 in DQN, 50,000 in AWR, and 1,000,000 in the others. At most 2**30.
      replay_location: Where the observations are stored: 'device' or 'host'. 'auto' takes the host above 512 MiB.
      dataset (path | dict | list[dict] | None): Offline RL: trains on this data alone, and collects none. Give a Minari
        dataset, a `.npz` or HDF5 file, DQN Replay's shards, a dict of arrays or a list of episodes.
      prefill_dataset (path | dict | list[dict] | None): Data that fills a new replay buffer before collection starts.
        If it exceeds the default capacity, that grows by its size. With a smaller `replay_capacity` of your own, its
        end is kept.
      n_resident_shards: How many shards of a DQN Replay dataset are in memory at once. None means 2.
      redraw_every_n: Every so many epochs, other shards take their place. None means 250.
      replay (Replay | type | None): A replay buffer of your own, to change what is stored or how batches are drawn.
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
      batch_size: The transitions in one update.
      gamma: The discount factor of a batch's `reward` and `discount`.
      n_step_return: How many rewards a batch's `reward` sums.
      min_replay_size: The buffer `is_ready` once it holds this many observations, or a whole dataset.
      priority_exponent: Above 0, replay is prioritized: draws are in proportion to the absolute error to this power.
      importance_exponent: How fully a batch's importance weights correct for prioritized draws, from 0 to 1.
      default_capacity: The buffer's size if the user gives no `replay_capacity`.
      default_replay (Replay | None): A `Replay` that the algorithm needs. A user's own must then be of its class.
      hindsight: Which achieved goals replace the desired ones in a batch: 'future', 'final' or 'episode'.
      n_sampled_goals: How many transitions are relabelled for each one that keeps its goal.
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
