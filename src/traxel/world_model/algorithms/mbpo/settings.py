"""MBPO's settings."""

import dataclasses
from typing import Annotated

from traxel.errors import UsageError
from traxel.rl.algorithms.sac.settings import SACSettings
from traxel.settings import checks
from traxel.settings.checks import Count, Natural, OptionalCount, Settings
from traxel.trainer.schedules.scheduled import Schedulable
from traxel.world_model.algorithms.settings import WorldModelSettings

MAX_HORIZON = 100
"""Simulation takes this many steps in each of its environments."""


@dataclasses.dataclass(frozen=True)
class MBPOSettings(Settings):
    """MBPO's settings.

    Attributes:
      n_simulated_steps: The simulated transitions that replace the last epoch's, a multiple of 100. None means 400 for
        each real step. Every checkpoint holds them.
      simulated_horizon: The most steps of a simulated rollout, from 1 to 100. A schedule counts real steps, and is
        rounded down.
      real_ratio: The fraction of each batch that is real transitions, rounded up. Priorities and a `replay` of your own
        apply to that part.
    """

    n_simulated_steps: OptionalCount = None
    simulated_horizon: Schedulable = 1
    real_ratio: Annotated[float, checks.number(0, 1, exclude_low=True)] = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(horizon := self.simulated_horizon, float) and horizon not in range(1, MAX_HORIZON + 1):
            raise UsageError(f"simulated_horizon must be a whole number from 1 to {MAX_HORIZON}, but is {horizon:g}.")


@dataclasses.dataclass(frozen=True)
class MBPOModelSettings(WorldModelSettings):
    """The world model.

    MBPO's epochs are short, so each has fewer updates.

    Attributes:
      world_model (module | Callable | None): A stock world model, or a network of your own. None means an ensemble,
        `MLPWorldModel(n_members=5)`.
    """

    world_model_batch_size: Count = 256
    n_world_model_updates: Count = 500


@dataclasses.dataclass(frozen=True)
class MBPOSACSettings(SACSettings):
    """SAC's settings.

    Attributes:
      n_updates_per_round: SAC's gradient steps after each round. None means 10 for each real step.
      min_replay_size: A run takes this many uniform random actions first. The world model, and then SAC, start to train
        at the next epoch.
      n_step_return: It must be 1, since most transitions are simulated.
    """

    min_replay_size: Natural = 250

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_step_return not in (None, 1):
            raise UsageError("MBPO learns from single simulated steps, so n_step_return must be 1. Leave it out.")
        if self.hindsight:
            raise UsageError("MBPO cannot relabel its simulated steps. For hindsight, use SAC.")
