"""IQL's settings."""

import dataclasses
from typing import Annotated

from traxel.errors import UsageError
from traxel.rl.algorithms.off_policy import ActorCriticSettings
from traxel.settings import checks
from traxel.settings.checks import OptionalPositive, Positive


@dataclasses.dataclass(frozen=True)
class IQLSettings(ActorCriticSettings):
    """IQL's own settings. The default learning rate is 0.0003.

    Attributes:
      expectile: Which expectile of Q the value fits. At 0.5 that is the mean, and near 1 the best logged action's.
      beta: The scale of advantages: the smaller, the more the best actions count. The paper's is its inverse.
      weight_clip: The most that an action can count.
      reward_scale: Multiplies every reward. By default it is the dataset's longest episode, in steps, over the
        difference between its best and its worst return; with no dataset, 1. A run keeps the one that it began with.
    """

    expectile: Annotated[float, checks.number(0, 1, exclude_low=True)] = 0.7
    beta: Positive = 1 / 3
    weight_clip: Positive = 100.0
    reward_scale: OptionalPositive = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.expectile == 1:
            raise UsageError("With expectile=1 nothing holds the value down. Use less, such as 0.9.")
