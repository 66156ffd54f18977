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
    """TD3's own settings. The default learning rate is 0.001. Noise is a share of half the range of the actions.

    Attributes:
      exploration_noise: The standard deviation of the noise on actions while collecting: a number or a schedule.
      target_noise: The same for the next action in a target, which smooths the critics.
      target_noise_clip: The most that this noise may be.
      policy_delay: The period, in updates, at which the actor is trained and the target networks move.
      cloning_weight: The weight of the squared distance from the logged action, beside a Q value that is scaled to 1
        (TD3+BC). The default is 0.4 on a dataset, and otherwise 0.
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
