"""IQL's settings."""

import dataclasses
from typing import Annotated

from traxel.errors import UsageError
from traxel.rl.algorithms.off_policy import ActorCriticSettings
from traxel.settings import checks
from traxel.settings.checks import OptionalPositive, Positive


@dataclasses.dataclass(frozen=True)
class IQLSettings(ActorCriticSettings):
    """IQL's settings.

    Attributes:
      learning_rate: The learning rate of the actor, the critics and the value. None means 0.0003.
      expectile: Which expectile of Q the value fits. At 0.5 that is the mean over the logged actions, and near 1 the
        best of them. Sparse rewards want about 0.9.
      beta: The temperature of the advantage weights: the smaller, the more the best actions count. The paper's beta is
        its inverse.
      weight_clip: The largest weight that an action can have.
      reward_scale: Multiplies every reward, so that `beta` means the same in every task. None means the length of the
        dataset's longest episode over the difference between its best and worst return, or 1 with no dataset.
    """

    expectile: Annotated[float, checks.number(0, 1, exclude_low=True)] = 0.7
    beta: Positive = 1 / 3
    weight_clip: Positive = 100.0
    reward_scale: OptionalPositive = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.expectile == 1:
            raise UsageError("With expectile=1 nothing holds the value down. Use less, such as 0.9.")
