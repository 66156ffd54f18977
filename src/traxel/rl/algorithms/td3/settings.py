"""TD3's settings."""

import dataclasses
from typing import Annotated

from traxel.errors import UsageError
from traxel.rl.algorithms.off_policy import ActorCriticSettings
from traxel.settings import checks
from traxel.settings.checks import Count, Natural, NonNegative
from traxel.trainer.schedules.scheduled import Schedulable


@dataclasses.dataclass(frozen=True)
class TD3Settings(ActorCriticSettings):
    """TD3's settings.

    Attributes:
      learning_rate: The learning rate of the actor and the critics. None means 0.001.
      exploration_noise: The standard deviation of the Gaussian noise on actions while collecting, as a fraction of half
        their range.
      target_noise: Target policy smoothing: the standard deviation of the noise on the next action in a target, in
        the units of `exploration_noise`.
      target_noise_clip: The largest size of that noise, in the same units.
      policy_delay: Trains the actor and moves the target networks every so many updates.
      cloning_weight: The coefficient of TD3+BC's behaviour cloning term, the mean squared distance from the logged
        action. It is 1 / alpha of the paper. None means 0.4 on a dataset, and otherwise 0.
    """

    min_replay_size: Natural = 1000
    exploration_noise: Schedulable = 0.1
    target_noise: NonNegative = 0.2
    target_noise_clip: NonNegative = 0.5
    policy_delay: Count = 2
    cloning_weight: Annotated[float | None, checks.optional(checks.number(0))] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.target_noise and self.target_noise_clip != TD3Settings.target_noise_clip:
            raise UsageError("target_noise_clip would be ignored, because target_noise is 0. Leave it out.")
