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
    """MBPO's own settings. Schedules count real steps.

    Attributes:
      n_simulated_steps: Before each epoch, so many replace the last epoch's. The default is 400 for each real step.
      simulated_horizon: The most steps of a rollout, which starts from a real one. A schedule is rounded down, and
        held from 1 to 100.
      real_ratio: The share of each batch that is real transitions, rounded up. The rest is simulated.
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
    """MBPO's epochs are short, so each has fewer updates. Its default `world_model` is an ensemble of 5."""

    world_model_batch_size: Count = 256
    n_world_model_updates: Count = 500


@dataclasses.dataclass(frozen=True)
class MBPOSACSettings(SACSettings):
    """By default `n_updates_per_round` is 10 for each real step. They begin once the model has been trained."""

    min_replay_size: Natural = 250

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_step_return not in (None, 1):
            raise UsageError("MBPO learns from single simulated steps, so n_step_return must be 1. Leave it out.")
        if self.hindsight:
            raise UsageError("MBPO cannot relabel its simulated steps. For hindsight, use SAC.")
